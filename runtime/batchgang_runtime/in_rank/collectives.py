"""Reads what torch knows of this process's collectives.

All of it is private to torch. Whatever a version lacks is left out, down to the stack alone.
"""

import contextlib
import itertools
import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from batchgang_runtime.in_rank import calls
from batchgang_runtime.in_rank.recorders import GLOO, Record, dump_recorders
from batchgang_runtime.protocol.probe import (
    DEEP,
    GLANCE,
    INIT,
    WORK_WAIT,
    WORLD,
    Wait,
    pack,
    unpack,
)

C10D = "torch.distributed.distributed_c10d"
_MOST_GROUPS = 256

_SAME_SHAPES = ("all_reduce", "broadcast", "reduce")  # the others' may differ by design
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2}


@dataclass(frozen=True)
class Reading:
    issued: int = 0
    mark: str = ""
    waits: tuple[Wait, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    call: str = ""
    only_gloo: bool = False


class Collectives:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._issued = 0
        self._statuses: list[Record] = []
        self._recorded = Reading()
        self._is_nccl_recorded: bool | None = None

    def is_blind(self) -> bool:
        """Whether NCCL is at work unrecorded. Its calls return at once, so no stack shows them."""
        if self._is_nccl_recorded is None:
            self._is_nccl_recorded = _is_nccl_recorded()
        return self._is_nccl_recorded is False

    def note_join(self) -> None:
        self._counts = {}
        self._issued += 1

    def read(
        self, stack: Sequence[FrameType], world_size: int, depth: int, failed: bool
    ) -> Reading:
        """If the process has `failed`, its last collective stands for the one that it was in."""
        groups = _groups()
        counts = {name: count for name, pg in groups.items() if (count := _count(pg)) is not None}
        moving = counts != self._counts
        for group, count in counts.items():
            before = self._counts.get(group, 0)
            self._issued += count - before if count >= before else count  # a new group of that name
        issued, self._counts = self._issued, counts
        call = calls.distributed_call(stack)
        name = call.f_code.co_name if call else ""
        if moving and depth != DEEP:  # all that most jobs ever pay for
            self._statuses, self._recorded = [], Reading()
            return Reading(issued, call=name)

        statuses = [dump.get("pg_status", {}) for dump in _dumps(entries=False)]
        only_gloo = _backend_names(groups) == {GLOO}
        if depth == GLANCE and statuses != self._statuses:
            self._statuses, self._recorded = [], Reading()
        elif depth == DEEP or statuses != self._statuses:
            unfinished = any(_is_behind(each) for status in statuses for each in status.values())
            dumps = _dumps(entries=True) if depth == DEEP or unfinished or not only_gloo else []
            members = {group: _members(pg) for group, pg in groups.items()} if dumps else {}
            self._statuses = statuses
            self._recorded = read_recorders(dumps, members, counts, failed)
        waits = self._recorded.waits
        if call and not waits:
            waits = (_wait_in(call, groups, counts, world_size),)
        elif groups and world_size > 1 and not waits and calls.awaits_work(stack):
            name, waits = WORK_WAIT, (Wait(WORK_WAIT, WORLD, (0, world_size, 1), certain=False),)
        elif waits and only_gloo and not call and not calls.may_be_held_by_gloo(stack):
            waits = tuple(replace(each, certain=False) for each in waits)
        elif groups and not any(statuses) and not waits and calls.is_in_backward(stack):
            # With no recorder, this is all that shows of DDP's all_reduce.
            waits = (Wait("backward", WORLD, (0, world_size, 1), certain=False),)
        mark = str(hash(repr(statuses)))
        return replace(
            self._recorded, issued=issued, mark=mark, waits=waits, call=name, only_gloo=only_gloo
        )


def read_recorders(
    dumps: Sequence[Record],
    members: Mapping[str, tuple[int, ...]],
    counts: Mapping[str, int],
    failed: bool = False,
) -> Reading:
    """`members` and `counts` are those of the groups that exist now."""
    waits: dict[str, Wait] = {}
    reached: dict[str, int] = {}
    latest: list[Record] = []
    for dump in dumps:
        with contextlib.suppress(LookupError, TypeError):
            for name, entries in _by_group(dump.get("entries", ())).items():
                if name not in members or counts.get(name) == 0:
                    continue  # a destroyed group's, whose name may have been given out again
                reached[name] = max(reached.get(name, 0), entries[-1]["collective_seq_id"])
                latest.append(entries[-1])
                status = dump.get("pg_status", {}).get(str(entries[-1]["pg_id"]))
                first = _first_unfinished(entries)
                if first and _may_be_unfinished(status, entries[-1]):
                    waits.setdefault(name, _wait_for(first, members))
    if failed and latest and not waits:
        waits[""] = _wait_for(max(latest, key=lambda each: each["time_created_ns"]), members)
    return Reading(waits=tuple(waits.values())[:8], reached=reached)


def backends_in_use() -> set[str]:
    return _backend_names(groups) if (groups := _groups()) else set()


def operations_so_far(backends: Collection[str]) -> tuple[int, bool] | None:
    """Their number, and whether one is unfinished. None if no recorder tells."""
    # What gloo does beside NCCL is no part of a step.
    dumps = dump_recorders(set(backends) - {GLOO} or backends, entries=False)
    statuses = [each for dump in dumps for each in dump.get("pg_status", {}).values()]
    issued = sum(max(int(each["last_enqueued_collective"]), 0) for each in statuses)
    return (issued, any(map(_is_behind, statuses))) if statuses else None


def recorder_dump() -> bytes | None:
    """What torchfrtrace reads: the first recorder that holds anything."""
    import pickle

    for dump in _dumps(entries=True):
        if dump.get("entries"):
            # gloo records no groups' members, and torchfrtrace needs them.
            described = {entry["process_group"] for entry in dump["entries"]}
            groups = {name: list(unpack(_members(pg))) for name, pg in _groups().items()}
            config = {
                name: {"name": name, "desc": about, "ranks": str(groups[name])}
                for name, about in described
                if name in groups
            }
            config |= {name: each for name, each in dump.get("pg_config", {}).items() if name}
            return pickle.dumps({**dump, "pg_config": config})
    return None


def _by_group(entries: Sequence[Record]) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for entry in entries:
        kept = found.setdefault(entry["process_group"][0], [])
        if kept and kept[-1]["pg_id"] != entry["pg_id"]:
            kept.clear()
        kept.append(entry)
    return found


def _first_unfinished(entries: Sequence[Record]) -> Record | None:
    first = None
    for entry in entries:
        if not entry["retired"] and entry.get("state") != "completed":
            first = first or entry
        elif not entry["profiling_name"].startswith("gloo:"):
            # NCCL finishes in order, and never retires the parts of a batch or of a CUDA graph.
            first = None
    return first


def _wait_for(entry: Record, members: Mapping[str, tuple[int, ...]]) -> Wait:
    group, op = entry["process_group"][0], entry["profiling_name"].partition(":")[2][:60]
    wait = Wait(op, group, members[group], timeout_s=max(entry.get("timeout_ms", 0), 0) / 1000)
    if entry.get("is_p2p") or wait.is_pairwise:
        other = re.search(r"(?:->|<-)(\d+)", op)  # as in `send 0->1` and `recv 1<-0`
        peer = _global_rank(wait.members, int(other[1])) if other else None
        return replace(wait, op=op.partition(" ")[0], certain=False, peer=peer)
    shape, size = "", 0
    if op in _SAME_SHAPES and entry.get("input_sizes"):
        kind, sizes = (entry.get("input_dtypes") or [""])[0], entry["input_sizes"][0]
        shape, size = f"{kind}{sizes}"[:60], math.prod(sizes) * _ELEMENT_BYTES.get(kind, 1)
    op = "barrier" if op == "all_reduce_barrier" else op
    return replace(wait, op=op, number=entry["collective_seq_id"], shape=shape, size=size)


def _global_rank(members: tuple[int, ...], group_rank: int) -> int | None:
    return next(itertools.islice(unpack(members), group_rank, None), None)


def _is_behind(status: Record) -> bool:
    return status.get("last_enqueued_collective") != status.get("last_completed_collective")


def _may_be_unfinished(status: Record | None, last: Record) -> bool:
    """NCCL numbers sends and collectives apart but notes both in one place, so its counters can
    agree by chance. What a CUDA graph has captured is never retired, but not enqueued either.
    """
    if status is None or _is_behind(status):
        return True
    number = last.get("p2p_seq_id") if last.get("is_p2p") else last["collective_seq_id"]
    return str(number) == str(status.get("last_enqueued_collective"))


def _wait_in(
    call: FrameType, groups: Mapping[str, Any], counts: Mapping[str, int], world_size: int
) -> Wait:
    op, variables = call.f_code.co_name, call.f_locals
    given = variables.get("group", variables.get("process_group"))
    group = next((name for name, pg in groups.items() if pg is given), WORLD)
    members = _members(groups[group]) if group in groups else (0, world_size, 1)
    # Without a count, a fast loop of collectives would look like a single long one.
    is_counted = group in counts and (given is None or given is groups[group])
    certain = op == INIT or (op in calls.COLLECTIVES and is_counted)
    wait = Wait(op, group, members, certain=certain)
    return replace(wait, peer=_peer_in(variables, members)) if wait.is_pairwise else wait


def _peer_in(arguments: Mapping[str, Any], members: tuple[int, ...]) -> int | None:
    for name in ("dst", "src", "group_dst", "group_src"):
        if type(rank := arguments.get(name)) is int and rank >= 0:
            return _global_rank(members, rank) if name.startswith("group_") else rank
    return None


def _groups() -> dict[str, Any]:
    with contextlib.suppress(Exception):
        named = list(sys.modules[C10D]._world.pg_names.items())
        return {str(name): pg for pg, name in named[:_MOST_GROUPS]}
    return {}


def _members(pg: Any) -> tuple[int, ...]:
    with contextlib.suppress(Exception):
        return pack(list(sys.modules[C10D]._world.pg_group_ranks[pg]))
    return ()


def _backends(pg: Any) -> list[Any]:
    return [pg._get_backend(device) for device in pg._device_types]


def _count(pg: Any) -> int | None:
    with contextlib.suppress(Exception):
        by_kind = {type(each): each._get_sequence_number_for_group() for each in _backends(pg)}
        return int(sum(by_kind.values())) if by_kind else None
    return None


def _backend_names(groups: Mapping[str, Any]) -> set[str]:
    names = {GLOO}
    for pg in groups.values():
        with contextlib.suppress(Exception):
            names |= {each.name() for each in _backends(pg)}
    return names


def _dumps(*, entries: bool) -> list[Record]:
    groups = _groups()
    return dump_recorders(_backend_names(groups), entries=entries) if groups else []


def _is_nccl_recorded() -> bool | None:
    """None if it is too soon to tell: a group's first call is counted before it has connected."""
    at_work = set()
    for pg in _groups().values():
        with contextlib.suppress(Exception):
            for each in _backends(pg):
                if each.name().startswith("nccl") and each._get_sequence_number_for_group() > 1:
                    at_work.add(each.name())
    if not at_work:
        return None
    return any(dump.get("pg_status") for dump in dump_recorders(at_work, entries=False))
