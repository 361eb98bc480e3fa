"""The verdict as a JSON file, for programs."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.check_summary import CheckSummary
from batchgang_runtime.model.lineup import Recovery
from batchgang_runtime.model.timeline import Straggler, Timeline
from batchgang_runtime.model.verdict import (
    NOT_SAVED,
    Cause,
    Culprit,
    Note,
    Outcome,
    Verdict,
    render,
)
from batchgang_runtime.protocol.wire import read_record

VERSION = 1
_OLD_NOT_SAVED = "Also, "


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    check: CheckSummary | None = None  # None if no check ran
    job_id: str | None = None
    attempt: int | None = None
    nodes: int | None = None
    world_size: int | None = None
    bench: BenchResult | None = None
    restarts: int = 0
    stacks: str = ""  # every rank's, after a hang
    # The seconds of each phase before training that the job got through, in order.
    startup: dict[str, float] | None = field(default=None, hash=False)
    warnings: tuple[str, ...] = ()  # the first line of each that the main node gave
    recoveries: tuple[Recovery, ...] = ()
    gang: tuple[int, ...] = ()  # the nodes that trained last, in the order of their ranks
    retired: tuple[int, ...] = ()  # the nodes whose hosts were told to leave the fleet
    stragglers: tuple[Straggler, ...] = ()  # each as it was when it was first named
    timeline: Timeline | None = None

    @property
    def time_use(self) -> str:
        return self.timeline.describe_share() if self.timeline else ""

    def render(self) -> str:
        return render(self.verdict, self.time_use)

    def reworded(self, change: Callable[[str], str]) -> "Report":
        """Changes every text that may quote what a rank printed."""
        if timeline := self.timeline:
            marks = tuple(each.reworded(change) for each in timeline.marks)
            timeline = replace(timeline, marks=marks)
        return replace(
            self,
            verdict=self.verdict.reworded(change),
            warnings=tuple(map(change, self.warnings)),
            recoveries=tuple(each.reworded(change) for each in self.recoveries),
            timeline=timeline,
        )

    def to_json(self) -> str:
        data = asdict(self)
        return json.dumps({"version": VERSION, **data.pop("verdict"), **data}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Report":
        data = json.loads(text)
        verdict = Verdict(
            Outcome(data["outcome"]),
            data["exit_code"],
            data["summary"],
            tuple(Culprit(**culprit) for culprit in data["culprits"]),
            data["evidence"],
            data["advice"],
            Cause(data.get("cause")),
            _notes_in(data),
        )
        return cls(
            verdict,
            check=read_record(CheckSummary, data["check"]) if data["check"] else None,
            job_id=data["job_id"],
            attempt=data["attempt"],
            nodes=data["nodes"],
            world_size=data["world_size"],
            # The reports of earlier versions lack the rest.
            bench=read_record(BenchResult, data["bench"]) if data.get("bench") else None,
            restarts=data.get("restarts", 0),
            stacks=data.get("stacks", ""),
            startup=data.get("startup"),
            warnings=tuple(map(str, data.get("warnings", ()))),
            recoveries=tuple(read_record(Recovery, each) for each in data.get("recoveries", ())),
            gang=tuple(map(int, data.get("gang", ()))),
            retired=tuple(map(int, data.get("retired", ()))),
            stragglers=tuple(read_record(Straggler, each) for each in data.get("stragglers", ())),
            timeline=read_record(Timeline, data["timeline"]) if data.get("timeline") else None,
        )


def _notes_in(data: dict[str, Any]) -> tuple[Note, ...]:
    if "notes" in data:
        return tuple(read_record(Note, each) for each in data["notes"])
    # A report without the field has only a line of advice to say what was not saved.
    lines = data["advice"].splitlines()
    return tuple(Note(NOT_SAVED, line) for line in lines if line.startswith(_OLD_NOT_SAVED))
