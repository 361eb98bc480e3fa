"""What Batch refuses, how it applies overrides, and when it retries. No I/O.

The sources are the Batch API reference (SubmitJob, NodeOverrides, EvaluateOnExit, JobTimeout) and
the user guide's pages on retries, timeouts and service quotas.
"""

import copy
import json
import re
from dataclasses import dataclass

from fake_aws.batch.resources import refusal

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_TAG_TEXT = re.compile(r"[\w\s.:/=+@-]*")
_PATTERN = re.compile(r"[A-Za-z0-9.:\s]{0,512}\*?")
_CONDITIONS = ("onExitCode", "onReason", "onStatusReason")
_MOST_OVERRIDE_CHARACTERS = 8192
OVERSIZED = f"Container Overrides length must be at most {_MOST_OVERRIDE_CHARACTERS}"


@dataclass(frozen=True)
class Submission:
    name: str
    queue: dict
    definition: dict
    nodes: int
    main_node: int
    target_nodes: str
    container: dict
    retry: dict | None
    timeout: dict | None
    tags: dict
    oversized: bool
    depends_on: list

    def needs(self, kind):
        """Of one node: VCPU, MEMORY or GPU."""
        needs = self.container.get("resourceRequirements", [])
        return sum(int(each["value"]) for each in needs if each["type"] == kind)


def check_definition(request):
    _check_request(request, request["jobDefinitionName"], most_kib=24)
    ranges = request.get("nodeProperties", {}).get("nodeRangeProperties", [])
    if request["type"] != "multinode" or len(ranges) != 1:
        raise refusal("The stand-in has only multinode definitions with one node range.")
    _check_container(ranges[0]["container"])


def read_submission(request, queue, definition, main_node=None):
    _check_request(request, request["jobName"], most_kib=30)
    if queue["state"] != "ENABLED":
        raise refusal(f"JobQueue {queue['jobQueueArn']} is not in ENABLED state.")
    if len(request.get("dependsOn", [])) > 20:
        raise refusal("A job can depend on at most 20 jobs.")
    if "containerOverrides" in request:
        raise refusal("Container overrides and node overrides are mutually exclusive.")
    properties, overrides = definition["nodeProperties"], request.get("nodeOverrides", {})
    (node_range,) = properties["nodeRangeProperties"]
    targets = node_range["targetNodes"]
    main_node = properties["mainNode"] if main_node is None else main_node
    nodes = overrides.get("numNodes", properties["numNodes"])
    if "numNodes" in overrides and not targets.endswith(":"):
        raise refusal("numNodes can be overridden only if a node range has no upper bound.")
    if not main_node < nodes <= 1000:
        raise refusal("numNodes must be above the main node's index, and at most 1000.")

    container, size = copy.deepcopy(node_range["container"]), 0
    for override in overrides.get("nodePropertyOverrides", []):
        if override["targetNodes"] != targets:
            raise refusal("NodeOverride targets should match job definition.")
        _override(container, override.get("containerOverrides", {}))
        size += len(json.dumps(override.get("containerOverrides", {})))
    _check_container(container)
    parameters = {**definition.get("parameters", {}), **request.get("parameters", {})}
    placeholders = {f"Ref::{name}": value for name, value in parameters.items()}
    container["command"] = [placeholders.get(word, word) for word in container.get("command", [])]
    return Submission(
        name=request["jobName"],
        queue=queue,
        definition=definition,
        nodes=nodes,
        main_node=main_node,
        target_nodes=targets,
        container=container,
        retry=request.get("retryStrategy") or definition.get("retryStrategy"),
        timeout=request.get("timeout") or definition.get("timeout"),
        tags=request.get("tags", {}),
        oversized=size > _MOST_OVERRIDE_CHARACTERS,
        depends_on=request.get("dependsOn", []),
    )


def should_retry(retry, attempt, exit_code, reason, status_reason):
    """After a failed attempt. The first rule that matches decides, and no match means retry."""
    if not retry or attempt >= retry.get("attempts", 1):
        return False
    code = "" if exit_code is None else str(exit_code)
    facts = dict(zip(_CONDITIONS, (code, reason or "", status_reason), strict=True))
    for rule in retry.get("evaluateOnExit", []):
        if all(glob_matches(rule[name], facts[name]) for name in _CONDITIONS if name in rule):
            return rule["action"].upper() == "RETRY"
    return True


def glob_matches(pattern, text):
    return text.startswith(pattern[:-1]) if pattern.endswith("*") else text == pattern


def _override(container, overrides):
    if overrides.get("command"):
        container["command"] = overrides["command"]
    for field, key in (("environment", "name"), ("resourceRequirements", "type")):
        entries = [*container.get(field, []), *overrides.get(field, [])]
        container[field] = list({entry[key]: entry for entry in entries}.values())


def _check_request(request, name, most_kib):
    if len(json.dumps(request)) > most_kib * 1024:
        raise refusal(f"Request size must be at most {most_kib} KiB.")
    if not _NAME.fullmatch(name):
        raise refusal("Name should match valid pattern.")
    if request.get("timeout", {}).get("attemptDurationSeconds", 60) < 60:
        raise refusal("AttemptDurationSeconds in Timeout must be at least 60 seconds.")
    tags = request.get("tags", {})
    for key, value in tags.items():
        well_formed = _TAG_TEXT.fullmatch(key + value) and not key.lower().startswith("aws:")
        if not well_formed or len(key) > 128 or len(value) > 256 or len(tags) > 50:
            raise refusal(f"Tag {key} is not valid, or there are more than 50.")
    if retry := request.get("retryStrategy"):
        _check_retry(retry)


def _check_retry(retry):
    rules = retry.get("evaluateOnExit", [])
    if not 1 <= retry.get("attempts", 0) <= 10 or len(rules) > 5:
        raise refusal("RetryStrategy needs 1 to 10 attempts, and at most 5 conditions.")
    for rule in rules:
        if not all(_PATTERN.fullmatch(rule[name]) for name in _CONDITIONS if name in rule):
            raise refusal("Evaluate on exit condition contains restricted characters.")


def _check_container(container):
    if "" in container.get("command", []):
        raise refusal("Command cannot be empty.")
    if any(each["name"].startswith("AWS_BATCH") for each in container.get("environment", [])):
        raise refusal("Environment variable names must not start with AWS_BATCH.")
