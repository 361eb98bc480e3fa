"""Notices that the whole gang's pace has dropped and stays down."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median

from batchgang_runtime.diagnosis.use.evidence import Samples, evidence_by_node, starvation
from batchgang_runtime.model.phrases import short_duration
from batchgang_runtime.model.timeline import Straggler

_SLOW_WINDOWS = 12  # in a row: a minute at least
_LEAST_EARLY_WINDOWS, _MOST_EARLY_WINDOWS = 2, 120
_LEAST_LOSS = 0.25  # of the pace
_MORE_OF_THE_TIME = 0.1
_MOST_NODES_NAMED = 4


@dataclass(frozen=True)
class _Window:
    step_s: float  # the mean, as a loader's workers or a stall may hold up only some steps
    waiting: float
    loading: float


@dataclass(frozen=True)
class Slowdown:
    warning: str
    suspects: tuple[Straggler, ...]  # a few nodes whose hardware stands out


class SlowdownSearch:
    """One for each start of the ranks. A pause has no steps, and so adds no window."""

    def __init__(self) -> None:
        self._unit, self._number = "", 0
        self._early: list[_Window] = []
        self._latest: deque[_Window] = deque()

    def slowdown(self, samples: Samples) -> Slowdown | None:
        self._note(samples)
        if len(self._early) < _LEAST_EARLY_WINDOWS:
            return None
        before, now = _typical(self._early), _typical(self._latest)
        if min(each.step_s for each in self._latest) * (1 - _LEAST_LOSS) <= before.step_s:
            return None
        loss, of_nodes = 1 - before.step_s / now.step_s, evidence_by_node(samples)
        parts = [
            f"the gang's pace has dropped by {loss:.0%} and stays down: a {self._unit} takes "
            f"{short_duration(now.step_s)}, and took {short_duration(before.step_s)}",
            *_what_changed(before, now, samples),
        ]
        named = sorted(of_nodes)[:_MOST_NODES_NAMED]
        parts += (f"on node {node}, {', and '.join(of_nodes[node])}" for node in named)
        are_few = len(of_nodes) <= min(len(samples) / 2, _MOST_NODES_NAMED)
        suspects = (Straggler(n, None, round(loss, 3), "", tuple(of_nodes[n])) for n in named)
        return Slowdown("; ".join(parts), tuple(suspects) if are_few else ())

    def _note(self, samples: Samples) -> None:
        uses = [use for node in sorted(samples) for use in samples[node].ranks if use.profile]
        unit = uses[0].unit if uses else self._unit
        is_another_script = any(
            use.profile and use.profile.number < self._number / 2 for use in uses[:1]
        )
        if unit != self._unit or is_another_script:
            self._unit, self._number, self._early, self._latest = unit, 0, [], deque()
        profiles = [use.profile for use in uses if use.profile and use.unit == unit]
        profiles = [each for each in profiles if each.mean_step_s and each.waits]
        if not profiles or (number := max(each.number for each in profiles)) <= self._number:
            return
        self._number = number
        self._latest.append(
            _typical([_Window(p.mean_step_s, p.waits[-1], p.loading) for p in profiles])
        )
        if len(self._latest) > _SLOW_WINDOWS:
            oldest = self._latest.popleft()
            self._early += [oldest] * (len(self._early) < _MOST_EARLY_WINDOWS)


def _typical(windows: Collection[_Window]) -> _Window:
    return _Window(
        median(each.step_s for each in windows),
        median(each.waiting for each in windows),
        median(each.loading for each in windows),
    )


def _what_changed(before: _Window, now: _Window, samples: Samples) -> list[str]:
    shares = {
        "waiting for peers": (before.waiting, now.waiting),
        "the data loader": (before.loading, now.loading),
    }
    found = [
        f"{what} takes {after:.0%} of a rank's time, and took {earlier:.0%}"
        for what, (earlier, after) in shares.items()
        if after - earlier >= _MORE_OF_THE_TIME
    ]
    starved = [use.starved or 0.0 for sample in samples.values() for use in sample.ranks]
    return found + [f"a typical rank has {each}" for each in starvation(median(starved or [0.0]))]
