"""Measures this node and its ranks every few seconds, for whoever has a use for that."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.agent.probes import ProbedProcess
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.agent.watched_ranks import watched_ranks
from batchgang_runtime.model.fleet import HOST_SYS_DIR
from batchgang_runtime.model.variables import SCRATCH_DIR
from batchgang_runtime.protocol import wire
from batchgang_runtime.protocol.samples import (
    WINDOWS,
    GpuUse,
    NodeSample,
    RankUse,
    sample_interval_s,
)
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system import node_use
from batchgang_runtime.system.blocking import run_in_turn
from batchgang_runtime.system.node_use import Counters

_ROOM_FOR_A_GENERATION = 16
_ANSWER_S, _POLL_S = 1.0, 0.1
_READ_S = 1.0

Past = Sequence[tuple[float, Counters]]


class NodeSampler:
    """One for each start of the ranks. Its reading is done in threads, as a disk may be stuck."""

    def __init__(
        self,
        commands: Sequence[Rank],
        nodes: int,
        environ: Mapping[str, str],
        gpus: Callable[[], tuple[GpuUse, ...]],
    ) -> None:
        self._commands, self._nodes, self._gpus = commands, nodes, gpus
        self._sys_folder = Path(environ.get(HOST_SYS_DIR) or "/sys")
        self._scratch = environ.get(SCRATCH_DIR) or "."
        self._past: deque[tuple[float, Counters]] = deque(maxlen=WINDOWS + 1)
        self._first_efa_faults: int | None = None
        self._reading_system, self._reading_disk = threading.Lock(), threading.Lock()

    async def run(self, send: Send) -> None:
        """Until it is cancelled."""
        interval_s = sample_interval_s(self._nodes)
        await asyncio.sleep(_READ_S)  # a job that ends at once pays nothing
        await self._read_system(())
        while True:
            await asyncio.sleep(interval_s - _POLL_S)
            if sample := fit_for_the_wire(await self._sample()):
                send(sample)

    async def _sample(self) -> NodeSample:
        watched = [each for each in watched_ranks(self._commands, self._nodes) if each.world_size]
        probed = {each.rank: each.probed for each in watched if each.probed and each.answers}
        uses = await _ask(probed)
        pids = {rank: each.attached.pid for rank, each in probed.items()}
        sample, starved = await self._read_system(tuple(pids.values()))
        ranks = (uses.get(each.rank) or RankUse(each.rank) for each in watched)
        with contextlib.suppress(OSError):
            read = partial(node_use.read_room, self._scratch)
            sample = replace(sample, scratch=await run_in_turn(self._reading_disk, read, _READ_S))
        return replace(
            sample,
            ranks=tuple(replace(r, starved=starved.get(pids.get(r.rank, 0))) for r in ranks),
            gpus=self._gpus(),
        )

    async def _read_system(self, pids: Sequence[int]) -> tuple[NodeSample, dict[int, float]]:
        def read() -> tuple[NodeSample, Counters]:
            memory, shared = node_use.read_memory(), node_use.read_room("/dev/shm")
            counters = node_use.read_counters(pids, self._sys_folder)
            return NodeSample(memory=memory, shared_memory=shared), counters

        try:
            sample, counters = await run_in_turn(self._reading_system, read, _READ_S)
        except OSError:
            return NodeSample(), {}
        self._past.append((time.monotonic(), counters))
        if counters.efa_faults is not None:
            if self._first_efa_faults is None:
                self._first_efa_faults = counters.efa_faults
            faults = max(counters.efa_faults - self._first_efa_faults, 0)
            sample = replace(sample, efa_faults=faults)
        return with_rates(sample, self._past), shares_of_late(self._past, lambda c: c.starved_s)


def with_rates(sample: NodeSample, past: Past) -> NodeSample:
    if len(past) < 2:
        return sample
    (then, before), (now, after) = past[-2], past[-1]
    if before.cpu_ticks and after.cpu_ticks and after.cpu_ticks[1] > before.cpu_ticks[1]:
        busy, ticks = (b - a for a, b in zip(before.cpu_ticks, after.cpu_ticks, strict=True))
        sample = replace(sample, cpu=_share(busy / ticks))
    if before.network_bytes and after.network_bytes:
        moved = [b - a for a, b in zip(before.network_bytes, after.network_bytes, strict=True)]
        if min(moved) >= 0:  # or an interface has gone
            sent, received = (round(each / (now - then)) for each in moved)
            sample = replace(sample, sent_bytes_s=sent, received_bytes_s=received)
    backlogs = shares_of_late(past, lambda each: each.backlog_s)
    return replace(sample, sending=max(backlogs.values(), default=None))


def shares_of_late(past: Past, of: Callable[[Counters], Mapping[int, float]]) -> dict[int, float]:
    """Returns each counter's share of the time that the ranks' profiles cover."""
    (now, latest), shares = past[-1], dict[int, float]()
    for then, earlier in list(past)[:-1]:
        for key in of(earlier).keys() & of(latest).keys() - shares.keys():
            shares[key] = _share((of(latest)[key] - of(earlier)[key]) / (now - then))
    return shares


def fit_for_the_wire(sample: NodeSample) -> NodeSample | None:
    """A message that the main node cannot read would cost this node its link."""
    bare = tuple(replace(each, profile=None) for each in sample.ranks)
    for each in (sample, replace(sample, ranks=bare)):
        with contextlib.suppress(wire.ProtocolError):
            if len(frame := wire.encode(each)) < wire.MAX_MESSAGE_BYTES - _ROOM_FOR_A_GENERATION:
                wire.parse(frame[wire.HEADER_BYTES :])
                return each
    return None


def _share(value: float) -> float:
    return round(min(max(value, 0.0), 1.0), 3)


async def _ask(probed: Mapping[int, ProbedProcess]) -> dict[int, RankUse]:
    for each in probed.values():
        each.measure()
    for _ in range(round(_ANSWER_S / _POLL_S)):
        await asyncio.sleep(_POLL_S)
        if all(each.use for each in probed.values()):
            break
    uses = {rank: each.take_use() for rank, each in probed.items()}
    return {rank: replace(use, rank=rank) for rank, use in uses.items() if use}
