"""Puts a log's lines on the terminal."""

from dataclasses import asdict
from datetime import datetime
from enum import Enum

from batchgang.watch.jobs.record import Job
from batchgang.watch.logs.folding import Folded, RepeatedLines
from batchgang.watch.logs.lines import LogLine, split_tag
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model import tags
from batchgang_runtime.model.verdict import outcome_of_line

_MOST_VERDICT_LINES = 20


class Style(Enum):
    FOLDED = "folded"
    RAW = "raw"
    JSON = "json"
    # As `batchgang local` shows a job: no routine notices of children, verdicts kept for the end,
    # and batchgang's own lines on standard error.
    LIKE_LOCAL = "like local"


class LogPrinter:
    def __init__(
        self, terminal: Terminal, style: Style, job: Job, timestamps: bool = False
    ) -> None:
        self._terminal, self._style, self._timestamps = terminal, style, timestamps
        self._name_nodes = job.nodes > 1
        self._repeats = RepeatedLines(job.main_node)
        self.lines = 0
        self.verdicts: dict[int, list[str]] = {}  # what LIKE_LOCAL left out, by node

    def add(self, line: LogLine) -> None:
        self.lines += 1
        if self._style is Style.JSON:
            self._terminal.json({**asdict(line), "rank": line.rank}, indent=None)
        elif self._style is Style.RAW:
            self._print([Folded(line)])
        elif self._style is Style.FOLDED or not self._leave_out(line):
            self._print(self._repeats.add(line))

    def flush(self, until_ms: float = float("inf")) -> None:
        self._print(self._repeats.release(until_ms))
        self._terminal.flush()

    def _leave_out(self, line: LogLine) -> bool:
        kind, _, body = split_tag(line.text)
        if kind == "verdict":
            if outcome_of_line(body):  # a failed upload overturns an earlier verdict
                self.verdicts.pop(line.node, None)
            kept = self.verdicts.setdefault(line.node, [])
            if len(kept) < _MOST_VERDICT_LINES:
                kept.append(body)
            return True
        return kind == "batchgang node" and not body.startswith(tags.WARNING)

    def _print(self, ready: list[Folded]) -> None:
        for folded in ready:
            text = folded.text(self._name_nodes)
            kind = split_tag(folded.line.text)[0]
            is_ours = self._style is Style.LIKE_LOCAL and kind in ("batchgang", "batchgang node")
            if self._timestamps:
                time = datetime.fromtimestamp(folded.line.time_ms / 1000).astimezone()
                text = f"{time.isoformat(timespec='milliseconds')} {text}"
            (self._terminal.error if is_ours else self._terminal.out)(text)
