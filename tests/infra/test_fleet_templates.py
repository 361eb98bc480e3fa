"""The rules of Batch and EC2 that cfn-lint cannot see, for every type and every fleet option."""

import json
import re

import pytest
from ec2_facts import ec2_types, efa_count, gpu_count
from sample_configs import (
    BLOCK,
    OWN,
    RESERVATION,
    RESERVATION_GROUP,
    STARTER,
    SUBNETS,
    WHOLE_CATALOG,
)
from synthesis import needs_cdk, synthesize

from batchgang_infra.model.catalog import catalog

pytestmark = needs_cdk

# Card, device and type of each interface, as in AWS's own Batch templates where there is one.
LAYOUTS = {
    "p4d.24xlarge": [(n, n, "efa") for n in range(4)],
    "p4de.24xlarge": [(n, n, "efa") for n in range(4)],
    "p6-b300.48xlarge": [(0, 0, "interface")] + [(n, 0, "efa-only") for n in range(1, 17)],
}
DEVICES = {
    "p6-b200.48xlarge": [f"/dev/infiniband/uverbs{n}" for n in range(10)],
    "p6-b300.48xlarge": ["/dev/infiniband"],
}


@pytest.fixture(params=catalog())
def name(request):
    return request.param


@pytest.fixture
def facts(name):
    return ec2_types()[name]


@pytest.fixture
def fleet(name):
    return synthesize(WHOLE_CATALOG).fleet(name.replace(".", "-"))


def test_every_card_that_takes_an_efa_gets_one(name, facts, fleet):
    interfaces = fleet.host.get("NetworkInterfaces", [])
    layout = [(i["NetworkCardIndex"], i["DeviceIndex"], i["InterfaceType"]) for i in interfaces]
    assert layout == LAYOUTS.get(name, [(n, 0, "efa") for n in range(efa_count(facts))])
    cards = facts["NetworkInfo"]["NetworkCards"]
    assert sum(kind != "interface" for _, _, kind in layout) == efa_count(facts)
    for card, device, kind in layout:
        assert kind in cards[card]["InterfaceTypes"]
        assert device < cards[card]["MaximumNetworkInterfaces"]
    # The task's interface needs a slot too.
    assert max(sum(card == 0 for card, _, _ in layout), 1) < cards[0]["MaximumNetworkInterfaces"]

    # Batch refuses groups on both the environment and the template's interfaces.
    group = synthesize(WHOLE_CATALOG).cluster.one("EC2::SecurityGroup", "Nodes").ref("GroupId")
    assert all(each["Groups"] == [group] for each in interfaces)
    assert fleet.compute.get("SecurityGroupIds") == (None if interfaces else [group])
    assert "SecurityGroupIds" not in fleet.host


def test_the_environment_scales_to_zero_and_updates_in_place(name, facts, fleet):
    (placement,) = fleet.placement_groups
    assert placement["Strategy"] == "cluster"
    cluster = synthesize(WHOLE_CATALOG).cluster
    expected = {
        "Type": "EC2",
        "AllocationStrategy": "BEST_FIT_PROGRESSIVE",
        "InstanceTypes": [name],
        "MinvCpus": 0,
        "MaxvCpus": 2 * facts["VCpuInfo"]["DefaultVCpus"],
        "Subnets": [cluster.one("EC2::Subnet", "private-us-east-1a").ref()],
        "PlacementGroup": placement.ref(),
        "InstanceRole": cluster.one("IAM::InstanceProfile").ref("Arn"),
        "Ec2Configuration": [
            {"ImageType": "ECS_AL2023_NVIDIA" if gpu_count(facts) else "ECS_AL2023"}
        ],
        "LaunchTemplate": {
            "LaunchTemplateId": fleet.launch_template.ref(),
            "Version": fleet.launch_template.ref("LatestVersionNumber"),
        },
    }
    assert {key: fleet.compute[key] for key in expected} == expected
    assert fleet.compute.keys() - expected.keys() <= {"SecurityGroupIds", "Tags"}
    # A name would block a replacement, and a service role an update in place.
    assert fleet.environment.properties == {
        "Type": "MANAGED",
        "State": "ENABLED",
        "ComputeResources": fleet.compute,
        "ReplaceComputeEnvironment": False,
        "UpdatePolicy": {"JobExecutionTimeoutMinutes": 7200, "TerminateJobsOnUpdate": False},
    }


