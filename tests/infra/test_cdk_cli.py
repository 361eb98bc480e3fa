"""A new user's way, with the real CDK CLI and the installed wheel: init, deploy, change, destroy.

The stand-in for AWS shows that the templates fit together, not that AWS accepts them. Each fixture
takes one step and notes what it finds, so the tests may run in any order.
"""

import json
import shutil
import subprocess
from types import SimpleNamespace

import boto3
import pytest
from sample_configs import STARTER_TEXT

from fake_aws import launch
from fake_aws.cdk import Cdk
from fake_aws.settings import ACCOUNT, REGION
from support.packaging import install, run, wheel

pytestmark = [pytest.mark.xdist_group("deploy"), pytest.mark.timeout(900)]

STACKS = {f"batchgang-research-{part}" for part in ("data", "images", "cluster")}
CPU_ONLY = """name = "research"
region = "us-east-1"
zone = "us-east-1a"

[fleets.cpu]
instance_type = "c6i.xlarge"
max_nodes = 4
timeout = "24h"
max_timeout = "7d"
bad_hosts = "terminate"
"""


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    return tmp_path_factory.mktemp("a new user")


@pytest.fixture(scope="module")
def project(workplace):
    command = install(workplace, wheel(workplace))
    run(command, "init", workplace / "my cluster")
    (workplace / "my cluster/batchgang.toml").write_text(STARTER_TEXT)
    return workplace / "my cluster"


@pytest.fixture(scope="module")
def make_cdk(workplace):
    """Its PATH has only Node: no Docker, and no activated Python environment."""
    programs, home = workplace / "programs", workplace / "home"
    programs.mkdir()
    home.mkdir()
    node = subprocess.check_output(["node", "-p", "process.execPath"], text=True).strip()
    (programs / "node").symlink_to(node)
    return lambda variables: Cdk(home, {**variables, "PATH": str(programs)})


@pytest.fixture(scope="module")
def variables(workplace):
    try:
        yield launch.launch(workplace / "stand-in", "--empty")
    finally:
        launch.stop(workplace / "stand-in")


@pytest.fixture(scope="module")
def client(variables):
    session = boto3.Session(variables["AWS_ACCESS_KEY_ID"], "testing", region_name=REGION)
    return lambda service: session.client(service, endpoint_url=variables["AWS_ENDPOINT_URL"])


@pytest.fixture(scope="module")
def cdk(make_cdk, variables):
    return make_cdk(variables)


@pytest.fixture(scope="module")
def cdk_without_credentials(make_cdk, variables):
    return make_cdk({name: value for name, value in variables.items() if "KEY" not in name})


@pytest.fixture(scope="module")
def synthesized(project, cdk_without_credentials):
    output = cdk_without_credentials.run("synth", cwd=project)
    manifest = json.loads((project / "cdk.out/manifest.json").read_text())
    return SimpleNamespace(output=output, manifest=manifest)


@pytest.fixture(scope="module")
def deployed(synthesized, project, cdk, client):
    cdk.bootstrap()
    cdk.deploy("--app", "cdk.out", cwd=project)
    found = look_around(client)
    cluster = found.descriptions["cluster"]
    client("s3").put_object(Bucket=cluster["bucket"], Key="jobs/model.pt", Body=b"weights")
    return found


@pytest.fixture(scope="module")
def shrunk(deployed, project, cdk, client):
    (project / "batchgang.toml").write_text(CPU_ONLY)
    cdk.deploy(cwd=project)
    return look_around(client)


@pytest.fixture(scope="module")
def destroyed(shrunk, project, cdk, client):
    cdk.run("destroy", "--all", "--force", "--app", "cdk.out", cwd=project)
    return look_around(client)


def look_around(client):
    def by(key, items):
        return {item[key]: item for item in items}

    batch, ec2, s3, ecr = map(client, ["batch", "ec2", "s3", "ecr"])
    pages = client("ssm").get_paginator("get_parameters_by_path")
    parameters = pages.paginate(Path="/batchgang/research", Recursive=True).search("Parameters")
    texts = {
        each["Name"].removeprefix("/batchgang/research/"): each["Value"] for each in parameters
    }
    buckets = [each["Name"] for each in s3.list_buckets()["Buckets"] if "batchgang" in each["Name"]]
    return SimpleNamespace(
        descriptions={k: json.loads(text) for k, text in texts.items() if text.startswith("{")},
        stacks=by("StackName", client("cloudformation").describe_stacks()["Stacks"]),
        queues=by("jobQueueName", batch.describe_job_queues()["jobQueues"]),
        environments=by(
            "computeEnvironmentArn", batch.describe_compute_environments()["computeEnvironments"]
        ),
        definitions=by(
            "jobDefinitionName", batch.describe_job_definitions(status="ACTIVE")["jobDefinitions"]
        ),
        images={
            f"{repository['repositoryUri']}:{image['imageTag']}"
            for repository in ecr.describe_repositories()["repositories"]
            for image in ecr.list_images(repositoryName=repository["repositoryName"])["imageIds"]
        },
        vpcs=by("VpcId", ec2.describe_vpcs()["Vpcs"]),
        subnets=by("SubnetId", ec2.describe_subnets()["Subnets"]),
        groups=by("GroupId", ec2.describe_security_groups()["SecurityGroups"]),
        nat_states=[each["State"] for each in ec2.describe_nat_gateways()["NatGateways"]],
        addresses=ec2.describe_addresses()["Addresses"],
        objects={
            bucket: [each["Key"] for each in s3.list_objects_v2(Bucket=bucket).get("Contents", [])]
            for bucket in buckets
        },
        file_systems=by("FileSystemId", client("efs").describe_file_systems()["FileSystems"]),
        log_groups=by("logGroupName", client("logs").describe_log_groups()["logGroups"]),
    )


