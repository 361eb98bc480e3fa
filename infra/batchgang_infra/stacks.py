"""The three stacks of a cluster.

None imports another's export. CloudFormation refuses to change an export that is in use, which
would block ordinary edits such as turning /shared off. For the same reason the network is in the
fleets' stack: a zone's last fleet and its subnet can then go in one deploy.
"""

from dataclasses import dataclass

from aws_cdk import CfnOutput, Environment, Stack
from aws_cdk import aws_ssm as ssm
from constructs import Construct

from batchgang_infra.config.load import Project
from batchgang_infra.constructs.cluster import Cluster
from batchgang_infra.constructs.governance import cost_tags, tag
from batchgang_infra.constructs.images import Images
from batchgang_infra.constructs.storage import Storage, Stores
from batchgang_infra.names import Names


@dataclass(frozen=True)
class Stacks:
    data: Stack
    images: Stack
    cluster: Stack


def add_stacks(scope: Construct, project: Project) -> Stacks:
    config, names = project.config, Names(project.config.name)

    def stack(part: str, holds: str) -> Stack:
        # No account and no look-ups, so synth needs no credentials.
        env, description = Environment(region=config.region), f"batchgang: {holds}"
        made = Stack(scope, names.stack(part), env=env, description=description)
        tag(made, cost_tags(config))
        return made

    stacks = Stacks(
        stack("data", "the bucket, file system and logs, which outlive the stack"),
        stack("images", "the container images and their builds"),
        stack("cluster", "the network, roles and fleets"),
    )

    def handed_over(key: str, value: str) -> str:
        name = names.parameter(f"data/{key}")
        ssm.StringParameter(
            stacks.data, f"{key}-parameter", parameter_name=name, string_value=value
        )
        CfnOutput(stacks.data, key, value=value)
        return ssm.StringParameter.value_for_string_parameter(stacks.cluster, name)

    made = Storage(stacks.data, "Storage", project=project).stores
    stores = Stores(
        handed_over("bucket", made.bucket),
        handed_over("logs", made.log_group),
        made.file_system and handed_over("filesystem", made.file_system),
    )
    images = Images(stacks.images, "Images", project=project)
    cluster = Cluster(stacks.cluster, "Cluster", project=project, stores=stores, images=images.uris)
    stacks.cluster.add_stack_dependency(stacks.data)
    stacks.cluster.add_stack_dependency(stacks.images)
    queues = " ".join(fleet.name for fleet in cluster.fleets.values())
    CfnOutput(stacks.cluster, "Queues", value=queues, description="Also the job definitions")
    CfnOutput(stacks.cluster, "NodeSecurityGroup", value=cluster.security_group.group_id)
    policy = cluster.access.submitter_policy
    CfnOutput(stacks.cluster, "SubmitterPolicy", value=policy.managed_policy_arn)
    if cluster.shell_policy:
        CfnOutput(stacks.cluster, "ShellPolicy", value=cluster.shell_policy.managed_policy_arn)
    return stacks
