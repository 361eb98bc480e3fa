"""What a deploy needs and what it made: CDK's bootstrap, the queues and the images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import error_code
from batchgang.aws.queues import REDEPLOY, newest_definition, queue_obstacle, read_queue
from batchgang.aws.session import Aws
from batchgang.doctor.edits import judge_edits
from batchgang.doctor.finding import Finding, ok, problem, unknown, warning
from batchgang.doctor.needs import Needs
from batchgang.watch.jobs.fetch import unfinished
from batchgang_infra.config.load import Project
from batchgang_infra.image_context import ecr_parts

if TYPE_CHECKING:
    from mypy_boto3_ecr.type_defs import ImageIdentifierTypeDef

_BOOTSTRAP_PARAMETER = "/cdk-bootstrap/hnb659fds/version"  # of CDK's default qualifier
_OLDEST_BOOTSTRAP = 6  # what CDK's templates demand


def check_bootstrap(aws: Aws, account: str, deployed: bool) -> Finding:
    found = aws.ssm.get_parameters(Names=[_BOOTSTRAP_PARAMETER])["Parameters"]
    version = found[0]["Value"] if found else ""
    if version.isdecimal() and int(version) >= _OLDEST_BOOTSTRAP:
        return ok(f"version {version}")
    detail = f"version {version} is too old" if found else f"{aws.region} is not bootstrapped"
    fix = f"cdk bootstrap aws://{account}/{aws.region}"
    return (
        warning(f"{detail}, which only a deploy needs", fix) if deployed else problem(detail, fix)
    )


def check_batch(aws: Aws, needs: Needs) -> Finding | None:
    fleet = needs.deployed
    if fleet is None:
        return None
    state = read_queue(aws, fleet)
    if obstacle := queue_obstacle(state, fleet, fleet.max_nodes):
        return problem(str(obstacle), obstacle.advice)
    if newest_definition(aws, fleet.job_definition) is None:
        return problem(f"{fleet.job_definition} has no active job definition", REDEPLOY)
    kinds = state.environments[0].get("computeResources", {}).get("ec2Configuration", [])
    amis = [each["imageIdOverride"] for each in kinds if each.get("imageIdOverride")]
    if amis and needs.plan and not needs.plan.config.ami:
        return warning(
            f"it uses {amis[0]}, which the config does not name, and an update may not clear it",
            "To get Batch's AMI back, rename the fleet.",
        )
    return ok("it and its queue are enabled and valid")


def check_edits(aws: Aws, project: Project, cluster: Cluster, needs: Needs) -> Finding | None:
    if needs.deployed is None:
        return None
    jobs = [each["jobId"][:8] for each in unfinished(aws, [needs.deployed.queue])]
    return judge_edits(project, cluster, needs.deployed, list(dict.fromkeys(jobs)))


def check_image(aws: Aws, needs: Needs) -> Finding | None:
    image = needs.image
    if image is None:
        return None
    parts = ecr_parts(image)
    if parts is None:
        return unknown(
            f"{image} is not in a private ECR", f"Try it: docker manifest inspect {image}"
        )
    name, _, digest = image.partition("@")
    tag = name.partition("/")[2].partition(":")[2] or "latest"
    wanted: ImageIdentifierTypeDef = {"imageDigest": digest} if digest else {"imageTag": tag}
    try:
        aws.in_region(parts["region"]).ecr.describe_images(
            registryId=parts["account"], repositoryName=parts["repository"], imageIds=[wanted]
        )
    except ClientError as error:
        if error_code(error) not in ("ImageNotFoundException", "RepositoryNotFoundException"):
            raise
        fix = "Push it, or correct its uri. If the deploy builds it, change the image's "
        return problem(f"{image} is not in ECR", fix + "settings and run `cdk deploy --all`.")
    return ok(image)
