"""Whether a fleet's queue, compute environments and job definition can run a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchgang.aws.cluster import FleetInfo
from batchgang.aws.session import Aws
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count

if TYPE_CHECKING:
    from mypy_boto3_batch.type_defs import (
        ComputeEnvironmentDetailTypeDef,
        JobDefinitionTypeDef,
        JobQueueDetailTypeDef,
    )

REDEPLOY = "Run `cdk deploy --all`."
_USABLE = ("VALID", "UPDATING")


@dataclass(frozen=True)
class QueueState:
    queue: JobQueueDetailTypeDef | None
    environments: Sequence[ComputeEnvironmentDetailTypeDef]


def read_queue(aws: Aws, fleet: FleetInfo) -> QueueState:
    queues = aws.batch.describe_job_queues(jobQueues=[fleet.queue])["jobQueues"]
    arns = [each["computeEnvironment"] for q in queues for each in q["computeEnvironmentOrder"]]
    if not arns:  # asked for none, Batch would describe all
        return QueueState(next(iter(queues), None), [])
    answer = aws.batch.describe_compute_environments(computeEnvironments=arns)
    return QueueState(queues[0], answer["computeEnvironments"])


def newest_definition(aws: Aws, name: str) -> JobDefinitionTypeDef | None:
    """The one that Batch takes for a name without a revision."""
    paginator = aws.batch.get_paginator("describe_job_definitions")
    pages = paginator.paginate(jobDefinitionName=name, status="ACTIVE")
    active = [each for page in pages for each in page["jobDefinitions"]]
    return max(active, key=lambda each: each["revision"], default=None)


def queue_obstacle(state: QueueState, fleet: FleetInfo, nodes: int) -> ConfigError | None:
    """Batch accepts most such jobs, and then leaves them RUNNABLE."""
    queue, subject = state.queue, f"the queue of fleet {fleet.name}"
    if queue is None:
        return ConfigError(f"{subject}, {fleet.queue}, does not exist", REDEPLOY)
    if queue["state"] != "ENABLED":
        fix = f"aws batch update-job-queue --job-queue {fleet.queue} --state ENABLED"
        return ConfigError(f"{subject} is disabled", f"Enable it: {fix}")
    if queue.get("status", "VALID") not in _USABLE:
        return _unusable(subject, queue["status"], queue.get("statusReason"))
    if not state.environments:
        return ConfigError(f"{subject} has no compute environment", REDEPLOY)
    obstacles = [_environment_obstacle(each, fleet, nodes) for each in state.environments]
    return obstacles[0] if all(obstacles) else None


def _environment_obstacle(
    environment: ComputeEnvironmentDetailTypeDef, fleet: FleetInfo, nodes: int
) -> ConfigError | None:
    subject = f"the compute environment of fleet {fleet.name}"
    update = "aws batch update-compute-environment --compute-environment "
    update += environment["computeEnvironmentName"]
    if environment.get("state") == "DISABLED":
        return ConfigError(f"{subject} is disabled", f"Enable it: {update} --state ENABLED")
    if environment.get("status", "VALID") not in _USABLE:
        revive = (
            "\nIf the config needs no change, a deploy sends none. Then update it yourself, and "
            f"if that is not enough, rename the fleet:\n{update} --state DISABLED\n"
            f"{update} --state ENABLED"
        )
        return _unusable(subject, environment["status"], environment.get("statusReason"), revive)
    resources = environment.get("computeResources")
    if not resources or resources["type"] != "EC2":
        kind = resources["type"] if resources else "UNMANAGED"
        return ConfigError(
            f"{subject} is {kind}, where Batch never starts a multi-node job",
            "Give the queue the environment that `cdk deploy --all` made.",
        )
    if (needed := nodes * fleet.vcpus) > resources["maxvCpus"]:
        return ConfigError(
            f"{subject} is limited to {resources['maxvCpus']} vCPUs, "
            f"short of the {needed} for {count(nodes, 'node')}",
            f"Raise it: {update} --compute-resources maxvCpus={fleet.max_nodes * fleet.vcpus}",
        )
    return None


def _unusable(subject: str, status: str, reason: str | None, more: str = "") -> ConfigError:
    why = f": {' '.join(reason.split())}" if reason else ""
    fix = f"Mend that, then run `cdk deploy --all`.{more}"
    return ConfigError(
        f"{subject} is {status}{why}", fix if status == "INVALID" else "Wait for the deploy."
    )
