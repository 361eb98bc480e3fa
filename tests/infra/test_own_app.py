"""The constructs in someone else's CDK app."""

import json
import re
from pathlib import Path

import pytest
from sample_configs import OWN, ROOT, STARTER
from synthesis import Fleet, Template, load_cdk, needs_cdk, new_app, synthesize

from batchgang_infra.config.load import parse_config
from batchgang_runtime.model.errors import ConfigError

pytestmark = needs_cdk


def recommended_flags():
    """What `cdk init` gives a new app."""
    manifest = json.loads(Path(synthesize(STARTER).data.file.parent, "manifest.json").read_bytes())
    (report,) = [each for each in manifest["artifacts"].values() if "flag" in each["type"]]
    return {name: flag["recommendedValue"] for name, flag in report["properties"]["flags"].items()}


def test_the_documented_example_synthesizes_a_cluster_that_can_train(monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/constructs.md").read_text(), re.S)
    app = new_app(recommended_flags())
    monkeypatch.setattr(load_cdk(), "App", lambda: app)
    exec(example, {})

    stack = Template(app.synth().get_stack_artifact("Training"))
    fleet = Fleet(stack, "a100")
    assert fleet.compute["Subnets"] == [stack.one("EC2::Subnet", "PrivateSubnet1").ref()]
    assert len(fleet.host["NetworkInterfaces"]) == 4
    assert not stack.all("Custom::VpcRestrictDefaultSG")
    needed = [stack.one("EC2::NatGateway"), stack.one("Custom::CDKContainerImageBuild")]
    assert {each.id for each in needed} < set(fleet.environment.raw["DependsOn"])
    rights = json.dumps(stack.one("IAM::Policy", "JobRole").properties)
    assert stack.one("S3::Bucket", "Datasets").ref("Arn") in rights
    assert stack.one("S3::Bucket", "Storage").ref() in rights


def test_the_boundary_and_tags_reach_the_image_builder_and_nothing_of_the_apps_own():
    cdk, app = load_cdk(), new_app()
    from aws_cdk import aws_iam as iam

    from batchgang_infra.constructs.images import Images

    stack = cdk.Stack(app, "Theirs")
    iam.Role(stack, "Own", assumed_by=iam.AccountRootPrincipal())
    Images(stack, "Images", project=parse_config(OWN))
    own, *builders = Template(app.synth().get_stack_artifact("Theirs")).all("IAM::Role")
    assert own.properties.keys() == {"AssumeRolePolicyDocument"}
    assert ["PermissionsBoundary" in each and "Tags" in each for each in builders] == [True, True]


@pytest.mark.parametrize(
    ("region", "zone", "default_group", "problem"),
    [
        ("eu-west-1", "us-east-1a", "sg-1", "region is us-east-1, but the stack's is eu-west-1"),
        ("us-east-1", "us-east-1b", "sg-1", "a fleet is in us-east-1a, but `subnets` has none"),
        (None, "us-east-1a", None, "`subnets` needs its default_security_group"),
    ],
)
def test_a_cluster_refuses_a_place_where_it_could_not_work(region, zone, default_group, problem):
    cdk = load_cdk()
    from batchgang_infra.constructs.cluster import Cluster
    from batchgang_infra.constructs.network import Subnets
    from batchgang_infra.constructs.storage import Stores

    with pytest.raises(ConfigError, match=problem):
        Cluster(
            cdk.Stack(new_app(), "Theirs", env=cdk.Environment(region=region)),
            "Cluster",
            project=parse_config(STARTER),
            stores=Stores("bucket", "logs", None),
            images={"gpu": "gpu:1", "cpu": "cpu:1"},
            subnets=Subnets("vpc-1", {zone: "subnet-1"}, default_group),
        )
