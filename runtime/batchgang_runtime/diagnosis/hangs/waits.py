"""Who waits for whom, and whether the job has hung: pure functions of what the nodes saw."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import Wait, unpack

_PAIRWISE = ("send", "recv", "batch_isend_irecv", "coalesced")


class Waiter(NamedTuple):
    view: RankView
    wait: Wait


class Kind(Enum):
    """Causes come first: waiting spreads from one group to those that share ranks with it."""

    MISMATCH = auto()  # the culprits called something else in the collective's place
    ABSENT = auto()  # they have not come to it
    AHEAD = auto()  # they have gone past it
    ALL_ARRIVED = auto()  # nobody is missing, and still it does not finish
    CROSSED = auto()  # they wait in another group, for those who wait for them


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    waiters: Sequence[Waiter]  # the victims, all in one operation
    culprits: Sequence[int] = ()
    rivals: Sequence[Waiter] = ()  # the culprits' own operation, if they are in one

    @property
    def shapes_differ(self) -> bool:
        mismatch = self.kind is Kind.MISMATCH
        return mismatch and self.rivals[0].wait.op == self.waiters[0].wait.op


def in_one_world(views: Iterable[RankView]) -> dict[int, RankView]:
    """By rank. Empty if those who wait do not belong to one numbering of ranks."""
    views = list(views)
    sizes = {each.world_size for each in views if each.waits}
    peers = [each for each in views if each.world_size in sizes]
    by_rank = {each.rank: each for each in peers}
    return by_rank if len(sizes) == 1 and len(by_rank) == len(peers) else {}


def diagnose(views: Mapping[int, RankView]) -> Diagnosis | None:
    """None if no rank waits."""
    groups: dict[Hashable, list[Waiter]] = defaultdict(list)
    for rank in sorted(views):
        for wait in views[rank].waits:
            groups[wait.group, wait.members].append(Waiter(views[rank], wait))
    found = [_diagnose_group(waiters, views) for waiters in groups.values()]
    return min(found, key=lambda each: (each.kind.value, -len(each.waiters)), default=None)


def stalled_s(views: Sequence[RankView], diagnosis: Diagnosis) -> float:
    """For how long the whole job has made no progress."""
    may_be_large = diagnosis.kind in (Kind.AHEAD, Kind.ALL_ARRIVED)

    def of(view: RankView) -> float:
        if view.state in (hangs.EXITED, hangs.FAILED):
            return view.unchanged_s
        if not any(each.certain for each in view.waits):
            return min(view.unchanged_s, view.idle_s)
        # It may spin, as under NCCL. But a collective that all have joined may just be large.
        return min(view.unchanged_s, view.dry_s if may_be_large else math.inf)

    return min(map(of, views))


def _diagnose_group(waiters: Sequence[Waiter], views: Mapping[int, RankView]) -> Diagnosis:
    numbers = [each.wait.number for each in waiters if each.wait.number is not None]
    number = min(numbers, default=None)
    here = [each for each in waiters if each.wait.number in (number, None)]
    camps = _camps(here)
    victims, wait = camps[0], camps[0][0].wait
    pairwise = any(each.wait.op.startswith(_PAIRWISE) for each in here)

    present = {each.view.rank for each in here}
    others = [rank for rank in unpack(wait.members) if rank not in present]
    past = [rank for rank in others if rank in views and _has_reached(views[rank], wait, number)]
    missing = sorted(set(others) - set(past))
    absent = [rank for rank in missing if rank not in views or not views[rank].waits]

    if len(camps) > 1 and not (pairwise and missing):
        rivals = [each for camp in camps[1:] for each in camp]
        return Diagnosis(Kind.MISMATCH, victims, _ranks(rivals), camps[1])
    if absent:
        return Diagnosis(Kind.ABSENT, victims, absent)
    if missing:
        elsewhere = [Waiter(views[rank], views[rank].waits[0]) for rank in missing]
        return Diagnosis(Kind.CROSSED, victims, missing, _camps(elsewhere)[0])
    if past and len(past) <= len(here):  # else it is the few left behind whose data never came
        return Diagnosis(Kind.AHEAD, victims, past)
    return Diagnosis(Kind.ALL_ARRIVED, victims)


def _has_reached(view: RankView, wait: Wait, number: int | None) -> bool:
    return number is not None and view.reached.get(wait.group, 0) >= number


def _camps(waiters: Sequence[Waiter]) -> list[list[Waiter]]:
    """Those who made the same call, the likeliest to be right first."""
    # One call can have two names: the recorder's, and that of the function in the stack.
    recorded = all(each.wait.number is not None for each in waiters)
    camps: dict[Hashable, list[Waiter]] = defaultdict(list)
    for each in waiters:
        wait = each.wait
        camps[(wait.op, wait.shape) if recorded else each.view.call or wait.op].append(each)

    def standing(camp: Sequence[Waiter]) -> tuple[int, bool, bool]:
        # In a tie, trust the training step over a call that the script makes by itself.
        return -len(camp), bool(camp[0].view.call), camp[0].wait.op != "all_reduce"

    return sorted(camps.values(), key=standing)


def _ranks(waiters: Iterable[Waiter]) -> list[int]:
    return sorted(each.view.rank for each in waiters)
