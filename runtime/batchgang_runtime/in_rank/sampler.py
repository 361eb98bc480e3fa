"""Looks at a rank's main thread many times a second: does it wait for peers, or work, and where?"""

import contextlib
import functools
import os
import random
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from batchgang_runtime.in_rank import calls
from batchgang_runtime.in_rank.collectives import backends_in_use, operations_so_far
from batchgang_runtime.in_rank.frames import current_frames
from batchgang_runtime.in_rank.pace import Pace
from batchgang_runtime.in_rank.profiles import Glimpse, Profiler
from batchgang_runtime.in_rank.recorders import GLOO
from batchgang_runtime.model import stacks
from batchgang_runtime.protocol.probe import WORLD, Wait
from batchgang_runtime.protocol.samples import COLLECTIVE, STEP, RankUse

_INTERVAL_S = 0.05
_MOST_OF_A_CORE = 0.005  # where a look is dear, there are fewer
_LOADER = "torch/utils/data/"
_PIPELINES = ("/distributed/pipelining/", "/pipeline_parallel/", "deepspeed/runtime/pipe/")
_TRANSFERS = frozenset(("isend", "irecv", "batch_isend_irecv"))
_TORCHS_NAMES = frozenset(("dist", "distributed"))  # a pipe has a `recv` too
_PROOF_OF_TRANSFERS = 10


class Sampler:
    """Runs in the probe's thread. It keeps no frame and no process group between looks."""

    def __init__(self) -> None:
        self.steps = Pace()
        self._collectives = Pace()
        self._profiler = Profiler(COLLECTIVE)
        self._random = random.Random()  # the script's own sequence must stay as it is
        self._main_thread = self._main_task = 0
        self._backends: set[str] = set()  # none while the rank has no peers
        self._is_pipeline = False
        self._unrecorded_waits = 0
        self._issued: int | None = None
        self._looked_at = self._due_at = self._cost_s = self._cpu_s = 0.0
        self._seconds = self._waiting_s = 0.0

    def watch(self, thread: int, native_id: int) -> None:
        self._main_thread, self._main_task = thread, native_id

    def note_groups(self, *, has_peers: bool) -> None:
        if not self._backends:
            self._looked_at, self._cpu_s = time.monotonic(), time.thread_time()
        self._backends = backends_in_use() if has_peers else set()

    def look_if_due(self) -> float | None:
        """Returns the seconds until the next look, or None if there is nothing to look for."""
        if not self._backends:
            return None
        if (now := time.monotonic()) >= self._due_at:
            with contextlib.suppress(Exception):
                self._look(now)
            before_s, self._cpu_s = self._cpu_s, time.thread_time()
            self._cost_s += (self._cpu_s - before_s - self._cost_s) / 50
            # At a fixed interval, every look could meet the same part of a step.
            pause_s = max(_INTERVAL_S, self._cost_s / _MOST_OF_A_CORE)
            self._looked_at, self._due_at = now, now + pause_s * self._random.uniform(0.7, 1.3)
        return max(self._due_at - time.monotonic(), 0.0)

    def measure(self, rank: int) -> RankUse:
        unit, pace = (STEP, self.steps) if self._has_stepped else (COLLECTIVE, self._collectives)
        ends, per_s = pace.take(time.monotonic())
        if per_s and len(ends) > 1 and self._profiler.unit == unit:
            self._profiler.end_window(ends, 1 / per_s)
        waiting = round(self._waiting_s / self._seconds, 3) if self._seconds else None
        self._seconds = self._waiting_s = 0.0
        if per_s is None:
            return RankUse(rank, waiting=waiting)
        profile = self._profiler.profile(is_pipeline=self._is_pipeline)
        return RankUse(rank, unit, pace.count, float(f"{per_s:.4g}"), waiting, profile=profile)

    @property
    def _has_stepped(self) -> bool:
        return self.steps.count > 1

    def _look(self, now: float) -> None:
        stack = stacks.walk(current_frames().get(self._main_thread))
        is_waiting = self._is_waiting(stack, now)
        if is_waiting is None:
            return
        if self._has_stepped and self._profiler.unit != STEP:
            self._profiler = Profiler(STEP)
        kinds = {_kind_of(each.f_code.co_filename) for each in stack}
        self._is_pipeline |= not kinds.isdisjoint(_PIPELINES)
        seconds = now - self._looked_at
        self._seconds += seconds
        self._waiting_s += seconds * is_waiting
        line = "" if is_waiting else stacks.place_in(stack)
        self._profiler.add(Glimpse(now, seconds, is_waiting, _LOADER in kinds, line))

    def _is_waiting(self, stack: Sequence[FrameType], now: float) -> bool | None:
        """None if NCCL is at work unrecorded: its calls return at once, so no stack tells."""
        call, awaits_work = calls.distributed_call(stack), calls.is_in_work_wait(stack)
        if call:
            self._is_pipeline |= Wait(call.f_code.co_name, WORLD, ()).is_pairwise
        only_gloo = self._backends == {GLOO}
        may_be_held = not only_gloo or awaits_work or calls.is_where_torch_waits(stack)
        is_asleep = only_gloo and may_be_held and not call and not self._is_running()
        unfinished = None
        if not only_gloo or is_asleep or not self._has_stepped:
            unfinished = self._has_unfinished(now)
        if not only_gloo:
            self._is_pipeline |= any(map(_names_a_transfer, _own_names(stack)))
            return None if unfinished is None else bool(call) or unfinished
        if is_asleep and awaits_work:  # gloo records no isend and no irecv
            self._unrecorded_waits += -1 if unfinished else 1
            self._is_pipeline |= self._unrecorded_waits >= _PROOF_OF_TRANSFERS
        return bool(call) or (is_asleep and (awaits_work or unfinished is not False))

    def _has_unfinished(self, now: float) -> bool | None:
        if (counts := operations_so_far(self._backends)) is None:
            return None
        issued, is_behind = counts
        if self._issued is not None and issued > self._issued:
            self._collectives.note(now, issued - self._issued)
        self._issued = issued
        return is_behind

    def _is_running(self) -> bool:
        """DDP's backward pass computes and waits in the same frame."""
        with contextlib.suppress(OSError):
            fd = os.open(f"/proc/self/task/{self._main_task}/stat", os.O_RDONLY)
            try:
                return os.read(fd, 100).rpartition(b")")[2].startswith(b" R")
            finally:
                os.close(fd)
        return False


@functools.lru_cache(maxsize=1024)
def _kind_of(file: str) -> str:
    return next((each for each in (_LOADER, *_PIPELINES) if each in file), "")


def _own_names(stack: Sequence[FrameType]) -> Iterator[tuple[str, ...]]:
    """A look seldom meets a call of NCCL's, but the code around it names it."""
    return (each.f_code.co_names for each in stack if stacks.is_own(each.f_code.co_filename))


def _names_a_transfer(names: Sequence[str]) -> bool:
    receives = "recv" in names and not _TORCHS_NAMES.isdisjoint(names)
    return receives or not _TRANSFERS.isdisjoint(names)
