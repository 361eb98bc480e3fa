"""Compute environments, queues and job definitions, in the shapes that Batch describes."""

import uuid

from fake_aws.protocol import AwsError
from fake_aws.settings import ACCOUNT


def arn(region, resource):
    return f"arn:aws:batch:{region}:{ACCOUNT}:{resource}"


def refusal(message):
    return AwsError("ClientException", message)


class Resources:
    """Those that CloudFormation made, which every tenant sees."""

    def __init__(self):
        self.environments = {}  # by ARN
        self.queues = {}  # by name
        self.definitions = []

    def add_environment(self, region, request):
        name = request["computeEnvironmentName"]
        cluster = f"AWSBatch-{name}-{uuid.uuid4()}"
        environment = {
            **request,
            "computeEnvironmentArn": arn(region, f"compute-environment/{name}"),
            "ecsClusterArn": f"arn:aws:ecs:{region}:{ACCOUNT}:cluster/{cluster}",
            "status": "VALID",
            "statusReason": "ComputeEnvironment Healthy",
            "containerOrchestrationType": "ECS",
        }
        self.environments[environment["computeEnvironmentArn"]] = environment
        return environment

    def add_queue(self, region, request):
        name = request["jobQueueName"]
        for entry in request["computeEnvironmentOrder"]:
            if entry["computeEnvironment"] not in self.environments:
                raise refusal(f"Compute Environment {entry['computeEnvironment']} does not exist")
        self.queues[name] = {
            **request,
            "jobQueueArn": arn(region, f"job-queue/{name}"),
            "status": "VALID",
            "statusReason": "JobQueue Healthy",
        }
        return self.queues[name]


RESOURCES = Resources()


def new_definition(region, request, existing):
    name = request["jobDefinitionName"]
    revision = 1 + sum(each["jobDefinitionName"] == name for each in existing)
    return {
        **request,
        "jobDefinitionArn": arn(region, f"job-definition/{name}:{revision}"),
        "revision": revision,
        "status": "ACTIVE",
        "containerOrchestrationType": "ECS",
    }


def queues(tenant, region):
    return _as_seen(tenant, region, RESOURCES.queues.values(), "jobQueueArn")


def environments(tenant, region):
    return _as_seen(tenant, region, RESOURCES.environments.values(), "computeEnvironmentArn")


def definitions(tenant, region):
    every = [*RESOURCES.definitions, *tenant.definitions]
    return _as_seen(tenant, region, every, "jobDefinitionArn")


def _as_seen(tenant, region, resources, arn_field):
    return [
        {**each, **tenant.changes.get(each[arn_field], {})}
        for each in list(resources)
        if each[arn_field].startswith(arn(region, ""))
    ]


def is_named(resource_arn, name):
    return name in (resource_arn, resource_arn.partition("/")[2])


def find_queue(tenant, region, name):
    for queue in queues(tenant, region):
        if is_named(queue["jobQueueArn"], name):
            return queue
    raise refusal(f"JobQueue {name} not found.")


def find_definition(tenant, region, name):
    """Without a revision, the newest active one."""
    for definition in reversed(definitions(tenant, region)):
        exact = definition["jobDefinitionArn"]
        named = is_named(exact, name) or is_named(exact.rpartition(":")[0], name)
        if named and definition["status"] == "ACTIVE":
            return definition
    raise refusal(f"JobDefinition {name} not found or is not ACTIVE.")


def environment_of(tenant, region, queue):
    wanted = queue["computeEnvironmentOrder"][0]["computeEnvironment"]
    return next(e for e in environments(tenant, region) if e["computeEnvironmentArn"] == wanted)
