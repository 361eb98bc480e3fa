import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import fake_aws
from support.in_process import command_in

RESERVATION = "cr-0123456789abcdef0"
CONFIG = """name = "{name}"
region = "us-east-1"
zone = "us-east-1a"
[fleets.gpu]
instance_type = "p4d.24xlarge"
max_nodes = 2
"""


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    monkeypatch.delenv("BATCHGANG_CONFIG")
    monkeypatch.setenv("BATCHGANG_CLUSTER", "fake")
    return command_in(aws.folder, monkeypatch, capsys)


@pytest.fixture
def doctor(batchgang):
    """The findings about the account and one fleet, by check."""

    def run(*words):
        done = batchgang("doctor", "--json", "--fleet", "gpu", *words)
        findings = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
        assert done.returncode == ("problem" in [each["status"] for each in findings.values()])
        assert all(bool(each["fix"]) == (each["status"] != "ok") for each in findings.values())
        return findings

    return run


@pytest.fixture
def undeployed(aws, iam, doctor):
    iam.act_as("administrator")  # there is no submitter policy before the deploy

    def run(more=""):
        (aws.folder / "batchgang.toml").write_text(CONFIG.format(name="planned") + more)
        return doctor("--cluster", "planned")

    return run


def amiss(findings):
    return {check: each["status"] for check, each in findings.items() if each["status"] != "ok"}


def test_a_fresh_deploy_passes_every_check_and_nothing_is_changed(aws, batchgang):
    done = batchgang("doctor")
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("0 problems, 0 warnings, 0 unknown, 24 ok\n"), done.stdout
    assert all(action.split(":")[1].startswith(("Describe", "Get")) for action in aws.calls())


def test_problems_come_with_their_fixes(aws, doctor):
    aws.set_quota("L-417A185B", 200)
    aws.change_environment("gpu", status="INVALID", statusReason="no such AMI")
    offering = {"InstanceType": "p4d.24xlarge", "Location": "us-east-1d"}
    aws.reply("ec2:DescribeInstanceTypeOfferings", {"InstanceTypeOfferings": [offering]})
    found = doctor()
    assert amiss(found) == dict.fromkeys(["quota", "zone", "compute environment"], "problem")
    assert "enough for 2 of 8 nodes" in found["quota"]["detail"]
    assert found["quota"]["fix"].endswith("--quota-code L-417A185B --desired-value 768")
    assert "us-east-1d" in found["zone"]["fix"]
    assert "no such AMI" in found["compute environment"]["detail"]
    assert found["compute environment"]["fix"].endswith("--state ENABLED")


def test_what_is_not_permitted_is_unknown(aws, doctor):
    for service in ("ec2", "ecr", "servicequotas", "batch"):
        aws.fail(f"{service}:*", "deny")
    found = doctor()
    assert list(amiss(found).values()) == ["unknown"] * 7
    assert "denied" in found["quota"]["detail"]


def test_expired_credentials_are_the_only_finding(aws, doctor):
    aws.fail("*", "expire")
    (finding,) = doctor().values()
    assert (finding["status"], finding["detail"]) == (
        "problem",
        "your AWS credentials have expired",
    )


def test_it_works_before_the_deploy(aws, undeployed):
    found = undeployed()
    assert amiss(found) == {"cluster": "warning"} and {"quota", "zone"} < set(found)
    aws.reply("ssm:GetParameters", {"Parameters": []})
    found = undeployed('[images.gpu]\nuri = "123456789012.dkr.ecr.us-east-1.amazonaws.com/none:1"')
    assert amiss(found) == {"cluster": "warning", "bootstrap": "problem", "image": "problem"}
    assert found["bootstrap"]["fix"] == "cdk bootstrap aws://123456789012/us-east-1"


def test_a_first_deploy_needs_node_and_room_in_three_quotas(aws, undeployed, monkeypatch):
    aws.set_quota("L-4DDC4A99", None)
    assert amiss(undeployed()) == {"cluster": "warning", "build quota": "unknown"}
    aws.set_quota("L-4DDC4A99", 1)
    assert "build quota" not in amiss(undeployed())
    both = undeployed('[fleets.cpu]\ninstance_type = "c6i.large"\nmax_nodes = 1')
    assert amiss(both)["build quota"] == "warning"
    aws.set_quota("L-4DDC4A99", 0)
    aws.set_quota("L-F678F1CE", 1)
    aws.set_quota("L-0263D0A3", 1)
    addresses = [{"PublicIpv4Pool": "amazon"}, {"PublicIpv4Pool": "ipv4pool-ec2-1"}]
    aws.reply("ec2:DescribeAddresses", {"Addresses": addresses})
    monkeypatch.setenv("PATH", "")
    found = undeployed()
    lacking = ["Node.js", "build quota", "VPC quota", "address quota"]
    assert amiss(found) == {"cluster": "warning"} | dict.fromkeys(lacking, "problem")
    assert "--service-code codebuild --quota-code L-4DDC4A99" in found["build quota"]["fix"]
    assert found["address quota"]["fix"].endswith("L-0263D0A3 --desired-value 2")
    assert "build quota" not in undeployed('[images.gpu]\nuri = "registry.invalid/torch:1"')


