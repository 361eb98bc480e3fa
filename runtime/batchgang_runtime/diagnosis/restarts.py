"""Whether to start the ranks again. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis.events import Event, Fault, RankExit
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.verdict import Outcome, Verdict

_CURABLE = (Outcome.FAILED, Outcome.HUNG)
_SAME_POINT = 2  # collectives; ranks learn of a failure a little sooner or later
# Which rank is first, and the addresses and sizes in its error, differ from run to run.
_INCIDENTAL = re.compile(r" \((nodes?|ranks?) [^)]*\)|0x[0-9a-f]+|[\d.,-]*\d")


@dataclass(frozen=True)
class Run:
    """One start of the ranks that ended badly."""

    verdict: Verdict
    collectives: int  # the most that any rank began
    saved: bool  # it changed the checkpoint folder
    has_checkpoints: bool


def can_restart(verdict: Verdict, events: Sequence[Event]) -> bool:
    """Not if anything has happened to a node, even after the failure."""
    return verdict.outcome in _CURABLE and all(
        isinstance(each, RankExit) or (isinstance(each, Fault) and each.verdict.outcome in _CURABLE)
        for each in events
    )


def is_futile(before: Run, now: Run) -> bool:
    """The same failure twice, with no progress between."""
    if _likeness(before.verdict) != _likeness(now.verdict) or now.saved:
        return False
    further = now.collectives - before.collectives
    # A script that keeps its checkpoints elsewhere may have resumed, and so have had less to do.
    return further <= _SAME_POINT if now.has_checkpoints else abs(further) <= _SAME_POINT


def with_history(verdict: Verdict, restarts: int, futile: bool) -> Verdict:
    if not restarts:
        return verdict
    if verdict.outcome is Outcome.SUCCEEDED:
        return replace(verdict, summary=f"{verdict.summary}, after {count(restarts, 'restart')}")
    note = f"This came after {count(restarts, 'restart')}."
    if futile:
        note += " It failed the same way twice with no progress between, so no more were tried."
    return replace(verdict, advice=f"{verdict.advice}\n{note}".strip())


def _likeness(verdict: Verdict) -> tuple[int, str]:
    return verdict.exit_code, _INCIDENTAL.sub("", verdict.summary)
