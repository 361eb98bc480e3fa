"""Reads what torch knows of this process's collectives.

All of it is private to torch. Whatever a version lacks is left out, down to the stack alone.
"""

import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from batchgang_runtime.in_rank.recorders import GLOO, Record, dump_recorders
from batchgang_runtime.protocol.probe import BACKWARD, DEEP, GLANCE, INIT, WORLD, Wait, pack, unpack

C10D = "torch.distributed.distributed_c10d"
_MOST_GROUPS = 256

_FILES = ("torch/distributed/distributed_c10d.py", "torch/distributed/utils.py")
_COLLECTIVES = {
    *(INIT, "barrier", "broadcast", "reduce", "gather", "scatter"),
    *("all_reduce", "all_reduce_coalesced", "all_to_all", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_gather_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("_verify_param_shape_across_processes", "_sync_params_and_buffers"),  # as DDP starts
}
# These wait for peers too, but torch does not count them, or they also compute.
_OTHER_CALLS = {
    *("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("monitored_barrier", "new_group", "split_group", "destroy_process_group"),
}
_SAME_SHAPES = ("all_reduce", "broadcast", "reduce")  # the others' may differ by design
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2}


@dataclass(frozen=True)
class Reading:
    issued: int = 0
    mark: str = ""
    waits: tuple[Wait, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    call: str = ""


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
        call = next((each for each in stack if _is_call(each)), None)
        name = call.f_code.co_name if call else ""
        if moving and depth != DEEP:  # all that most jobs ever pay for
            self._statuses, self._recorded = [], Reading()
            return Reading(issued, call=name)

        statuses = [dump.get("pg_status", {}) for dump in _dumps(entries=False)]
        if depth == GLANCE and statuses != self._statuses:
            self._statuses, self._recorded = [], Reading()
        elif depth == DEEP or statuses != self._statuses:
            unfinished = any(_is_behind(each) for status in statuses for each in status.values())
            dumps = _dumps(entries=True) if depth == DEEP or unfinished else []
            members = {group: _members(pg) for group, pg in groups.items()} if dumps else {}
            self._statuses = statuses
            self._recorded = read_recorders(dumps, members, counts, failed)
        waits = self._recorded.waits
        if call and not waits:
            waits = (_wait_in(call, groups, counts, world_size),)
        elif groups and not any(statuses) and not waits and stack and _is_backward(stack[-1]):
            # With no recorder, this is all that shows of DDP's all_reduce.
            waits = (Wait("backward", WORLD, (0, world_size, 1), certain=False),)
        mark = str(hash(repr(statuses)))
        return replace(self._recorded, issued=issued, mark=mark, waits=waits, call=name)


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
                if (status is None or _is_behind(status)) and (first := _first_unfinished(entries)):
                    waits.setdefault(name, _wait_for(first, members))
    if failed and latest and not waits:
        waits[""] = _wait_for(max(latest, key=lambda each: each["time_created_ns"]), members)
    return Reading(waits=tuple(waits.values())[:8], reached=reached)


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
    if entry.get("is_p2p") or op.startswith(("send", "recv")):
        return Wait(op.partition(" ")[0], group, members[group], certain=False)
    shape, size = "", 0
    if op in _SAME_SHAPES and entry.get("input_sizes"):
        kind, sizes = (entry.get("input_dtypes") or [""])[0], entry["input_sizes"][0]
        shape, size = f"{kind}{sizes}"[:60], math.prod(sizes) * _ELEMENT_BYTES.get(kind, 1)
    op = "barrier" if op == "all_reduce_barrier" else op
    return Wait(op, group, members[group], entry["collective_seq_id"], shape, size)


def _is_behind(status: Record) -> bool:
    return status.get("last_enqueued_collective") != status.get("last_completed_collective")


def _is_call(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    known = name in _COLLECTIVES or name in _OTHER_CALLS
    return known and frame.f_code.co_filename.endswith(_FILES)


def _is_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == BACKWARD


def _wait_in(
    call: FrameType, groups: Mapping[str, Any], counts: Mapping[str, int], world_size: int
) -> Wait:
    op, variables = call.f_code.co_name, call.f_locals
    given = variables.get("group", variables.get("process_group"))
    group = next((name for name, pg in groups.items() if pg is given), WORLD)
    members = _members(groups[group]) if group in groups else (0, world_size, 1)
    # Without a count, a fast loop of collectives would look like a single long one.
    is_counted = group in counts and (given is None or given is groups[group])
    return Wait(op, group, members, certain=op == INIT or (op in _COLLECTIVES and is_counted))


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


def _dumps(*, entries: bool) -> list[Record]:
    groups, names = _groups(), {GLOO}
    for pg in groups.values():
        with contextlib.suppress(Exception):
            names |= {each.name() for each in _backends(pg)}
    return dump_recorders(names, entries=entries) if groups else []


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
