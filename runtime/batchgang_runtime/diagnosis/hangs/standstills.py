"""Every way in which a job stands still: ranks cannot exit, wait for each other, or do nothing."""

from collections.abc import Sequence

from batchgang_runtime.diagnosis.hangs import wording
from batchgang_runtime.diagnosis.hangs.progress import has_ended, stalled_s
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult, examine
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import EXIT_HUNG, Cause, Culprit, Outcome, Verdict
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import DESTROY

CAUSES = (Cause.HANG, Cause.IDLE, Cause.STUCK_AT_EXIT)


def find_standstill(survey: SurveyResult, layout: Layout, limit: str) -> Stall | None:
    """`limit` names the option that ends a wait. None if all ranks have ended, or none answered."""
    running = [each for each in survey.views if each.world_size and not has_ended(each)]
    if raised := [each for each in running if each.raised_s and not each.echo]:
        return _raised(survey, sorted(raised, key=lambda each: -each.raised_s))
    if running and _are_on_their_way_out(running, survey.views):
        return _stuck_at_exit(survey, running, limit)
    return examine(survey, layout, limit) or _idle(survey, running)


def _are_on_their_way_out(running: Sequence[RankView], views: Sequence[RankView]) -> bool:
    def is_leaving(view: RankView) -> bool:
        if view.waits:
            return all(each.op == DESTROY for each in view.waits)
        return view.state == hangs.LEAVING

    # A destructor can run before the script's last line, as when main() returns.
    one_is_done = any(each.state == hangs.EXITED or is_leaving(each) for each in views)
    return all(
        is_leaving(each) or (each.state == hangs.HOLDS_GIL and (one_is_done or each.left_group))
        for each in running
    )


def _raised(survey: SurveyResult, raised: Sequence[RankView]) -> Stall:
    first = raised[0]
    summary = wording.cannot_exit(raised, survey.node_of)
    advice = f"Rank {first.rank} did not exit by itself, held by {wording.held_by(first)}."
    culprits = _culprits(survey, [first])
    verdict = Verdict(Outcome.FAILED, 1, summary, culprits, "", advice, Cause.RANK_FAILED)
    return _stall(survey, verdict, raised, first.raised_s, stalled_s(first))


def _stuck_at_exit(survey: SurveyResult, stuck: Sequence[RankView], limit: str) -> Stall:
    stuck = sorted(stuck, key=lambda each: not each.printed_error)
    first, summary = stuck[0], wording.cannot_exit(stuck, survey.node_of)
    if any(each.state == hangs.EXITED for each in survey.views):
        summary += ", and every other rank has exited 0"
    if first.last_line and not first.printed_error:  # it may be that of sys.exit("no data")
        summary += f"; its last line on standard error: {first.last_line}"
    # After an error the script has not run to its end, so another start may help.
    cause = Cause.HANG if first.printed_error else Cause.STUCK_AT_EXIT
    verdict = _hung(survey, cause, summary, stuck, wording.exit_advice(stuck, limit))
    waited_s = min(each.unchanged_s for each in stuck)
    return _stall(survey, verdict, stuck, waited_s, survey.stalled_s())


def _idle(survey: SurveyResult, running: Sequence[RankView]) -> Stall | None:
    if all(map(has_ended, survey.views)):
        return None
    handlers = wording.cleaning_up(running)
    others_have_ended = any(map(has_ended, survey.views))
    culprits = handlers or (running if others_have_ended else [])
    summary, advice = wording.idleness(running, survey.node_of), wording.idle_advice(running)
    # An exception that is on its way up has doomed its rank, so this is no pause on purpose.
    cause = Cause.HANG if any(each.unwinding for each in handlers) else Cause.IDLE
    verdict = _hung(survey, cause, summary, culprits, advice)
    return _stall(survey, verdict, running, survey.stalled_s(), survey.stalled_s())


def _culprits(survey: SurveyResult, views: Sequence[RankView]) -> tuple[Culprit, ...]:
    return tuple(Culprit(survey.node_of(rank), rank) for rank in sorted(v.rank for v in views))


def _hung(
    survey: SurveyResult, cause: Cause, summary: str, culprits: Sequence[RankView], advice: str
) -> Verdict:
    first = [each.rank for each in culprits]
    stacks = wording.grouped_stacks(survey.views, first, groups=3, frames=3)
    named = _culprits(survey, culprits)
    return Verdict(Outcome.HUNG, EXIT_HUNG, summary, named, stacks, advice, cause)


def _stall(
    survey: SurveyResult, verdict: Verdict, who: Sequence[RankView], waited_s: float, still_s: float
) -> Stall:
    first = [each.rank for each in who]
    return Stall(
        verdict,
        verdict.advice,
        waited_s,
        still_s,
        wording.grouped_stacks(survey.views, first, groups=6, frames=8),
        survey.stacks(first),
        shapes_differ=False,
        all_blocked=False,
        where_they_wait=verdict.cause,
        where_culprits_are=frozenset((each.state, each.place, each.held_by) for each in who),
    )
