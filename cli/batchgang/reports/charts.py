"""The page's drawings, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from batchgang_runtime.model.check_summary import PairRate
from batchgang_runtime.model.phrases import gb_s, size

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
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
    step = _round_step(max(peak, 1e-6) / 5)
    steps = math.floor(peak / step) + 1

    def x(power: float) -> float:
        return round(_LEFT + (power - low) / (high - low) * (_RIGHT - _LEFT), 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - rate / (steps * step) * (_BOTTOM - _TOP), 1)

    def level(rate: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT} {y(rate)}H{_RIGHT}"/>'

    parts = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "message size", "middle")]
    parts.append(
        f'<g transform="rotate(-90)">{_text(-145, 14, "bus bandwidth, GB/s", "middle")}</g>'
    )
    for rate in (turn * step for turn in range(steps + 1)):
        parts += [level(rate, "grid"), _text(_LEFT - 8, y(rate) + 4, f"{rate:.4g}", "end")]
    for power in range(low, high + 1, math.ceil((high - low + 1) / _MOST_SIZE_LABELS)):
        parts.append(_text(x(power), _BOTTOM + 20, size(2**power), "middle"))
    for label, rate in marks.items():
        parts += [level(rate, "mark"), _text(_LEFT + 6, y(rate) - 5, f"{label}: {gb_s(rate)}")]
    for curve in curves:
        spots = [(x(math.log2(max(amount, 1))), y(rate)) for amount, rate in curve.points]
        line = " ".join(f"{across},{down}" for across, down in spots)
        kind = "curve earlier" if curve.is_earlier else "curve"
        parts.append(f'<polyline class="{kind}" stroke="{curve.colour}" points="{line}"/>')
        for (across, down), (amount, rate) in zip(spots, curve.points, strict=True):
            tip = _tip(f"{curve.label}, {size(amount)}: {gb_s(rate)}")
            fill = f'stroke="{curve.colour}" fill="{"none" if curve.is_earlier else curve.colour}"'
            parts.append(f'<circle cx="{across}" cy="{down}" r="3" {fill}>{tip}</circle>')
    for place, curve in enumerate(each for each in curves if not each.is_earlier):
        down = _TOP + 10 + 20 * place
        parts.append(f'<path class="curve" stroke="{curve.colour}" d="M{_RIGHT + 16} {down}h18"/>')
        parts.append(_text(_RIGHT + 40, down + 4, curve.label))
    return _svg(_WIDTH, _HEIGHT, "Bandwidth against message size", parts)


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
            parts.append(_text(start + cell / 2, margin - 8, str(a), "middle"))
            parts.append(_text(margin - 8, start + cell / 2 + 4, str(a), "end"))
        for column, b in enumerate(nodes):
            across, rate = margin + column * cell, best.get((a, b))
            box = f'x="{across}" y="{start}" width="{cell - 1}" height="{cell - 1}"'
            if rate is None:
                parts += [f'<rect {box} class="unmeasured"/>'] if a != b else []
                continue
            tip = _tip(f"nodes {a} and {b}: {gb_s(rate) if rate else 'hung or failed'}")
            parts.append(f'<rect {box} fill="{_heat(rate / top)}">{tip}</rect>')
            if cell >= 40:
                shown = _text(across + cell / 2, start + cell / 2 + 4, f"{rate:.3g}", "middle")
                parts.append(f'<g class="on-heat">{shown}</g>')
    side = margin + cell * len(nodes)
    return _svg(side, side, "Bandwidth between pairs of nodes", parts)


def _heat(share: float) -> str:
    """From deep orange at 0 to pale yellow at 1."""
    ends = zip((232, 96, 32), (255, 240, 190), strict=True)
    return "#" + "".join(f"{round(low + (high - low) * share):02x}" for low, high in ends)


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * each for each in (1, 2, 5, 10) if unit * each >= least)


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _tip(words: str) -> str:
    return f"<title>{escape(words)}</title>"


def _svg(width: int, height: int, label: str, parts: Sequence[str]) -> str:
    frame = f'width="{width}" viewBox="0 0 {width} {height}" role="img" aria-label="{label}"'
    return f"<svg {frame}>{''.join(parts)}</svg>"
