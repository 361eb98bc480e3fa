"""Turns looks at a rank's main thread, and the times of its steps, into a profile. No I/O."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from batchgang_runtime.protocol.samples import STEP, WINDOWS, Profile

_MOST_PENDING = 6000  # five minutes of one step
_LEAST_STEPS = 7  # that say what is usual
_USUAL_SLACK = 1.2
_MOST_LINES = 8


class Glimpse(NamedTuple):
    at: float
    seconds: float  # that it stands for: while the main thread holds the GIL, there is no look
    is_waiting: bool
    is_loading: bool
    line: str


@dataclass
class _Window:
    step_s: float
    mean_step_s: float
    looks: int = 0
    seconds: float = 0.0
    waiting_s: float = 0.0
    usual_s: float = 0.0
    usual_waiting_s: float = 0.0
    loading_s: float = 0.0
    lines_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, glimpse: Glimpse, *, is_usual: bool) -> None:
        seconds = glimpse.seconds
        self.looks += 1
        self.seconds += seconds
        self.usual_s += seconds * is_usual
        if glimpse.is_waiting:
            self.waiting_s += seconds
            self.usual_waiting_s += seconds * is_usual
            return
        self.loading_s += seconds * glimpse.is_loading
        if is_usual or glimpse.is_loading:
            self.lines_s[glimpse.line] += seconds


class Profiler:
    """Keeps a bounded past of one rank, in one unit of pace. It lives in the probe's thread."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self._pending: deque[Glimpse] = deque(maxlen=_MOST_PENDING)
        self._windows: deque[_Window] = deque(maxlen=WINDOWS)
        self._number = 0
        self._earlier_s: list[float] = []

    def add(self, glimpse: Glimpse) -> None:
        self._pending.append(glimpse)

    def end_window(self, ends: Sequence[float], mean_s: float) -> None:
        """`ends` are the times of the steps since the last window, and of the one before them."""
        lengths_s = [after - before for before, after in pairwise(ends)]
        latest_s = (self._earlier_s + lengths_s)[-max(len(lengths_s), _LEAST_STEPS) :]
        self._earlier_s, ordered = latest_s[-_LEAST_STEPS:], sorted(latest_s)
        if self.unit == STEP:
            window = _Window(ordered[len(ordered) * 3 // 5], mean_s)
            usual_s = window.step_s * _USUAL_SLACK
        else:  # a step may have several collectives, and their times are only those of the looks
            window, usual_s = _Window(mean_s, mean_s), ordered[len(ordered) * 3 // 4] * 2
        while self._pending and self._pending[0].at < ends[-1]:
            glimpse = self._pending.popleft()
            if step := bisect_right(ends, glimpse.at):
                window.add(glimpse, is_usual=lengths_s[step - 1] <= usual_s)
        if window.seconds:
            self._windows.append(window)
            self._number += 1

    def profile(self, *, is_pipeline: bool) -> Profile | None:
        windows = self._windows
        if not (usual_s := sum(each.usual_s for each in windows)):
            return None
        seconds, lines_s = sum(each.seconds for each in windows), defaultdict[str, float](float)
        for window in windows:
            for line, spent_s in window.lines_s.items():
                lines_s[line] += spent_s
        largest = sorted(lines_s, key=lines_s.__getitem__, reverse=True)[:_MOST_LINES]
        return Profile(
            self._number,
            tuple(round(each.step_s, 6) for each in windows),
            tuple(round(each.waiting_s / each.seconds, 3) for each in windows),
            sum(each.looks for each in windows),
            round(sum(each.waiting_s for each in windows) / seconds, 3),
            round(sum(each.usual_waiting_s for each in windows) / usual_s, 3),
            round(sum(each.loading_s for each in windows) / seconds, 3),
            {line: round(lines_s[line] / seconds, 3) for line in largest},
            is_pipeline,
            round(windows[-1].mean_step_s, 6),
        )
