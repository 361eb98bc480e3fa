"""Shortens a traceback's text. It always keeps the error and the user's own innermost line."""

import re
from collections.abc import Sequence

from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.stacks import Frame, users_frame

GAP = "  ..."
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_MESSAGE_LINES = 3  # after the error's own, that come before further frames
_LINE_CHARACTERS = 1000


def abridge(lines: Sequence[str], most: int) -> list[str]:
    """At most that many lines, gaps included. Other text keeps its first line and its end."""
    if len(lines) <= most:
        return list(lines)
    kept: set[int] = set()
    for index in _by_importance(lines):
        if len(_with_gaps(lines, kept | {index})) > most:
            break
        kept.add(index)
    return _with_gaps(lines, kept)


def abridge_text(text: str, characters: int) -> str:
    if len(text) <= characters:
        return text
    lines = [shorten(line, _LINE_CHARACTERS) for line in text.splitlines()]
    kept: set[int] = set()
    for index in dict.fromkeys(_by_importance(lines)):
        characters -= len(lines[index]) + len(GAP) + 2
        if characters < len(GAP):
            break
        kept.add(index)
    return "\n".join(_with_gaps(lines, kept))


def without_frames(text: str) -> str:
    """Leaves the messages. The source lines that a traceback quotes may say anything."""
    kept, in_frame = [], False
    for line in text.splitlines():
        in_frame = bool(_FRAME.match(line)) or (in_frame and line.startswith("    "))
        if not in_frame:
            kept.append(line)
    return "\n".join(kept)


def _by_importance(lines: Sequence[str]) -> list[int]:
    matches = {index: found for index, line in enumerate(lines) if (found := _FRAME.match(line))}
    frames = {index: Frame(found[1], int(found[2]), "") for index, found in matches.items()}
    backwards = list(range(len(lines)))[::-1]
    if not frames:
        return [0, *backwards]
    chosen = users_frame(list(frames.values()))
    own = max(index for index, frame in frames.items() if frame is chosen)
    after = range(max(frames), len(lines))
    error = next((index for index in after if not lines[index].startswith(" ")), after[-1])
    first = [0, error, own, own + 1, *range(error + 1, error + 1 + _MESSAGE_LINES)]
    nearest = sorted(backwards, key=lambda index: abs(index - error))
    return [index for index in [*first, backwards[0], *nearest] if index < len(lines)]


def _with_gaps(lines: Sequence[str], kept: set[int]) -> list[str]:
    shown, expected = [], 0
    for index in sorted(kept):
        shown += [GAP] * (index > expected) + [lines[index]]
        expected = index + 1
    return shown + [GAP] * (expected < len(lines))
