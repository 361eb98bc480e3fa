"""Builds the fleets' images in CodeBuild during the deploy, so that no one needs Docker."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

from aws_cdk import Aws, Duration, RemovalPolicy, Stack
from aws_cdk import aws_codebuild as codebuild
from aws_cdk import aws_ecr as ecr
from aws_cdk import aws_iam as iam
from aws_cdk.aws_ecr_assets import Platform
from cdklabs.deploy_time_build import ContainerImageBuild
from constructs import Construct

from batchgang_infra.config.load import Project
from batchgang_infra.constructs.governance import govern
from batchgang_infra.image_context import ImageContext, ecr_parts, image_context, repository_arn
from batchgang_infra.model.fleet_plan import plan_fleets
from batchgang_infra.names import Names

_KEPT_IMAGES = 5  # of each kind: enough for a retry of a job that outlived some deploys
_UNTAGGED_AGE = Duration.days(14)
_PARTITIONS_WITHOUT_ECR_PUBLIC = ("cn-", "eusc-", "eu-isoe-", "us-gov-", "us-iso")  # by region
_SEEK_TAG = (
    'if aws ecr describe-images --region "$repositoryRegion" '
    '--repository-name "${repositoryUri#*/}" --image-ids "imageTag=$imageTag"; '
    "then is_built=yes; else is_built=; fi"
)
_PULL = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]


class Images(Construct):
    """`uris` has the image of each kind, "gpu" or "cpu", that a fleet needs."""

    def __init__(self, scope: Construct, id: str, *, project: Project) -> None:
        super().__init__(scope, id)
        config = project.config
        govern(self, config)
        name = Names(config.name).repository
        self._repository = ecr.Repository(
            self,
            "Repository",
            repository_name=name,
            image_scan_on_push=True,
            removal_policy=RemovalPolicy.DESTROY,
            empty_on_delete=True,
            lifecycle_rules=[
                *(
                    ecr.LifecycleRule(tag_prefix_list=[f"{kind}-"], max_image_count=_KEPT_IMAGES)
                    for kind, _ in config.images
                ),
                ecr.LifecycleRule(tag_status=ecr.TagStatus.UNTAGGED, max_image_age=_UNTAGGED_AGE),
            ],
        )
        self.uris: dict[str, str] = {}
        needed = {plan.image_kind for plan in plan_fleets(config)}
        builds, bases = [], []
        stack = Stack.of(self)
        not_ours = {child.node.id for child in stack.node.children}
        for kind, image in config.images:
            if kind in needed and image.uri:
                self.uris[kind] = image.uri
            elif kind in needed:
                context = image_context(kind, image, project.requirements.get(kind))
                builds.append(self._build(context))
                bases += [image.base] if image.base else []
                # Spelled out: an export could not change while the cluster's stack used it.
                registry = f"{Aws.ACCOUNT_ID}.dkr.ecr.{Aws.REGION}.{Aws.URL_SUFFIX}"
                self.uris[kind] = f"{registry}/{name}:{context.tag}"
        # One at a time, the quick CPU image first: by default an account may run one such build,
        # and time in CodeBuild's queue would count against CloudFormation's hour.
        for later, earlier in pairwise(builds):
            later.node.add_dependency(earlier)
        if builds:
            self._fit_out_builder(builds[0], bases, config.region)
        # The library puts its project and function, with their roles, at the top of the stack.
        for child in stack.node.children:
            if isinstance(child, Construct) and child.node.id not in not_ours:
                govern(child, config)

    def _build(self, context: ImageContext) -> ContainerImageBuild:
        with tempfile.TemporaryDirectory(prefix="batchgang-image-") as folder:
            context.write(Path(folder))
            return ContainerImageBuild(
                self,
                context.kind,
                directory=folder,
                file=context.dockerfile,
                build_args=context.build_args,
                platform=Platform.LINUX_AMD64,
                repository=self._repository,
                tag=context.tag,
            )

    def _fit_out_builder(self, build: ContainerImageBuild, bases: list[str], region: str) -> None:
        # The library keeps one project per stack, and has no options for what follows.
        role = build.grant_principal
        assert isinstance(role, iam.Role)
        project = role.node.scope
        assert isinstance(project, codebuild.Project)
        resource = project.node.default_child
        assert isinstance(resource, codebuild.CfnProject)
        # Its 2 vCPUs and small disk could not finish a CUDA image within CloudFormation's hour.
        resource.add_property_override("Environment.ComputeType", "BUILD_GENERAL1_LARGE")

        logins = []
        for base in filter(None, map(ecr_parts, bases)):
            resources = [repository_arn(Aws.PARTITION, base)]
            role.add_to_principal_policy(iam.PolicyStatement(actions=_PULL, resources=resources))
            # A failure in this phase would never be reported to CloudFormation; the pull's will.
            logins.append(
                f"aws ecr get-login-password --region {base['region']} | "
                f"docker login --username AWS --password-stdin {base['registry']} || true"
            )
        spec = json.loads(Stack.of(self).resolve(resource.source)["buildSpec"])
        if logins:
            spec["phases"]["pre_build"] = {"commands": logins}
        has_ecr_public = not region.startswith(_PARTITIONS_WITHOUT_ECR_PUBLIC)
        if not has_ecr_public:  # nor its managed policy, which is the role's only one
            role_resource = role.node.default_child
            assert isinstance(role_resource, iam.CfnRole)
            role_resource.add_property_deletion_override("ManagedPolicyArns")
        phase = spec["phases"]["build"]
        phase["commands"] = _build_commands(phase["commands"], has_ecr_public)
        resource.add_property_override("Source.BuildSpec", json.dumps(spec, indent=2))


def _build_commands(usual: list[str], has_ecr_public: bool) -> list[str]:
    """The library's, but a tag is built only once.

    A rollback asks for the old tag again. To build it would change the image that jobs run, and
    would fail again if the cause was outside the config.
    """
    commands = []
    for command in usual:
        if "ecr-public" not in command:
            commands.append(command)
        elif has_ecr_public:  # the login only raises a rate limit, and a boundary may bar it
            commands.append(f"{command} || true")
    return [_SEEK_TAG, *(f'if [ -z "$is_built" ]; then {each}; fi' for each in commands)]
