"""The main node's watch over one start of the command, until every rank has ended."""

import math
import time
from dataclasses import replace

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.hang_watch import HangWatch
from batchgang_runtime.diagnosis import blame, last_collectives
from batchgang_runtime.diagnosis.events import RankExit
from batchgang_runtime.diagnosis.hangs.survey import SurveyResult, examine
from batchgang_runtime.model.verdict import Outcome, Verdict
from batchgang_runtime.protocol import control
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.network.ports import claim_port
from batchgang_runtime.system.tasks import in_background

_UNEVEN_END_S = 30.0


class Training:
    def __init__(self, gang: Gang, restart_count: int = 0) -> None:
        self.restart_count = restart_count
        self.running_ranks: set[int] = set()
        self._gang = gang
        self._hangs = HangWatch(gang, restart_count)
        self._last_picture = SurveyResult({}, ())

    @property
    def collectives(self) -> int:
        return max((each.issued for each in self._last_picture.views), default=0)

    @property
    def is_deadlocked(self) -> bool:
        """No rank can act on SIGTERM."""
        found = self._hangs.standing
        return self._has_hung() and found is not None and found.all_blocked

    @property
    def stacks(self) -> str:
        """For the report."""
        if self._has_hung() and self._hangs.standing:
            return self._hangs.standing.stacks
        return self._last_picture.stacks() if last_collectives.timed_out(self._gang.events) else ""

    async def run(self) -> None:
        """Returns when all ranks have ended, or when it is time to stop the rest."""
        gang, options = self._gang, self._gang.options
        self.running_ranks = set(range(gang.layout.world_size))
        with claim_port() as port:
            in_order = sorted(range(gang.own.nodes), key=gang.layout.node_rank)
            peers = tuple(map(gang.roster.address_of, in_order)) if gang.own.per_node else ()
            rules = options.hang_timeout, self.restart_count, options.restarts
            gang.roster.broadcast(control.Start(gang.roster.main_address, port, peers, *rules))
            watching = in_background(self._hangs.run())
            try:
                await self._until_the_end()
            finally:
                watching.cancel()
        while gang.troubled_at is not None and self.running_ranks:
            deadline = gang.troubled_at + blame.patience_s(gang.events)
            if time.monotonic() >= deadline:
                break
            await gang.next_change(deadline)
        await self._look_before_stopping()

    def on_message(self, node: int, message: Message) -> None:
        self._hangs.on_message(node, message)
        if isinstance(message, control.Exited):
            ranks = self._gang.layout.ranks(node)
            rank = ranks[message.local_rank % len(ranks)]
            if rank in self.running_ranks:
                self.running_ranks.remove(rank)
                self._gang.record(RankExit(time.monotonic(), node, rank, message))

    def verdict(self) -> Verdict:
        gang, survey = self._gang, self._last_picture
        verdict = blame.decide(gang.events, gang.layout)
        if last_collectives.shapes_differed(gang.events):
            return last_collectives.after_odd_shapes(verdict, survey, gang.layout)
        if last_collectives.timed_out(gang.events):
            stalls = [examine(survey, gang.layout), self._hangs.standing]
            verdict = last_collectives.after_timeout(verdict, stalls)
            if any(each.stack for each in survey.views):
                return replace(verdict, advice=f"{verdict.advice}\n{self._hangs.saved_in}")
        return verdict

    async def describe(self) -> str:
        if not self.running_ranks or self._gang.troubled:
            return "there are no stacks to show, as the ranks are not running"
        survey = await self._hangs.survey()
        return f"the ranks' stacks, innermost call last:\n{survey.stacks()}"

    async def _until_the_end(self) -> None:
        gang, running, world_size = self._gang, self.running_ranks, self._gang.layout.world_size
        await gang.unless_troubled(lambda: len(running) < world_size, math.inf)
        await gang.unless_troubled(lambda: not running, time.monotonic() + _UNEVEN_END_S)
        if running and not gang.troubled:
            gang.console.say(notices.uneven_end(running, world_size))
        await gang.unless_troubled(lambda: not running, math.inf)

    async def _look_before_stopping(self) -> None:
        gang, events = self._gang, self._gang.events
        save = self._has_hung() or last_collectives.timed_out(events)
        only_ranks = gang.troubled and all(isinstance(each, RankExit) for each in events)
        if (
            save
            or last_collectives.shapes_differed(events)
            or (only_ranks and gang.options.restarts)
        ):
            self._last_picture = await self._hangs.survey(save=save)

    def _has_hung(self) -> bool:
        return blame.decide(self._gang.events, self._gang.layout).outcome is Outcome.HUNG
