"""Asks the policies what they allow, and checks the boundary and the tags."""

import json
import re
from fnmatch import fnmatchcase

import pytest
from sample_configs import KEY, OWN, ROOT, SECRET, STARTER, WITHOUT_SHARED
from synthesis import ACCOUNT, needs_cdk, synthesize

pytestmark = needs_cdk

BUCKET = "arn:aws:s3:::<data/bucket>"
ALWAYS, NEVER = [{}], []
TAGGING = [{"StringEquals": {"aws:RequestTag/batchgang:cluster": "research"}}]
TAGGED = [{"StringEquals": {"aws:ResourceTag/batchgang:cluster": "research"}}]


def arn(service, resource):
    return f"arn:aws:{service}:us-east-1:{ACCOUNT}:{resource}"


def listed(value):
    return value if isinstance(value, list) else [value]


def conditions_to_allow(policy, action, resource):
    return [
        each.get("Condition", {})
        for each in policy["PolicyDocument"]["Statement"]
        if each["Effect"] == "Allow"
        and any(fnmatchcase(action, pattern) for pattern in listed(each["Action"]))
        and any(fnmatchcase(resource, pattern) for pattern in listed(each["Resource"]))
    ]


@pytest.mark.parametrize(
    ("action", "resource", "expected"),
    [
        ("s3:GetObject", f"{BUCKET}/code/a.tar.gz", ALWAYS),
        ("s3:PutObject", f"{BUCKET}/code/a.tar.gz", NEVER),
        ("s3:PutObject", f"{BUCKET}/jobs/a/report.json", ALWAYS),
        ("s3:GetObject", f"{BUCKET}/other", NEVER),
        ("s3:ListBucket", BUCKET, ALWAYS),
        ("s3:GetObject", "arn:aws:s3:::datasets/a/b", ALWAYS),
        ("s3:ListBucket", "arn:aws:s3:::datasets", ALWAYS),
        ("s3:PutObject", "arn:aws:s3:::datasets/a/b", NEVER),
        ("s3:GetObject", "arn:aws:s3:::datasets-private/a", NEVER),
        ("s3:DeleteObject", "arn:aws:s3:::models/experiments/a", ALWAYS),
        ("s3:GetObject", "arn:aws:s3:::models/experiments-old/a", NEVER),
        ("secretsmanager:GetSecretValue", arn("secretsmanager", "secret:wandb-AbCdEf"), ALWAYS),
        ("secretsmanager:GetSecretValue", arn("secretsmanager", "secret:wandb-2-AbCdEf"), NEVER),
        ("secretsmanager:GetSecretValue", SECRET, ALWAYS),
        ("kms:Decrypt", KEY, ALWAYS),
        (
            "elasticfilesystem:ClientWrite",
            arn("elasticfilesystem", "file-system/<data/filesystem>"),
            ALWAYS,
        ),
    ],
)
def test_what_a_job_may_do(action, resource, expected):
    policy = synthesize(OWN).cluster.one("IAM::Policy", "JobRole")
    assert conditions_to_allow(policy, action, resource) == expected


def test_by_default_a_job_gets_only_its_clusters_bucket():
    statements = synthesize(WITHOUT_SHARED).cluster.one("IAM::Policy")["PolicyDocument"][
        "Statement"
    ]
    resources = {resource for each in statements for resource in listed(each["Resource"])}
    assert resources == {BUCKET, f"{BUCKET}/code/*", f"{BUCKET}/jobs/*"}


