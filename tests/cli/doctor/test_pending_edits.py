"""What a deploy would do to a running job, from plain data."""

from dataclasses import replace

import pytest

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.doctor.edits import judge_edits
from batchgang_infra.config.load import parse_config
from batchgang_infra.host.fingerprint import hosts_fingerprint
from batchgang_infra.model.fleet_plan import plan_fleets

BLOCK = {"capacity_block": "cr-0123456789abcdef0"}
CLUSTER = Cluster(
    "a", "us-east-1", {}, "ours", "logs", "efs", "vpc-1", "sg", "role", "policy", "fs-1"
)


def project(fleet, name="gpu", **keys):
    usual = {"instance_type": "p5.48xlarge", "max_nodes": 2, "zone": "us-east-1a"}
    top = {"name": "a", "region": "us-east-1", "zone": "us-east-1a"}
    return parse_config({**top, "fleets": {name: usual | fleet}, **keys})


def first_release(fleet):
    facts = ("p5.48xlarge", 2, 192, 8, 32, 3200, "us-east-1a", "s", fleet.get("capacity_block"))
    return FleetInfo("gpu", "q", "d", "e", "i", *facts)


def deployed(fleet):
    config = project(fleet).config
    (plan,) = plan_fleets(config)
    hosts = hosts_fingerprint(plan, config, None)
    return replace(first_release(fleet), hosts=hosts, environment_kind=plan.environment_kind)


def said(edited, fleet, cluster=CLUSTER):
    found = judge_edits(edited, cluster, fleet, ["1234abcd"])
    return f"{found.status.value}: {found.detail}" if found else "nothing"


@pytest.mark.parametrize(
    ("before", "edit", "status", "words"),
    [
        ({}, {"max_nodes": 9, "min_bandwidth": 50}, "nothing", ""),
        (BLOCK, {"max_nodes": 9}, "nothing", ""),
        ({}, {"root_disk_gib": 500}, "warning", "5 days"),
        ({}, {"zone": "us-east-1b"}, "problem", "moves the fleet"),
        ({}, {"efa": False}, "problem", "replaces the compute environment"),
        ({}, BLOCK, "problem", "replaces the compute environment"),
        (BLOCK, {"keep_warm_minutes": 20}, "problem", "replaces the compute environment"),
        (BLOCK, {"host_setup": 2}, "problem", "replaces the compute environment"),
    ],
)
def test_an_edit_of_a_fleet(before, edit, status, words):
    text = said(project(before | edit), deployed(before))
    assert text.startswith(status) and words in text


@pytest.mark.parametrize(
    ("edit", "was", "words"),
    [
        ({"name": "renamed"}, {}, "removes the fleet"),
        ({"storage": {"bucket": "theirs"}}, {}, "takes the bucket away"),
        ({}, {"given": ["bucket"]}, "takes the bucket away"),
        ({"storage": {"bucket": "ours"}}, {"given": ["bucket"]}, "nothing"),
        ({"shared": {"type": "none"}}, {}, "takes /shared away"),
        ({}, {"shared": "none"}, "nothing"),
        ({}, {"given": ["vpc"]}, "changes the VPC"),
        ({"zone": "us-east-1c"}, {"nat_zone": "us-east-1a"}, "move the NAT"),
    ],
)
def test_an_edit_of_the_cluster(edit, was, words):
    assert words in said(project({}, **edit), deployed({}), replace(CLUSTER, **was))


def test_an_upgrade_brings_new_hosts_but_not_to_a_capacity_block():
    assert "5 days" in said(project({}), first_release({}))
    unseen = said(project(BLOCK | {"keep_warm_minutes": 20}), first_release(BLOCK))
    assert unseen.startswith("unknown") and "5 days" not in unseen
    assert said(project(BLOCK | {"host_setup": 2}), first_release(BLOCK)).startswith("problem")
