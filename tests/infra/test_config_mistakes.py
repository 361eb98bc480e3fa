"""A mistake gives one message: the key, the reason and the nearest valid value."""

import copy
import datetime
import functools
import math
import os
import re
import subprocess
import sys

import pytest
from sample_configs import (
    BLOCK,
    DEFAULT_GROUP,
    FILE_SYSTEM,
    LUSTRE,
    NEW_TYPE,
    OWN,
    OWN_NETWORK,
    RESERVATION,
    ROOT,
    STARTER_TEXT,
    SUBNETS,
    VPC,
    config,
    fleet,
)

from batchgang_infra.config.load import parse_config
from batchgang_infra.model.fleet_plan import plan_fleets
from batchgang_runtime.model.errors import ConfigError


def with_fleet(*args, **keys):
    return config(fleets={"a": fleet(*args, **keys)})


def without(key):
    return {name: value for name, value in config().items() if name != key}


# The config, the key that is blamed, and the advice that follows the reason.
MISTAKES = [
    (with_fleet(max_node=2), "fleets.a.max_node: unknown key", 'Did you mean "max_nodes"?'),
    (config(fleet={}), "fleet: unknown key", 'Did you mean "fleets"?'),
    (with_fleet(region="us-east-1"), "fleets.a.region: unknown key", "above the first [table]"),
    (config(iommu="off"), "iommu: unknown key", "under [fleets.NAME]"),
    (with_fleet("p5.48xlrge"), "fleets.a.instance_type: 'p5.48xlrge' is not", '"p5.48xlarge"?'),
    (with_fleet("ml.p4d.24xlarge"), "fleets.a.instance_type: ", '"p4d.24xlarge"?'),
    (with_fleet("g7e.48xlarge"), "fleets.a.instance_type: ", '[instance_types."g7e.48xlarge"]'),
    (with_fleet("p3dn.24xlarge"), "fleets.a.instance_type: Batch's NVIDIA AMI does not", "g4dn"),
    (config(region="us-est-1"), "region: 'us-est-1' is not a region", 'Did you mean "us-'),
    (config(zone="us-west-2b"), "zone: 'us-west-2b' is not a zone of us-east-1", '"us-east-1b"?'),
    (config(zone="us-east-1"), "zone: 'us-east-1' is not a zone", '"us-east-1a"?'),
    (with_fleet(zone="use1-az4"), "fleets.a.zone: 'use1-az4' is not a zone", "a zone's id"),
    (with_fleet("g5.4xlarge", efa=True), "fleets.a.efa: g5.4xlarge has no EFA", "g5.8xlarge"),
    (with_fleet(iommu="pt"), 'fleets.a.iommu: "pt" is not one of "host", ', "Did you mean"),
    (with_fleet(iommu="pass-through"), "fleets.a.iommu: ", 'Did you mean "passthrough"?'),
    (with_fleet(capacity_block=BLOCK), "fleets.a.capacity_block: ", '"capacity_reservation"?'),
    (with_fleet(min_bandwidth=30), "fleets.a.min_bandwidth: no job could pass", "less than 5."),
    (with_fleet(idle_timeout="1 5h"), "fleets.a.idle_timeout: '1 5h' is not a number of", ""),
    (with_fleet(idle_timeout=True), "fleets.a.idle_timeout: True is not a number of", ""),
    (with_fleet(keep_warm_minutes=5), "fleets.a.keep_warm_minutes: Batch keeps", "Use 20"),
    (with_fleet(max_nodes=0), "fleets.a.max_nodes: must be at least 1", "value is 1."),
    (with_fleet(max_nodes="4"), 'fleets.a.max_nodes: is "4", but must be a whole number', ""),
    (with_fleet("p5.48xlarge", max_nodes=300), "fleets.a.max_nodes: a node takes 33", "most 248"),
    (with_fleet(ami="ami-1; reboot"), "fleets.a.ami: 'ami-1; reboot' is not an id like", ""),
    (
        with_fleet("p5.48xlarge", capacity_block=BLOCK, placement_group="ours"),
        "fleets.a.placement_group: a Capacity Block cannot",
        "Remove it",
    ),
    (
        with_fleet("p5.48xlarge", capacity_block=BLOCK, capacity_reservation=RESERVATION),
        "fleets.a.capacity_block: ",
        "a fleet for each",
    ),
    (without("name"), "name: missing", 'name = "research"'),
    (without("fleets"), "fleets: missing", "[fleets.gpu]"),
    (config(fleets={}), "fleets: missing", "[fleets.gpu]"),
    (config(fleets={"a": {"instance_type": "c6i.large"}}), "fleets.a.max_nodes: missing", "= 2"),
    (config(fleets={"a b": fleet()}), "fleets.\"a b\": 'a b' is not a name like", ""),
    (config(name="my_team"), "name: 'my_team' is not a name like team-2", ""),
    (config(storage={"log_retention_days": 100}), "storage.log_retention_days: ", "mean 90?"),
    (config(network={"cidr": "172.17.0.0/16"}), "network.cidr: '172.17.0.0/16' is not", ""),
    (config(network={"subnets": SUBNETS}), "network.vpc_id: missing", "Add the VPC"),
    (config(network={**OWN_NETWORK, "cidr": "10.1.0.0/16"}), "network.cidr: ", "Remove it"),
    (config(network={"vpc_id": VPC}), "network.subnets: fleet cpu is in", "Add us-east-1a ="),
    (
        config(network={"vpc_id": VPC, "subnets": SUBNETS}),
        "network.default_security_group: missing",
        f"named default in {VPC}",
    ),
    (
        config(network={"default_security_group": DEFAULT_GROUP}),
        "network.default_security_group: ",
        "add vpc_id",
    ),
    (config(shared={"type": "lustre", "id": FILE_SYSTEM}), "shared.mount_name: missing", "aws fsx"),
    (config(shared={**LUSTRE, "type": "efs"}), "shared.mount_name: it has no meaning", "Remove"),
    (config(shared={"type": "none", "id": FILE_SYSTEM}), "shared.id: it has no meaning", "Remove"),
    (config(access={"secrets": "wandb"}), 'access.secrets: is "wandb", but must be a list', ""),
    (config(access={"read_buckets": ["*"]}), "access.read_buckets: '*' is not a bucket", ""),
    (config(images={"gpu": {"apt": ["a && b"]}}), "images.gpu.apt: 'a && b' is not one", ""),
    (config(images={"gpu": {"base": "$(id)"}}), "images.gpu.base: '$(id)' is not an image", ""),
    (config(images={"gpu": {"uri": "a:1", "apt": []}}), "images.gpu.apt: a prebuilt", "as base"),
    (config(images={"cpu": {"nvcc": True}}), "images.cpu.nvcc: ", "[images.gpu]"),
    (config(tags={"batchgang:cluster": "other"}), 'tags."batchgang:cluster": ', ""),
    (
        config(instance_types={"g7e": {"48xlarge": NEW_TYPE}}),
        "instance_types.g7e.48xlarge: the name needs quotes",
        '[instance_types."g7e.48xlarge"]',
    ),
    (
        config(instance_types={"x.1": {**NEW_TYPE, "efas": 5}}),
        'instance_types."x.1": a card holds one EFA, so network_cards must be at least 5',
        "",
    ),
    (
        config(instance_types={"x.1": {**NEW_TYPE, "memory_gib": math.inf}}),
        'instance_types."x.1".memory_gib: is Infinity, but must be a finite number',
        "",
    ),
]


