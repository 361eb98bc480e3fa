import json
from ipaddress import IPv4Network
from itertools import combinations
from unittest.mock import ANY

import pytest
from sample_configs import (
    DEFAULT_GROUP,
    FILE_SYSTEM,
    FILE_SYSTEM_GROUP,
    LUSTRE,
    OWN,
    OWN_NETWORK,
    STARTER,
    SUBNETS,
    TWO_ZONES,
    VPC,
    WITH_LUSTRE,
    WITHOUT_SHARED,
    config,
)
from synthesis import needs_cdk, synthesize

from batchgang_infra.model.subnet_plan import ZONE_LETTERS, private_range, public_range
from batchgang_runtime.model.job_file import FEATURES

pytestmark = needs_cdk


def nodes_group(cluster):
    return cluster.one("EC2::SecurityGroup", "Nodes").ref("GroupId")


def admitted(cluster):
    """Group, source group and ports of every ingress rule."""
    assert not any("SecurityGroupIngress" in each for each in cluster.all("EC2::SecurityGroup"))
    return {
        (
            rule["GroupId"],
            rule["SourceSecurityGroupId"],  # never an address range
            "all" if rule["IpProtocol"] == "-1" else f"{rule['FromPort']}-{rule['ToPort']}",
        )
        for rule in cluster.all("EC2::SecurityGroupIngress")
    }


def test_nodes_reach_each_other_and_shared_and_nothing_else_gets_in():
    cluster = synthesize(STARTER).cluster
    nodes, targets = nodes_group(cluster), cluster.one("EFS::MountTarget")["SecurityGroups"][0]
    efa_tasks = cluster.one("EC2::VPC").ref("DefaultSecurityGroup")
    assert admitted(cluster) == {
        (nodes, nodes, "all"),
        (targets, nodes, "2049-2049"),
        (targets, efa_tasks, "2049-2049"),
    }
    assert not any(each["MapPublicIpOnLaunch"] for each in cluster.all("EC2::Subnet"))


@pytest.mark.parametrize("data", [STARTER, OWN], ids=["new", "own"])
def test_efa_may_leave_for_its_own_group_and_the_default_group_keeps_its_rules(data):
    cluster = synthesize(data).cluster
    nodes = nodes_group(cluster)
    assert [
        (
            r["GroupId"],
            r["IpProtocol"],
            r["CidrIp" if "CidrIp" in r else "DestinationSecurityGroupId"],
        )
        for r in cluster.all("EC2::SecurityGroupEgress")
    ] == [(nodes, "-1", nodes), (nodes, "-1", "0.0.0.0/0")]
    to_self, to_anywhere = cluster.all("EC2::SecurityGroupEgress")
    assert to_anywhere.raw["DependsOn"] == [to_self.id]
    assert not [each for each in cluster.resources.values() if each.type.startswith("Custom")]


def test_shared_is_there_before_the_hosts_and_until_they_are_gone():
    starter = synthesize(STARTER)
    needed = {each.id for each in starter.cluster.resources.values() if "/Shared/" in each.path}
    assert starter.cluster.one("EFS::MountTarget").id in needed
    assert needed <= set(starter.fleet("cpu").environment.raw["DependsOn"])


def test_private_subnets_leave_through_one_nat_and_reach_s3_past_it():
    synthesized = synthesize(TWO_ZONES)
    cluster = synthesized.cluster
    table_of = {
        each["SubnetId"]: each["RouteTableId"]
        for each in cluster.all("EC2::SubnetRouteTableAssociation")
    }
    way_out = {each["RouteTableId"]: each for each in cluster.all("EC2::Route")}
    nat, endpoint = cluster.one("EC2::NatGateway"), cluster.one("EC2::VPCEndpoint")
    assert nat["SubnetId"] == cluster.one("EC2::Subnet", "public-us-east-1a").ref()
    assert "GatewayId" in way_out[table_of[nat["SubnetId"]]]
    assert endpoint["ServiceName"] == "com.amazonaws.us-east-1.s3"
    for name, zone in (("gpu", "us-east-1a"), ("added", "us-east-1c")):
        fleet, subnet = synthesized.fleet(name), cluster.one("EC2::Subnet", f"private-{zone}")
        assert (fleet.compute["Subnets"], subnet["AvailabilityZone"]) == ([subnet.ref()], zone)
        route = way_out[table_of[subnet.ref()]]
        assert route["NatGatewayId"] == nat.ref()
        assert table_of[subnet.ref()] in endpoint["RouteTableIds"]
        assert route.id in fleet.environment.raw["DependsOn"]
        assert cluster.one("EFS::MountTarget", zone)["SubnetId"] == subnet.ref()


