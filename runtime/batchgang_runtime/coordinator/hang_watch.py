"""The main node's watch for a job that stands still: it surveys the nodes when they say so."""

import asyncio
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.hangs.deadlines import Deadlines
from batchgang_runtime.diagnosis.hangs.standstills import find_standstill
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult
from batchgang_runtime.model.verdict import Cause
from batchgang_runtime.protocol.hangs import SAME_STACK, RankView, Survey, Views, Waiting
from batchgang_runtime.system.tasks import now

_SURVEY_S = 15.0


@dataclass
class _Answers:
    awaited: set[int]  # nodes
    by_node: dict[int, list[RankView]] = field(default_factory=dict)


class HangWatch:
    """Owns the surveys of one start of the ranks, and fails the gang if a stall lasts."""

    def __init__(self, gang: Gang) -> None:
        self.stall: Stall | None = None  # the wait that is going on
        self.has_hung = False
        self._gang = gang
        self._waiting: set[int] = set()  # the nodes that have a rank that has waited long
        self._idle: set[int] = set()
        self._deadlines = Deadlines(gang.options.hang_timeout, gang.options.idle_timeout or 0.0)
        self._has_warned = False
        self._numbers = itertools.count()
        self._open_surveys: dict[int, _Answers] = {}
        self._shown_with_stacks: set[Hashable] = set()

    def on_waiting(self, node: int, news: Waiting) -> None:
        (self._waiting.add if news.waiting else self._waiting.discard)(node)
        (self._idle.add if news.idle else self._idle.discard)(node)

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
        answers = self._open_surveys[number] = _Answers(set(gang.connected))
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
        """Returns only if it has stopped the job. Cancel it at any other trouble."""
        gang, deadlines = self._gang, self._deadlines
        least_s = min(deadlines.notice_s / 6, 2.0)
        while True:
            await gang.until(self._needs_a_look, math.inf)
            stall = self._stall_in(await self.survey())
            left_s = deadlines.left_s(stall) if stall else math.inf
            if stall and left_s <= 0:
                break
            if stall:
                self._warn_of(stall)
            # A thousand nodes' answers are not free, but one standstill can turn into another.
            pause_s = min(max(left_s, least_s), deadlines.notice_s)
            await gang.until(lambda: not self._needs_a_look(), now() + pause_s)
            if not self._needs_a_look() and self.stall:
                await asyncio.sleep(least_s)  # if they have only failed, that news is coming
                self.stall = None
                if self._has_warned:
                    self._has_warned = False
                    gang.console.say("the wait is over")
        self.stall, self.has_hung = stall, True
        gang.fail(deadlines.verdict(stall))

    def _needs_a_look(self) -> bool:
        return bool(self._waiting) or len(self._idle) == self._gang.layout.node_count

    def _stall_in(self, survey: SurveyResult) -> Stall | None:
        """Ranks that wait for nothing count as stalled only once they have been idle for long."""
        stall = find_standstill(survey, self._gang.layout, self._deadlines.wait_option)
        if stall and stall.verdict.cause is Cause.IDLE:
            return None if stall.stalled_s < self._deadlines.notice_s else stall
        return stall

    def _warn_of(self, stall: Stall) -> None:
        """Once for each wait, and with stacks only if its like has not been seen before."""
        before, self.stall, verdict = self.stall, stall, stall.verdict
        if before and (before.verdict.cause, before.verdict.culprits) == (
            verdict.cause,
            verdict.culprits,
        ):
            return
        kind = stall.where_they_wait, stall.where_culprits_are, verdict.culprits
        is_new = kind not in self._shown_with_stacks
        if verdict.cause is Cause.IDLE and not is_new:  # a script that sleeps between its rounds
            return
        how_long = "ranks have waited" if verdict.cause is Cause.HANG else "after"
        lines = [f"{how_long} {stall.waited_s:.0f} s: {verdict.summary}"]
        if is_new:
            self._shown_with_stacks.add(kind)
            lines += [f"  {line}" for line in stall.brief_stacks.splitlines()]
            lines.append(self._deadlines.outlook(stall))
        self._has_warned = True
        self._gang.console.warn("\n".join(lines))
