"""When ranks die of waiting, or of another's tensor, their last collectives show the culprit."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from batchgang_runtime.diagnosis import blame, verdicts
from batchgang_runtime.diagnosis.events import Event, RankExit
from batchgang_runtime.diagnosis.exits.known_errors import SHAPES
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult, examine
from batchgang_runtime.diagnosis.hangs.waits import Waiter
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.tracebacks import without_frames
from batchgang_runtime.model.verdict import Cause, Culprit, Outcome, Verdict
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView

_TIMEOUT = re.compile(r"[Tt]imed out|[Tt]imeout|failed to pass monitoredBarrier")


def timed_out(events: Sequence[Event]) -> bool:
    return blame.only_echoes(events) and any(
        _TIMEOUT.search(without_frames(each.report.evidence)) for each in _failures(events)
    )


def shapes_differed(events: Sequence[Event]) -> bool:
    own = [each for each in _failures(events) if not each.report.echo]
    only_exits = all(isinstance(each, RankExit) for each in events)
    return only_exits and bool(own) and all(each.report.known_error == SHAPES for each in own)


def after_timeout(verdict: Verdict, stalls: Sequence[Stall | None]) -> Verdict:
    """`stalls` are in order of trust: a rank that came just too late seems one more victim."""
    known = [each for each in stalls if each]
    found = next((each for each in known if each.verdict.culprits), None)
    if verdict.outcome is not Outcome.FAILED or not (found or (known and not verdict.culprits)):
        return verdict
    found = found or known[0]
    return replace(
        verdict,
        summary=f"torch's timeout fired: {found.verdict.summary}",
        culprits=found.verdict.culprits,
        advice=found.advice_after_timeout,
        cause=Cause.COLLECTIVE_TIMEOUT,
    )


def after_odd_shapes(
    verdict: Verdict, crash: RankExit, survey: SurveyResult, layout: Layout
) -> Verdict:
    """gloo aborts in a rank that is sent more than it expects, so that one had the least."""
    witnesses = _witnesses([each for each in survey.views if not _aborted(each)])
    if verdict.outcome is not Outcome.FAILED or not witnesses:
        return verdict
    if len(witnesses) == 1 and sum(map(_aborted, survey.views)) == 1:
        return _naming_both(verdict, witnesses[0], survey)
    least = min((each.wait for each in witnesses), key=lambda each: each.size)
    waits = {each.view.rank: (each.wait,) for each in witnesses}

    def at_the_crash(view: RankView) -> RankView:
        if _aborted(view):
            return replace(view, waits=(least,), place="", call="")
        return replace(view, waits=waits.get(view.rank, ()))

    completed = {node: list(map(at_the_crash, views)) for node, views in survey.by_node.items()}
    found = examine(replace(survey, by_node=completed), layout)
    if found is None or not found.shapes_differ:
        return verdict
    summary = f"{found.verdict.summary}; {verdicts.who_and_how(crash)}"
    culprits = found.verdict.culprits
    return replace(verdict, summary=summary, culprits=culprits, cause=Cause.SHAPES_DIFFER)


def _witnesses(views: Sequence[RankView]) -> list[Waiter]:
    """Those in the collective at fault. A crash can catch a slow rank in the one before it."""
    by_call: dict[tuple[int, str], list[Waiter]] = defaultdict(list)
    for view in views:
        for wait in view.waits:
            if wait.shape:
                by_call[wait.number or 0, wait.group].append(Waiter(view, wait))
    latest_first = [by_call[call] for call in sorted(by_call, reverse=True)]
    return max(latest_first, key=lambda each: len({w.wait.shape for w in each}), default=[])


def _naming_both(verdict: Verdict, peer: Waiter, survey: SurveyResult) -> Verdict:
    """One against one: nothing shows whose tensor is the odd one."""
    view, wait = peer
    node = next(node for node, views in survey.by_node.items() if view in views)
    at = f" at {view.place}" if view.place else ""
    summary = (
        f"{verdict.summary}; either it or rank {view.rank} (node {node}), which last called "
        f"{wait.op} on {wait.shape}{at}, has the odd tensor"
    )
    culprits = (*verdict.culprits, Culprit(node, view.rank))
    return replace(verdict, summary=summary, culprits=culprits, cause=Cause.SHAPES_DIFFER)


def _aborted(view: RankView) -> bool:
    """It died without an exception, so its last sample is out of date."""
    return view.state == hangs.FAILED and not view.error


def _failures(events: Sequence[Event]) -> list[RankExit]:
    return [each for each in events if isinstance(each, RankExit) and each.failed]