@pytest.mark.parametrize(
    ("action", "resource", "expected"),
    [
        ("batch:SubmitJob", arn("batch", "job-queue/batchgang_research_cpu"), TAGGING),
        ("batch:SubmitJob", arn("batch", "job-definition/batchgang_research_cpu:7"), TAGGING),
        ("batch:SubmitJob", arn("batch", "job-queue/batchgang_research-2_cpu"), NEVER),
        ("batch:TagResource", arn("batch", "job/1234"), TAGGING),
        ("batch:TerminateJob", arn("batch", "job/1234"), TAGGED),
        (
            "batch:RegisterJobDefinition",
            arn("batch", "job-definition/batchgang-image_research_1"),
            [{"BoolIfExists": {"batch:Privileged": "false"}}],
        ),
        ("batch:RegisterJobDefinition", arn("batch", "job-definition/batchgang_research_a"), NEVER),
        ("batch:UpdateComputeEnvironment", "*", NEVER),
        ("batch:DescribeJobs", "*", ALWAYS),
        ("ssm:GetParametersByPath", arn("ssm", "parameter/batchgang/research"), ALWAYS),
        ("ssm:GetParametersByPath", arn("ssm", "parameter/batchgang/research/"), ALWAYS),
        ("ssm:GetParameter", arn("ssm", "parameter/batchgang/research-2/cluster"), NEVER),
        ("logs:GetLogEvents", arn("logs", "log-group:<data/logs>:log-stream:a"), ALWAYS),
        ("logs:GetLogEvents", arn("logs", "log-group:other:log-stream:a"), NEVER),
        ("s3:PutObject", f"{BUCKET}/code/a.tar.gz", ALWAYS),
        ("s3:GetObject", f"{BUCKET}/jobs/a/report.json", ALWAYS),
        ("s3:DeleteObject", f"{BUCKET}/jobs/a/report.json", NEVER),
        ("s3:GetObject", "arn:aws:s3:::datasets/a", NEVER),
        ("s3:ListBucket", "arn:aws:s3:::datasets", ALWAYS),
        ("s3:ListBucket", "arn:aws:s3:::models", ALWAYS),
        ("s3:ListBucket", "arn:aws:s3:::datasets-private", NEVER),
        ("s3:PutObject", f"{BUCKET}/jobs/claims/a.json", ALWAYS),
        ("secretsmanager:GetSecretValue", SECRET, NEVER),
        ("kms:GenerateDataKey", KEY, [{"StringLike": {"kms:ViaService": "s3.*"}}]),
        ("ecr:DescribeImages", arn("ecr", "repository/batchgang/research"), ALWAYS),
        ("ecr:PutImage", arn("ecr", "repository/batchgang/research"), NEVER),
        ("ssm:GetParameters", arn("ssm", "parameter/cdk-bootstrap/hnb659fds/version"), ALWAYS),
    ],
)
def test_what_a_submitter_may_do(action, resource, expected):
    policy = synthesize(OWN).cluster.one("IAM::ManagedPolicy")
    assert conditions_to_allow(policy, action, resource) == expected


