"""Folds what many ranks or nodes say alike into one line with a count.

Only warnings and batchgang's own lines fold: tracebacks that differ in part would be torn apart.
"""

import re
from collections import Counter, deque
from dataclasses import dataclass, field

from batchgang.watch.logs.lines import LogLine, split_tag
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.variables import RUNS

_WINDOW_MS = 5000
_MOST_LINES, _MOST_CHARACTERS = 20_000, 8_000_000  # held back at once

_WARNING = re.compile(r"warning|\bwarn\b|\bW\d{4} \d\d:", re.IGNORECASE)
_PYTHONS_WARNING = re.compile(r":\d+: \w*Warning: ")  # its source line follows, indented
_INCIDENTAL = re.compile(  # what differs between ranks in the same warning
    r"^\[rank\d+\]:"  # torch's own tag
    r"|\d\d:\d\d:\d\d(?:[.,]\d+)?(?: +\d+(?= ))?"  # a time, and glog's process id
    r"|(?<!\S)[\w.-]+:\d+:\d+ \[\d+\]"  # NCCL's host, process, thread and GPU
    rf"|(?<!\S)/\S*/{RUNS}/[^/\s]+"  # the node's workspace
)

Source = tuple[str, int]  # a tag's word and number
Key = tuple[str, str]


@dataclass(slots=True)
class Folded:
    line: LogLine  # the first
    key: Key | None = None
    numbers: list[int] = field(default_factory=list)  # of the ranks or nodes that said it

    def text(self, name_nodes: bool) -> str:
        kind, _, body = split_tag(self.line.text)
        if kind == "verdict" and self.numbers:
            return f"{self.line.text} ({numbered('node', self.numbers)})"
        if len(self.numbers) < 2:
            return f"[node {self.line.node}] {body}" if name_nodes and not kind else self.line.text
        return f"[{numbered(kind or 'node', self.numbers)}] {body} (x{len(self.numbers)})"


@dataclass
class _Repeats:
    """A rank's second saying of a thing folds with the others' second."""

    folds: list[Folded] = field(default_factory=list)
    times_said: Counter[int] = field(default_factory=Counter)


class RepeatedLines:
    """Lines come out in the order in which they went in. Those behind a warning wait with it."""

    def __init__(self, main_node: int = 0) -> None:
        self._main_node = main_node
        self._held: deque[Folded] = deque()
        self._characters = 0
        self._open: dict[Key, _Repeats] = {}
        self._last_warning: dict[Source, str] = {}

    def add(self, line: LogLine) -> list[Folded]:
        ready = self.release(line.time_ms)
        kind, number, body = split_tag(line.text)
        source = (kind, line.node if number is None else number)
        key = self._key(source, body)
        if key is None:
            self._hold(Folded(line))
        else:
            repeats = self._open.setdefault(key, _Repeats())
            nth = repeats.times_said[source[1]]
            repeats.times_said[source[1]] += 1
            if nth == len(repeats.folds):
                repeats.folds.append(self._hold(Folded(line, key)))
            repeats.folds[nth].numbers.append(source[1])
        return ready + self.release(line.time_ms)

    def release(self, now_ms: float = float("inf")) -> list[Folded]:
        """The lines that nothing from `now_ms` on can fold into."""
        ready = []
        while self._held:
            first = self._held[0]
            is_full = len(self._held) > _MOST_LINES or self._characters > _MOST_CHARACTERS
            repeats = self._open.get(first.key) if first.key else None
            if first.key and repeats and repeats.folds[0] is first:
                if not is_full and now_ms - first.line.time_ms <= _WINDOW_MS:
                    break
                del self._open[first.key]
            self._characters -= len(first.line.text)
            ready.append(self._held.popleft())
        return ready

    def _hold(self, folded: Folded) -> Folded:
        self._held.append(folded)
        self._characters += len(folded.line.text)
        return folded

    def _key(self, source: Source, body: str) -> Key | None:
        kind = source[0]
        warning_before = self._last_warning.pop(source, None)
        if source == ("verdict", self._main_node):  # it says more than the children's
            return None
        if kind in ("batchgang node", "verdict"):
            return kind, body
        if warning_before is not None and body.startswith("  "):
            return kind, f"{warning_before}\n{body}"
        if kind == "batchgang" or not _WARNING.search(body):
            return None
        essence = _INCIDENTAL.sub("", body)
        if _PYTHONS_WARNING.search(body):
            self._last_warning[source] = essence
        return kind, essence
