"""One rank of a trial. It ends by waiting to be killed: leaving could fail a slower peer."""

import math
import os
import socket
import time
from pathlib import Path

from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.check import MatmulSpeed, RankNews, Trial
from batchgang_runtime.system.processes.limits import allow_open_files
from batchgang_runtime.workers.check import nvml
from batchgang_runtime.workers.check.forks import Tell

HEAT_S = 2.0  # throttling shows only under load, and heat takes time to build up
_PROGRESS_INTERVAL_S = 0.5


def run_rank(backend: str, trial: Trial, local_rank: int, log: Path, tell: Tell) -> None:
    from batchgang_runtime.workers.check.device import BadGpuError
    from batchgang_runtime.workers.check.measure import NO_TIMEOUT, WrongSumsError

    os.environ.update(variables(trial, local_rank, log))
    allow_open_files(2 * trial.nodes * trial.procs + 1024)  # every rank connects to rank 0's store
    try:
        _take_part(backend, trial, local_rank, tell)
        tell(RankNews(local_rank, check.DONE))
    except (BadGpuError, WrongSumsError) as error:
        kind = check.BAD_GPU if isinstance(error, BadGpuError) else check.WRONG_SUMS
        tell(RankNews(local_rank, kind, " ".join(str(error).split())[:600]))
    time.sleep(NO_TIMEOUT.total_seconds())


def variables(trial: Trial, local_rank: int, log: Path) -> dict[str, str]:
    return {
        "RANK": str(trial.node_rank * trial.procs + local_rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(trial.nodes * trial.procs),
        "LOCAL_WORLD_SIZE": str(trial.procs),
        "MASTER_ADDR": trial.master_address,
        "MASTER_PORT": str(trial.master_port),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,ENV,NET",
        "NCCL_DEBUG_FILE": str(log),
        **check.P2P_LIMITS.get(trial.p2p_limit or "", {}),
    }


def _take_part(backend: str, trial: Trial, local_rank: int, tell: Tell) -> None:
    import torch.distributed as dist

    from batchgang_runtime.workers.check import device as devices
    from batchgang_runtime.workers.check.measure import NO_TIMEOUT, Meter

    told_at = -math.inf

    def progress() -> None:
        nonlocal told_at
        # One rank speaks for its node from then on: they all wait for each other.
        if told_at == -math.inf or (
            local_rank == 0 and time.monotonic() - told_at > _PROGRESS_INTERVAL_S
        ):
            told_at = time.monotonic()
            tell(RankNews(local_rank, check.MEASURING))

    device = devices.open_device(backend, local_rank)
    if trial.task == check.GANG:
        if backend == "nccl":
            device.under_load(HEAT_S, lambda: tell(nvml.read_health(os.environ)))
        tell(MatmulSpeed(local_rank, device.matmul_gflop_s()))
    tell(RankNews(local_rank, check.READY))
    leads = trial.node_rank == local_rank == 0
    if not leads:
        _wait_for_store(trial)
    dist.init_process_group(device.backend, timeout=NO_TIMEOUT)
    progress()
    meter = Meter(device, trial.procs, progress)
    if trial.sweep:
        for news in meter.sweep(trial.sweep, on_rails=trial.task == check.RAIL_SWEEP):
            if leads:
                tell(news)
        return
    each_way = trial.task == check.PAIR_EACH_WAY
    figures = meter.gang() if trial.task == check.GANG else meter.pair(each_way)
    if leads:
        tell(figures)


def _wait_for_store(trial: Trial) -> None:
    """torch's own retries back off by up to seconds. The main node holds the deadline."""
    started = time.monotonic()
    while True:
        try:
            socket.create_connection((trial.master_address, trial.master_port), timeout=5).close()
            return
        except OSError:
            time.sleep(min(0.01 + (time.monotonic() - started) / 50, 0.5))
