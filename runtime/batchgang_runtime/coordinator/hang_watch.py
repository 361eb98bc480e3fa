"""The main node's watch for hangs: it surveys the nodes when one reports a long wait."""

import asyncio
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult, examine
from batchgang_runtime.protocol.hangs import SAME_STACK, RankView, Survey, Views, notice_after_s
from batchgang_runtime.system.tasks import now

_SURVEY_S = 15.0
_LONGEST_PAUSE_S = 600.0


@dataclass
class _Answers:
    awaited: set[int]  # nodes
    by_node: dict[int, list[RankView]] = field(default_factory=dict)


class HangWatch:
    """One for each start of the ranks."""

    def __init__(self, gang: Gang) -> None:
        self.stall: Stall | None = None  # the wait that is going on
        self.has_hung = False
        self._gang = gang
        self._waiting: set[int] = set()  # the nodes that have a rank that has waited long
        self._numbers = itertools.count()
        self._open_surveys: dict[int, _Answers] = {}
        self._shown_with_stacks: set[Hashable] = set()

    def on_waiting(self, node: int, waiting: bool) -> None:
        (self._waiting.add if waiting else self._waiting.discard)(node)

    def on_views(self, node: int, message: Views) -> None:
        answers = self._open_surveys.get(message.survey)
        if answers is None:  # that survey has timed out, and has named this node as silent
            return
        views = answers.by_node.setdefault(node, [])
        for each in message.ranks:
            same = each.stack == SAME_STACK and views
            views.append(replace(each, stack=views[-1].stack) if same else each)
        if message.last:
            answers.awaited.discard(node)

    async def survey(self, *, save: bool = False) -> SurveyResult:
        """Asks every node where its ranks are. With `save`, they also write that to files."""
        gang, number = self._gang, next(self._numbers)
        answers = self._open_surveys[number] = _Answers(set(gang.roster.connected))
        gang.broadcast(Survey(number, save))
        try:
            await gang.until(
                lambda: answers.awaited.isdisjoint(gang.roster.connected), now() + _SURVEY_S
            )
        finally:
            del self._open_surveys[number]
        empty = {node for node in gang.layout.nodes if not answers.by_node.get(node)}
        return SurveyResult(answers.by_node, sorted(answers.awaited | empty))

    async def run(self) -> None:
        """Returns only if it has found the job hung. Cancel it at any other trouble."""
        gang, timeout_s = self._gang, self._gang.options.hang_timeout or math.inf
        notice_s = notice_after_s(gang.options.hang_timeout)
        least_s = min(notice_s / 6, 2.0)
        while True:
            await gang.until(lambda: bool(self._waiting), math.inf)
            survey = await self.survey()
            stall = examine(survey, gang.layout)
            if stall and stall.stalled_s >= timeout_s:
                break
            if stall:
                self._warn_of(stall, timeout_s)
            # Nothing can be decided before then, and a thousand nodes' answers are not free.
            left_s = timeout_s - stall.stalled_s if stall and not survey.silent else notice_s
            pause_s = min(max(left_s, least_s), _LONGEST_PAUSE_S)
            await gang.until(lambda: not self._waiting, now() + pause_s)
            if not self._waiting and self.stall:
                await asyncio.sleep(least_s)  # if they have only failed, that news is coming
                self.stall = None
                gang.console.say("the wait is over")
        self.stall, self.has_hung = stall, True
        gang.fail(verdicts.hung(stall.verdict, timeout_s))

    def _warn_of(self, stall: Stall, timeout_s: float) -> None:
        """Once for each wait, and with stacks only if its like has not been seen before."""
        before, self.stall = self.stall, stall
        if before and before.verdict.culprits == stall.verdict.culprits:
            return
        lines = [f"ranks have waited {stall.waited_s:.0f} s: {stall.verdict.summary}"]
        kind = stall.where_they_wait, stall.where_culprits_are, stall.verdict.culprits
        if kind not in self._shown_with_stacks:
            self._shown_with_stacks.add(kind)
            lines += [f"  {line}" for line in stall.brief_stacks.splitlines()]
            lines.append(
                "the job is left running, as --hang-timeout is 0"
                if timeout_s == math.inf
                else f"the job is stopped once no rank has made progress for {timeout_s:g} s"
            )
        self._gang.console.warn("\n".join(lines))
