"""A line of a job's log, and what its tag says."""

import re
from dataclasses import dataclass

_TAG = re.compile(r"\[(?:(rank|check|setup|batchgang node) (\d{1,9})|batchgang|verdict)\](?: |$)")


@dataclass(frozen=True, slots=True)
class LogLine:
    time_ms: int  # since 1970
    attempt: int
    node: int
    text: str  # as the node printed it, with its tag

    @property
    def rank(self) -> int | None:
        kind, number, _ = split_tag(self.text)
        return number if kind == "rank" else None


def split_tag(text: str) -> tuple[str, int | None, str]:
    """`[rank 3] hi` gives `rank`, 3 and `hi`. The first is empty for a line without a tag."""
    tag = _TAG.match(text)
    if not tag:
        return "", None, text
    if tag[1]:
        return tag[1], int(tag[2]), text[tag.end() :]
    return tag[0].strip("[] "), None, text[tag.end() :]
