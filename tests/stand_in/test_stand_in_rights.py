"""The stand-in holds the command and the nodes to the deployed policies."""

import io
import uuid

import boto3
import pytest
from botocore.exceptions import ClientError

from fake_aws.iam.policy import Need, NotModelledError, Policy
from fake_aws.settings import NODE_KEY
from support.in_process import command_in

QUEUE = "batchgang_fake_cpu"
ANYTHING = {"Effect": "Allow", "Action": "*", "Resource": "*"}


@pytest.fixture
def denied(iam):
    """Makes a call that must be denied. Returns the error's code, and what IAM lacked."""

    def call(method, *arguments, **request):
        with pytest.raises(ClientError) as refusal:
            method(*arguments, **request)
        (lacked,) = iam.denials()
        return f"{refusal.value.response['Error']['Code']} {lacked}"

    return call


@pytest.mark.parametrize(
    "more",
    [
        {"NotAction": "s3:*"},
        {"Resource": "arn:aws:s3:::a/${aws:username}"},
        {"Condition": {"ArnLike": {"kms:ViaService": "a"}}},
        {"Condition": {"StringEquals": {"aws:SourceVpc": "a"}}},
    ],
)
def test_grammar_that_is_not_modelled_is_never_guessed(more):
    with pytest.raises(NotModelledError):
        Policy([{**ANYTHING, **more}])


def test_patterns_are_iams_and_a_deny_wins():
    allow = {"Effect": "Allow", "Action": "S3:get*", "Resource": ["a/[b]/?", "c/*"]}
    policy = Policy([allow, {**ANYTHING, "Effect": "Deny", "Resource": "c/no"}])
    resources = ["a/[b]/1", "a/b/1", "a/[b]/12", "A/[b]/1", "c/d/e", "c/no"]
    allowed = [each for each in resources if policy.allows(Need("s3:GetObject", each))]
    assert allowed == ["a/[b]/1", "c/d/e"] and not policy.allows(Need("s3:PutObject", "c/d"))


def test_a_right_that_is_taken_away_stops_the_command(aws, iam, monkeypatch, capsys):
    aws.plan(simulated=True, hold="SUBMITTED")
    batchgang = command_in(aws.folder, monkeypatch, capsys)
    submit = ("submit", "--fleet", "cpu", "--detach", "--no-upload", "--", "true")
    assert batchgang(*submit).returncode == 0
    iam.deny("batch:TagResource")
    done = batchgang(*submit)
    assert done.returncode == 78 and "AWS denied batch:TagResource" in done.stderr
    assert len(aws.jobs()) == len(iam.denials()) == 1


def test_batchs_conditions_are_held_to(aws, denied):
    aws.plan(simulated=True, hold="SUBMITTED")
    batch = boto3.client("batch")
    job = {"jobName": "a", "jobQueue": QUEUE, "jobDefinition": QUEUE}
    for tags in ({}, {"batchgang:cluster": "other"}):
        lacked = denied(batch.submit_job, **job, tags=tags)
        assert lacked.startswith("AccessDeniedException submitter: batch:SubmitJob")
    own = batch.submit_job(**job, tags={"batchgang:cluster": "fake"})["jobId"]
    batch.terminate_job(jobId=own, reason="a")
    foreign = aws.submit(["true"], tags={"batchgang:cluster": "other"})
    assert "batch:TerminateJob" in denied(batch.terminate_job, jobId=foreign, reason="a")

    def register(**changes):
        (fleets,) = batch.describe_job_definitions(jobDefinitionName=QUEUE)["jobDefinitions"]
        nodes = fleets["nodeProperties"]
        nodes["nodeRangeProperties"][0]["container"].update(changes)
        name = "batchgang-image_fake_a"
        batch.register_job_definition(
            jobDefinitionName=name, type="multinode", nodeProperties=nodes
        )

    register(privileged=False)
    assert "batch:RegisterJobDefinition" in denied(register, privileged=True)
    assert "iam:PassRole" in denied(register, jobRoleArn="arn:aws:iam::123456789012:role/admin")


def test_the_nodes_and_the_submitter_have_their_own_rights(aws, denied):
    as_node = {"aws_access_key_id": aws.env["AWS_ACCESS_KEY_ID"] + NODE_KEY}
    node, submitter = boto3.client("s3", **as_node, aws_secret_access_key="a"), boto3.client("s3")
    code, output = (
        {"Bucket": aws.cluster["bucket"], "Key": f"{top}/{uuid.uuid4()}"}
        for top in ("code", "jobs")
    )
    submitter.put_object(**code)
    node.copy_object(**output, CopySource=code)
    assert denied(node.put_object, **code).startswith("AccessDenied job: s3:PutObject")
    assert "submitter: s3:DeleteObject" in denied(submitter.delete_object, **output)
    node.delete_object(**output)
    private = {**code, "Key": str(uuid.uuid4())}
    assert "s3:GetObject" in denied(node.copy_object, **output, CopySource=private)
    assert denied(boto3.client("ec2").describe_nat_gateways).startswith("UnauthorizedOperation")


def test_a_users_bucket_needs_its_key_and_a_missing_object_the_right_to_list(aws, iam, denied):
    bucket, key = str(uuid.uuid4()), "arn:aws:kms:us-east-1:123456789012:key/a"
    default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": key}
    rules = {"Rules": [{"ApplyServerSideEncryptionByDefault": default}]}
    aws.client("s3").create_bucket(Bucket=bucket)
    aws.client("s3").put_bucket_encryption(Bucket=bucket, ServerSideEncryptionConfiguration=rules)
    iam.allow(["s3:GetObject", "s3:PutObject"], f"arn:aws:s3:::{bucket}/*")
    s3, where = boto3.client("s3"), {"Bucket": bucket, "Key": "a"}
    assert "403 submitter: s3:ListBucket" in denied(s3.head_object, **where)
    assert "kms:GenerateDataKey" in denied(s3.put_object, **where)
    iam.allow("kms:GenerateDataKey", key)
    s3.put_object(**where)
    assert "kms:Decrypt" in denied(s3.get_object, **where)
    assert "kms:Decrypt" in denied(s3.create_multipart_upload, **where)
    iam.allow("kms:Decrypt", key)
    s3.upload_fileobj(io.BytesIO(bytes(9 * 2**20)), bucket, "a")
    assert aws.calls("s3:UploadPart") and s3.get_object(**where)["ContentLength"] == 9 * 2**20


def test_an_operation_with_no_row_is_never_let_through(aws, denied):
    lacked = denied(boto3.client("s3").get_object_tagging, Bucket=aws.cluster["bucket"], Key="a")
    assert lacked.startswith("NotImplemented") and "no row for s3:GetObjectTagging" in lacked