def test_the_host_is_hardened_and_has_room(facts, fleet):
    assert fleet.host["MetadataOptions"]["HttpTokens"] == "required"
    (root,) = fleet.host["BlockDeviceMappings"]
    assert root["DeviceName"] == "/dev/xvda"
    assert (root["Ebs"]["Encrypted"], root["Ebs"]["VolumeSize"]) == (True, 300)
    user_data = fleet.host["UserData"]["Fn::Base64"]
    assert user_data.startswith("MIME-Version: 1.0\nContent-Type: multipart/mixed")
    assert ("has_nvme=yes" in user_data) == facts["InstanceStorageSupported"]
    assert fleet.mounts["/scratch"]["Host"] == {"SourcePath": "/scratch"}


def test_efas_counters_can_be_read_but_not_written(facts, fleet):
    folder = fleet.variables.get("BATCHGANG_HOST_SYS_DIR")
    read_only = [
        each["ContainerPath"] for each in fleet.container["MountPoints"] if each.get("ReadOnly")
    ]
    assert read_only == ([folder] if efa_count(facts) else [])
    assert not folder or fleet.mounts[folder]["Host"] == {"SourcePath": "/sys"}


def test_a_node_takes_the_whole_instance_and_still_fits(name, facts, fleet):
    needs = {each["Type"]: int(each["Value"]) for each in fleet.container["ResourceRequirements"]}
    nominal = facts["MemoryInfo"]["SizeInMiB"]
    assert needs["VCPU"] == facts["VCpuInfo"]["DefaultVCpus"]
    assert needs.get("GPU") == (gpu_count(facts) or None)
    assert 0.75 * nominal <= needs["MEMORY"] <= min(0.9 * nominal, nominal - 1024)
    linux = fleet.container["LinuxParameters"]
    assert linux["SharedMemorySize"] == needs["MEMORY"] // 2
    assert linux["InitProcessEnabled"] is True
    usual = [f"/dev/infiniband/uverbs{n}" for n in range(efa_count(facts))]
    assert linux.get("Devices", []) == [
        {"HostPath": path, "ContainerPath": path, "Permissions": ["READ", "WRITE", "MKNOD"]}
        for path in DEVICES.get(name, usual)
    ]
    limits = {u["Name"]: (u["SoftLimit"], u["HardLimit"]) for u in fleet.container["Ulimits"]}
    assert limits == {"memlock": (-1, -1), "stack": (2**26, 2**26), "nofile": (1024000, 1024000)}
    assert "Privileged" not in fleet.container
    assert (":gpu-" if gpu_count(facts) else ":cpu-") in fleet.container["Image"]


def test_a_job_is_told_what_to_expect(name, facts, fleet):
    assert fleet.variables["BATCHGANG_INSTANCE_TYPE"] == name
    assert fleet.variables["BATCHGANG_EXPECTED_GPUS"] == str(gpu_count(facts))
    assert fleet.variables["BATCHGANG_EXPECTED_EFAS"] == str(efa_count(facts))
    assert float(fleet.variables["BATCHGANG_LINE_RATE_GBIT_S"]) == catalog()[name].network_gbit_s
    assert fleet.variables["AWS_DEFAULT_REGION"] == "us-east-1"
    assert not [each for each in fleet.variables if each.startswith("AWS_BATCH")]
    assert len(json.dumps(fleet.definition.properties)) < 24 * 1024
    notice = f"runs over TCP: {name} has no EFA"
    said = synthesize(WHOLE_CATALOG).cluster.said("INFO")
    assert any(notice in each for each in said) == (efa_count(facts) == 0)


