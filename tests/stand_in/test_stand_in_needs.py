"""The stand-in's table of what each operation asks of IAM agrees with AWS's own reference."""

import json

import pytest
from moto.s3.models import s3_backends
from werkzeug import Request

from fake_aws.iam.needs import OPERATIONS, Asked, needs_of
from fake_aws.iam.policy import Need
from fake_aws.iam.reference import is_action, mistakes_in
from fake_aws.protocol import Call, service_model
from fake_aws.settings import ACCOUNT

ROLE = f"arn:aws:iam::{ACCOUNT}:role/a"
TASK = f"arn:aws:ecs:us-east-1:{ACCOUNT}:task/a/b"
NAMES = """jobId jobQueue jobDefinitionName logGroupName logStreamName repositoryName Name StackName
SecretId ServiceCode QuotaCode"""
PARAMETERS = {
    **dict.fromkeys(NAMES.split(), "a"),
    "jobDefinition": "a:1",
    "TopicArn": f"arn:aws:sns:us-east-1:{ACCOUNT}:a",
    **{"cluster": "a", "task": TASK, "tasks": [TASK], "Target": "ecs:a_b_c", "DocumentName": "a"},
    "containerProperties": {"privileged": False, "jobRoleArn": ROLE},
}


@pytest.fixture(scope="module")
def bucket():
    s3 = s3_backends[ACCOUNT]["aws"]
    s3.create_bucket("needs", "us-east-1")
    s3.put_object("needs", "a", b"", kms_key_id="a")
    yield "needs"
    s3.reset()


def asked(operation, bucket):
    service, name = operation.split(":")
    tags = {"tags": {"a": "b"}} if name == "SubmitJob" else {}
    body = json.dumps(PARAMETERS | tags).encode()
    if name == "DeleteObjects":
        body = b"<Delete><Object><Key>a</Key></Object></Delete>"
    headers = {"x-amz-server-side-encryption-aws-kms-key-id": "a"}
    request = Request.from_values(f"/{bucket}/a", query_string="prefix=a", headers=headers)
    return Asked(Call("key", "us-east-1", service, name), request, body, {})


def test_each_row_has_its_own_action_and_the_references_resources_and_keys(bucket):
    mistakes = []
    for operation in OPERATIONS:
        service, name = operation.split(":")
        assert name in service_model(service).operation_names
        needs = needs_of(asked(operation, bucket))
        if is_action(operation) and operation != "sts:GetCallerIdentity":
            assert operation in [need.action for need in needs]
        mistakes += [mistake for need in needs for mistake in mistakes_in(need)]
    assert mistakes == []


@pytest.mark.parametrize(
    ("need", "mistake"),
    [
        (Need("s3:HeadObject"), "there is no action"),
        (Need("batch:TerminateJob"), "is not about *"),
        (Need("batch:ListJobs", f"arn:aws:batch:us-east-1:{ACCOUNT}:job/a"), "is not about arn"),
        (Need("iam:PassRole", ROLE, {"s3:prefix": "a"}), "no condition key"),
    ],
)
def test_the_reference_finds_a_wrong_row(need, mistake):
    (found,) = mistakes_in(need)
    assert mistake in found
