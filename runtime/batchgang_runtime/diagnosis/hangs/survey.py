"""The nodes' answers to a survey, and what follows from them. No I/O."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from batchgang_runtime.diagnosis.hangs import wording
from batchgang_runtime.diagnosis.hangs.progress import has_ended, stalled_s
from batchgang_runtime.diagnosis.hangs.waits import Kind, diagnose, in_one_world
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.phrases import numbered, shorten
from batchgang_runtime.model.verdict import EXIT_HUNG, Cause, Culprit, Outcome, Verdict
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import BACKWARD

_MOST_STACKS_CHARACTERS = 200_000


@dataclass(frozen=True)
class SurveyResult:
    """The answers to one survey."""

    by_node: dict[int, list[RankView]]
    silent: Sequence[int]  # nodes

    @property
    def views(self) -> list[RankView]:
        return [view for views in self.by_node.values() for view in views]

    def node_of(self, rank: int) -> int:
        """For a rank that was seen."""
        return self._nodes[rank]

    @cached_property
    def _nodes(self) -> dict[int, int]:
        return {v.rank: node for node, seen in self.by_node.items() for v in seen if v.world_size}

    def stalled_s(self, *, may_be_large: bool = True) -> float:
        """For how long the whole job has made no progress. Half a picture proves nothing."""
        times_s = [stalled_s(each, may_be_large=may_be_large) for each in self.views]
        return 0.0 if self.silent else min(times_s, default=0.0)

    def stacks(self, first: Sequence[int] = ()) -> str:
        text = shorten(wording.grouped_stacks(self.views, first), _MOST_STACKS_CHARACTERS)
        return text + (f"\n{numbered('node', self.silent)}: no answer" if self.silent else "")


@dataclass(frozen=True)
class Stall:
    """The job stands still, and is stopped if that lasts."""

    verdict: Verdict  # if it lasts
    advice_after_timeout: str  # in place of the verdict's, if torch's own timeout ends it
    waited_s: float  # the longest that a rank has waited
    stalled_s: float  # since any rank made progress
    brief_stacks: str
    stacks: str
    shapes_differ: bool
    all_blocked: bool  # no rank can act on SIGTERM
    # These stay the same when the same stall comes again, at any step and from any rank.
    where_they_wait: Hashable
    where_culprits_are: Hashable
    torch_timeout_s: float = 0.0  # of the operation that they wait in, where that is known


def examine(survey: SurveyResult, layout: Layout, limit: str = "--hang-timeout") -> Stall | None:
    """None if no rank waits for another. `limit` names the option that ends the wait."""
    views = in_one_world(map(_without_what_it_works_beside, survey.views))
    diagnosis = diagnose(views)
    if diagnosis is None:
        return None
    world_size = diagnosis.waiters[0].view.world_size
    layout = replace(layout, procs=max(world_size // layout.node_count, 1))
    nodes = {
        view.rank: node
        for node, seen in survey.by_node.items()
        for view in seen
        if view.world_size == world_size
    }

    def node_of(rank: int) -> int:
        return nodes.get(rank, layout.node_of(rank))

    handlers = [each.rank for each in wording.cleaning_up(views.values())]
    culprits = diagnosis.suspects or handlers
    if diagnosis.kind is Kind.DEADLOCK or diagnosis.is_tie:
        culprits = [rank for rank in culprits if rank in handlers] or culprits
    verdict = Verdict(
        Outcome.HUNG,
        EXIT_HUNG,
        wording.summary(diagnosis, culprits, views, node_of),
        tuple(Culprit(node_of(rank), rank) for rank in culprits),
        wording.grouped_stacks(views.values(), culprits, groups=3, frames=3),
        wording.advice(diagnosis, culprits, views, limit),
        Cause.HANG,
    )
    waiter = diagnosis.waiters[0]
    return Stall(
        verdict,
        wording.advice(diagnosis, culprits, views, "the timeout of init_process_group"),
        max(each.view.unchanged_s for each in diagnosis.waiters),
        survey.stalled_s(may_be_large=diagnosis.kind in (Kind.AHEAD, Kind.ALL_ARRIVED)),
        wording.grouped_stacks(views.values(), culprits, groups=6, frames=8),
        survey.stacks(culprits),
        diagnosis.shapes_differ,
        all(map(_is_blocked, survey.views)),
        (diagnosis.kind, waiter.wait.op, waiter.wait.group, waiter.view.place),
        frozenset((views[rank].state, views[rank].place) for rank in culprits if rank in views),
        waiter.wait.timeout_s,
    )


def _without_what_it_works_beside(view: RankView) -> RankView:
    is_beside = view.busy and not any(each.certain or each.number is None for each in view.waits)
    return replace(view, waits=()) if is_beside and view.waits else view


def _is_blocked(view: RankView) -> bool:
    """Whether it is gone, or in a call during which Python runs no signal handler."""
    in_backward = view.stack.endswith(BACKWARD)
    is_held = any(each.certain for each in view.waits) and bool(view.call or in_backward)
    return has_ended(view) or is_held
