"""The main node's watch for hangs: it surveys the nodes when one reports a long wait."""

import asyncio
import contextlib
import math
import re
import time
from dataclasses import replace

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult, examine
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView, Survey, Views, Waiting
from batchgang_runtime.protocol.wire import Message

_SURVEY_S = 15.0
_LONGEST_PAUSE_S = 600.0


class HangWatch:
    """One for each start of the ranks."""

    def __init__(self, gang: Gang, restart_count: int) -> None:
        self.standing: Stall | None = None  # of the wait that is going on
        self._gang = gang
        self._folder = hangs.folder_name(restart_count)
        self._waiting: set[int] = set()
        self._news = asyncio.Event()
        self._numbers = iter(range(restart_count << 32, 1 << 53))
        self._open: dict[int, tuple[dict[int, list[RankView]], set[int], asyncio.Event]] = {}
        self._told: set[str] = set()

    @property
    def saved_in(self) -> str:
        return f"Stacks and flight recorders are in {self._folder}/ of each node's output folder."

    def on_message(self, node: int, message: Message) -> None:
        if isinstance(message, Waiting):
            (self._waiting.add if message.waiting else self._waiting.discard)(node)
            self._news.set()
        elif isinstance(message, Views) and message.survey in self._open:
            by_node, silent, complete = self._open[message.survey]
            views = by_node.setdefault(node, [])
            for each in message.ranks:
                same = each.stack == hangs.SAME_STACK and views
                views.append(replace(each, stack=views[-1].stack) if same else each)
            if message.last:
                silent.discard(node)
            if not silent:
                complete.set()

    async def survey(self, *, save: bool = False) -> SurveyResult:
        number, complete = next(self._numbers), asyncio.Event()
        by_node: dict[int, list[RankView]] = {}
        silent = set(self._gang.roster.connected)
        self._open[number] = by_node, silent, complete
        self._gang.roster.broadcast(Survey(number, save))
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(complete.wait(), _SURVEY_S)
        finally:
            del self._open[number]
        lost = {node for node in self._gang.roster.members if not by_node.get(node)}
        return SurveyResult(by_node, sorted(silent | lost))

    async def run(self) -> None:
        """Returns only if it has found the job hung. Cancel it at any other trouble."""
        gang, timeout_s = self._gang, self._gang.options.hang_timeout or math.inf
        while True:
            await self._until_waiting(True, None)
            survey = await self.survey()
            stall = examine(survey, gang.layout)
            if stall and stall.stalled_s >= timeout_s:
                break
            if stall:
                self._tell(stall, timeout_s)
            # Nothing can be decided before then, and a thousand nodes' answers are not free.
            notice_s = hangs.notice_after_s(gang.options.hang_timeout)
            left_s = timeout_s - stall.stalled_s if stall and not survey.silent else notice_s
            least_s = min(notice_s / 6, 2.0)
            await self._until_waiting(False, min(max(left_s, least_s), _LONGEST_PAUSE_S))
            if not self._waiting and self.standing:
                await asyncio.sleep(least_s)  # if they have only failed, that news is coming
                self.standing = None
                gang.console.say("the wait is over")
        self.standing, verdict = stall, stall.verdict
        advice = f"Nothing made progress for {timeout_s:g} s. {verdict.advice}\n{self.saved_in}"
        gang.fail(replace(verdict, advice=advice))

    async def _until_waiting(self, wanted: bool, timeout_s: float | None) -> None:
        deadline = time.monotonic() + (timeout_s or math.inf)
        while bool(self._waiting) != wanted and time.monotonic() < deadline:
            self._news.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), timeout_s and deadline - time.monotonic())

    def _tell(self, stall: Stall, timeout_s: float) -> None:
        """Once for each wait, and with stacks only if its like has not been seen before."""
        before, self.standing = self.standing, stall
        if before and before.verdict.culprits == stall.verdict.culprits:
            return
        lines = [f"ranks have waited {stall.waited_s:.0f} s: {stall.verdict.summary}"]
        if (likeness := re.sub(r"#\d+", "", stall.verdict.summary)) not in self._told:
            self._told.add(likeness)
            lines += [f"  {line}" for line in stall.brief_stacks.splitlines()]
            lines.append(
                "the job is left running, as --hang-timeout is 0"
                if timeout_s == math.inf
                else f"the job is stopped once no rank has made progress for {timeout_s:g} s"
            )
        self._gang.console.warn("\n".join(lines))