def test_any_node_count_can_be_submitted_by_name():
    fleet = synthesize(STARTER).fleet("gpu")
    assert fleet.definition["Type"] == "multinode"
    assert fleet.node_range["TargetNodes"] == "0:"
    assert fleet.definition["NodeProperties"]["MainNode"] == 0
    assert fleet.definition["JobDefinitionName"] == "batchgang_research_gpu"
    assert fleet.queue["JobQueueName"] == "batchgang_research_gpu"
    assert synthesize(OWN).fleet("cpu").definition["NodeProperties"]["NumNodes"] == 1
    assert fleet.container["LogConfiguration"] == {
        "LogDriver": "awslogs",
        "Options": {"awslogs-group": "<data/logs>", "mode": "blocking"},
    }


def test_only_a_bad_node_a_lost_host_or_a_failed_start_is_retried():
    assert synthesize(STARTER).fleet("gpu").definition["RetryStrategy"] == {
        "Attempts": 2,
        "EvaluateOnExit": [
            {"Action": "RETRY", "OnExitCode": "75"},
            {"Action": "RETRY", "OnStatusReason": "Host EC2*"},
            {"Action": "RETRY", "OnReason": "Cannot*"},
            {"Action": "RETRY", "OnReason": "DockerTimeoutError*"},
            {"Action": "EXIT", "OnReason": "*"},
        ],
    }


@pytest.mark.parametrize(("fleet_name", "capacity_seconds"), [("cpu", 14400), ("tuned", 1800)])
def test_the_queue_gives_up_on_jobs_that_can_never_start(fleet_name, capacity_seconds):
    fleet = synthesize(OWN).fleet(fleet_name)
    assert fleet.queue["ComputeEnvironmentOrder"] == [
        {"ComputeEnvironment": fleet.environment.ref(), "Order": 1}
    ]
    assert fleet.queue["JobStateTimeLimitActions"] == [
        {"Action": "CANCEL", "State": "RUNNABLE", "Reason": reason, "MaxTimeSeconds": seconds}
        for reason, seconds in [
            ("CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY", capacity_seconds),
            ("MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE", 600),
            ("MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT", 600),
        ]
    ]


def test_a_capacity_block_is_targeted_and_never_placed():
    fleet = synthesize(OWN).fleet("block")
    assert fleet.host["InstanceMarketOptions"] == {"MarketType": "capacity-block"}
    assert fleet.host["CapacityReservationSpecification"] == {
        "CapacityReservationTarget": {"CapacityReservationId": BLOCK}
    }
    assert not fleet.placement_groups
    assert "PlacementGroup" not in fleet.compute
    assert fleet.compute["Subnets"] == [SUBNETS["us-east-1b"]]
    assert fleet.compute["AllocationStrategy"] == "BEST_FIT"
    assert fleet.environment["ReplaceComputeEnvironment"] is True
    assert "UpdatePolicy" not in fleet.environment


@pytest.mark.parametrize(
    ("fleet_name", "target", "group"),
    [
        ("reserved", {"CapacityReservationId": RESERVATION}, "ours"),
        ("pooled", {"CapacityReservationResourceGroupArn": RESERVATION_GROUP}, None),
    ],
)
def test_a_reservation_keeps_its_own_placement_group_or_none(fleet_name, target, group):
    fleet = synthesize(OWN).fleet(fleet_name)
    assert fleet.host["CapacityReservationSpecification"] == {"CapacityReservationTarget": target}
    assert "InstanceMarketOptions" not in fleet.host
    assert not fleet.placement_groups
    assert fleet.compute.get("PlacementGroup") == group
    warnings = " ".join(synthesize(OWN).cluster.said("WARNING"))
    assert (f"Fleet {fleet_name} has no placement group" in warnings) == (group is None)


