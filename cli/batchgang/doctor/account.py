"""What only a deploy needs: Node.js, and room in the quotas for a build and for a new VPC."""

import shutil
from dataclasses import dataclass

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.doctor.finding import Finding, ok, problem, unknown, warning
from batchgang_infra.model.fleet_plan import plan_fleets
from batchgang_infra.model.schema import ClusterConfig


@dataclass(frozen=True)
class Quota:
    service: str
    code: str

    def read(self, aws: Aws) -> tuple[int, bool]:
        """Its value, and whether that is the account's own rather than AWS's default."""
        name = {"ServiceCode": self.service, "QuotaCode": self.code}
        try:
            return int(aws.quotas.get_service_quota(**name)["Quota"]["Value"]), True
        except ClientError as error:
            if error_code(error) != "NoSuchResourceException":
                raise
        return int(aws.quotas.get_aws_default_service_quota(**name)["Quota"]["Value"]), False

    def request(self, aws: Aws, value: int) -> str:
        return (
            f"aws service-quotas request-service-quota-increase --region {aws.region} "
            f"--service-code {self.service} --quota-code {self.code} --desired-value {value}"
        )


_LARGE_BUILDS = Quota("codebuild", "L-4DDC4A99")
_VPCS = Quota("vpc", "L-F678F1CE")
_ELASTIC_IPS = Quota("ec2", "L-0263D0A3")


def check_node() -> Finding:
    if found := shutil.which("node"):
        return ok(found)
    return problem("there is no node on the PATH, and the CDK runs on it", "Install Node.js 22.")


def check_builds(aws: Aws, config: ClusterConfig, is_deployed: bool) -> Finding | None:
    kinds = {plan.image_kind for plan in plan_fleets(config)}
    builds = sum(not getattr(config.images, kind).uri for kind in kinds)
    if not builds:
        return None
    (limit, is_own), request = _LARGE_BUILDS.read(aws), _LARGE_BUILDS.request(aws, 2)
    if limit < 1:
        detail = "CodeBuild allows no Linux/Large build, which makes the images"
        return warning(detail, request) if is_deployed else problem(detail, request)
    if limit < builds:  # a build tells CloudFormation that it is done just before it is
        return warning(
            "CodeBuild allows 1 build, and may refuse the second as the first ends", request
        )
    if is_deployed:
        return None
    if not is_own:
        return unknown(
            "AWS shows no limit on Linux/Large builds for this account; a new one may have 0",
            f"If the deploy fails with AccountLimitExceededException: {request}",
        )
    return ok(f"CodeBuild allows {limit} at once")


def check_vpcs(aws: Aws, config: ClusterConfig) -> Finding | None:
    if config.network.vpc_id:
        return None
    used = sum(len(page["Vpcs"]) for page in aws.ec2.get_paginator("describe_vpcs").paginate())
    return _room_for_one(aws, _VPCS, used, "VPCs")


def check_addresses(aws: Aws, config: ClusterConfig) -> Finding | None:
    if config.network.vpc_id:
        return None
    # Those from the account's own pools, and those that a service manages, do not count.
    counted = [
        each
        for each in aws.ec2.describe_addresses()["Addresses"]
        if each.get("PublicIpv4Pool", "amazon") == "amazon" and not each.get("ServiceManaged")
    ]
    return _room_for_one(aws, _ELASTIC_IPS, len(counted), "Elastic IP addresses")


def _room_for_one(aws: Aws, quota: Quota, used: int, things: str) -> Finding:
    limit, _ = quota.read(aws)
    detail = f"{used} of {limit} {things} are in use, and the deploy makes one"
    if used < limit:
        return ok(detail)
    fix = "Free one, name your own VPC under [network], or raise the quota:"
    return problem(detail, f"{fix}\n{quota.request(aws, used + 1)}")
