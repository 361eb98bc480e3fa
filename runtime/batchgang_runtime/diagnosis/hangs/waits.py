"""Who waits for whom: pure functions of what the nodes saw."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import BACKWARD, Wait, unpack


class Waiter(NamedTuple):
    view: RankView
    wait: Wait


class Kind(Enum):
    """Causes come first: waiting spreads from one group to those that share ranks with it."""

    MISMATCH = auto()  # the culprits called something else in the collective's place
    ABSENT = auto()  # they have not come to it
    AHEAD = auto()  # they have gone past it
    ALL_ARRIVED = auto()  # nobody is missing, and still it does not finish
    DEADLOCK = auto()  # they wait for each other in sends and receives
    CROSSED = auto()  # they wait in another group, for those who wait for them


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    waiters: Sequence[Waiter]  # the victims, all in one operation unless it is a deadlock
    culprits: Sequence[int] = ()
    rivals: Sequence[Waiter] = ()  # the culprits' own operation, if they are in one
    is_tie: bool = False  # the waiters may as well be the ones at fault

    @property
    def suspects(self) -> list[int]:
        return sorted({*self.culprits, *(_ranks(self.waiters) if self.is_tie else ())})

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


def _diagnose_group(waiters: Sequence[Waiter], views: Mapping[int, RankView]) -> Diagnosis:
    numbers = [each.wait.number for each in waiters if each.wait.number is not None]
    number = min(numbers, default=None)
    here = [each for each in waiters if each.wait.number in (number, None)]
    if pairwise := [each for each in here if each.wait.is_pairwise]:
        return _diagnose_pairs(pairwise, here, views)
    camps = _camps(here)
    victims, wait = camps[0], camps[0][0].wait
    if len(camps) > 1:
        rivals = [each for camp in camps[1:] for each in camp]
        is_tie = _standing(camps[0]) == _standing(camps[1])
        return Diagnosis(Kind.MISMATCH, victims, _ranks(rivals), camps[1], is_tie)

    present = {each.view.rank for each in here}
    others = [rank for rank in unpack(wait.members) if rank not in present]
    past = [rank for rank in others if rank in views and _has_reached(views[rank], wait, number)]
    if missing := sorted(set(others) - set(past)):
        return _diagnose_missing(victims, missing, views)
    if past and len(past) <= len(here):  # else it is the few left behind whose data never came
        return Diagnosis(Kind.AHEAD, victims, past)
    return Diagnosis(Kind.ALL_ARRIVED, victims)


def _diagnose_missing(
    victims: Sequence[Waiter], missing: Sequence[int], views: Mapping[int, RankView]
) -> Diagnosis:
    if absent := [rank for rank in missing if rank not in views or not views[rank].waits]:
        return Diagnosis(Kind.ABSENT, victims, absent)
    rivals = _camps([Waiter(views[rank], views[rank].waits[0]) for rank in missing])[0]
    is_tie = len(rivals) == len(victims) == len(missing)
    return Diagnosis(Kind.CROSSED, victims, missing, rivals, is_tie)


def _diagnose_pairs(
    pairwise: Sequence[Waiter], here: Sequence[Waiter], views: Mapping[int, RankView]
) -> Diagnosis:
    """A send or recv waits for its peer alone; where that is unknown, it may be any member."""
    by_rank = {each.view.rank: each for each in here}
    peers = {each.view.rank: each.wait.peer for each in pairwise}
    awaited = {peer for peer in peers.values() if peer is not None}
    if None in peers.values():
        awaited.update(unpack(pairwise[0].wait.members))
    if missing := sorted(awaited - by_rank.keys()):
        victims = [each for each in pairwise if each.wait.peer in (None, *missing[:1])] or pairwise
        return _diagnose_missing(_camps(victims)[0], missing, views)
    if None in peers.values():
        return Diagnosis(Kind.DEADLOCK, pairwise, _ranks(pairwise))
    knot = [by_rank[rank] for rank in sorted(_knot(peers))]
    is_matched = len(knot) == 2 and {each.wait.direction for each in knot} == {"send", "recv"}
    return Diagnosis(Kind.DEADLOCK, knot, [] if is_matched else _ranks(knot))


def _knot(peers: Mapping[int, int | None]) -> list[int]:
    """Follows who waits for whom: to a circle, or to one that waits for a rank in a collective."""
    path = [min(peers)]
    while (peer := peers.get(path[-1])) is not None:
        if peer in path:
            return path[path.index(peer) :]
        path.append(peer)
    return path[-2:]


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
    return sorted(camps.values(), key=_standing)


def _standing(camp: Sequence[Waiter]) -> tuple[bool, int, bool, bool]:
    # Among as many, trust the training step over a call that the script makes by itself.
    view, wait = camp[0]
    is_cleaning_up = all(each.view.handling for each in camp)
    return is_cleaning_up, -len(camp), not view.stack.endswith(BACKWARD), wait.op != "all_reduce"


def _ranks(waiters: Iterable[Waiter]) -> list[int]:
    return sorted(each.view.rank for each in waiters)
