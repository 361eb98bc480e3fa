"""A diagnosis in words, and stacks with the equal ones grouped."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from batchgang_runtime.diagnosis.exits.evidence import is_echo
from batchgang_runtime.diagnosis.hangs.waits import Diagnosis, Kind, Waiter
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.protocol import hangs
from batchgang_runtime.protocol.hangs import RankView
from batchgang_runtime.protocol.probe import EXIT_HANDLER, INIT, THREAD, WORLD, Wait, unpack

NodeOf = Callable[[int], int]

_MOST_PLACES = 4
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
_BUFFERS = (
    " DDP's forward pass broadcasts the model's buffers, so a rank that evaluates alone must call "
    "model.module."
)
_CLEAN_UP = (
    "Mend that error. Its traceback was never printed, as a `finally`, `except` or `with` block "
    "waits: keep collectives and joins out of those."
)
_NETWORK = (
    "No rank is missing, so suspect the network or a GPU. Run with NCCL_DEBUG=INFO; if the first "
    "collective hangs, try NCCL_P2P_DISABLE=1."
)


def cleaning_up(views: Iterable[RankView]) -> list[RankView]:
    """The ranks that are in the handler of an error of their own."""
    return [each for each in views if each.handling and not is_echo([each.handling])]


def summary(
    diagnosis: Diagnosis, culprits: Collection[int], views: Mapping[int, RankView], node_of: NodeOf
) -> str:
    """An error whose clean-up is stuck has not been printed yet, so it must be said here."""
    text, handlers = _waiting(diagnosis, views, node_of), cleaning_up(views.values())
    if guilty := [each for each in handlers if each.rank in culprits]:
        return f"{_stuck_in_clean_up(guilty, node_of)}: {text}"
    return (
        f"{text}; rank {handlers[0].rank} is handling {handlers[0].handling}" if handlers else text
    )


def advice(
    diagnosis: Diagnosis, culprits: Collection[int], views: Mapping[int, RankView], limit: str
) -> str:
    """`limit` names the timeout that ends the wait."""
    op = diagnosis.waiters[0].wait.op
    if any(each.rank in culprits for each in cleaning_up(views.values())):
        return _CLEAN_UP
    if diagnosis.kind is Kind.DEADLOCK:
        return _deadlock_advice(diagnosis)
    if diagnosis.kind is Kind.ALL_ARRIVED:
        if op == INIT:
            return "Check that the script leaves the rank, world size, address and port as given."
        return _NETWORK
    culprit = views.get(diagnosis.culprits[0])
    lightning = any("lightning" in each.stack for each in views.values())
    if diagnosis.shapes_differ:
        return "Give that collective a tensor of the same shape and type on every rank."
    if diagnosis.kind is not Kind.ABSENT:
        buffers = any(" in _sync_buffers" in each.stack for each in views.values())
        return _SAME_CALLS + _BUFFERS * buffers + _LIGHTNING * lightning
    if culprit is None or (culprit.state == hangs.EXITED and op == INIT):
        return "Every rank must call init_process_group: see why that one did not."
    if culprit.state == hangs.EXITED:
        return _SAME_CALLS + _LIGHTNING * lightning
    return _pause_advice(culprit, limit) + _LIGHTNING * lightning


def cannot_exit(views: Sequence[RankView], node_of: NodeOf) -> str:
    """Those that are like the first are described, and the rest are only named."""
    first = views[0]
    shown = [each.rank for each in views if held_by(each) == held_by(first)]
    deed = "has not exited" if first.busy else "cannot exit"
    if first.error or first.printed_error:
        did = f"raised {first.error}" if first.error else f"printed {first.printed_error}"
        shown, deed = [first.rank], f"{did} and cannot exit"
    rest = {each.rank for each in views} - set(shown)
    also = f"; {numbered('rank', rest)} too" if rest else ""
    return f"{_who(shown, node_of)} {deed}, held by {held_by(first)}{also}"


def exit_advice(views: Sequence[RankView], limit: str) -> str:
    slow = f" If it is only slow, raise {limit}."
    if views[0].holder == THREAD:
        return "Python waits for its threads: end that one, or start it with daemon=True." + slow
    if views[0].holder == EXIT_HANDLER or not views[0].issued:
        return "Look at what that waits for." + slow
    return (
        "If the script uses DDP, `del model` before destroy_process_group(): torch can deadlock "
        "as it frees the last holder of a process group." + slow
    )


def idleness(running: Sequence[RankView], node_of: NodeOf) -> str:
    if not running:
        return "every worker has ended, and the command that started them does nothing"
    by_rank = {each.rank: each for each in running}
    handlers = cleaning_up(running)
    doings = _grouped([each.rank for each in handlers or running], lambda it: _doing(by_rank[it]))
    doing, shown = min(doings.items(), key=lambda it: (len(it[1]), it[1]))
    rest = by_rank.keys() - set(shown)
    elsewhere = f", and {numbered('rank', rest)} elsewhere" if rest else ""
    text = f"no rank does anything; {_who(shown, node_of)}: {doing}{elsewhere}"
    return f"{_stuck_in_clean_up(handlers, node_of)}: {text}" if handlers else text


def idle_advice(running: Sequence[RankView]) -> str:
    if any(each.unwinding for each in cleaning_up(running)):
        return _CLEAN_UP
    if not running:
        return "Look at what the command does after its launcher, or raise --idle-timeout."
    return _pause_advice(running[0], "--idle-timeout")


def grouped_stacks(
    views: Iterable[RankView], first: Collection[int] = (), groups: int = 50, frames: int = 100
) -> str:
    """The ranks in `first` lead; then come the smallest groups, as the odd ones out."""
    alike: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for each in views:
        if each.world_size:
            alike[_doing(each), each.stack, each.place].append(each.rank)
    leading = set(first)
    ordered = sorted(alike.items(), key=lambda it: (leading.isdisjoint(it[1]), len(it[1]), it[1]))
    shown = ordered if len(ordered) <= groups else [*ordered[: groups - 1], ordered[-1]]
    lines = []
    for (doing, stack, place), ranks in shown:
        lines.append(f"{numbered('rank', ranks)}: {doing}")
        lines += [f"  {frame}" for frame in _telling_frames(stack.splitlines(), place, frames)]
    if len(ordered) > groups:
        lines.append(f"and {count(len(ordered) - groups, 'other stack')}")
    return "\n".join(lines)


def _waiting(diagnosis: Diagnosis, views: Mapping[int, RankView], node_of: NodeOf) -> str:
    waiters, culprits = diagnosis.waiters, diagnosis.culprits
    if diagnosis.kind is Kind.DEADLOCK:
        return _deadlock(waiters, node_of)
    verb = "waits" if len(waiters) == 1 else "wait"
    victims = count(len(waiters), "rank")
    if diagnosis.is_tie:
        victims = _who([each.view.rank for each in waiters], node_of)
    waiting = f"{victims} {verb} in {_operation(waiters[0].wait)}"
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
    also += "; nothing shows which is out of step" * diagnosis.is_tie
    who = _who(shown, node_of) + " each" * (len(shown) > 1)
    return f"{who} {deed}, while {waiting}{_at(waiters[0].view)}{also}"


def _deadlock(waiters: Sequence[Waiter], node_of: NodeOf) -> str:
    by_rank = {each.view.rank: each for each in waiters}
    places = _grouped(
        by_rank, lambda it: f"in {_operation(by_rank[it].wait)}{_at(by_rank[it].view)}"
    )
    parts = [f"{_who(ranks, node_of)} {place}" for place, ranks in places.items()]
    parts[_MOST_PLACES:] = ["and others"] * (len(parts) > _MOST_PLACES)
    if len(waiters) == 1:
        return f"a rank waits for a message while its peers wait in a collective: {parts[0]}"
    return f"{count(len(waiters), 'rank')} wait for each other: {', '.join(parts)}"


def _deadlock_advice(diagnosis: Diagnosis) -> str:
    calls = {each.wait.direction for each in diagnosis.waiters}
    if not diagnosis.culprits:
        return (
            "That send and that recv name each other, so see that their tags and sizes agree. "
            "If they do, suspect the network or a GPU."
        )
    if calls in ({"send"}, {"recv"}):
        first, other = ("sends", "receives") if calls == {"send"} else ("receives", "sends")
        return (
            f"Each {first} before it {other}. Have one side go the other way round, or use "
            "batch_isend_irecv."
        )
    return "Every send needs a recv, in the same order on both ranks and among their collectives."


def _pause_advice(view: RankView, limit: str) -> str:
    if view.state == hangs.SUSPENDED:
        return "Find what sent it SIGSTOP, or the debugger that is attached to it."
    if _in_data_loader(view):
        return "Look for a stuck read or a lock in the data set; num_workers=0 shows the line."
    return f"Look at what that rank waits for. If such a pause is normal, raise {limit}."


def _stuck_in_clean_up(handlers: Sequence[RankView], node_of: NodeOf) -> str:
    alike = [each.rank for each in handlers if each.handling == handlers[0].handling]
    how = "the clean-up is stuck" if handlers[0].unwinding else "has not left its handler"
    return f"{_who(alike, node_of)} raised {handlers[0].handling}, and {how}"


def held_by(view: RankView) -> str:
    if view.waits:
        return f"{view.waits[0].op}{_at(view)}"
    if view.state == hangs.HOLDS_GIL:
        return f"a call that holds the GIL{_at(view)}"
    return view.held_by or "Python's shutdown"


def _who(ranks: Collection[int], node_of: NodeOf) -> str:
    return f"{numbered('rank', ranks)} ({numbered('node', map(node_of, ranks))})"


def _telling_frames(frames: Sequence[str], place: str, most: int) -> Sequence[str]:
    if len(frames) <= most:
        return frames
    telling = [each for each in frames if not each.startswith(_WRAPPERS)]
    own = [each for each in telling if f"/{place} in " in f"/{each}"][-1:]
    return telling[-most:] if set(own) <= set(telling[-most:]) else [*own, *telling[1 - most :]]


def _grouped(ranks: Iterable[int], key: Callable[[int], str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return groups


@functools.lru_cache(maxsize=4096)  # thousands of ranks wait in the same few
def _operation(wait: Wait) -> str:
    number = f" #{wait.number}" if wait.number is not None else ""
    group = f" of {numbered('rank', unpack(wait.members))}" if wait.group != WORLD else ""
    peer = ""
    if wait.peer is not None:
        peer, group = f" {'to' if wait.direction == 'send' else 'from'} rank {wait.peer}", ""
    return f"{wait.op}{number}{peer}{group}"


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
        hangs.LEAVING: f"is {manner} in Python's shutdown, held by {held_by(view)}",
        hangs.UNPROBED: f"is {manner} in a program without the probe",
    }.get(view.state, f"is {manner}{where}")


def _in_data_loader(view: RankView) -> bool:
    return "torch/utils/data/" in view.stack
