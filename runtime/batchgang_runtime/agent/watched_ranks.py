"""The ranks that a node's monitor watches: which processes each is, and how it is described."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.agent.probes import ProbedProcess
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.diagnosis.exits.evidence import is_echo
from batchgang_runtime.diagnosis.exits.tracebacks import error_line
from batchgang_runtime.model import stacks
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import HAS_TORCH, JOINING
from batchgang_runtime.system.processes.table import Process, with_descendants
from batchgang_runtime.system.processes.usage import is_suspended

MUTE_LOOKS = 3  # that a probe must leave unanswered before it counts as blocked


@dataclass(frozen=True)
class WatchedRank:
    command: Rank
    rank: int
    world_size: int
    probed: ProbedProcess | None
    is_worker: bool = False  # one of a launcher's, and so only a part of the command
    apart_from: tuple[ProbedProcess, ...] = ()

    @property
    def running(self) -> bool:
        return self.command.running and (not self.is_worker or self.answers)

    @property
    def answers(self) -> bool:
        return self.probed is not None and self.probed.alive

    def pids(self, table: Sequence[Process]) -> set[int]:
        """Empty if they cannot be told, as from another PID namespace."""
        root = self.command.pid
        whole = with_descendants(table, lambda each: root in (each.pid, each.group))

        def under(processes: Sequence[ProbedProcess]) -> set[int]:
            roots = {each.attached.pid for each in processes if each.alive}
            return {each.pid for each in with_descendants(whole, lambda each: each.pid in roots)}

        if self.is_worker and self.probed:
            return under([self.probed])
        pids = {each.pid for each in whole}
        if self.probed and self.answers and self.probed.attached.pid not in pids:
            return set()
        return pids - under(self.apart_from)

    @property
    def is_mute(self) -> bool:
        """Its Python runs no other thread: one holds the GIL, or only destructors are left."""
        return self.probed is not None and self.answers and self.probed.unanswered >= MUTE_LOOKS

    def may_spin(self, view: RankView) -> bool:
        """Whether its own use of the CPU is no sign of work."""
        if self.probed is None or self.probed.is_finalizing:
            return self.answers
        is_past_work = view.state == hangs.LEAVING and self.is_mute
        is_held = is_past_work or any(each.may_spin for each in view.waits)
        return is_held and not self.probed.sample.threads_may_work

    def view(self) -> RankView:
        probed, state = self.probed, self._state()
        view = RankView(self.rank, self.world_size, state)
        if probed is None:
            return view
        seen, error = probed.sample, shorten(error_line(probed.error), 300)
        view = replace(view, issued=seen.issued, error=error, left_group=seen.left_group)
        view = replace(view, echo=is_echo(probed.error.splitlines()))
        if state == hangs.HOLDS_GIL:
            frames = stacks.from_faulthandler(probed.dump)
            return replace(view, place=stacks.place_of(frames), stack=stacks.render(frames))
        if state not in (hangs.RUNNING, hangs.LEAVING, hangs.FAILED):
            return view
        view = replace(view, call=seen.call, place=seen.place, stack=seen.stack)
        if view.echo or not probed.error:
            view = replace(view, handling=seen.handling, unwinding=seen.unwinding)
        if state == hangs.LEAVING:
            view = self._leaving(view, probed)
        if (seen.rank, seen.world_size) != (self.rank, self.world_size):
            return view  # its process group is not the job's, so its numbers mean nothing to us
        waits = seen.waits
        if (probed.error and not view.echo) or (self.is_mute and not probed.error):
            waits = ()
        elif probed.error or state == hangs.FAILED:  # it may have died of waiting
            recorded = any(each.number is not None for each in probed.last_waits)
            waits = probed.last_waits if recorded else seen.waits or probed.last_waits
        return replace(view, waits=waits, reached=seen.reached)

    def _leaving(self, view: RankView, probed: ProbedProcess) -> RankView:
        holder, held_by = probed.sample.holder, probed.sample.held_by
        if probed.is_finalizing:
            holder, held_by = "", "a destructor"
            view = view if probed.error else replace(view, place="", stack="")
        elif self.is_mute:
            frames = stacks.from_faulthandler(probed.dump)
            place, view = stacks.place_of(frames), replace(view, stack=stacks.render(frames))
            holder, held_by = "", "a call that holds the GIL" + (f" at {place}" if place else "")
        view = replace(view, holder=holder, held_by=held_by)
        if not probed.error:
            error, line = self.command.last_words()
            return replace(view, printed_error=error, last_line=line)
        raised_s = time.monotonic() - probed.raised_at if self._is_the_rank(probed) else 0.0
        return replace(view, raised_s=raised_s)

    def _is_the_rank(self, probed: ProbedProcess) -> bool:
        """Behind a shell, a Python may be a helper that the rank can do without."""
        own, standing = probed.attached, probed.sample.standing
        if self.is_worker or own.pid == self.command.pid or standing >= JOINING:
            return True
        beside = (
            each for each in self.command.probes.attached() if each.gone_at > probed.raised_at
        )
        return standing >= HAS_TORCH and {each.attached.pid for each in beside} <= {
            own.pid,
            own.parent,
        }

    def _state(self) -> str:
        probed = self.probed
        if not self.running:
            clean = self.command.code == 0
            if self.is_worker and probed:
                clean = probed.left_at < math.inf and not probed.error
            return hangs.EXITED if clean else hangs.FAILED
        pid = probed.attached.pid if probed and probed.alive else self.command.pid
        if (not self.answers or (probed and probed.unanswered)) and is_suspended(pid):
            return hangs.SUSPENDED
        if probed is None or not probed.alive:
            return hangs.UNPROBED
        if probed.ended_at < math.inf:
            return hangs.LEAVING
        return hangs.HOLDS_GIL if self.is_mute else hangs.RUNNING


def watched_ranks(commands: Sequence[Rank], nodes: int) -> list[WatchedRank]:
    found = []
    for command in commands:
        workers = command.probes.workers() if command.per_node else []
        if not workers:
            trainer = None if command.per_node else command.probes.trainer()
            found.append(WatchedRank(command, command.number, nodes * len(commands), trainer))
            continue
        world_size = workers[0].sample.world_size
        found += [
            WatchedRank(command, each.sample.rank, world_size, each, True) for each in workers
        ]
        if sum(each.alive for each in workers) * nodes < world_size and command.running:
            # The work that others wait for may be going on where there is no probe.
            found.append(WatchedRank(command, command.number, 0, None, apart_from=tuple(workers)))
    return found
