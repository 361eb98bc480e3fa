"""The stand-in's logs, faults and separation of tests, as boto3 sees them."""

import json
import uuid

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError

from fake_aws.handle import Aws

QUEUE = "batchgang_fake_cpu"


@pytest.fixture(autouse=True)
def administrator(iam):
    """test_stand_in_rights.py is about the policies."""
    iam.act_as("administrator")


def client(service):
    """As the code under test would make one: from the environment."""
    return boto3.client(service, config=Config(retries={"total_max_attempts": 1}))


def stream_of(aws, job, node):
    return aws.wait(job, "RUNNING", node=node)["container"]["logStreamName"]


def messages(page):
    return [event["message"] for event in page["events"]]


def test_a_stream_appears_late(aws):
    aws.plan(simulated=True, lines=["a"], log_delay_s=600)
    stream, logs = stream_of(aws, aws.submit(["true"]), 0), aws.client("logs")
    with pytest.raises(logs.exceptions.ResourceNotFoundException, match="log stream"):
        logs.get_log_events(logGroupName=aws.cluster["log_group"], logStreamName=stream)


def test_pages_may_be_empty_and_the_end_repeats_its_token(aws):
    aws.plan(simulated=True, lines=["a", "b", "c"], page_size=2, empty_pages=1)
    job = aws.submit(["true"])
    request = {"logGroupName": aws.cluster["log_group"], "logStreamName": stream_of(aws, job, 1)}

    def read_to_the_end():
        pages = []
        while True:
            page = aws.client("logs").get_log_events(**request, startFromHead=True)
            if page["nextForwardToken"] == request.get("nextToken"):
                return pages
            pages.append(messages(page))
            request["nextToken"] = page["nextForwardToken"]

    assert read_to_the_end() == [[], ["a", "b"], [], ["c"]]
    aws.write(job, 1, ["d"])
    assert read_to_the_end() == [[], ["d"]]


def test_filtering_merges_streams_by_time(aws):
    aws.plan(simulated=True, page_size=2, empty_pages=1, repeated_tokens=0)
    job = aws.submit(["true"])
    for node, time in [(0, 10), (0, 30), (0, 50), (1, 20), (1, 40)]:
        aws.write(job, node, [str(time)], timestamp=time)
    pages = (
        aws.client("logs")
        .get_paginator("filter_log_events")
        .paginate(
            logGroupName=aws.cluster["log_group"],
            logStreamNames=[stream_of(aws, job, node) for node in (0, 1)],
            startTime=20,
        )
    )
    assert [messages(page) for page in pages] == [[], ["20", "30"], [], ["40", "50"]]


def test_throttling_strikes_the_chosen_calls_and_all_are_counted(aws):
    aws.fail("batch:Describe*", "throttle", times=2, skip=1, every=2)
    batch, statuses = client("batch"), []
    for _ in range(6):
        try:
            answer = batch.describe_jobs(jobs=["none"])
        except ClientError as error:
            answer = error.response
            assert answer["Error"]["Code"] == "TooManyRequestsException"
        statuses.append(answer["ResponseMetadata"]["HTTPStatusCode"])
    batch.list_jobs(jobQueue=QUEUE)
    assert statuses == [200, 429, 200, 429, 200, 200]
    assert aws.calls() == {"batch:DescribeJobs": 6, "batch:ListJobs": 1}


def test_each_protocol_carries_its_own_denial(aws):
    aws.fail("*", "deny")
    denials = [
        (lambda: client("ssm").get_parameter(Name="a"), "AccessDeniedException"),
        (lambda: client("s3").put_object(Bucket="abc", Key="a", Body=b"a"), "AccessDenied"),
        (lambda: client("sts").get_caller_identity(), "AccessDenied"),
        (lambda: client("ec2").describe_vpcs(), "UnauthorizedOperation"),
    ]
    for call, code in denials:
        with pytest.raises(ClientError, match=rf"\({code}\).*not authorized"):
            call()
    actions = ["ssm:GetParameter", "s3:PutObject", "sts:GetCallerIdentity", "ec2:DescribeVpcs"]
    assert list(aws.calls()) == actions


@pytest.mark.parametrize(("how", "effects"), [("drop_before", 0), ("drop_after", 1)])
def test_a_connection_drops_before_or_after_the_action(aws, how, effects):
    aws.plan(hold="RUNNABLE")
    aws.fail("*", how)
    bucket, key = aws.cluster["bucket"], uuid.uuid4().hex
    with pytest.raises(ConnectionClosedError):
        client("batch").submit_job(jobName="a", jobQueue=QUEUE, jobDefinition=QUEUE)
    with pytest.raises(ConnectionClosedError):
        client("s3").put_object(Bucket=bucket, Key=key, Body=b"a")
    assert len(aws.jobs()) == effects
    assert aws.client("s3").list_objects_v2(Bucket=bucket, Prefix=key)["KeyCount"] == effects


def test_a_reply_stands_in_for_the_true_state_until_healed(aws):
    aws.reply("ec2:DescribeVpcs", {"Vpcs": [{"VpcId": "vpc-1", "IsDefault": True}]})
    ec2 = client("ec2")
    assert ec2.describe_vpcs()["Vpcs"] == [{"VpcId": "vpc-1", "IsDefault": True}]
    aws.heal()
    assert aws.cluster["vpc"] in [each["VpcId"] for each in ec2.describe_vpcs()["Vpcs"]]


def test_tests_do_not_see_each_other(aws, stand_in, tmp_path_factory):
    other = Aws(stand_in, tmp_path_factory.mktemp("other"))
    other.plan(hold="RUNNABLE")
    job = other.submit(["true"])
    other.fail("*", "deny")
    other.change_queue("cpu", state="DISABLED")
    batch = client("batch")
    assert batch.describe_jobs(jobs=[job])["jobs"] == []
    assert batch.describe_job_queues(jobQueues=[QUEUE])["jobQueues"][0]["state"] == "ENABLED"
    assert not other.calls()
    other.close()


def test_prices_need_tight_filters_and_quotas_can_be_set(aws):
    def prices(**fields):
        filters = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in fields.items()]
        found = aws.client("pricing").get_products(ServiceCode="AmazonEC2", Filters=filters)
        return [
            float(rate["pricePerUnit"]["USD"])
            for text in found["PriceList"]
            for offer in json.loads(text)["terms"]["OnDemand"].values()
            for rate in offer["priceDimensions"].values()
        ]

    loose = {"instanceType": "c6i.xlarge", "operation": "RunInstances"}
    assert len(prices(**loose)) > 1
    assert prices(**loose, tenancy="Shared", capacitystatus="Used") == [0.17]
    aws.set_quota("L-417A185B", 0)
    quota = client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode="L-417A185B")
    assert quota["Quota"]["Value"] == 0
