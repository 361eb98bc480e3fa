"""The codes that Batch gives a job that blocks its queue, each with its meaning and its fix."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Blockage:
    code: str
    meaning: str
    advice: str


_KNOWN = (
    Blockage(
        "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY",
        "EC2 has too few instances of this type to spare in the fleet's zone",
        "Wait, ask for fewer nodes, or give the fleet another zone or a capacity reservation.",
    ),
    Blockage(
        "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE",
        "the job needs more vCPUs than the fleet's compute environment may have",
        "Ask for fewer nodes, or raise the fleet's max_nodes and deploy.",
    ),
    Blockage(
        "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT",
        "a node asks for more memory, vCPUs or GPUs than the fleet's instances offer to jobs",
        "Lower what the job definition asks for: a host keeps part of its memory for itself.",
    ),
    Blockage(
        "MISCONFIGURATION:EC2_INSTANCE_CONFIGURATION_UNSUPPORTED",
        "EC2 cannot launch the fleet's instances: the zone lacks the type, "
        "or the launch template does not suit it",
        "Run `batchgang doctor`, mend the fleet's zone or settings, and deploy.",
    ),
    Blockage(
        "MISCONFIGURATION:SERVICE_ROLE_PERMISSIONS",
        "Batch's service role lacks permissions that it needs to launch instances",
        "Ask an administrator to check the role AWSServiceRoleForBatch.",
    ),
    Blockage(
        "ACTION_REQUIRED",
        "every compute environment of the queue is invalid",
        "Run `batchgang doctor`: it says why, and how to revive them.",
    ),
    Blockage(
        "UNDETERMINED",
        "the job blocks its queue, and Batch cannot tell why",
        "Run `batchgang doctor`: it checks the vCPU quota and the hosts' route out.",
    ),
)
_CODE = re.compile(r"\b(?:CAPACITY|MISCONFIGURATION):[A-Z0-9_]+|\bACTION_REQUIRED|\bUNDETERMINED")


def blockage_in(reason: str) -> Blockage | None:
    found = _CODE.search(reason)
    if not found:
        return None
    unknown = Blockage(found[0], f"Batch says: {reason}", "Run `batchgang doctor`.")
    return next((each for each in _KNOWN if each.code == found[0]), unknown)
