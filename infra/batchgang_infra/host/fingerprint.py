"""Sums up a fleet's settings, so that `doctor` can tell what a deploy would do to running jobs."""

import hashlib
import json

from batchgang_infra.host.user_data import user_data
from batchgang_infra.model.fleet_plan import FleetPlan
from batchgang_infra.model.schema import ClusterConfig

_OF_HOSTS = {
    "ami",
    "capacity_block",
    "capacity_reservation",
    "instance_type",
    "keep_warm_minutes",
    "placement_group",
    "root_disk_gib",
}


def hosts_fingerprint(plan: FleetPlan, config: ClusterConfig, extra: str | None) -> str:
    """It changes with whatever gives the fleet new hosts."""
    settings = plan.config.model_dump(include=_OF_HOSTS)
    text = json.dumps([settings, config.tags, user_data(plan, config, extra)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