def test_a_fleets_options_reach_its_resources():
    fleet = synthesize(OWN).fleet("tuned")
    assert fleet.compute["MaxvCpus"] == 5 * 48
    assert fleet.compute["ScalingPolicy"] == {"MinScaleDownDelayMinutes": 45}
    assert fleet.compute["Ec2Configuration"][0]["ImageIdOverride"] == "ami-0123456789abcdef0"
    assert fleet.host["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] == 900
    assert "kernel_arguments=iommu=pt\n" in fleet.host["UserData"]["Fn::Base64"]
    assert fleet.variables["BATCHGANG_MIN_BANDWIDTH"] == "2.5"
    assert fleet.variables["BATCHGANG_IDLE_TIMEOUT"] == "5400"
    assert "BATCHGANG_IDLE_TIMEOUT" not in synthesize(OWN).fleet("pooled").variables
    assert fleet.variables["BATCHGANG_IOMMU"] == "passthrough"
    unset = synthesize(OWN).fleet("pooled").compute["ScalingPolicy"]
    assert unset == {"MinScaleDownDelayMinutes": 0}


@pytest.mark.parametrize(
    ("name", "setting", "at_shutdown"),
    [("tuned", "terminate", "terminate"), ("metal", "reboot", None), ("pooled", None, None)],
)
def test_a_job_can_retire_its_own_host_where_the_fleet_says_so(name, setting, at_shutdown):
    fleet = synthesize(OWN).fleet(name)
    assert fleet.variables.get("BATCHGANG_BAD_HOSTS") == setting
    assert fleet.host.get("InstanceInitiatedShutdownBehavior") == at_shutdown
    mounts = [each["ContainerPath"] for each in fleet.container["MountPoints"]]
    assert (fleet.variables.get("BATCHGANG_RETIRE_DIR") in mounts) == bool(setting)
    assert ("batchgang-retire" in fleet.host["UserData"]["Fn::Base64"]) == bool(setting)


def test_a_fleets_own_user_data_reaches_its_hosts(tmp_path):
    (tmp_path / "extra.sh").write_text("#!/bin/bash\necho ${HOME}\n")
    gpu = {**STARTER["fleets"]["gpu"], "user_data": str(tmp_path / "extra.sh")}
    cluster = synthesize({**STARTER, "fleets": {**STARTER["fleets"], "gpu": gpu}})
    assert "echo ${HOME}\n" in cluster.fleet("gpu").host["UserData"]["Fn::Base64"]
    assert "HOME" not in cluster.fleet("cpu").host["UserData"]["Fn::Base64"]


def test_synth_warns_of_an_iommu_setting_except_on_metal():
    warnings = " ".join(synthesize(OWN).cluster.said("WARNING"))
    assert re.findall(r"(\S+) exposes no IOMMU", warnings) == ["g5.12xlarge"]
    assert "batchgang:" not in " ".join(synthesize(WHOLE_CATALOG).cluster.said("WARNING"))


def test_efa_can_be_turned_off():
    fleet = synthesize(OWN).fleet("metal")
    assert "NetworkInterfaces" not in fleet.host
    assert "Devices" not in fleet.container["LinuxParameters"]
    assert fleet.compute["SecurityGroupIds"]
    assert fleet.variables["BATCHGANG_EXPECTED_EFAS"] == "0"
    assert "Fleet metal runs over TCP: efa = false." in synthesize(OWN).cluster.said("INFO")


def test_a_type_that_the_user_describes_is_built_like_any_other():
    fleet = synthesize(OWN).fleet("described")
    assert fleet.compute["InstanceTypes"] == ["g7e.48xlarge"]
    assert len(fleet.host["NetworkInterfaces"]) == 4
    assert len(fleet.container["LinuxParameters"]["Devices"]) == 4
    assert {"Type": "GPU", "Value": "8"} in fleet.container["ResourceRequirements"]
