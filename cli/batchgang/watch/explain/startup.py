"""Where an attempt's time before training went. No I/O."""

import math

from batchgang.watch.jobs.record import Job
from batchgang_runtime.model.phrases import duration
from batchgang_runtime.model.report import Report

_LABELS = {
    "queue": "queue and hosts' boot",
    "main_node": "main node's pull and start",
    "queue_and_main_node": "queue, boot, main node's pull and start",
    "children": "other nodes' pull and start",
}


def startup_seconds(job: Job, attempt: int, report: Report | None) -> dict[str, float]:
    """The phases that have ended, in order. They do not overlap, so they add up."""
    main, before = job.main_run(attempt), job.main_run(attempt - 1) if attempt > 1 else None
    queued_ms = before.stopped_ms if before else job.created_ms
    phases = {}
    if main and main.started_ms and queued_ms:
        if main.launched_ms and main.launched_ms > queued_ms:
            phases["queue"] = (main.launched_ms - queued_ms) / 1000
            phases["main_node"] = (main.started_ms - main.launched_ms) / 1000
        else:
            phases["queue_and_main_node"] = (main.started_ms - queued_ms) / 1000
        starts_ms = [run.started_ms for run in job.runs_of(attempt) if run.started_ms]
        if 1 < len(starts_ms) == job.nodes:
            phases["children"] = (max(starts_ms) - main.started_ms) / 1000
    phases |= own_startup(report) if report else {}
    if "joining" in phases:  # the report counts it from the main node's start
        phases["joining"] -= phases.get("children", 0)
    return {name: round(max(seconds, 0), 3) for name, seconds in phases.items()}


def own_startup(report: Report) -> dict[str, float]:
    own = report.startup if isinstance(report.startup, dict) else {}
    return {name: s for name, s in own.items() if isinstance(s, int | float) and 0 <= s < math.inf}


def phase_label(name: str) -> str:
    return _LABELS.get(name, name)


def describe_startup(phases: dict[str, float]) -> list[str]:
    if not phases:
        return []
    rows = {phase_label(name): _exactly(seconds) for name, seconds in phases.items()}
    width = max(map(len, rows))
    return [
        f"Time before training: {_exactly(sum(phases.values()))}",
        *(f"  {label:<{width}}  {time:>11}" for label, time in rows.items()),
    ]


def _exactly(seconds: float) -> str:
    """With the seconds too, so that the rows add up to their total."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if 0 < minutes < 60 else duration(seconds)
