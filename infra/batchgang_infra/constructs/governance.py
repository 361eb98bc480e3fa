"""The cost tags and the permissions boundary, which every part of a cluster gets."""

from aws_cdk import Aws, Stack, Tags
from aws_cdk import aws_iam as iam
from constructs import Construct

from batchgang_infra.model.schema import ClusterConfig
from batchgang_infra.names import CLUSTER_TAG

# A change of tags would replace these two, which cost nothing; instances are tagged apart. Tags
# on a stack would reach them too.
_UNTAGGED = ["AWS::Batch::ComputeEnvironment", "AWS::EC2::PlacementGroup", "aws:cdk:stack"]


def cost_tags(config: ClusterConfig) -> dict[str, str]:
    return {**config.tags, CLUSTER_TAG: config.name}


def tag(scope: Construct, tags: dict[str, str]) -> None:
    for key, value in tags.items():
        Tags.of(scope).add(key, value, exclude_resource_types=_UNTAGGED)


def govern(scope: Construct, config: ClusterConfig) -> None:
    tag(scope, cost_tags(config))
    if boundary := config.access.permissions_boundary:
        if not boundary.startswith("arn:"):
            boundary = f"arn:{Aws.PARTITION}:iam::{Stack.of(scope).account}:policy/{boundary}"
        policy = iam.ManagedPolicy.from_managed_policy_arn(scope, "Boundary", boundary)
        iam.PermissionsBoundary.of(scope).apply(policy)
