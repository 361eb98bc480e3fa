"""A diagnosis in words, and stacks with the equal ones grouped."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from batchgang_runtime.diagnosis.hangs.waits import Diagnosis, Kind, Waiter
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import INIT, WORLD, Wait, unpack

NodeOf = Callable[[int], int]

_WRAPPERS = (
    "torch/nn/modules/module.py",
    "torch/distributed/c10d_logger.py",
    "<frozen ",
    "batchgang_runtime/",
)
_SAME_CALLS = (
    "Every rank must make the same collective calls in the same order. Look for one under an `if`, "
    "such as a metric that only some ranks log, and for ranks with different numbers of batches "
    "(use drop_last, or DDP's join())."
)
_LIGHTNING = (
    " In Lightning, a metric that decides on checkpoints or early stopping needs sync_dist=True, "
    "and every rank must log a synchronized metric."
)
_NETWORK = (
    "No rank is missing, so suspect the network or a GPU. Run with NCCL_DEBUG=INFO; if the first "
    "collective hangs, try NCCL_P2P_DISABLE=1."
)


def summary(diagnosis: Diagnosis, views: Mapping[int, RankView], node_of: NodeOf) -> str:
    waiters, culprits = diagnosis.waiters, diagnosis.culprits
    verb = "waits" if len(waiters) == 1 else "wait"
    waiting = f"{count(len(waiters), 'rank')} {verb} in {_operation(waiters[0].wait)}"
    if diagnosis.kind is Kind.ALL_ARRIVED:
        return f"{waiting}{_at(waiters[0].view)}, which no rank is missing from"
    if diagnosis.rivals:
        rival, shown = diagnosis.rivals[0], [each.view.rank for each in diagnosis.rivals]
        deed = _call(rival, waiters[0], diagnosis.kind)
        if diagnosis.shapes_differ:
            waiting += f" on {waiters[0].wait.shape}"
    else:
        doings = _grouped(culprits, lambda rank: _absence(views.get(rank)))
        deed, shown = next(iter(doings.items()))
        if diagnosis.kind is Kind.AHEAD:
            ahead = views[shown[0]]
            deed = f"went past #{waiters[0].wait.number} and "
            deed += f"is {_doing(ahead)}{_at(ahead)}" if ahead.waits else _absence(ahead)
    rest = set(culprits) - set(shown)
    also = f"; {numbered('rank', rest)} did not join it either" if rest else ""
    who = f"{numbered('rank', shown)} ({numbered('node', map(node_of, shown))})"
    return f"{who}{' each' * (len(shown) > 1)} {deed}, while {waiting}{_at(waiters[0].view)}{also}"


def advice(diagnosis: Diagnosis, views: Mapping[int, RankView], limit: str) -> str:
    """`limit` names the timeout that ends the wait."""
    op = diagnosis.waiters[0].wait.op
    if diagnosis.kind is Kind.ALL_ARRIVED:
        if op == INIT:
            return "Check that the script leaves the rank, world size, address and port as given."
        return _NETWORK if op not in ("send", "recv") else "Every recv needs a send to match it."
    culprit = views.get(diagnosis.culprits[0])
    lightning = any("lightning" in each.stack for each in views.values())
    if diagnosis.shapes_differ:
        return "Give that collective a tensor of the same shape and type on every rank."
    if diagnosis.kind is not Kind.ABSENT:
        return _SAME_CALLS + _LIGHTNING * lightning
    if culprit is None or (culprit.state == hangs.EXITED and op == INIT):
        return "Every rank must call init_process_group: see why that one did not."
    if culprit.state == hangs.EXITED:
        return _SAME_CALLS + _LIGHTNING * lightning
    if culprit.state == hangs.SUSPENDED:
        return "Find what sent it SIGSTOP, or the debugger that is attached to it."
    if _in_data_loader(culprit):
        return "Look for a stuck read or a lock in the data set; num_workers=0 shows the line."
    pause = f"Look at what that rank waits for. If such a pause is normal, raise {limit}."
    return pause + _LIGHTNING * lightning


def grouped_stacks(
    views: Iterable[RankView], first: Collection[int] = (), groups: int = 50, frames: int = 100
) -> str:
    """The ranks in `first` lead; then come the smallest groups, as the odd ones out."""
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for each in views:
        if each.world_size:
            alike[_doing(each), each.stack].append(each.rank)
    leading = set(first)
    ordered = sorted(alike.items(), key=lambda it: (leading.isdisjoint(it[1]), len(it[1]), it[1]))
    shown = ordered if len(ordered) <= groups else [*ordered[: groups - 1], ordered[-1]]
    lines = []
    for (doing, stack), ranks in shown:
        lines.append(f"{numbered('rank', ranks)}: {doing}")
        lines += [f"  {frame}" for frame in _telling_frames(stack.splitlines(), frames)]
    if len(ordered) > groups:
        lines.append(f"and {count(len(ordered) - groups, 'other stack')}")
    return "\n".join(lines)


def _telling_frames(frames: Sequence[str], most: int) -> Sequence[str]:
    if len(frames) <= most:
        return frames
    return [each for each in frames if not each.startswith(_WRAPPERS)][-most:]


def _grouped(ranks: Iterable[int], key: Callable[[int], str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return groups


@functools.lru_cache(maxsize=4096)  # thousands of ranks wait in the same few
def _operation(wait: Wait) -> str:
    number = f" #{wait.number}" if wait.number is not None else ""
    group = f" of {numbered('rank', unpack(wait.members))}" if wait.group != WORLD else ""
    return f"{wait.op}{number}{group}"


def _call(rival: Waiter, victim: Waiter, kind: Kind) -> str:
    wait, view = rival.wait, rival.view
    what = wait.op
    if kind is Kind.CROSSED:
        what = _operation(wait) + (" of all ranks" if wait.group == WORLD else "")
    elif wait.op == victim.wait.op:
        what += f" on {wait.shape}"
    # Under NCCL the call has returned, and the rank is stuck at a later line.
    later = view.place and not view.call and not view.error
    return f"called {what}{' and is now' if later else ''}{_at(view)}"


def _at(view: RankView) -> str:
    return f" at {view.place}" if view.place else ""


def _doing(view: RankView) -> str:
    if view.waits:
        return "in " + " and ".join(map(_operation, view.waits[:2]))
    return _absence(view).removeprefix("is ")


def _absence(view: RankView | None) -> str:
    if view is None:
        return "has not been seen to start"
    if view.error and view.state != hangs.FAILED:
        return f"raised {view.error} but has not exited"
    manner = {True: "busy", False: "idle", None: "still running"}[view.busy]
    where = " in the data loader" * _in_data_loader(view) + _at(view)
    return {
        hangs.EXITED: "exited 0",
        hangs.FAILED: "failed",
        hangs.SUSPENDED: "is suspended by SIGSTOP or a debugger",
        hangs.HOLDS_GIL: f"is {manner} and holds the GIL{where}",
        hangs.LEAVING: f"is {manner} in Python's shutdown{where}",
        hangs.UNPROBED: f"is {manner} in a program without the probe",
    }.get(view.state, f"is {manner}{where}")


def _in_data_loader(view: RankView) -> bool:
    return "torch/utils/data/" in view.stack
