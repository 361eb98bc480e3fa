"""Draws how a job ran: its phases, pace, GPU use and nodes over one axis of time."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from batchgang.reports import svg
from batchgang.watch.explain.startup import phase_label
from batchgang_runtime.model.phrases import duration
from batchgang_runtime.model.timeline import RECOVERY, TRAINING, NodeTrack, Timeline

_WIDTH, _LEFT, _RIGHT = 800, 64, 784
_BAR, _CHART, _ROW, _GAP = 22, 84, 14, 34
_CHARACTER = 6.6  # about its width
_BLUE, _RED, _GREEN, _PINK = svg.COLOURS[:4]
_PHASES = {TRAINING: "#8fd6c0", "checking": "#a9d8f3", "staging": "#e6bcd3", "stopping": "#f2c98a"}
_OTHER_PHASES = ("#c9d1d9", "#dde3e9")
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_MOST_TICKS = 8

Series = Sequence[float | None]


def clock(seconds: float) -> str:
    """`1:05` or `26:01:05`, since the main node started."""
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


def startup_bar(phases: Mapping[str, float]) -> str:
    """On a scale of its own, as it would be a sliver of a long job."""
    scale, left, parts = _WIDTH / max(sum(phases.values()), 1e-3), 0.0, []
    for index, (name, seconds) in enumerate(phases.items()):
        colour = _PHASES.get(name, _OTHER_PHASES[index % 2])
        label = f"{phase_label(name)}: {duration(seconds)}"
        parts += _block(left, 0, seconds * scale, colour, label)
        left += seconds * scale
    return svg.drawing(_WIDTH, _BAR, "The phases before training", parts)


def timeline_chart(timeline: Timeline) -> str:
    chart = _Chart(timeline)
    chart.add_phases()
    if timeline.pace:
        peak = max(each or 0 for each in timeline.pace) or 1.0
        top = svg.round_step(peak / 4) * math.ceil(peak / svg.round_step(peak / 4))
        chart.add_curve(f"Pace, in {timeline.unit}s a second", timeline.pace, top, _BLUE)
    if timeline.gpu_busy:
        chart.add_curve("GPU use, in percent", timeline.gpu_busy, 100, _GREEN)
    title = "Time at work, by node. The others wait for a dark one."
    chart.add_heat_map(title, lambda track: track.at_work, "at work", dark_is_high=True)
    title = "GPU use, by node. A dark one is idle."
    chart.add_heat_map(title, lambda track: track.gpu_busy, "GPU use", dark_is_high=False)
    return chart.finish()


class _Chart:
    """Its panels are added from the top down."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._seconds = max(timeline.seconds, 1e-3)
        self._parts: list[str] = []
        self._bottom = _BAR if timeline.marks else 0

    def add_phases(self) -> None:
        phases = self._timeline.phases
        ends_s = [*(each.at_s for each in phases[1:]), self._seconds]
        for index, (phase, end_s) in enumerate(zip(phases, ends_s, strict=False)):
            left, colour = self._x(phase.at_s), _PHASES.get(phase.name, _OTHER_PHASES[index % 2])
            label = f"{phase.name}: {duration(end_s - phase.at_s)}"
            self._parts += _block(left, self._bottom, self._x(end_s) - left, colour, label)
        self._bottom += _BAR

    def add_curve(self, title: str, series: Series, most: float, colour: str) -> None:
        top = self._add_title(title, _CHART)

        def y(value: float) -> float:
            return round(top + _CHART * (1 - min(value / most, 1)), 1)

        for value in (0, most / 2, most):
            self._parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_RIGHT}"/>')
            self._parts.append(svg.text(_LEFT - 8, y(value) + 4, f"{value:.4g}", "end"))
        for is_known, run in itertools.groupby(enumerate(series), lambda each: each[1] is not None):
            if is_known:  # a gap stays a gap
                levels = (
                    f"{a},{y(v or 0)} {b},{y(v or 0)}" for n, v in run for a, b in [self._span(n)]
                )
                self._parts.append(
                    f'<polyline class="curve" stroke="{colour}" points="{" ".join(levels)}"/>'
                )

    def add_heat_map(
        self, title: str, series_of: Callable[[NodeTrack], Series], what: str, *, dark_is_high: bool
    ) -> None:
        if not (tracks := [each for each in self._timeline.tracks if series_of(each)]):
            return
        top = self._add_title(title, _ROW * len(tracks))
        for row, track in enumerate(tracks):
            y = top + row * _ROW
            self._parts.append(svg.text(_LEFT - 8, y + _ROW - 3, f"node {track.node}", "end"))
            self._parts.append(_rectangle(_LEFT, y, _RIGHT - _LEFT, _ROW - 1, 'class="unmeasured"'))
            for bucket, percent in enumerate(series_of(track)):
                if percent is not None:
                    (left, right), share = self._span(bucket), min(max(percent / 100, 0), 1)
                    fill = f'fill="{svg.heat(1 - share**2 if dark_is_high else share)}"'
                    when = clock(bucket * self._timeline.bucket_s)
                    tip = f"node {track.node} at {when}: {what} {percent}%"
                    self._parts.append(_rectangle(left, y, right - left, _ROW - 1, fill, tip))

    def finish(self) -> str:
        tick_s = next((s for s in _TICKS_S if self._seconds / s <= _MOST_TICKS), None)
        tick_s = tick_s or math.ceil(self._seconds / _MOST_TICKS / _TICKS_S[-1]) * _TICKS_S[-1]
        for at_s in range(0, int(self._seconds) + 1, tick_s):
            self._parts.append(f'<path class="grid" d="M{self._x(at_s)} {self._bottom}v5"/>')
            self._parts.append(svg.text(self._x(at_s), self._bottom + 18, clock(at_s), "middle"))
        free_from = -math.inf
        for number, mark in enumerate(self._timeline.marks, start=1):
            x, colour = self._x(mark.at_s), _PINK if mark.kind == RECOVERY else _RED
            line = f'class="event" stroke="{colour}" d="M{x} {_BAR - 6}V{self._bottom}"'
            self._parts.append(f"<path {line}>{svg.tip(f'{number}. {mark.text}')}</path>")
            if x >= free_from:
                self._parts.append(svg.text(x, _BAR - 10, str(number), "middle"))
                free_from = x + _CHARACTER * (len(str(number)) + 1)
        return svg.drawing(_WIDTH, self._bottom + 24, "The job over time", self._parts)

    def _add_title(self, title: str, height: int) -> int:
        """Returns the top of its panel."""
        top = self._bottom + _GAP
        self._parts.append(svg.text(_LEFT, top - 9, title))
        self._bottom = top + height
        return top

    def _x(self, at_s: float) -> float:
        return round(_LEFT + min(at_s / self._seconds, 1) * (_RIGHT - _LEFT), 1)

    def _span(self, bucket: int) -> tuple[float, float]:
        bucket_s = self._timeline.bucket_s
        return self._x(bucket * bucket_s), self._x((bucket + 1) * bucket_s)


def _block(x: float, y: float, width: float, colour: str, label: str) -> list[str]:
    parts = [_rectangle(x, y, max(width, 0.5), _BAR, f'fill="{colour}"', label)]
    shown = next(
        (s for s in (label, label.partition(":")[0]) if len(s) * _CHARACTER + 6 < width), ""
    )
    if shown:
        parts.append(f'<g class="on-heat">{svg.text(round(x + 4, 1), y + 15, shown)}</g>')
    return parts


def _rectangle(x: float, y: float, width: float, height: float, paint: str, tip: str = "") -> str:
    box = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}"'
    return f"<rect {box} {paint}>{tip and svg.tip(tip)}</rect>"