def test_synth_needs_no_credentials_and_warns_of_nothing(synthesized):
    assert set(synthesized.manifest["artifacts"]) >= STACKS
    assert not synthesized.manifest.get("missing")  # look-ups, which would need an account
    assert "warning" not in synthesized.output.lower(), synthesized.output


def test_a_bad_config_gives_one_message_and_no_traceback(
    project, cdk_without_credentials, tmp_path
):
    for name in ("app.py", "cdk.json"):
        shutil.copy(project / name, tmp_path)
    (tmp_path / "batchgang.toml").write_text(CPU_ONLY.replace("c6i.xlarge", "c6i.xlarg"))
    code, output = cdk_without_credentials.attempt("synth", cwd=tmp_path)
    assert code != 0
    assert output.count("fleets.cpu.instance_type") == 1, output
    assert "c6i.xlarge" in output
    assert "Traceback" not in output
    assert len(output.strip().splitlines()) <= 5, output


def test_the_clusters_description_names_what_was_deployed(deployed):
    assert set(deployed.stacks) == {"CDKToolkit", *STACKS}
    cluster = deployed.descriptions["cluster"]
    assert (cluster["version"], cluster["name"], cluster["region"]) == (1, "research", REGION)
    assert cluster["fleets"] == ["cpu", "gpu"]
    assert cluster["bucket"] in deployed.objects
    assert cluster["log_group"] in deployed.log_groups
    assert cluster["file_system"] in deployed.file_systems
    assert cluster["job_role"].startswith(f"arn:aws:iam::{ACCOUNT}:role/")
    assert deployed.groups[cluster["security_group"]]["VpcId"] == cluster["vpc"]
    default_group = deployed.groups[cluster["default_security_group"]]
    assert (default_group["GroupName"], default_group["VpcId"]) == ("default", cluster["vpc"])


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("cpu", {"instance_type": "c6i.xlarge", "max_nodes": 4, "vcpus": 4, "gpus": 0, "efas": 0}),
        (
            "gpu",
            {"instance_type": "g5.12xlarge", "max_nodes": 2, "vcpus": 48, "gpus": 4, "efas": 1},
        ),
    ],
)
def test_a_fleets_description_names_what_was_deployed(deployed, name, facts):
    fleet, cluster = deployed.descriptions[f"fleets/{name}"], deployed.descriptions["cluster"]
    assert facts.items() <= fleet.items()
    (order,) = deployed.queues[fleet["queue"]]["computeEnvironmentOrder"]
    assert order["computeEnvironment"] == fleet["compute_environment"]
    hosts = deployed.environments[fleet["compute_environment"]]["computeResources"]
    assert hosts["subnets"] == [fleet["subnet"]]
    assert hosts["maxvCpus"] == facts["max_nodes"] * facts["vcpus"]
    assert deployed.subnets[fleet["subnet"]]["AvailabilityZone"] == fleet["zone"] == "us-east-1a"
    (nodes,) = deployed.definitions[fleet["job_definition"]]["nodeProperties"][
        "nodeRangeProperties"
    ]
    container = nodes["container"]
    assert container["image"] == fleet["image"]
    assert fleet["image"] in deployed.images
    assert container["logConfiguration"]["options"]["awslogs-group"] == cluster["log_group"]
    assert {"name": "BATCHGANG_BUCKET", "value": cluster["bucket"]} in container["environment"]


def test_removing_a_fleet_leaves_the_other_as_it_was(deployed, shrunk):
    cpu = deployed.descriptions["fleets/cpu"]
    assert shrunk.descriptions == {
        "cluster": {**deployed.descriptions["cluster"], "fleets": ["cpu"]},
        "fleets/cpu": cpu,
    }
    assert list(shrunk.queues) == [cpu["queue"]]
    assert list(shrunk.environments) == [cpu["compute_environment"]]
    assert list(shrunk.definitions) == [cpu["job_definition"]]


def test_destroy_leaves_nothing_that_bills_by_the_hour(deployed, destroyed):
    assert set(destroyed.stacks) == {"CDKToolkit"}
    assert deployed.descriptions["cluster"]["vpc"] not in destroyed.vpcs
    assert (deployed.nat_states, destroyed.nat_states) == (["available"], ["deleted"])
    for kind in ("descriptions", "queues", "environments", "definitions", "images", "addresses"):
        assert getattr(deployed, kind) and not getattr(destroyed, kind), kind


@pytest.mark.parametrize("step", ["shrunk", "destroyed"])
def test_data_survives(deployed, step, request):
    cluster, after = deployed.descriptions["cluster"], request.getfixturevalue(step)
    assert after.objects == {cluster["bucket"]: ["jobs/model.pt"]}
    assert list(after.file_systems) == [cluster["file_system"]]
    assert cluster["log_group"] in after.log_groups