@pytest.mark.parametrize(("data", "start", "advice"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_names_its_key_reason_and_fix(data, start, advice):
    with pytest.raises(ConfigError) as raised:
        parse_config(data)
    assert str(raised.value).startswith(start)
    assert advice in raised.value.advice


def places(value, path=()):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (*path, key)
            yield from places(inner, (*path, key))


ODD_VALUES = [
    *["", " ", "\0", "a\nb", "é", "-az1", "us-east-1z", True, datetime.date(2026, 1, 1)],
    *[-1, 0, 10**30, 0.5, math.nan, math.inf, [], [1], [[]], {}, {"": {}}, {"[key]": ""}],
]


@pytest.mark.parametrize("value", ODD_VALUES, ids=ascii)
def test_an_odd_value_anywhere_is_accepted_or_explained(value):
    for *tables, key in places(OWN):
        data = copy.deepcopy(OWN)
        functools.reduce(dict.get, tables, data)[key] = value
        try:
            plans = plan_fleets(parse_config(data).config)
        except ConfigError as error:
            assert re.fullmatch(r"\S.*: .+", str(error))
        else:
            assert all(plan.memory_mib > 0 for plan in plans)


def test_the_cdk_app_prints_one_message_and_no_traceback(tmp_path):
    file = tmp_path / "other.toml"
    file.write_text(STARTER_TEXT.replace("g5.12xlarge", "g5.12xlrge"))
    app = subprocess.run(
        [sys.executable, ROOT / "app.py"],
        env={**os.environ, "BATCHGANG_CONFIG": str(file)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    problem, advice = app.stderr.splitlines()
    assert app.returncode == 78
    assert problem.startswith(f"error: {file}: fleets.gpu.instance_type: 'g5.12xlrge' is not")
    assert advice.startswith('Did you mean "g5.12xlarge"?')
