"""Builds what Batch is sent for a job. No I/O."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from batchgang.submit.spec import JobSpec
from batchgang_infra.names import CLUSTER_TAG, Names
from batchgang_runtime.model.batch import TOKEN
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JOB_URL, JobPlace
from batchgang_runtime.model.variables import VISIBLE_DEVICES

if TYPE_CHECKING:
    from mypy_boto3_batch.type_defs import (
        JobDefinitionTypeDef,
        RegisterJobDefinitionRequestTypeDef,
        SubmitJobRequestTypeDef,
    )

# Past 8,192, Batch accepts the job and then fails it. It adds an unknown amount of its own.
_MAX_OVERRIDE_CHARACTERS = 7000
_MAX_TAGS = 50  # of the job and its definition together
_COPIED = ("type", "nodeProperties", "retryStrategy", "propagateTags", "timeout")


def submit_request(
    spec: JobSpec,
    *,
    queue: str,
    definition_name: str,
    fleet_definition: JobDefinitionTypeDef,
    place: JobPlace,
    token: str,
    own_tags: Mapping[str, str],
) -> SubmitJobRequestTypeDef:
    variables = {**spec.variables, JOB_URL: place.url, TOKEN: token}
    if VISIBLE_DEVICES in spec.env:  # a node counts its GPUs before it reads the job's file
        variables[VISIBLE_DEVICES] = spec.env[VISIBLE_DEVICES]
    environment = [{"name": name, "value": value} for name, value in variables.items()]
    overrides: Any = {"command": ["batchgang-node"], "environment": environment}
    if len(json.dumps(overrides)) > _MAX_OVERRIDE_CHARACTERS:
        longest = max(variables, key=lambda name: len(variables[name]))
        raise ConfigError(f"{longest} is too long: Batch takes 8 KB of variables in all")
    tags = {**spec.tags, **own_tags}
    if (excess := len({*tags, *fleet_definition.get("tags", {})}) - _MAX_TAGS) > 0:
        raise ConfigError(
            f"with the cluster's own, the job has {excess} more than {_MAX_TAGS} tags"
        )
    # This strategy replaces the definition's, and without rules Batch retries every failure.
    rules = fleet_definition.get("retryStrategy", {}).get("evaluateOnExit", [])
    request: SubmitJobRequestTypeDef = {
        "jobName": spec.job_name,
        "jobQueue": queue,
        "jobDefinition": definition_name,
        "nodeOverrides": {
            "numNodes": spec.size.total,
            "nodePropertyOverrides": [{"targetNodes": "0:", "containerOverrides": overrides}],
        },
        "retryStrategy": {"attempts": int(spec.retries) + 1, "evaluateOnExit": rules},
        "tags": tags,
    }
    if spec.timeout_s is not None:
        request["timeout"] = {"attemptDurationSeconds": int(spec.timeout_s)}
    if spec.after:
        request["dependsOn"] = [{"jobId": each} for each in spec.after]
    return request


def definition_with_image(
    fleet_definition: JobDefinitionTypeDef, image: str, cluster: str, fleet: str
) -> RegisterJobDefinitionRequestTypeDef:
    """Under a name of its own: as a new revision, it would become the fleet's default."""
    described = json.loads(json.dumps(fleet_definition))
    copy = {key: described[key] for key in _COPIED if key in described}
    for node_range in copy["nodeProperties"]["nodeRangeProperties"]:
        node_range["container"]["image"] = image
    tags = {k: v for k, v in described.get("tags", {}).items() if not k.startswith("aws:")}
    copy["tags"] = {**tags, CLUSTER_TAG: cluster}
    digest = hashlib.sha256(json.dumps(copy, sort_keys=True).encode()).hexdigest()[:20]
    copy["jobDefinitionName"] = Names(cluster).own_job_definition(f"{fleet}_{digest}")
    return cast("RegisterJobDefinitionRequestTypeDef", copy)
