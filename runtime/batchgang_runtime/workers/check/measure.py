"""Timed collectives. Every rank makes the same calls, and a time is always the slowest rank's."""

import itertools
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from batchgang_runtime.model.bench import ELEMENT_BYTES, bus_bandwidth, whole_elements
from batchgang_runtime.model.phrases import size as in_words
from batchgang_runtime.protocol.check import Figures, Row, Sweep, SweepNote
from batchgang_runtime.workers.check.collectives import BUFFERS, Operation, Team, prepare
from batchgang_runtime.workers.check.device import Device

NO_TIMEOUT = timedelta(days=1)  # the main node holds the deadline
_MIB = 1024 * 1024
_LARGEST_BYTES = {"gloo": 16 * _MIB, "nccl": 1024 * _MIB}
_LONG_ENOUGH_S = 0.1  # a shorter operation measures latency, or a traffic shaper's burst
_GLANCE_S = 0.03  # enough to tell a slow pair from a good one
_AGREEING = 1.03  # three times this close need no fourth
_MOST_SAMPLES = 7
_PROGRESS_S = 1.0
_QUEUED_S = 5.0  # a GPU's queue shows no progress while it drains


class WrongSumsError(Exception):
    pass


class Meter:
    def __init__(self, device: Device, procs: int, progress: Callable[[], None]) -> None:
        self._device = device
        self._procs = procs
        self._progress = progress
        self._nodes = dist.get_world_size() // procs
        self._everyone = Team(None, list(range(dist.get_world_size())), device)
        self._fitting_bytes = int(-self._largest(-device.free_bytes())) // (BUFFERS + 1)

    def gang(self) -> Figures:
        size, seconds = self._best_all_reduce(self._everyone, _LONG_ENOUGH_S)
        busbw = bus_bandwidth("all_reduce", size, seconds, len(self._everyone.members))
        if self._nodes == 1 or self._procs == 1:
            return Figures(size, busbw, busbw if self._nodes > 1 else 0.0)
        on_rails = self._best_all_reduce(self._rail(), _LONG_ENOUGH_S)
        return Figures(size, busbw, self._network(*on_rails))

    def pair(self, each_way: bool) -> Figures:
        """A second look, `each_way`, is a longer one."""
        rail = self._rail()
        size, seconds = self._best_all_reduce(rail, _LONG_ENOUGH_S if each_way else _GLANCE_S)
        rate = self._network(size, seconds)
        ways = [self._one_way(rail, size, sender) for sender in (0, 1)] if each_way else []
        return Figures(size, rate, rate, *ways)

    def sweep(self, plan: Sweep, on_rails: bool) -> Iterator[Row | SweepNote]:
        team = self._rail() if on_rails else self._everyone
        ranks, teams = len(team.members), self._procs if on_rails else 1
        sizes = [size for size in plan.sizes if size <= self._fitting_bytes]
        if sizes != list(plan.sizes):
            yield SweepNote(f"sizes over {in_words(self._fitting_bytes)} do not fit in memory")
        for collective in plan.collectives:
            if reason := self._why_unsupported(collective, team):
                yield SweepNote(f"{collective} is left out: {reason}")
                continue
            counts = (whole_elements(collective, size // ELEMENT_BYTES, ranks) for size in sizes)
            for elements in dict.fromkeys(filter(None, counts)):
                seconds, wrong = self._mean_time(collective, team, elements, plan)
                size = elements * ELEMENT_BYTES
                algbw = teams * size / seconds / 1e9
                busbw = teams * bus_bandwidth(collective, size, seconds, ranks)
                yield Row(plan.scope, collective, size, seconds * 1e6, algbw, busbw, wrong)

    def _rail(self) -> Team:
        """The ranks with this one's local rank. All such groups at once cross only the network.

        The whole gang reduces inside each node first, so its figure can be nearly twice the wire's.
        """
        if self._procs == 1:
            return self._everyone
        rails = [self._everyone.members[local :: self._procs] for local in range(self._procs)]
        groups = [dist.new_group(rail, timeout=NO_TIMEOUT) for rail in rails]
        own = dist.get_rank() % self._procs
        return Team(groups[own], rails[own], self._device)

    def _network(self, size: int, seconds: float) -> float:
        return self._procs * bus_bandwidth("all_reduce", size, seconds, self._nodes)

    def _best_all_reduce(self, team: Team, long_enough_s: float) -> tuple[int, float]:
        """The first size that takes long enough, or the largest, and its best time.

        The best, because whatever disturbs a measurement makes it slower.
        """
        largest = min(_LARGEST_BYTES[self._device.backend], self._fitting_bytes)
        turns = itertools.count()
        # A ring cuts the message into a piece for each rank, and small pieces measure latency.
        size = min(_MIB << max(len(team.members).bit_length() - 3, 0), max(largest // 4, _MIB))
        times: list[float] = []
        self._verified_all_reduce(team, size, next(turns))  # the first one also connects
        while True:
            times.append(self._verified_all_reduce(team, size, next(turns)))
            times.sort()
            if times[0] < long_enough_s and size * 2 <= largest:
                far_too_short = times[0] < long_enough_s / 2 and size * 4 <= largest
                size, times = size * (4 if far_too_short else 2), []
            elif len(times) >= _MOST_SAMPLES or (times[2:] and times[2] < times[0] * _AGREEING):
                return size, times[0]

    def _verified_all_reduce(self, team: Team, size: int, turn: int) -> float:
        operation = prepare("all_reduce", team, size // ELEMENT_BYTES, turn)
        seconds = self._time(operation.run)
        if wrong := operation.count_wrong():
            total = operation.result.numel()
            raise WrongSumsError(f"{wrong} of {total} sums were wrong in an all_reduce")
        return seconds

    def _one_way(self, rail: Team, size: int, sender: int) -> float:
        data = torch.zeros(size // ELEMENT_BYTES, device=self._device.name)
        move = dist.send if rail.place == sender else dist.recv
        peer = rail.members[1 - rail.place]
        seconds = min(self._time(lambda: move(data, peer, rail.group)) for _ in range(2))
        return self._procs * size / seconds / 1e9

    def _why_unsupported(self, collective: str, team: Team) -> str | None:
        try:
            prepare(collective, team, len(team.members), 0).run()
        except (RuntimeError, NotImplementedError) as error:
            if "support" not in str(error) and "implement" not in str(error):
                raise
            return str(error).splitlines()[0][:200]
        return None

    def _mean_time(
        self, collective: str, team: Team, elements: int, plan: Sweep
    ) -> tuple[float, int]:
        """Also the number of wrong elements on all ranks, from runs before and after."""

        def checked_run(turn: int) -> tuple[float, int]:
            checked = prepare(collective, team, elements, turn)
            return self._time(checked.run), checked.count_wrong()

        once_s, wrong = checked_run(0)
        most_queued = max(int(_QUEUED_S / once_s), 1)
        seconds = self._time_runs(prepare(collective, team, elements, 1), plan, most_queued)
        return seconds, int(self._reduce(wrong + checked_run(2)[1], dist.ReduceOp.SUM))

    def _time_runs(self, operation: Operation, plan: Sweep, most_queued: int) -> float:
        def repeat(times: int) -> None:
            shown_at = time.monotonic()
            for done in range(1, times + 1):
                operation.run()
                if done % most_queued == 0:
                    self._device.synchronize()
                if time.monotonic() - shown_at > _PROGRESS_S:
                    shown_at = time.monotonic()
                    self._progress()

        repeat(plan.warm_ups)
        self._device.synchronize()
        return self._time(lambda: repeat(plan.iterations)) / plan.iterations

    def _time(self, work: Callable[[], object]) -> float:
        self._largest(0.0)  # start together, with nothing queued on the GPU
        started = time.perf_counter()
        work()
        self._device.synchronize()
        seconds = self._largest(time.perf_counter() - started)
        self._progress()
        return max(seconds, 1e-9)

    def _largest(self, value: float) -> float:
        return self._reduce(value, dist.ReduceOp.MAX)

    def _reduce(self, value: float, how: object) -> float:
        tensor = torch.tensor([value], dtype=torch.float64, device=self._device.name)
        dist.all_reduce(tensor, op=how)
        return float(tensor.item())
