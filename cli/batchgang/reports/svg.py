"""The pieces that the page's drawings share. Words stay text."""

import math
from collections.abc import Sequence
from html import escape

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def heat(share: float) -> str:
    """From deep orange at 0 to pale yellow at 1."""
    ends = zip((232, 96, 32), (255, 240, 190), strict=True)
    return "#" + "".join(f"{round(low + (high - low) * share):02x}" for low, high in ends)


def round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * each for each in (1, 2, 5, 10) if unit * each >= least)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def tip(words: str) -> str:
    return f"<title>{escape(words)}</title>"


def drawing(width: int, height: int, label: str, parts: Sequence[str]) -> str:
    frame = f'width="{width}" viewBox="0 0 {width} {height}" role="img" aria-label="{label}"'
    return f"<svg {frame}>{''.join(parts)}</svg>"
