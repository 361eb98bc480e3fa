"""Finding a cluster, a caller and a price, and what is said when that fails."""

import json
import os
import sys

import boto3
import pytest
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from botocore.stub import Stubber

from batchgang.aws.cluster import find_target, open_cluster, read_cluster
from batchgang.aws.errors import BOTO_ERRORS, explain, is_transient
from batchgang.aws.identity import name_in_arn
from batchgang.aws.pricing import on_demand_price
from batchgang.aws.session import Aws
from batchgang_runtime.model.errors import ConfigError

CONFIG = """name = "mine"
region = "eu-west-1"
zone = "eu-west-1a"
fleets.cpu = { instance_type = "c6i.xlarge", max_nodes = 2 }
"""


@pytest.fixture(autouse=True)
def bare_shell(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "BATCHGANG_"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.chdir(tmp_path)


def target(name=None, region=None):
    found = find_target(name, region, boto3.Session())
    return found.name, found.region


def test_flags_win_over_the_variable_and_that_over_the_config(tmp_path, monkeypatch):
    (tmp_path / "batchgang.toml").write_text(CONFIG)
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert target() == target("mine") == ("mine", "eu-west-1")
    monkeypatch.setenv("BATCHGANG_CLUSTER", "theirs")
    assert target() == ("theirs", "us-west-2")
    assert target("Mine", "us-east-2") == ("mine", "us-east-2")


def test_a_broken_config_stops_only_those_who_rely_on_it(tmp_path):
    (tmp_path / "batchgang.toml").write_text("name = ")
    assert target("mine", "us-east-1") == ("mine", "us-east-1")
    with pytest.raises(ConfigError, match="not valid TOML"):
        target()


@pytest.mark.parametrize(
    ("name", "region", "profile", "start"),
    [
        (None, None, None, "no cluster is named"),
        ("mine", None, None, "no AWS region is set"),
        ("mine", "us-east-1a", None, "'us-east-1a' is not a region"),
        ("a/b", "us-east-1", None, "'a/b' is not a cluster's name"),
        ("mine", "us-east-1", None, "no AWS credentials were found"),
        ("mine", "us-east-1", "gone", "there is no AWS profile 'gone'"),
    ],
)
def test_what_is_missing_is_said_in_one_line(monkeypatch, name, region, profile, start):
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(ConfigError) as error:
        open_cluster(name, region)
    (line,) = error.value.full_text.splitlines()
    assert line.startswith(f"error: {start}")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z", "credentials have expired"),
        ("AWS_ENDPOINT_URL", "no url", "cannot use your AWS settings"),
        ("AWS_SECRET_ACCESS_KEY", "", "credentials cannot be used"),
    ],
)
def test_bad_aws_settings_are_named(monkeypatch, name, value, message):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        open_cluster("mine", "us-east-1")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('{"version": 2}', "upgrade batchgang"),
        ("[", "not a cluster's"),
        ('{"version": 1}', "incomplete"),
    ],
)
def test_a_description_that_cannot_be_read_is_refused(value, message):
    aws = Aws("us-east-1", boto3.Session("testing", "testing"))
    with Stubber(aws.ssm) as ssm, pytest.raises(ConfigError, match=message):
        parameter = {"Name": "/batchgang/mine/cluster", "Value": value}
        ssm.add_response("get_parameters", {"Parameters": [parameter]})
        read_cluster(aws, "mine")


def test_a_denial_keeps_its_reason_and_a_dead_network_names_the_host():
    message = (
        "User: arn:aws:iam::1:user/ci is not authorized to perform: batch:SubmitJob on resource: "
        "arn:aws:batch:us-east-1:1:job/* with an explicit deny in a service control policy"
    )
    denied = boto.ClientError({"Error": {"Code": "AccessDeniedException", "Message": message}}, "X")
    assert explain(denied).startswith(
        "AWS denied batch:SubmitJob with an explicit deny in a service control policy: "
    )
    page = ResponseParserError("Unable to parse response: <html>")
    assert "proxy" in explain(page) and is_transient(page) and isinstance(page, BOTO_ERRORS)
    unreachable = boto.EndpointConnectionError(endpoint_url="https://batch.test/v1/x?signed")
    assert explain(unreachable).startswith("no answer from AWS at batch.test: ")


@pytest.mark.parametrize(
    ("resource", "name"),
    [
        ("user/team/a,b", "user/team/a_b"),
        ("assumed-role/Research/ci@example.com", "assumed-role/Research/ci@example.com"),
        ("assumed-role/Research/botocore-session-1766650000", "assumed-role/Research/PC_kim"),
    ],
)
def test_a_caller_keeps_one_name_between_sign_ins(resource, name):
    assert name_in_arn(f"arn:aws:sts::123456789012:{resource}", "PC\\kim") == name


def test_a_price_is_never_picked_from_several():
    def product(usd):
        dimension = {"unit": "Hrs", "pricePerUnit": {"USD": usd}}
        return json.dumps({"terms": {"OnDemand": {"a": {"priceDimensions": {"b": dimension}}}}})

    assert on_demand_price([product("0.0000"), product("55.04")]) == 55.04
    for unclear in ([], [product("0")], [product("1"), product("2")], ["{}"], ["<html>"]):
        assert on_demand_price(unclear) is None


class Signed(Exception):
    """The request is ready, and is not sent."""


@pytest.mark.parametrize(
    ("service", "call"),
    [
        ("batch", lambda client: client.describe_jobs(jobs=["a"])),
        ("s3", lambda client: client.put_object(Bucket="bucket", Key="key", Body=b"text")),
    ],
)
def test_ctrl_c_at_any_moment_of_signing_stays_a_ctrl_c(service, call):
    session = boto3.Session("AKIAFAKE", "testing")
    client, calls_left = getattr(Aws("us-east-1", session), service), 0

    def interrupt(*_):
        nonlocal calls_left
        if (calls_left := calls_left - 1) == 0:
            raise KeyboardInterrupt

    def stop(**_):
        sys.settrace(None)
        raise Signed

    def sign(interrupt_at):
        nonlocal calls_left
        calls_left = interrupt_at
        try:
            call(client)
        finally:
            sys.settrace(None)

    client.meta.events.register("before-sign", lambda **_: sys.settrace(interrupt))
    client.meta.events.register_last("request-created", stop)
    for _ in range(2):  # the first fills caches
        with pytest.raises(Signed):
            sign(0)
    moments = -calls_left
    assert moments > 50
    for moment in range(1, moments):
        with pytest.raises(KeyboardInterrupt):
            sign(moment)


def test_the_nearest_config_is_found_from_a_subfolder(tmp_path, monkeypatch):
    (tmp_path / "batchgang.toml").write_text(CONFIG.replace("mine", "outer"))
    (inner := tmp_path / "project/src/models").mkdir(parents=True)
    (tmp_path / "project/batchgang.toml").write_text(CONFIG)
    monkeypatch.chdir(inner)
    target = find_target(None, None, boto3.Session())
    assert (target.name, target.region) == ("mine", "eu-west-1")