def test_an_edit_is_a_problem_only_while_it_would_cut_off_a_job(aws, doctor):
    deployed = (Path(fake_aws.__file__).with_name("cluster.toml")).read_text()
    file = aws.folder / "batchgang.toml"
    file.write_text(deployed + '[storage]\nbucket = "another"')
    assert amiss(doctor()) == {}
    aws.plan(simulated=True)
    job = aws.submit(["true"], fleet="gpu")
    found = doctor()["next deploy"]
    assert found["status"] == "problem" and job[:8] in found["detail"]
    file.write_text(deployed)
    assert amiss(doctor()) == {}


def test_an_ami_that_outlived_its_line_in_the_config_is_named(aws, doctor):
    (aws.folder / "batchgang.toml").write_text(CONFIG.format(name="fake").replace("= 2", "= 8"))
    (environment,) = aws.client("batch").describe_compute_environments(
        computeEnvironments=[aws.fleet("gpu")["compute_environment"]]
    )["computeEnvironments"]
    own = {"ec2Configuration": [{"imageType": "ECS_AL2023", "imageIdOverride": "ami-0123abcd"}]}
    aws.change_environment("gpu", computeResources=environment["computeResources"] | own)
    assert "ami-0123abcd" in doctor()["compute environment"]["detail"]


def test_a_broken_config_is_not_passed_over(aws, doctor):
    (aws.folder / "batchgang.toml").write_text("name = ")
    assert amiss(doctor()) == {"config": "problem"}


def test_an_edited_fleet_is_checked_as_it_is_and_as_it_will_be(aws, batchgang):
    (aws.folder / "batchgang.toml").write_text(CONFIG.format(name="fake"))
    shown = batchgang("doctor", "--fleet", "gpu").stdout
    assert "the config differs from what is deployed: gpu" in shown
    assert "up to 8 nodes of p4d.24xlarge\n" in shown
    assert "up to 2 nodes of p4d.24xlarge, not yet deployed\n" in shown


def test_a_users_own_network_is_checked_until_it_is_right(aws, undeployed):
    ec2 = aws.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    place = {"VpcId": vpc, "CidrBlock": "10.9.0.0/28", "AvailabilityZone": "us-east-1a"}
    subnet = ec2.create_subnet(**place)["Subnet"]["SubnetId"]
    in_vpc = {"Filters": [{"Name": "vpc-id", "Values": [vpc]}]}
    (group,) = ec2.describe_security_groups(**in_vpc)["SecurityGroups"]
    if group["IpPermissions"]:
        ec2.revoke_security_group_ingress(
            GroupId=group["GroupId"], IpPermissions=group["IpPermissions"]
        )
    network = (
        f'[network]\nvpc_id = "{vpc}"\ndefault_security_group = "{group["GroupId"]}"\n'
        f'subnets = {{ us-east-1a = "{subnet}" }}\n[shared]\ntype = "none"'
    )
    found = undeployed(network)
    assert "no route out" in found["route"]["detail"]
    assert "all traffic from itself" in found["security groups"]["detail"]

    (table,) = ec2.describe_route_tables(**in_vpc)["RouteTables"]
    way_out = {"DestinationCidrBlock": "0.0.0.0/0"}
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.create_route(RouteTableId=table["RouteTableId"], GatewayId=gateway, **way_out)
    assert "is public" in undeployed(network)["route"]["detail"]

    own = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
    ec2.associate_route_table(RouteTableId=own, SubnetId=subnet)
    nat = ec2.create_nat_gateway(SubnetId=subnet)["NatGateway"]["NatGatewayId"]
    ec2.create_route(RouteTableId=own, NatGatewayId=nat, **way_out)
    itself = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group["GroupId"]}]}
    ec2.authorize_security_group_ingress(GroupId=group["GroupId"], IpPermissions=[itself])
    assert amiss(undeployed(network)) == {"cluster": "warning"}


def in_hours(hours):
    return datetime.now(timezone.utc) + timedelta(hours=hours)


@pytest.mark.parametrize(
    ("change", "status", "detail"),
    [
        ({}, "ok", "is active until"),
        ({"AvailabilityZone": "us-east-1b"}, "problem", "is in us-east-1b, not us-east-1a"),
        ({"InstanceType": "p5.48xlarge"}, "problem", "is for p5.48xlarge"),
        ({"ReservationType": "default"}, "problem", "is a capacity reservation"),
        ({"TotalInstanceCount": 1}, "problem", "holds 1 instance"),
        ({"State": "expired", "EndDate": in_hours(-1)}, "problem", "ended 20"),
        ({"State": "payment-failed"}, "problem", "is payment-failed"),
        ({"State": "scheduled", "TotalInstanceCount": 0}, "warning", "is scheduled and starts"),
        ({"EndDate": in_hours(5)}, "warning", "ends 20"),
    ],
)
def test_a_reservation_must_fit_its_fleet_and_be_current(aws, undeployed, change, status, detail):
    reservation = {
        "CapacityReservationId": RESERVATION,
        "AvailabilityZone": "us-east-1a",
        "InstanceType": "p4d.24xlarge",
        "ReservationType": "capacity-block",
        "TotalInstanceCount": 2,
        "State": "active",
        "StartDate": in_hours(-48),
        "EndDate": in_hours(48),
    }
    aws.reply("ec2:DescribeCapacityReservations", {"CapacityReservations": [reservation | change]})
    found = undeployed(f'capacity_block = "{RESERVATION}"')
    assert found["reservation"]["status"] == status and detail in found["reservation"]["detail"]
    assert "quota" not in found
