"""When ranks die of waiting, or of another's tensor, their last collectives show the culprit."""

import re
from collections.abc import Sequence
from dataclasses import replace

from batchgang_runtime.diagnosis import blame, verdicts
from batchgang_runtime.diagnosis.events import Event, RankExit
from batchgang_runtime.diagnosis.exits.known_errors import SHAPES
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult, examine
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView

_TIMEOUT = re.compile(r"[Tt]imed out|[Tt]imeout|failed to pass monitoredBarrier")


def timed_out(events: Sequence[Event]) -> bool:
    return blame.only_echoes(events) and any(
        _TIMEOUT.search(each.report.evidence) for each in _failures(events)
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
    heard = [each for each in survey.views if not _aborted(each)]
    waits = [wait for view in heard for wait in view.waits if wait.shape]
    if verdict.outcome is not Outcome.FAILED or not waits:
        return verdict
    least = min(waits, key=lambda each: (each.number, each.size))
    completed = {
        node: [
            replace(each, waits=(least,), place="", call="") if _aborted(each) else each
            for each in views
        ]
        for node, views in survey.by_node.items()
    }
    found = examine(replace(survey, by_node=completed), layout)
    if found is None or not found.shapes_differ:
        return verdict
    summary = f"{found.verdict.summary}; {verdicts.who_and_how(crash)}"
    culprits = found.verdict.culprits
    return replace(verdict, summary=summary, culprits=culprits, cause=Cause.SHAPES_DIFFER)


def _aborted(view: RankView) -> bool:
    """It died without an exception, so its last sample is out of date."""
    return view.state == hangs.FAILED and not view.error


def _failures(events: Sequence[Event]) -> list[RankExit]:
    return [each for each in events if isinstance(each, RankExit) and each.failed]
