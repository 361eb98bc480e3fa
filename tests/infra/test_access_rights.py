"""Asks the policies what they allow, and checks the boundary and the tags."""

import json
import re

import pytest
from sample_configs import KEY, OWN, ROOT, SECRET, STARTER, WITH_SHELL, WITHOUT_SHARED
from synthesis import ACCOUNT, needs_cdk, synthesize

from fake_aws.iam.policy import Need, Policy, listed
from fake_aws.iam.reference import is_action

pytestmark = needs_cdk

BUCKET = "arn:aws:s3:::<data/bucket>"
ALWAYS, NEVER = True, False
TAGGING, TAGGED = "aws:RequestTag/batchgang:cluster", "aws:ResourceTag/batchgang:cluster"


def arn(service, resource):
    return f"arn:aws:{service}:us-east-1:{ACCOUNT}:{resource}"


OWN_DEFINITION = arn("batch", "job-definition/batchgang-image_research_1")


def allows(policy, action, resource, context=None):
    statements = policy["PolicyDocument"]["Statement"]
    return Policy(statements).allows(Need(action, resource, context or {}))


@pytest.mark.parametrize(
    ("action", "resource", "expected"),
    [
        ("s3:GetObject", f"{BUCKET}/code/a.tar.gz", ALWAYS),
        ("s3:PutObject", f"{BUCKET}/code/a.tar.gz", NEVER),
        ("s3:PutObject", f"{BUCKET}/jobs/a/report.json", ALWAYS),
        ("s3:GetObject", f"{BUCKET}/other", NEVER),
        ("s3:ListBucket", BUCKET, ALWAYS),
        ("s3:ListBucketMultipartUploads", BUCKET, ALWAYS),
        ("s3:GetObject", "arn:aws:s3:::datasets/a/b", ALWAYS),
        ("s3:ListBucket", "arn:aws:s3:::datasets", ALWAYS),
        ("s3:PutObject", "arn:aws:s3:::datasets/a/b", NEVER),
        ("s3:GetObject", "arn:aws:s3:::datasets-private/a", NEVER),
        ("s3:DeleteObject", "arn:aws:s3:::models/experiments/a", ALWAYS),
        ("s3:GetObject", "arn:aws:s3:::models/experiments-old/a", NEVER),
        ("secretsmanager:GetSecretValue", arn("secretsmanager", "secret:wandb-AbCdEf"), ALWAYS),
        ("secretsmanager:GetSecretValue", arn("secretsmanager", "secret:wandb-2-AbCdEf"), NEVER),
        ("secretsmanager:GetSecretValue", arn("secretsmanager", "secret:rds!db-1-AbCdEf"), ALWAYS),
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
    assert allows(policy, action, resource) == expected


def test_by_default_a_job_gets_only_its_clusters_bucket():
    statements = synthesize(WITHOUT_SHARED).cluster.one("IAM::Policy", "JobRole")["PolicyDocument"][
        "Statement"
    ]
    resources = {resource for each in statements for resource in listed(each["Resource"])}
    assert resources == {BUCKET, f"{BUCKET}/code/*", f"{BUCKET}/jobs/*"}


@pytest.mark.parametrize(
    ("action", "resource", "expected"),
    [
        ("batch:SubmitJob", arn("batch", "job-queue/batchgang_research_cpu"), NEVER),
        ("batch:TerminateJob", arn("batch", "job/1234"), NEVER),
        ("batch:RegisterJobDefinition", OWN_DEFINITION, ALWAYS),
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
        ("kms:GenerateDataKey", KEY, NEVER),
        ("ecr:DescribeImages", arn("ecr", "repository/batchgang/research"), ALWAYS),
        ("ecr:PutImage", arn("ecr", "repository/batchgang/research"), NEVER),
        ("ssm:GetParameters", arn("ssm", "parameter/cdk-bootstrap/hnb659fds/version"), ALWAYS),
    ],
)
def test_what_a_submitter_may_do(action, resource, expected):
    policy = synthesize(OWN).cluster.one("IAM::ManagedPolicy")
    assert allows(policy, action, resource) == expected


@pytest.mark.parametrize(
    ("action", "resource", "key", "right", "wrong"),
    [
        ("batch:SubmitJob", "job-queue/batchgang_research_cpu", TAGGING, "research", "other"),
        ("batch:SubmitJob", "job-definition/batchgang_research_a:7", TAGGING, "research", "other"),
        ("batch:TagResource", "job/1234", TAGGING, "research", "research-2"),
        ("batch:TerminateJob", "job/1234", TAGGED, "research", "other"),
        ("batch:RegisterJobDefinition", OWN_DEFINITION, "batch:Privileged", "false", "true"),
        ("kms:GenerateDataKey", KEY, "kms:ViaService", "s3.us-east-1.amazonaws.com", "ssm.a"),
    ],
)
def test_what_a_submitter_may_do_on_a_condition(action, resource, key, right, wrong):
    policy = synthesize(OWN).cluster.one("IAM::ManagedPolicy")
    resource = resource if resource.startswith("arn:") else arn("batch", resource)
    assert allows(policy, action, resource, {key: right})
    assert not allows(policy, action, resource, {key: wrong})


def test_the_right_tag_opens_no_other_clusters_queue():
    policy = synthesize(OWN).cluster.one("IAM::ManagedPolicy")
    queue = arn("batch", "job-queue/batchgang_research-2_cpu")
    assert not allows(policy, "batch:SubmitJob", queue, {TAGGING: "research"})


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
    before_there_is_a_policy = {"ec2:describeaddresses", "ec2:describevpcs"}
    assert made - allowed == {*before_there_is_a_policy, "ssm:startsession"}  # the shell's


def test_a_shell_has_a_policy_of_its_own_that_reaches_only_the_clusters_tasks():
    assert not re.search("ssmmessages|ExecuteCommand", json.dumps(synthesize(STARTER).cluster.raw))
    with_shell = synthesize(WITH_SHELL)
    cluster, gpu = with_shell.cluster, with_shell.fleet("gpu")
    assert gpu.container["EnableExecuteCommand"] is True
    job_role = cluster.one("IAM::Policy", "JobRole")
    assert allows(job_role, "ssmmessages:CreateControlChannel", "*") == ALWAYS
    assert "ssm:StartSession" not in str(cluster.one("IAM::ManagedPolicy", "SubmitterPolicy"))
    policy = cluster.one("IAM::ManagedPolicy", "ShellPolicy")
    name = {"Fn::Select": [1, {"Fn::Split": ["/", gpu.environment.ref()]}]}
    for resource, expected in [
        (arn("ecs", f"task/AWSBatch-{name}-0a1b/2c3d"), ALWAYS),
        (arn("ecs", f"cluster/{name}_Batch_0a1b"), ALWAYS),
        (arn("ecs", "task/AWSBatch-another-0a1b/2c3d"), NEVER),
        (arn("ec2", "instance/i-0a1b"), NEVER),
        ("arn:aws:ssm:us-east-1::document/AWS-StartPortForwardingSessionToRemoteHost", NEVER),
    ]:
        for action in ("ecs:ExecuteCommand", "ssm:StartSession"):
            assert allows(policy, action, resource) == expected, resource
    statements = [each for p in (policy, job_role) for each in p["PolicyDocument"]["Statement"]]
    assert all(is_action(action) for each in statements for action in listed(each["Action"]))


def test_iam_knows_every_action_in_the_policies():
    """IAM takes a misspelt action without a word."""
    cluster = synthesize(OWN).cluster
    for policy in (cluster.one("IAM::ManagedPolicy"), cluster.one("IAM::Policy", "JobRole")):
        statements = policy["PolicyDocument"]["Statement"]
        actions = [action for each in statements for action in listed(each["Action"])]
        assert actions and [action for action in actions if not is_action(action)] == []


def test_a_submitter_passes_only_the_job_role_and_elsewhere_only_reads():
    cluster = synthesize(OWN).cluster
    policy = cluster.one("IAM::ManagedPolicy")
    for role, expected in (("JobRole", ALWAYS), ("HostRole", NEVER)):
        role_arn = cluster.one("IAM::Role", role).ref("Arn")
        assert allows(policy, "iam:PassRole", role_arn) == expected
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
    assert allows(policy, "s3:ListBucket", f"arn:aws:s3:::{'bucket-' * 4}0") == ALWAYS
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
    assert [role["PermissionsBoundary"] for role in roles] == [boundary] * 5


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