def test_every_zone_has_a_large_range_of_its_own():
    zones = [f"us-east-1{letter}" for letter in ZONE_LETTERS]
    private, public = (
        [IPv4Network(plan("10.42.0.0/16", zone)) for zone in zones]
        for plan in (private_range, public_range)
    )
    assert [str(each) for each in private[:2]] == ["10.42.0.0/19", "10.42.32.0/19"]
    assert all(each.subnet_of(IPv4Network("10.42.0.0/16")) for each in private + public)
    assert not any(one.overlaps(other) for one, other in combinations(private + public, 2))


def test_own_subnets_are_used_and_nothing_is_built_around_them():
    cluster = synthesize(OWN).cluster
    for kind in ("VPC", "Subnet", "NatGateway", "Route", "VPCEndpoint"):
        assert not cluster.all(f"EC2::{kind}")
    assert cluster.one("EC2::SecurityGroup")["VpcId"] == VPC
    assert synthesize(OWN).fleet("cpu").compute["Subnets"] == [SUBNETS["us-east-1a"]]
    assert any("default security group" in each for each in cluster.said("WARNING"))


def test_what_holds_data_keeps_its_logical_id_and_outlives_its_stack():
    """A changed id would give every deployed cluster a new, empty store."""
    data = synthesize(STARTER).data
    assert {id: each.type for id, each in data.resources.items() if "SSM" not in each.type} == {
        "StorageBucket5CB7C8EA": "S3::Bucket",
        "StorageBucketPolicy49CFBD91": "S3::BucketPolicy",
        "StorageFileSystem61EA7B3D": "EFS::FileSystem",
        "StorageLogs5FB9CB0D": "Logs::LogGroup",
    }
    for each in data.resources.values():
        if each.id.startswith("Storage"):
            assert each.raw["DeletionPolicy"] == each.raw["UpdateReplacePolicy"] == "Retain"
    assert data.file.name == "batchgang-research-data.template.json"


def test_the_stores_are_private_and_encrypted():
    data = synthesize(STARTER).data
    bucket, file_system = data.one("S3::Bucket"), data.one("EFS::FileSystem")
    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert "AES256" in json.dumps(bucket["BucketEncryption"])
    assert "Expiration" not in json.dumps(bucket["LifecycleConfiguration"])
    assert file_system["Encrypted"] is True
    for policy in (data.one("S3::BucketPolicy")["PolicyDocument"], file_system["FileSystemPolicy"]):
        (only,) = policy["Statement"]
        assert only["Effect"] == "Deny"
        assert only["Condition"] == {"Bool": {"aws:SecureTransport": "false"}}
    assert data.one("Logs::LogGroup")["RetentionInDays"] == 90


def handed_over(data):
    return {each["Name"].rpartition("/")[2]: each["Value"] for each in data.all("SSM::Parameter")}


def test_jobs_mount_the_new_efs_as_their_role():
    cluster = synthesize(STARTER)
    assert handed_over(cluster.data)["filesystem"] == cluster.data.one("EFS::FileSystem").ref()
    assert cluster.fleet("gpu").mounts["/shared"]["EfsVolumeConfiguration"] == {
        "FileSystemId": "<data/filesystem>",
        "TransitEncryption": "ENABLED",
        "AuthorizationConfig": {"Iam": "ENABLED"},
    }
    assert cluster.fleet("gpu").variables["BATCHGANG_SHARED_DIR"] == "/shared"


def test_an_own_bucket_and_efs_take_the_place_of_new_ones():
    own = synthesize(OWN)
    logs = own.data.one("Logs::LogGroup")
    assert logs["RetentionInDays"] == 7
    stores = {"bucket": "our-bucket", "filesystem": FILE_SYSTEM, "logs": logs.ref()}
    assert handed_over(own.data) == stores
    assert not own.data.all("S3::Bucket") + own.data.all("EFS::FileSystem")
    nodes = nodes_group(own.cluster)
    assert admitted(own.cluster) == {
        (nodes, nodes, "all"),
        (FILE_SYSTEM_GROUP, nodes, "2049-2049"),
        (FILE_SYSTEM_GROUP, DEFAULT_GROUP, "2049-2049"),
    }


