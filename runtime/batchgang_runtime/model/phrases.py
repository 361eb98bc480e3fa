"""Wording that notices and verdicts share."""

import signal
from collections.abc import Iterable

CUT = " ... "  # where a text was shortened
_MOST_SPANS = 12


def count(number: int, noun: str) -> str:
    """`1 node`, `2 processes`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}{'es' if noun.endswith('s') else 's'}"


def numbered(noun: str, indexes: Iterable[int]) -> str:
    """`node 3`, `nodes 1-4, 7`: short however many there are."""
    ordered = sorted(set(indexes))
    spans: list[list[int]] = []
    for index in ordered:
        if spans and index == spans[-1][-1] + 1:
            spans[-1].append(index)
        else:
            spans.append([index])
    text = ", ".join(
        f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span))
        for span in spans[:_MOST_SPANS]
    )
    if left_out := sum(map(len, spans[_MOST_SPANS:])):
        text += f" and {left_out} more"
    return f"{noun}{'' if len(ordered) == 1 else 's'} {text}"


def size(number_of_bytes: float) -> str:
    """`512 B`, `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number_of_bytes < 1024 or unit == "GiB":
            break
        number_of_bytes /= 1024
    return f"{round(number_of_bytes, 1):g} {unit}"


def duration(seconds: float) -> str:
    """`45 s`, `12 min`, `3 h 5 min`, `2 d 4 h`."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        large, small = (f"{days} d", f"{hours} h") if days else (f"{hours} h", f"{minutes} min")
        return large if small.startswith("0") else f"{large} {small}"
    return f"{minutes} min" if minutes else f"{seconds} s"


def short_duration(seconds: float) -> str:
    """`250 ms`, `1.5 s`."""
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def gb_s(rate: float) -> str:
    return f"{rate:.0f} GB/s" if rate >= 100 else f"{rate:.3g} GB/s"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(code: int) -> str:
    """`code` is minus the signal for a process that was killed."""
    if code < 0:
        return f"was killed by {signal_name(-code)}"
    if code - 128 in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        return f"exited with code {code} (how a shell reports {signal_name(code - 128)})"
    return f"exited with code {code}"


def shorten(text: str, limit: int) -> str:
    """Keeps both ends, where errors say the most."""
    if len(text) <= limit:
        return text
    half = (limit - len(CUT)) // 2
    return f"{text[:half]}{CUT}{text[-half:]}"
