"""A running job at one moment, as its main node publishes that for `top` and `status`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from batchgang_runtime.model.timeline import Mark, Straggler
from batchgang_runtime.protocol.samples import NodeSample, RankUse
from batchgang_runtime.protocol.wire import read_record

LIVE_FILE = "BATCHGANG_LIVE_FILE"  # where the main node writes it
IN_GANG, SPARE, LEFT, LOST, AWAITED = "gang", "spare", "left", "lost", "awaited"  # a node's parts


@dataclass(frozen=True)
class NodeView:
    node: int
    part: str
    is_late: bool = False
    concerns: tuple[str, ...] = ()
    use: NodeSample | None = None  # None unless it is recent


@dataclass(frozen=True)
class GangUse:
    unit: str = ""
    count: int | None = None
    per_s: float | None = None
    gpu_busy: float | None = None
    waiting: float | None = None


@dataclass(frozen=True)
class Snapshot:
    job_id: str
    attempt: int
    phase: str
    seconds: float  # since the main node started
    interval_s: float  # between samples
    gang: GangUse
    nodes: tuple[NodeView, ...]
    stragglers: tuple[Straggler, ...] = ()  # those that are late now
    marks: tuple[Mark, ...] = ()  # the latest few
    failure: str = ""  # the verdict's summary, while the nodes are held
    hold_s: float | None = None  # that are left
    samples_are_due: bool = False  # the ranks have run so long that each node should have sent one

    def reworded(self, change: Callable[[str], str]) -> "Snapshot":
        """Changes every text that may quote what a rank printed."""
        marks = tuple(each.reworded(change) for each in self.marks)
        return replace(self, marks=marks, failure=change(self.failure))

    def to_json(self) -> str:
        return json.dumps({"version": 1, **vars(self)}, default=_fields, check_circular=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Snapshot":
        """Raises ValueError."""
        return read_record(cls, json.loads(text))


def _fields(record: Any) -> dict[str, Any]:
    """`asdict` would take half a second for 1,000 nodes. A profile is for the main node alone."""
    fields: dict[str, Any] = vars(record)
    if isinstance(record, RankUse):
        fields = fields.copy()
        del fields["profile"]
    return fields
