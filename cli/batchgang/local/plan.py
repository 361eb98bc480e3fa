"""How one machine is divided into nodes."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchgang.local.flags import HOST_ID
from batchgang.local.node_entry import JOB_VARIABLE_PREFIX
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.start import options_for
from batchgang_runtime.model import batch
from batchgang_runtime.model.batch import Identity
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.fleet import EXPECTED_EFAS
from batchgang_runtime.model.options import OPTIONS, JobOptions
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import DISK_IS_KEPT, VISIBLE_DEVICES
from batchgang_runtime.system.gpus import Gpus
from batchgang_runtime.system.network.interfaces import LOOPBACK
from batchgang_runtime.system.output.console import WAIT_FOR_READER

MAIN_NODE = 0
_NO_GPU = "no GPU is visible"


@dataclass(frozen=True)
class GpuShares:
    by_node: list[tuple[str, ...]]
    notice: str
    as_hosts: bool = False  # NCCL is told that each node is a host of its own


@dataclass(frozen=True)
class NodePlace:
    folder: Path | None = None  # its working folder, unless that is the user's
    variables: Mapping[str, str] = field(default_factory=dict)  # for the job; they win over --env


def local_options(
    command: Sequence[str], options: JobOptions, nodes: int, gpus_each: int, here: Surroundings
) -> JobOptions:
    """A launch line that wants more GPUs than there are is treated as --procs would be."""
    with contextlib.suppress(ConfigError):
        return options_for(command, options, nodes, gpus_each, here)
    return options_for(command, options, nodes, 0, here)


def divide_gpus(gpus: Gpus, nodes: int, procs: int | None) -> GpuShares:
    """NCCL refuses two ranks on one GPU, so it is a GPU for every rank or none for any."""
    found, each = len(gpus.ids), procs or max(len(gpus.ids) // nodes, 1)
    if found >= nodes * each:
        return GpuShares(
            _dealt(gpus, nodes, each), f"each gets {each} of its {count(found, 'GPU')}"
        )
    why = gpus.fault or _NO_GPU
    if found:
        at_most = f", with --procs {found} at most" if each > found else ""
        why = (
            f"{count(nodes * each, 'process')} need a GPU each and it has {found}. "
            f"`batchgang local --share-gpu` lets nodes take turns on a GPU{at_most}"
        )
    return GpuShares([()] * nodes, f"they run on the CPU, as {why}")


def share_gpus(gpus: Gpus, nodes: int, procs: int | None) -> GpuShares:
    """NCCL allows two ranks on one GPU if their hosts differ. Raises ConfigError."""
    found, each = len(gpus.ids), procs or max(len(gpus.ids) // nodes, 1)
    if not found:
        raise ConfigError(
            f"--share-gpu needs a GPU, but {gpus.fault or _NO_GPU}",
            f"Check nvidia-smi and {VISIBLE_DEVICES}, or leave --share-gpu out to run on the CPU.",
        )
    if each > found:
        raise ConfigError(
            f"--share-gpu cannot give {each} ranks of one node a GPU each: "
            f"this machine has {count(found, 'GPU')}",
            f"Only different nodes can share one. Use --nodes {nodes * each} with one rank each "
            "(--procs, or the launcher's own number), or leave --share-gpu out to run on the CPU.",
        )
    notice = f"each gets {each} of its {count(found, 'GPU')}, and NCCL joins them over sockets"
    if found < nodes * each:
        notice = (
            f"they take turns on its {count(found, 'GPU')} and NCCL joins them over sockets, "
            "so speeds mean nothing"
        )
    return GpuShares(_dealt(gpus, nodes, each), notice, as_hosts=True)


def _dealt(gpus: Gpus, nodes: int, each: int) -> list[tuple[str, ...]]:
    ids = itertools.cycle(gpus.ids)
    return [tuple(itertools.islice(ids, each)) for _ in range(nodes)]


def node_environments(
    inherited: Mapping[str, str],
    shares: GpuShares,
    places: Sequence[NodePlace],
    *,
    env: Mapping[str, str],
    job_id: str,
    token: str,
    procs: int | None,
    cores: int,
) -> list[dict[str, str]]:
    # Options travel as flags; a variable left here would undo a flag that restates a default.
    stale = {*batch.MULTI_NODE_VARIABLES, *(option.variable for option in OPTIONS)}
    base = {name: value for name, value in inherited.items() if name not in stale}
    nodes = len(shares.by_node)
    if nodes > 1 and (procs or len(shares.by_node[0])) <= 1:
        # Each node would take every core for its own; with more ranks the runtime sets this.
        base.setdefault("OMP_NUM_THREADS", str(max(cores // nodes, 1)))
    environments = []
    for node, (share, place) in enumerate(zip(shares.by_node, places, strict=True)):
        own = {
            **batch.batch_variables(Identity(nodes, node, MAIN_NODE, LOOPBACK, job_id, 1, token)),
            VISIBLE_DEVICES: ",".join(share),
            WAIT_FOR_READER: "1",
            DISK_IS_KEPT: "1",
        }
        if shares.as_hosts:  # and as on a fleet without EFA, the runtime then chooses sockets
            own |= {HOST_ID: f"{job_id}-{node}", EXPECTED_EFAS: "0"}
        of_the_job = {
            JOB_VARIABLE_PREFIX + name: value
            for name, value in {**env, **place.variables}.items()
            if name not in own
        }
        environments.append(base | own | of_the_job)
    return environments
