"""The tag that starts every line, and its colour on a terminal."""

import re

MAIN = "[batchgang] "
VERDICT = "[verdict] "
WARNING = "warning: "

_TAG = re.compile(
    rb"^(?:\[(?:rank|check|setup) (?P<rank>\d+)\]"
    rb"|\[batchgang[^\]\n]*\](?P<warning> warning:)?"
    rb"|\[verdict\](?: (?P<outcome>[A-Z][A-Z ]+):)?)",
    re.MULTILINE,
)
_RANK_COLOURS = (b"36", b"35", b"34", b"32")
_OWN_TAG = b"[batchgang"
_OWN = re.compile(rb"^(\[batchgang.*\n)", re.MULTILINE)
_ROUTINE = re.compile(rb"^(?:\[batchgang node \d+\] (?!warning: )|\[verdict\] ).*\n", re.MULTILINE)


def child_tag(node: int) -> str:
    return f"[batchgang node {node}] "


def setup_tag(node: int) -> str:
    return f"[setup {node}] "


def without_routine_lines(lines: bytes) -> bytes:
    """Drops children's notices and all verdicts, which repeat each other when nodes are merged."""
    return _ROUTINE.sub(b"", lines)


def split_off_own_lines(lines: bytes) -> list[tuple[bytes, bool]]:
    """Returns the lines in runs, each with whether it is batchgang's own and not a rank's."""
    parts = _OWN.split(lines) if _OWN_TAG in lines else [lines]
    return [(part, at % 2 == 1) for at, part in enumerate(parts)]


def coloured(lines: bytes) -> bytes:
    return _TAG.sub(lambda tag: b"\x1b[%bm%b\x1b[0m" % (_colour(tag), tag[0]), lines)


def _colour(tag: re.Match[bytes]) -> bytes:
    if tag["rank"]:
        return _RANK_COLOURS[int(tag["rank"][-2:]) % len(_RANK_COLOURS)]
    if tag["outcome"]:
        return b"1;32" if tag["outcome"] == b"SUCCEEDED" else b"1;31"
    return b"33" if tag["warning"] else b"2"
