"""The result that may be shared. No I/O.

Text from AWS or from a job can name the account, so none is copied: a field is a number, a truth
value, one of our own words, or the region or instance type.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from batchgang.acceptance.steps import STEPS, Claims, Evidence, Gang, Step
from batchgang_runtime.model.bench import GANG, NETWORK, NODE
from batchgang_runtime.model.check_summary import FAILED, PASSED, UNPROVED, CheckSummary

VERSION = 1
NOT_RUN = "not run"


def judge(step: Step, evidence: Evidence, gang: Gang) -> Claims:
    if evidence.verdict is None:
        what = "ended" if evidence.job.status == "RUNNING" else "started"
        return {f"the job {what} in time": False}
    return step.judge(evidence, gang)


def build_result(
    gang: Gang,
    evidence: Mapping[str, Evidence],
    *,
    region: str,
    on_aws: bool,
    day: date,
    batchgang_version: str,
    planned: Sequence[Step] = STEPS,
) -> dict[str, Any]:
    """`evidence` is by step, and lacks those that did not run to their end."""
    steps = [_step(step, evidence.get(step.name), gang) for step in planned]
    return {
        "version": VERSION,
        "passed": all(step["status"] == PASSED for step in steps),
        "batchgang": batchgang_version,
        "date": day.isoformat(),
        "on_aws": on_aws,
        "region": region,
        "instance_type": gang.fleet.instance_type,
        "nodes": gang.nodes,
        "gpus_per_node": gang.fleet.gpus,
        "efas_per_node": gang.fleet.efas,
        "node_hours": _number(sum(each.job.node_hours() for each in evidence.values())),
        "steps": steps,
    }


def _step(step: Step, evidence: Evidence | None, gang: Gang) -> dict[str, Any]:
    if evidence is None:
        return {"name": step.name, "status": NOT_RUN}
    claims, job, verdict = judge(step, evidence, gang), evidence.job, evidence.verdict
    facts: dict[str, Any] = {
        "name": step.name,
        "status": PASSED if all(claims.values()) else FAILED,
        "claims": claims,
        "outcome": verdict.outcome.value if verdict else None,
        "exit_code": _number(verdict.exit_code) if verdict else None,
        "waited_s": _seconds(job.created_ms, job.started_ms),
        "ran_s": _seconds(job.started_ms, job.stopped_ms),
        "observed": {name: _number(value) for name, value in evidence.observed.items()},
    }
    if (reported := evidence.reported) and reported.check:
        facts["check"] = _check(reported.check)
    if reported and reported.bench:
        facts["all_reduce"] = [
            {
                "scope": _word(row.scope, (NODE, NETWORK, GANG)),
                **_numbers(row, "size_bytes", "time_us", "busbw_gb_s"),
            }
            for row in reported.bench.rows
        ]
    if (first := evidence.outputs.get(0)) and first.state == "trained":
        facts.update(_numbers(first, "first_loss", "last_loss"))
    return facts


def _check(check: CheckSummary) -> dict[str, object]:
    return {
        "status": _word(check.status, (PASSED, UNPROVED, FAILED)),
        "backend": _word(check.backend, ("nccl", "gloo")),
        "transport": _word(check.transport, ("efa", "tcp", UNPROVED)),
        **_numbers(check, "busbw_gb_s", "network_gb_s", "line_rate_gb_s", "seconds"),
        **_numbers(check, "efa_counters_read", "efa_sent_bytes", "gpudirect"),
    }


def _word(text: str, allowed: Sequence[str]) -> str:
    return text if text in allowed else "other"


def _numbers(record: object, *names: str) -> dict[str, float | None]:
    return {name: _number(getattr(record, name)) for name in names}


def _number(value: object) -> float | None:
    if isinstance(value, float) and math.isfinite(value):
        return float(f"{value:.5g}")
    return value if isinstance(value, int) else None


def _seconds(from_ms: int | None, to_ms: int | None) -> int | None:
    return round((to_ms - from_ms) / 1000) if from_ms and to_ms else None
