"""The nodes' answers to a survey, and what follows from them. No I/O."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis.hangs import wording
from batchgang_runtime.diagnosis.hangs.waits import diagnose, in_one_world, stalled_s
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.phrases import numbered, shorten
from batchgang_runtime.model.verdict import EXIT_HUNG, Cause, Culprit, Outcome, Verdict
from batchgang_runtime.protocol import hangs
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

    def stacks(self, first: Sequence[int] = ()) -> str:
        text = shorten(wording.grouped_stacks(self.views, first), _MOST_STACKS_CHARACTERS)
        return text + (f"\n{numbered('node', self.silent)}: no answer" if self.silent else "")


@dataclass(frozen=True)
class Stall:
    """Ranks wait for others. It is a hang if it lasts."""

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


def examine(survey: SurveyResult, layout: Layout) -> Stall | None:
    views = in_one_world(survey.views)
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

    culprits = diagnosis.culprits
    verdict = Verdict(
        Outcome.HUNG,
        EXIT_HUNG,
        wording.summary(diagnosis, views, node_of),
        tuple(Culprit(node_of(rank), rank) for rank in culprits),
        wording.grouped_stacks(views.values(), culprits, groups=3, frames=3),
        wording.advice(diagnosis, views, "--hang-timeout"),
        Cause.HANG,
    )
    waiter = diagnosis.waiters[0]
    return Stall(
        verdict,
        wording.advice(diagnosis, views, "the timeout of init_process_group"),
        max(each.view.unchanged_s for each in diagnosis.waiters),
        0.0 if survey.silent else stalled_s(survey.views, diagnosis),
        wording.grouped_stacks(views.values(), culprits, groups=6, frames=8),
        survey.stacks(culprits),
        diagnosis.shapes_differ,
        all(map(_is_blocked, survey.views)),
        (diagnosis.kind, waiter.wait.op, waiter.wait.group, waiter.view.place),
        frozenset((views[rank].state, views[rank].place) for rank in culprits if rank in views),
    )


def _is_blocked(view: RankView) -> bool:
    """Whether it is gone, or in a call during which Python runs no signal handler."""
    in_backward = view.stack.endswith(BACKWARD)
    gone = view.state in (hangs.EXITED, hangs.FAILED)
    return gone or (any(each.certain for each in view.waits) and bool(view.call or in_backward))
