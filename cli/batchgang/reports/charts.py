"""The page's drawings of bandwidth, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from batchgang.reports import svg
from batchgang_runtime.model.check_summary import PairRate
from batchgang_runtime.model.phrases import gb_s, size

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 320, 64, 610, 20, 270
_MOST_SIZE_LABELS = 9
_MOST_MAP_NODES = 64


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    points: Sequence[tuple[int, float]]  # bytes and GB/s
    is_earlier: bool = False


def bandwidth_chart(curves: Sequence[Curve], marks: Mapping[str, float]) -> str:
    """`marks` are level lines, such as the line rate."""
    powers = [math.log2(max(amount, 1)) for curve in curves for amount, _ in curve.points]
    low, high = math.floor(min(powers) + 0.01), math.ceil(max(powers) - 0.01)
    low, high = (low - 1, high + 1) if low >= high else (low, high)
    peak = max([*(rate for curve in curves for _, rate in curve.points), *marks.values()])
    step = svg.round_step(max(peak, 1e-6) / 5)
    steps = math.floor(peak / step) + 1

    def x(power: float) -> float:
        return round(_LEFT + (power - low) / (high - low) * (_RIGHT - _LEFT), 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - rate / (steps * step) * (_BOTTOM - _TOP), 1)

    def level(rate: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT} {y(rate)}H{_RIGHT}"/>'

    parts = [svg.text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "message size", "middle")]
    parts.append(
        f'<g transform="rotate(-90)">{svg.text(-145, 14, "bus bandwidth, GB/s", "middle")}</g>'
    )
    for rate in (turn * step for turn in range(steps + 1)):
        parts += [level(rate, "grid"), svg.text(_LEFT - 8, y(rate) + 4, f"{rate:.4g}", "end")]
    for power in range(low, high + 1, math.ceil((high - low + 1) / _MOST_SIZE_LABELS)):
        parts.append(svg.text(x(power), _BOTTOM + 20, size(2**power), "middle"))
    for label, rate in marks.items():
        parts += [level(rate, "mark"), svg.text(_LEFT + 6, y(rate) - 5, f"{label}: {gb_s(rate)}")]
    for curve in curves:
        spots = [(x(math.log2(max(amount, 1))), y(rate)) for amount, rate in curve.points]
        line = " ".join(f"{across},{down}" for across, down in spots)
        kind = "curve earlier" if curve.is_earlier else "curve"
        parts.append(f'<polyline class="{kind}" stroke="{curve.colour}" points="{line}"/>')
        for (across, down), (amount, rate) in zip(spots, curve.points, strict=True):
            tip = svg.tip(f"{curve.label}, {size(amount)}: {gb_s(rate)}")
            fill = f'stroke="{curve.colour}" fill="{"none" if curve.is_earlier else curve.colour}"'
            parts.append(f'<circle cx="{across}" cy="{down}" r="3" {fill}>{tip}</circle>')
    for place, curve in enumerate(each for each in curves if not each.is_earlier):
        down = _TOP + 10 + 20 * place
        parts.append(f'<path class="curve" stroke="{curve.colour}" d="M{_RIGHT + 16} {down}h18"/>')
        parts.append(svg.text(_RIGHT + 40, down + 4, curve.label))
    return svg.drawing(_WIDTH, _HEIGHT, "Bandwidth against message size", parts)


def nodes_to_map(rates: Sequence[PairRate]) -> list[int]:
    """All of them; in a large gang, those of the slowest pairs."""
    slowest_first = sorted(rates, key=lambda each: each.gb_s)
    nodes = dict.fromkeys(node for each in slowest_first for node in (each.a, each.b))
    return sorted(list(nodes)[:_MOST_MAP_NODES])


def heat_map(rates: Sequence[PairRate], nodes: Sequence[int]) -> str:
    best: dict[tuple[int, int], float] = {}
    for each in rates:
        best[each.a, each.b] = best[each.b, each.a] = max(each.gb_s, best.get((each.a, each.b), 0))
    top = max(best.values()) or 1.0
    cell = max(min(56, 680 // len(nodes)), 10)
    margin, labelled = 40, math.ceil(26 / cell)
    parts = []
    for row, a in enumerate(nodes):
        start = margin + row * cell
        if row % labelled == 0:
            parts.append(svg.text(start + cell / 2, margin - 8, str(a), "middle"))
            parts.append(svg.text(margin - 8, start + cell / 2 + 4, str(a), "end"))
        for column, b in enumerate(nodes):
            across, rate = margin + column * cell, best.get((a, b))
            box = f'x="{across}" y="{start}" width="{cell - 1}" height="{cell - 1}"'
            if rate is None:
                parts += [f'<rect {box} class="unmeasured"/>'] if a != b else []
                continue
            tip = svg.tip(f"nodes {a} and {b}: {gb_s(rate) if rate else 'hung or failed'}")
            parts.append(f'<rect {box} fill="{svg.heat(rate / top)}">{tip}</rect>')
            if cell >= 40:
                shown = svg.text(across + cell / 2, start + cell / 2 + 4, f"{rate:.3g}", "middle")
                parts.append(f'<g class="on-heat">{shown}</g>')
    side = margin + cell * len(nodes)
    return svg.drawing(side, side, "Bandwidth between pairs of nodes", parts)