def test_the_submitter_policy_has_every_call_that_the_command_makes():
    """S3's actions are not named after its calls, and are above."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "cli").rglob("*.py"))
    client = r"(?:aws|\))\.(batch|ec2|ecr|logs|pricing|quotas|ssm)\w*"
    call = client + r'\.(?:get_paginator\(\s*"|(?=\w+\())(\w+)'
    made = {
        f"{service.replace('quotas', 'servicequotas')}:{method.replace('_', '')}"
        for service, method in re.findall(call, source)
    }
    statements = synthesize(STARTER).cluster.one("IAM::ManagedPolicy")["PolicyDocument"][
        "Statement"
    ]
    allowed = {action.lower() for each in statements for action in listed(each["Action"])}
    assert {"batch:submitjob", "batch:listjobs", "ecr:describeimages"} < made
    assert made - allowed == set()


def test_a_submitter_passes_only_the_job_role_and_elsewhere_only_reads():
    cluster = synthesize(OWN).cluster
    policy = cluster.one("IAM::ManagedPolicy")
    for role, expected in (("JobRole", ALWAYS), ("HostRole", NEVER)):
        role_arn = cluster.one("IAM::Role", role).ref("Arn")
        assert conditions_to_allow(policy, "iam:PassRole", role_arn) == expected
    (anywhere,) = [
        each for each in policy["PolicyDocument"]["Statement"] if each["Resource"] == "*"
    ]
    verbs = [action.partition(":")[2] for action in anywhere["Action"]]
    assert all(verb.startswith(("Describe", "Get", "List")) for verb in verbs)
    assert len(json.dumps(policy["PolicyDocument"], separators=(",", ":"))) < 6144  # IAM's limit


def test_a_long_access_list_fits_the_description_and_the_submitter_policy():
    locations = [f"{'bucket-' * 4}{n}/{'prefix/' * 8}{n}" for n in range(50)]
    access = {"read_buckets": locations, "kms_keys": [KEY]}
    storage = {"bucket": "b" * 63}
    config = {**WITHOUT_SHARED, "name": "n" * 32, "access": access, "storage": storage}
    cluster = synthesize(config).cluster
    values = {
        each["Name"].split("/", 3)[3]: each["Value"] for each in cluster.all("SSM::Parameter")
    }
    assert max(map(len, values.values())) < 4096
    assert json.loads(values["cluster"])["access_pages"] == 2
    pages = [json.loads(values[f"access/{n}"])["readable"] for n in range(2)]
    assert pages[0] + pages[1] == locations
    policy = cluster.one("IAM::ManagedPolicy", "SubmitterPolicy")
    assert conditions_to_allow(policy, "s3:ListBucket", f"arn:aws:s3:::{'bucket-' * 4}0") == ALWAYS
    # The bucket's, log group's and role's real names are longer than their stand-ins here.
    assert len(json.dumps(policy["PolicyDocument"], separators=(",", ":"))) < 6144 - 400


def test_hosts_pull_and_log_and_tasks_get_the_job_role():
    starter = synthesize(STARTER)
    host, job = (starter.cluster.one("IAM::Role", name) for name in ("HostRole", "JobRole"))
    assert host["ManagedPolicyArns"] == [
        "arn:aws:iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role"
    ]
    assert starter.cluster.one("IAM::InstanceProfile")["Roles"] == [host.ref()]
    (trust,) = job["AssumeRolePolicyDocument"]["Statement"]
    assert trust["Principal"] == {"Service": "ecs-tasks.amazonaws.com"}
    assert trust["Condition"] == {"StringEquals": {"aws:SourceAccount": ACCOUNT}}
    assert starter.fleet("gpu").container["JobRoleArn"] == job.ref("Arn")
    assert "ExecutionRoleArn" not in starter.fleet("gpu").container


def test_every_role_has_the_permissions_boundary():
    roles = [role for each in synthesize(OWN).templates for role in each.all("IAM::Role")]
    boundary = f"arn:aws:iam::{ACCOUNT}:policy/team/boundary"
    assert [role["PermissionsBoundary"] for role in roles] == [boundary] * 4


def tags_of(properties):
    tags = properties.get("Tags") or properties["FileSystemTags"]
    return tags if isinstance(tags, dict) else {each["Key"]: each["Value"] for each in tags}


def test_all_that_costs_money_carries_the_cost_tags():
    tagged = synthesize({**STARTER, "tags": {"team": "vision"}})
    expected = {"team": "vision", "batchgang:cluster": "research"}
    for resource in (
        *map(tagged.data.one, ["S3::Bucket", "EFS::FileSystem", "Logs::LogGroup"]),
        *map(tagged.images.one, ["ECR::Repository", "CodeBuild::Project"]),
        *map(tagged.cluster.one, ["EC2::NatGateway", "EC2::EIP"]),
    ):
        assert tags_of(resource.properties).items() >= expected.items()
    gpu = tagged.fleet("gpu")
    (disks,) = gpu.host["TagSpecifications"]
    for properties in (gpu.compute, disks, gpu.definition.properties):
        assert tags_of(properties).items() >= {**expected, "batchgang:fleet": "gpu"}.items()
    assert gpu.definition["PropagateTags"] is True