@pytest.mark.parametrize(
    ("network", "shared", "targets"),
    [
        ({}, {"id": FILE_SYSTEM}, 1),
        (OWN_NETWORK, {}, 1),
        (OWN_NETWORK, {"id": FILE_SYSTEM}, 0),
        (OWN_NETWORK, {"id": FILE_SYSTEM, "create_mount_targets": True}, 1),
    ],
)
def test_mount_targets_are_made_where_there_can_be_none_yet(network, shared, targets):
    cluster = synthesize({**WITHOUT_SHARED, "network": network, "shared": shared}).cluster
    assert len(cluster.all("EFS::MountTarget")) == targets


def test_lustre_is_mounted_by_the_host_with_its_ports_open_both_ways():
    lustre = synthesize(WITH_LUSTRE)
    fleet, nodes = lustre.fleet("gpu"), nodes_group(lustre.cluster)
    assert fleet.mounts["/shared"]["Host"] == {"SourcePath": "/shared"}
    assert f"lustre_source={FILE_SYSTEM}.fsx." in fleet.host["UserData"]["Fn::Base64"]
    assert admitted(lustre.cluster) == {(nodes, nodes, "all")} | {
        (*groups, ports)
        for groups in ((nodes, FILE_SYSTEM_GROUP), (FILE_SYSTEM_GROUP, nodes))
        for ports in ("988-988", "1018-1023")
    }
    assert not lustre.data.all("EFS::FileSystem") + lustre.cluster.all("EFS::MountTarget")


def test_synth_warns_that_lustre_must_be_in_a_new_vpc_to_be_reached():
    (warning,) = synthesize(config(shared=LUSTRE)).cluster.said("WARNING")
    assert f"{FILE_SYSTEM} must be in this cluster's own VPC" in warning


def test_shared_can_be_left_out():
    bare = synthesize(WITHOUT_SHARED)
    assert "/shared" not in bare.fleet("renamed").mounts
    assert "BATCHGANG_SHARED_DIR" not in bare.fleet("renamed").variables
    assert not bare.data.all("EFS::FileSystem") + bare.cluster.all("EFS::MountTarget")


def test_the_description_tells_the_command_all_it_needs():
    starter = synthesize(STARTER)
    cluster, gpu = starter.cluster, starter.fleet("gpu")
    published = {each["Name"]: each for each in cluster.all("SSM::Parameter")}
    whole = published["/batchgang/research/cluster"]
    assert json.loads(whole["Value"]) == {
        "version": 1,
        "name": "research",
        "region": "us-east-1",
        "fleets": ["cpu", "gpu"],
        "bucket": "<data/bucket>",
        "log_group": "<data/logs>",
        "shared": "efs",
        "file_system": "<data/filesystem>",
        "vpc": cluster.one("EC2::VPC").ref(),
        "security_group": nodes_group(cluster),
        "default_security_group": cluster.one("EC2::VPC").ref("DefaultSecurityGroup"),
        "job_role": gpu.container["JobRoleArn"],
        "submitter_policy": cluster.one("IAM::ManagedPolicy").ref(),
        "access_pages": 0,
        "lists_secrets": True,
        "given": [],
        "nat_zone": "us-east-1a",
    }
    assert json.loads(published["/batchgang/research/fleets/gpu"]["Value"]) == {
        "version": 1,
        "queue": gpu.queue["JobQueueName"],
        "job_definition": gpu.definition["JobDefinitionName"],
        "compute_environment": gpu.environment.ref(),
        "image": gpu.container["Image"],
        "instance_type": "g5.12xlarge",
        "max_nodes": 2,
        "bad_hosts": "terminate",
        "vcpus": 48,
        "gpus": 4,
        "efas": 1,
        "network_gbit_s": 40,
        "zone": "us-east-1a",
        "subnet": gpu.compute["Subnets"][0],
        "disk_bytes": 3800 * 10**9,
        "has_nvme": True,
        "environment_kind": "Efa",
        "hosts": ANY,
        "features": list(FEATURES),
        "torch": "2.13.0",
        "timeout_s": 24 * 3600,
        "max_timeout_s": 7 * 24 * 3600,
    }
    assert {gpu.queue.id, gpu.definition.id, gpu.description.id} < set(whole.raw["DependsOn"])


def test_the_description_makes_no_promise_for_an_image_that_we_did_not_build():
    own = synthesize(OWN)
    cpu, tuned = (json.loads(own.fleet(name).description["Value"]) for name in ("cpu", "tuned"))
    assert (cpu["features"], tuned["features"]) == ("unknown", list(FEATURES))
    assert (cpu["disk_bytes"], cpu["has_nvme"]) == (300 * 2**30, False)
