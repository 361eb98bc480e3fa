"""Finds a loss that a rank prints as NaN, and goes on printing so."""

import re
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis.exits.tracebacks import plain_lines
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.training import NanLoss

_WORTH_A_WARNING = 3  # mixed precision skips a step now and then
_MOST_NUMBERS_SINCE = 3  # lines in which only other losses came, such as a closing summary
_MOST_NAMES = 32
_LOSS = re.compile(
    r"(?P<name>(?:\b(?:train|training|val|valid|validation|eval|test|best) )?"
    r"[\w/.-]{0,30}loss[\w/.-]{0,30}(?: ?\([a-z ]{1,20}\))?)"
    r"(?P<prose> is| (?:at|on|for|in|after) [a-z]{1,10} \d{1,12}(?: is)?)?"
    r"""['"]? {0,20}[:=|]?\s{0,20}['"]?(?:[\w.]{1,20}\()?\[?"""
    r"(?P<value>[-+]?(?:nan(?![\w/-]| count)|\.?\d))"
)
_NO_LOSS = re.compile(r"best|\bmin|_min\b|scal|weight|coef|nan")
# Hugging Face's Trainer logs a loss of NaN as 0.
_HIDDEN = re.compile(r"'loss': '?0(\.0)?'?, 'grad_norm': '?nan")


@dataclass(frozen=True)
class _Streak:
    first_line: str
    times: int = 0
    numbers_since: int = 0


class LossWatch:
    """One for each rank's output. Both methods return only what has not been told yet."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._streaks: dict[str, _Streak] = {}  # by the loss's name
        self._told = NanLoss(rank, 0)

    def read(self, lines: bytes) -> NanLoss | None:
        lowered = lines.lower()
        if b"loss" not in lowered or not (self._streaks or b"nan" in lowered):
            return None
        for line in plain_lines(lines):
            self._read_line(line)
        news = self._longest(_WORTH_A_WARNING)
        return self._tell(news) if bool(news.times) != bool(self._told.times) else None

    def at_the_end(self) -> NanLoss | None:
        news = self._longest(1)
        return self._tell(news) if news != self._told else None

    def _read_line(self, line: str) -> None:
        text = _HIDDEN.sub("loss nan", line.lower())
        if "loss" not in text:
            return
        found = [each for each in _LOSS.finditer(text) if not _NO_LOSS.search(each["name"])]
        is_nan = {each["name"]: each["value"].endswith("nan") for each in found}
        # A sentence may only say what would happen, so it counts once it has come twice.
        is_prose = any(each["prose"] == " is" for each in found)
        for name, streak in list(self._streaks.items()):
            if is_nan and not any(is_nan.values()):
                self._streaks[name] = replace(streak, numbers_since=streak.numbers_since + 1)
            if is_nan.get(name) is False or self._streaks[name].numbers_since > _MOST_NUMBERS_SINCE:
                del self._streaks[name]
        for name in filter(is_nan.get, is_nan):
            if name in self._streaks or len(self._streaks) < _MOST_NAMES:
                streak = self._streaks.get(name) or _Streak(shorten(line.strip(), 200))
                self._streaks[name] = _Streak(streak.first_line, streak.times + 1, int(is_prose))

    def _longest(self, least: int) -> NanLoss:
        # A single NaN counts only as the last word: it may be a note of a skipped batch.
        lasting = (s for s in self._streaks.values() if s.times > 1 or not s.numbers_since)
        streak = max(lasting, key=lambda each: each.times, default=_Streak(""))
        is_enough = streak.times >= least
        return (
            NanLoss(self._rank, streak.times, streak.first_line)
            if is_enough
            else NanLoss(self._rank, 0)
        )

    def _tell(self, news: NanLoss) -> NanLoss:
        self._told = news
        return news
