"""The nodes' answers to a survey, and what follows from them. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis.hangs import wording
from batchgang_runtime.diagnosis.hangs.waits import diagnose, in_one_world, stalled_s
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.phrases import numbered, shorten
from batchgang_runtime.model.verdict import EXIT_HUNG, Culprit, Outcome, Verdict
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
    verdict: Verdict  # if it lasts
    waited_s: float
    stalled_s: float
    brief_stacks: str
    stacks: str
    shapes_differ: bool
    all_blocked: bool


def examine(survey: SurveyResult, layout: Layout) -> Stall | None:
    views = in_one_world(survey.views)
    diagnosis = diagnose(views)
    if diagnosis is None:
        return None
    world_size = diagnosis.waiters[0].view.world_size
    layout = replace(layout, procs=max(world_size // layout.nodes, 1))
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
        wording.advice(diagnosis, views),
    )
    return Stall(
        verdict,
        max(each.view.unchanged_s for each in diagnosis.waiters),
        0.0 if survey.silent else stalled_s(survey.views, diagnosis),
        wording.grouped_stacks(views.values(), culprits, groups=6, frames=8),
        survey.stacks(culprits),
        diagnosis.shapes_differ,
        all(map(_is_blocked, survey.views)),
    )


def _is_blocked(view: RankView) -> bool:
    """In a call that lets no signal handler of Python's run."""
    in_backward = view.stack.endswith(BACKWARD)
    gone = view.state in (hangs.EXITED, hangs.FAILED)
    return gone or (any(each.certain for each in view.waits) and bool(view.call or in_backward))
