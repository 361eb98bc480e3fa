"""For how long ranks have made no progress, from what their nodes saw."""

import math
from collections.abc import Sequence

from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView, Waiting


def has_ended(view: RankView) -> bool:
    return view.state in (hangs.EXITED, hangs.FAILED)


def stalled_s(view: RankView, *, may_be_large: bool = True) -> float:
    """A collective `may_be_large` if no rank is missing from it."""
    if has_ended(view):
        return view.unchanged_s
    still_s = math.inf if view.still_s is None else view.still_s
    if any(each.certain for each in view.waits):
        # It may spin and its other threads may print, but its main thread cannot get further.
        return min(view.unchanged_s, still_s, view.dry_s if may_be_large else math.inf)
    # Where a wait spins, `idle_s` leaves out the CPU, so work shows only in a moving stack.
    spins = any(each.may_spin for each in view.waits)
    return min(view.unchanged_s, view.idle_s, still_s if spins else math.inf)


def what_to_tell(views: Sequence[RankView], notice_s: float) -> Waiting:
    """What a node says of its ranks, so that the main node knows when to look at them all."""

    def waits(view: RankView) -> bool:
        if view.state == hangs.LEAVING:
            return max(view.raised_s, view.unchanged_s) >= notice_s
        is_held = bool(view.waits) and view.state != hangs.FAILED
        return is_held and stalled_s(view, may_be_large=False) >= notice_s

    is_idle = bool(views) and min(map(stalled_s, views)) >= notice_s
    return Waiting(any(map(waits, views)), is_idle)
