"""The bandwidth test's results, with nccl-tests' formulas and columns. Rates are decimal GB/s."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from batchgang_runtime.model.phrases import count, gb_s, size
from batchgang_runtime.protocol.check import Row

ELEMENT_BYTES = 4  # float32
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "sendrecv")
_IN_PARTS = ("all_gather", "reduce_scatter", "alltoall")

NODE, NETWORK, GANG = "node", "network", "gang"


@dataclass(frozen=True)
class BenchResult:
    nodes: int
    procs: int
    iterations: int
    warm_ups: int
    rows: tuple[Row, ...] = ()
    notes: tuple[str, ...] = ()

    def describe(self, scope: str) -> str:
        if scope == NODE:
            return f"inside a node ({count(self.procs, 'process')}; the slowest node's figures)"
        if scope == NETWORK:
            return f"the network alone (the sum of {self.procs} groups, one per local rank)"
        ranks = count(self.nodes * self.procs, "process")
        if self.nodes == 1:
            return f"inside the node ({ranks})"
        if self.procs == 1:
            return f"the whole gang ({ranks}, one a node, so this is the network alone)"
        return f"the whole gang ({ranks})"


def describe_peak(result: BenchResult) -> str:
    """For a test that ran to its end."""
    scope = NETWORK if any(row.scope == NETWORK for row in result.rows) else GANG
    rows = [row for row in result.rows if row.scope == scope]
    best = max(rows, key=lambda row: (row.collective == rows[0].collective, row.busbw_gb_s))
    where = "inside the node" if result.nodes == 1 else "per node over the network"
    return f"{best.collective} peaks at {gb_s(best.busbw_gb_s)} {where}, at {size(best.size_bytes)}"


def render_table(result: BenchResult) -> Iterator[str]:
    for (scope, collective), rows in groupby(result.rows, lambda row: (row.scope, row.collective)):
        yield from heading(result, scope, collective)
        yield from map(render_row, rows)


def heading(result: BenchResult, scope: str, collective: str) -> Iterator[str]:
    yield "#"
    yield f"# {collective}: {result.describe(scope)}"
    yield _line(
        "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", lead="#"
    )
    yield _line("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", lead="#")


def render_row(row: Row) -> str:
    return _line(
        row.size_bytes,
        row.size_bytes // ELEMENT_BYTES,
        "float",
        "sum" if "reduce" in row.collective else "none",
        0 if row.collective == "broadcast" else -1,
        f"{row.time_us:.1f}",
        f"{row.algbw_gb_s:.4f}",
        f"{row.busbw_gb_s:.4f}",
        row.wrong,
    )


def _line(*cells: object, lead: str = " ") -> str:
    widths = (12, 12, 7, 7, 6, 13, 11, 11, 8)
    return (lead + "".join(f"{cell:>{n}}" for cell, n in zip(cells, widths, strict=True))).rstrip()


def bus_bandwidth(collective: str, size_bytes: int, seconds: float, ranks: int) -> float:
    others = (ranks - 1) / ranks
    factor = 2 * others if collective == "all_reduce" else others if collective in _IN_PARTS else 1
    return size_bytes / seconds * factor / 1e9


def whole_elements(collective: str, elements: int, ranks: int) -> int:
    """Rounded down, where each rank holds an equal part."""
    return elements - elements % ranks if collective in _IN_PARTS else elements
