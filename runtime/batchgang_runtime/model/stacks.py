"""Python stacks as short text. The agent uses this too, for what faulthandler writes."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_MOST_FRAMES = 60
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3[\d.t]*|(?=batchgang_runtime/))/?")
_PLUMBING = ("torch/", "batchgang_runtime/", "<frozen ")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def walk(innermost: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while innermost:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def as_frame(frame: FrameType, line: int | None = None) -> Frame:
    return Frame(frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name)


def from_faulthandler(lines: Sequence[str]) -> list[Frame]:
    """The main thread, which comes last."""
    frames: list[Frame] = []
    for line in lines:
        if line.startswith(("Thread ", "Current thread ")):
            frames = []
        elif found := re.fullmatch(r'  File "(.*)", line (\d+) in (.*)', line):
            frames.append(Frame(found[1], int(found[2]), found[3]))
    return frames[::-1]


def render(frames: Sequence[Frame]) -> str:
    lines = [f"{_short(each.file)[-200:]}:{each.line} in {each.function[:80]}" for each in frames]
    if len(lines) > _MOST_FRAMES:
        lines[10 : 10 - _MOST_FRAMES] = ["..."]
    return "\n".join(lines)


def place_of(frames: Sequence[Frame]) -> str:
    """Such as `train.py:41`."""
    frame = users_frame(frames)
    return f"{frame.file.rpartition(os.sep)[2][-100:]}:{frame.line}" if frame else ""


def place_in(stack: Sequence[FrameType]) -> str:
    """As `place_of`, and quick where there is code of the user's own."""
    own = next((each for each in reversed(stack) if is_own(each.f_code.co_filename)), None)
    return place_of([as_frame(each) for each in ([own] if own else stack)])


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost of the user's own code, or the nearest thing to it."""
    own = [each for each in frames if has_own_code([each])]
    best = own or [each for each in frames if not _short(each.file).startswith(_PLUMBING)]
    return (best or frames)[-1] if frames else None


def has_own_code(frames: Iterable[Frame]) -> bool:
    return any(is_own(each.file) for each in frames)


@functools.lru_cache(maxsize=1024)
def is_own(file: str) -> bool:
    return not _LIBRARY.match(file) and "<frozen " not in file


def _short(file: str) -> str:
    """Without the working folder, whose name differs from node to node."""
    with contextlib.suppress(OSError):
        if not _LIBRARY.match(file):
            return file.removeprefix(f"{Path.cwd()}{os.sep}")
    return _LIBRARY.sub("", file, count=1)
