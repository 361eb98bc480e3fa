"""A job's past in a fixed amount of room: the longer it runs, the coarser that gets."""

import operator
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from batchgang_runtime.diagnosis.use.evidence import Samples
from batchgang_runtime.diagnosis.use.overview import gang_use, least_waiting, mean
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.timeline import Mark, NodeTrack, Phase, Timeline
from batchgang_runtime.protocol.samples import STEP

_MOST_BUCKETS = 120
_MOST_TRACKS = 24
_MOST_MARKS, _MOST_PHASES = 200, 400

T = TypeVar("T")


class _Series:
    def __init__(self) -> None:
        self._sums, self._counts = (array("f", [0] * _MOST_BUCKETS) for _ in range(2))

    def add(self, bucket: int, value: float | None) -> None:
        if value is not None:
            self._sums[bucket] += value
            self._counts[bucket] += 1

    def halve(self) -> None:
        for cells in (self._sums, self._counts):
            cells[:] = array("f", map(operator.add, cells[::2], cells[1::2]))
            cells.extend([0] * (_MOST_BUCKETS - len(cells)))

    def means(self, buckets: int) -> list[float | None]:
        cells = zip(self._sums[:buckets], self._counts, strict=False)
        return [total / number if number else None for total, number in cells]


class History:
    """Times are seconds since the main node started."""

    def __init__(self, bucket_s: float) -> None:
        self.marks: list[Mark] = []
        self._phases: list[Phase] = []
        self._bucket_s, self._buckets, self._unit = bucket_s, 0, ""
        self._pace, self._gpu_busy = _Series(), _Series()
        self._at_work: dict[int, _Series] = defaultdict(_Series)  # by node
        self._busy: dict[int, _Series] = defaultdict(_Series)

    def enter(self, phase: str, at_s: float) -> None:
        if not self._phases or self._phases[-1].name != phase:
            _append(self._phases, Phase(phase, round(at_s, 1)), _MOST_PHASES)

    def mark(self, kind: str, text: str, at_s: float) -> None:
        line = shorten(text.partition("\n")[0], 400)
        _append(self.marks, Mark(kind, round(at_s, 1), line), _MOST_MARKS)

    def add(self, samples: Samples, at_s: float) -> None:
        while at_s >= self._bucket_s * _MOST_BUCKETS:
            self._bucket_s, self._buckets = 2 * self._bucket_s, (self._buckets + 1) // 2
            for each in (self._pace, self._gpu_busy, *self._at_work.values(), *self._busy.values()):
                each.halve()
        bucket, gang = int(at_s / self._bucket_s), gang_use(samples)
        self._buckets = bucket + 1
        if gang.unit and gang.unit != self._unit and self._unit != STEP:
            self._unit, self._pace = gang.unit, _Series()
        self._pace.add(bucket, gang.per_s if gang.unit == self._unit else None)
        self._gpu_busy.add(bucket, gang.gpu_busy)
        for node, sample in samples.items():
            waiting = least_waiting(sample)
            self._at_work[node].add(bucket, None if waiting is None else 1 - waiting)
            self._busy[node].add(bucket, mean(each.busy for each in sample.gpus))

    def timeline(
        self, seconds: float, nodes: int, trained_node_s: float, named: Collection[int]
    ) -> Timeline:
        """`named` are the nodes whose tracks must be kept."""
        buckets = self._buckets
        at_work = {node: each.means(buckets) for node, each in self._at_work.items()}
        busy = {node: each.means(buckets) for node, each in self._busy.items()}
        oddness = [_oddness(at_work), _oddness(busy)]
        ranked = sorted(at_work, key=lambda n: (n not in named, -max(o[n] for o in oddness), n))
        tracks = (
            NodeTrack(n, _percents(at_work[n]), _percents(busy[n]))
            for n in sorted(ranked[:_MOST_TRACKS])
        )
        pace = [each and float(f"{each:.4g}") for each in self._pace.means(buckets)]
        return Timeline(
            round(seconds, 1),
            nodes,
            round(trained_node_s, 1),
            tuple(self._phases),
            tuple(self.marks),
            self._bucket_s,
            self._unit,
            tuple(pace) if self._unit else (),
            _percents(self._gpu_busy.means(buckets)),
            tuple(each for each in tracks if each.at_work or each.gpu_busy),
        )


def _append(items: list[T], item: T, most: int) -> None:
    """When it is full, it keeps the first and the latest."""
    items.append(item)
    if len(items) > most:
        del items[most // 2]


def _percents(shares: Sequence[float | None]) -> tuple[int | None, ...]:
    if all(each is None for each in shares):
        return ()
    return tuple(None if each is None else max(round(100 * each), 0) for each in shares)


def _oddness(series: Mapping[int, Sequence[float | None]]) -> dict[int, float]:
    """How far each node's series lies from the mean of all."""
    usual = [mean(column) for column in zip(*series.values(), strict=True)]
    return {
        node: sum((a - b) ** 2 for a, b in zip(own, usual, strict=True) if a is not None and b)
        for node, own in series.items()
    }
