"""Looks up what a queued job waits on: its queue, the jobs ahead and the fleet's instances."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.aws.pricing import hourly_price
from batchgang.aws.queues import read_queue
from batchgang.aws.session import Aws
from batchgang.watch.jobs.fetch import unfinished
from batchgang.watch.jobs.find import fleet_of, jobs_of
from batchgang.watch.jobs.record import PLACED, Job, Record
from batchgang_infra.names import CLUSTER_TAG, FLEET_TAG


@dataclass(frozen=True)
class Health:
    """The state of a queue or a compute environment, as Batch gives it."""

    state: str = "ENABLED"
    status: str = "VALID"
    reason: str = ""


@dataclass(frozen=True)
class Surroundings:
    """What a queued job depends on. None stands for what the caller may not look up."""

    fleet: FleetInfo
    queue: Health = Health()
    environment: Health = Health()
    is_spot: bool = False
    cancel_after_s: Mapping[str, int] = field(default_factory=dict)  # by reason code
    ahead: tuple[Job, ...] = ()  # those that hold nodes, or were queued earlier
    instances_wanted: int | None = None
    instances_up: int | None = None
    hourly_price: float | None = None


def look_around(aws: Aws, cluster: Cluster, job: Job) -> Surroundings | None:
    """None unless the job waits for instances in one of the cluster's queues."""
    fleet = fleet_of(cluster, job)
    if fleet is None or job.status != "RUNNABLE":
        return None
    state = read_queue(aws, fleet)
    queue: Record = state.queue or {}
    environment: Record = state.environments[0] if state.environments else {}
    resources = environment.get("computeResources", {})
    vcpus = resources.get("desiredvCpus")
    ahead = {
        each["jobId"]: each
        for each in unfinished(aws, [fleet.queue], ("RUNNABLE", *PLACED))
        if each["jobId"] != job.id
        and (each.get("status") in PLACED or each.get("createdAt", 0) < job.created_ms)
    }
    up = _instances_up(aws, cluster, fleet)
    return Surroundings(
        fleet=fleet,
        queue=_health(queue),
        environment=_health(environment),
        is_spot="SPOT" in resources.get("type", ""),
        cancel_after_s={
            each["reason"]: each["maxTimeSeconds"]
            for each in queue.get("jobStateTimeLimitActions", [])
        },
        ahead=tuple(sorted(jobs_of(aws, ahead.values()), key=lambda each: each.created_ms)),
        instances_wanted=None if vcpus is None else math.ceil(vcpus / fleet.vcpus),
        instances_up=up,
        hourly_price=hourly_price(aws, fleet) if up else None,
    )


def _health(record: Record) -> Health:
    return Health(
        record.get("state", "ENABLED"),
        record.get("status", "DELETED"),
        record.get("statusReason", ""),
    )


def _instances_up(aws: Aws, cluster: Cluster, fleet: FleetInfo) -> int | None:
    wanted = {
        f"tag:{CLUSTER_TAG}": cluster.name,
        f"tag:{FLEET_TAG}": fleet.name,
        "instance-state-name": "running",
    }
    pages = aws.ec2.get_paginator("describe_instances").paginate(
        Filters=[{"Name": name, "Values": [value]} for name, value in wanted.items()]
    )
    try:
        return sum(len(each["Instances"]) for page in pages for each in page["Reservations"])
    except ClientError:  # the explanation can do without it
        return None


def price_of(aws: Aws, cluster: Cluster, job: Job) -> float | None:
    """Returns the price of one of the job's nodes in US dollars an hour, or None if unknown."""
    return prices_of(aws, cluster, [job])[0]


def prices_of(aws: Aws, cluster: Cluster, jobs: Sequence[Job]) -> list[float | None]:
    """A job that did not note its price at the submit gets its fleet's of today."""
    todays = cache(lambda fleet: fleet and hourly_price(aws, fleet))
    return [job.node_price or todays(fleet_of(cluster, job)) for job in jobs]
