"""The configs that the tests share. Each is synthesized once, so each covers many options."""

import re
import sys
from pathlib import Path

from batchgang_infra.model.catalog import catalog

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
FIRST_TEXT = (ROOT / "batchgang.toml").read_text("utf-8")
# The starter once its user has taken the next step, and switched on its GPU fleet.
STARTER_TEXT = re.sub(
    r"# \[fleets\.gpu\]\n(# .*\n)+", lambda found: found[0].replace("# ", ""), FIRST_TEXT
)
STARTER = tomllib.loads(STARTER_TEXT)

BLOCK = "cr-0b10c0000000000000"
RESERVATION = "cr-0aaaaaaaaaaaaaaaa"
RESERVATION_GROUP = "arn:aws:resource-groups:us-east-1:111122223333:group/reserved"
VPC, DEFAULT_GROUP = "vpc-0123456789abcdef0", "sg-0defa000000000000"
SUBNETS = {"us-east-1a": "subnet-0aaaaaaaaaaaaaaaa", "us-east-1b": "subnet-0bbbbbbbbbbbbbbbb"}
OWN_NETWORK = {"vpc_id": VPC, "default_security_group": DEFAULT_GROUP, "subnets": SUBNETS}
FILE_SYSTEM, FILE_SYSTEM_GROUP = "fs-0123456789abcdef0", "sg-0f500000000000000"
KEY = "arn:aws:kms:us-east-1:111122223333:key/1234abcd"
SECRET = "arn:aws:secretsmanager:us-west-2:111122223333:secret:hf-AbCdEf"
TOPIC = "arn:aws:sns:us-east-1:111122223333:alerts"
ECR_REGISTRY = "444455556666.dkr.ecr.us-west-2.amazonaws.com"
PREBUILT = "registry.example.com/cpu:1"
LUSTRE = {"type": "lustre", "id": FILE_SYSTEM, "mount_name": "abcd1234"}
NEW_TYPE = {
    "vcpus": 192,
    "memory_gib": 2048,
    "gpus": 8,
    "network_gbit_s": 1600,
    "network_cards": 4,
    "efas": 4,
    "cpu_vendor": "intel",
}


def fleet(instance_type="g5.12xlarge", **keys):
    return {"instance_type": instance_type, "max_nodes": 2, **keys}


def config(**keys):
    return {**STARTER, **keys}


WHOLE_CATALOG = config(fleets={name.replace(".", "-"): fleet(name) for name in catalog()})
TWO_ZONES = config(fleets={"added": fleet(zone="us-east-1c"), **STARTER["fleets"]})
# Brings its own of everything.
OWN = config(
    fleets={
        "block": fleet("p5.48xlarge", capacity_block=BLOCK, zone="us-east-1b"),
        "reserved": fleet("p4d.24xlarge", capacity_reservation=RESERVATION, placement_group="ours"),
        "pooled": fleet(capacity_reservation=RESERVATION_GROUP, keep_warm_minutes=0),
        "tuned": fleet(
            max_nodes=5,
            iommu="passthrough",
            keep_warm_minutes=45,
            capacity_wait_minutes=30,
            root_disk_gib=900,
            min_bandwidth=2.5,
            idle_timeout="1h 30m",
            max_timeout="2h",
            bad_hosts="terminate",
            ami="ami-0123456789abcdef0",
        ),
        "metal": fleet("g4dn.metal", iommu="off", efa=False, bad_hosts="Reboot"),
        "described": fleet("g7e.48xlarge"),
        "cpu": fleet("c6i.large", max_nodes=1),
    },
    instance_types={"g7e.48xlarge": NEW_TYPE},
    network=OWN_NETWORK,
    storage={"bucket": "our-bucket", "log_retention_days": 7},
    shared={"id": FILE_SYSTEM, "security_group": FILE_SYSTEM_GROUP},
    access={
        "read_buckets": ["s3://datasets/"],
        "write_buckets": ["models/experiments"],
        "secrets": ["wandb", "rds!db-1", SECRET],
        "kms_keys": [KEY],
        "permissions_boundary": "team/boundary",
    },
    images={
        "gpu": {"base": f"{ECR_REGISTRY}/team/torch:2", "nvcc": True},
        "cpu": {"uri": PREBUILT},
    },
    notices={"emails": ["one@example.com", "two@example.com", "One@example.com"], "topic": TOPIC},
    tags={"team": "vision"},
)
WITH_SHELL = config(access={"shell": True})
WITH_LUSTRE = config(
    fleets={"gpu": fleet()},
    network=OWN_NETWORK,
    shared={**LUSTRE, "security_group": FILE_SYSTEM_GROUP},
)
WITHOUT_SHARED = config(
    fleets={"renamed": fleet()},
    shared={"type": "none"},
    images={"gpu": {"uri": f"{ECR_REGISTRY}/team/ready:1"}},
)
