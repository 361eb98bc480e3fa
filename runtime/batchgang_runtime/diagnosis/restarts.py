"""Whether to start the ranks again."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from batchgang_runtime.diagnosis import blame
from batchgang_runtime.diagnosis.events import Event, Fault, RankExit
from batchgang_runtime.diagnosis.hangs.survey import Stall
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict

_CURABLE = (Outcome.FAILED, Outcome.HUNG)
# The script has run to its end, or was never waited for. Another start would only repeat the work.
_INCURABLE = (Cause.STUCK_AT_EXIT, Cause.LEFT_IN_BACKGROUND)
_SAME_POINT = 2  # collectives; ranks learn of a failure a little sooner or later
# The addresses and sizes in a script's error differ from run to run.
_NUMBERS = re.compile(r"0x[0-9a-f]+|[\d.,-]*\d")


@dataclass(frozen=True)
class Failure:
    """One start of the ranks that ended badly."""

    signature: Hashable  # from `failure_signature`
    collectives: int  # the most that any rank began
    saved: bool  # it changed the checkpoint folder
    has_checkpoints: bool


def can_restart(verdict: Verdict, events: Sequence[Event]) -> bool:
    """Only the command's own trouble is restarted, and only if nothing has happened to a node."""
    return is_curable(verdict) and all(
        isinstance(each, RankExit) or (isinstance(each, Fault) and each.verdict.outcome in _CURABLE)
        for each in events
    )


def is_curable(verdict: Verdict) -> bool:
    # EFA's silence may pass, and if a card is bad, the restart's check says so.
    may_pass = verdict.outcome is Outcome.BAD_NODE and verdict.cause is Cause.PEER_LOST
    return (verdict.outcome in _CURABLE and verdict.cause not in _INCURABLE) or may_pass


def failure_signature(verdict: Verdict, events: Sequence[Event], stall: Stall | None) -> Hashable:
    """Equal for two failures of the same kind, whichever rank was the first."""
    detail: Hashable = None
    if verdict.cause in (Cause.HANG, Cause.IDLE, Cause.COLLECTIVE_TIMEOUT):
        detail = (stall.where_they_wait, stall.where_culprits_are) if stall else None
    elif verdict.cause is Cause.RANK_FAILED and (ended := blame.culprits_exit(verdict, events)):
        worker = ended.report.worker
        detail = _NUMBERS.sub("", ended.report.error), worker.code if worker else None
    return verdict.cause, verdict.exit_code, detail


def is_futile(before: Failure, now: Failure) -> bool:
    """Whether this is the same failure twice, with no progress between."""
    if before.signature != now.signature or now.saved:
        return False
    further = now.collectives - before.collectives
    # A script that keeps its checkpoints elsewhere may have resumed, and so have had less to do.
    return further <= _SAME_POINT if now.has_checkpoints else abs(further) <= _SAME_POINT
