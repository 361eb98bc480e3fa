"""What `top` shows, as lines that fit a width and a height. No I/O."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from batchgang.watch.explain.live import live_lines, pace
from batchgang.watch.jobs.live import Reading
from batchgang.watch.terminal import harmless
from batchgang_runtime.diagnosis.use.overview import least_waiting, mean
from batchgang_runtime.model import live
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.live import NodeView, Snapshot
from batchgang_runtime.model.phrases import count, duration, size
from batchgang_runtime.protocol.samples import GpuUse, NodeSample, RankUse, Room

T = TypeVar("T")
Line = tuple[str, str]  # its text, and its style in Rich's words
PLAIN, HEADING, FAINT, AMISS = "", "bold", "dim", "yellow"

_UNKNOWN = "?"
_LEAST_FOR_NOTES = 22
_MOST_MARKS = 2
_PARTS = {
    live.SPARE: "spare",
    live.LEFT: "out of the gang",
    live.LOST: "lost",
    live.AWAITED: "not joined yet",
}


@dataclass(frozen=True)
class Column(Generic[T]):
    heading: str
    priority: int  # a narrow terminal keeps the columns with the lowest numbers
    cell: Callable[[T], str]
    needs_gpus: bool = False


def _percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def _full(room: Room | None) -> str:
    return _percent(room.share if room else None)


def _figure(value: float | None, unit: str) -> str:
    return _UNKNOWN if value is None else f"{value:.0f} {unit}"


def _rate(bytes_s: float | None) -> str:
    if bytes_s is None:
        return _UNKNOWN
    return f"{bytes_s / 1e9:.1f} GB/s" if bytes_s >= 1e9 else f"{bytes_s / 1e6:.1f} MB/s"


def _of_known(pick: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return pick(known) if known else None


def _pace(ranks: Sequence[RankUse]) -> str:
    slowest = min(ranks, key=lambda each: (each.per_s is None, each.per_s), default=None)
    return _UNKNOWN if not slowest or slowest.per_s is None else pace(slowest.per_s, slowest.unit)


_OF_NODES: list[Column[NodeSample]] = [
    Column("pace", 5, lambda use: _pace(use.ranks)),
    Column("waits", 1, lambda use: _percent(least_waiting(use))),
    Column("GPU", 0, lambda use: _percent(mean(gpu.busy for gpu in use.gpus)), needs_gpus=True),
    Column(
        "GPU mem",
        3,
        lambda use: _percent(_of_known(max, (g.memory.share for g in use.gpus if g.memory))),
        needs_gpus=True,
    ),
    Column(
        "power",
        9,
        lambda use: _figure(_of_known(sum, (g.watts for g in use.gpus)), "W"),
        needs_gpus=True,
    ),
    Column(
        "temp",
        8,
        lambda use: _figure(_of_known(max, (g.celsius for g in use.gpus)), "C"),
        needs_gpus=True,
    ),
    Column("CPU", 2, lambda use: _percent(use.cpu)),
    Column("RAM", 4, lambda use: _full(use.memory)),
    Column("shm", 10, lambda use: _full(use.shared_memory)),
    Column("scratch", 7, lambda use: _full(use.scratch)),
    Column("sent", 6, lambda use: _rate(use.sent_bytes_s)),
    Column("received", 11, lambda use: _rate(use.received_bytes_s)),
]
_OF_RANKS: list[Column[RankUse]] = [
    Column("pace", 1, lambda use: _pace([use])),
    Column("waits", 0, lambda use: _percent(use.waiting)),
    Column("waits for a core", 2, lambda use: _percent(use.starved)),
]
_OF_GPUS: list[Column[GpuUse]] = [
    Column("busy", 0, lambda use: _percent(use.busy)),
    Column("memory", 1, lambda use: size(use.memory.used) if use.memory else _UNKNOWN),
    Column("power", 3, lambda use: _figure(use.watts, "W")),
    Column("temp", 2, lambda use: _figure(use.celsius, "C")),
]


@dataclass(frozen=True)
class _Row(Generic[T]):
    number: int
    item: T | None
    note: str = ""
    style: str = PLAIN


def draw(title: str, reading: Reading, node: int | None, width: int, height: int) -> list[Line]:
    """Draws all nodes, or one with its ranks and GPUs. Raises ConfigError for a wrong `node`."""
    snapshot = reading.snapshot
    nodes = worst_first(snapshot) if node is None else [node_in(snapshot, node)]
    where = (
        f"{snapshot.phase}, {count(len(snapshot.nodes), 'node')}, up {duration(snapshot.seconds)}"
    )
    attempt = f", attempt {snapshot.attempt}" * (snapshot.attempt > 1)
    head = wrapped(f"{title}: {where}{attempt}", HEADING, width)
    for line in live_lines(reading):
        head += wrapped(line, AMISS if reading.is_stale else PLAIN, width)
    foot = []
    for mark in snapshot.marks[-_MOST_MARKS:]:
        ago = duration(snapshot.seconds + reading.age_s - mark.at_s)
        foot += wrapped(f"{ago} ago: {mark.text}", FAINT, width, most_lines=3)
    foot = [("", PLAIN), *foot] if foot and len(head) + len(foot) <= height // 2 else []

    room = max(height - len(head) - len(foot) - 2, 2)
    shown = nodes if len(nodes) <= room else nodes[: room - 1]
    has_gpus = any(each.use and each.use.gpus for each in snapshot.nodes)
    columns = [each for each in _OF_NODES if has_gpus or not each.needs_gpus]
    body = _table("node", columns, [_row_of(each, snapshot) for each in shown], width)
    if rest := nodes[len(shown) :]:
        amiss = sum(_is_amiss(each, snapshot) for each in rest)
        body.append((f"and {len(rest):,} more, {amiss or 'none'} with a concern"[:width], FAINT))
    if node is not None and nodes[0].use:
        body += _details(nodes[0].use, snapshot, width)
    return [*head, ("", PLAIN), *body, *foot]


def node_in(snapshot: Snapshot, node: int) -> NodeView:
    if node >= len(snapshot.nodes):
        raise ConfigError(f"--node is {node}, but the job has nodes 0 to {len(snapshot.nodes) - 1}")
    return snapshot.nodes[node]


def worst_first(snapshot: Snapshot) -> list[NodeView]:
    """Sorts only by lasting conditions, not by figures, so that rows do not jump about."""

    def order(view: NodeView) -> tuple[object, ...]:
        is_amiss, is_at_work = _is_amiss(view, snapshot), view.part == live.IN_GANG
        return view.part != live.LOST, not view.is_late, not is_amiss, not is_at_work, view.node

    return sorted(snapshot.nodes, key=order)


def wrapped(text: str, style: str, width: int, most_lines: int = 6) -> list[Line]:
    lines = textwrap.wrap(harmless(text), width, max_lines=most_lines, placeholder="...")
    return [(line, style) for line in lines]


def _is_silent(view: NodeView, snapshot: Snapshot) -> bool:
    return snapshot.samples_are_due and view.part == live.IN_GANG and not view.use


def _is_amiss(view: NodeView, snapshot: Snapshot) -> bool:
    is_missed = view.part in (live.LOST, live.AWAITED) or _is_silent(view, snapshot)
    return is_missed or bool(view.concerns)


def _row_of(view: NodeView, snapshot: Snapshot) -> _Row[NodeSample]:
    note = "; ".join(view.concerns) or _PARTS.get(view.part, "")
    note = "sends no figures" if _is_silent(view, snapshot) else note
    style = AMISS if _is_amiss(view, snapshot) else PLAIN if view.part == live.IN_GANG else FAINT
    return _Row(view.node, view.use, note, style)


def _details(use: NodeSample, snapshot: Snapshot, width: int) -> list[Line]:
    late = {
        each.rank: "; ".join([f"late at {each.place}", *each.evidence])
        for each in snapshot.stragglers
    }
    ranks = [_Row(r.rank, r, late.get(r.rank, ""), AMISS * (r.rank in late)) for r in use.ranks]
    lines = [("", PLAIN), *_table("rank", _OF_RANKS, ranks, width)]
    gpus = [
        _Row(g.gpu, g, f"throttled ({', '.join(g.throttled)})", AMISS)
        if g.throttled
        else _Row(g.gpu, g)
        for g in use.gpus
    ]
    return lines + ([("", PLAIN), *_table("GPU", _OF_GPUS, gpus, width)] if gpus else [])


def _table(
    first: str, columns: Sequence[Column[T]], rows: Sequence[_Row[T]], width: int
) -> list[Line]:
    cells = {
        each.heading: [each.heading, *(each.cell(r.item) if r.item else _UNKNOWN for r in rows)]
        for each in columns
        if any(row.item for row in rows)
    }
    notes = ["", *(harmless(row.note).replace("\n", " ") for row in rows)]
    left = width - len(first) - min(max(map(len, notes)) + 2, _LEAST_FOR_NOTES, width // 2)
    for each in sorted(columns, key=lambda each: each.priority):
        left -= max(map(len, cells.get(each.heading, [""]))) + 2
        if left < 0:
            cells.pop(each.heading, None)
    kept = [[first, *(str(row.number) for row in rows)], *cells.values()]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in kept]
    texts = ["  ".join(parts).rstrip() for parts in zip(*aligned, notes, strict=True)]
    cut = [text if len(text) <= width else text[: width - 3] + "..." for text in texts]
    return list(zip(cut, [HEADING, *(row.style for row in rows)], strict=True))
