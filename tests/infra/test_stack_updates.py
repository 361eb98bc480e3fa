"""What a second deploy would replace, by CloudFormation's own schemas."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from sample_configs import (
    BLOCK,
    RESERVATION,
    ROOT,
    STARTER,
    TWO_ZONES,
    WITHOUT_SHARED,
    config,
    fleet,
    tomllib,
)
from synthesis import needs_cdk, synthesize

pytestmark = needs_cdk

MORE_RIGHTS = config(
    tags={"team": "a"}, access={"secrets": ["b"], "permissions_boundary": "c", "host_shell": True}
)
P5 = fleet("p5.48xlarge")
# A fleet per kind of edit, so that two synths cover them all: before, after, and what goes.
EDITS = {
    "resized": (P5, {**P5, "max_nodes": 9, "keep_warm_minutes": 30}, set()),
    "host": (P5, {**P5, "iommu": "off", "root_disk_gib": 500, "ami": "ami-0123abcd"}, set()),
    "moved": (P5, {**P5, "zone": "us-east-1b"}, {"PlacementGroup"}),
    "retyped": (P5, fleet("p4d.24xlarge"), {"PlacementGroup"}),
    "tcp": (P5, {**P5, "efa": False}, {"ComputeEnvironment"}),
    "reserved": (
        P5,
        {**P5, "capacity_reservation": RESERVATION},
        {"ComputeEnvironment", "PlacementGroup"},
    ),
    "block": (
        {**P5, "capacity_reservation": RESERVATION},
        {**P5, "capacity_block": BLOCK},
        {"ComputeEnvironment"},
    ),
}


def fixed_at_creation(resource):
    from cfnlint.schema import PROVIDER_SCHEMA_MANAGER as schemas

    schema = schemas.get_resource_schema("us-east-1", resource.raw["Type"]).schema
    values = []
    for pointer in schema.get("createOnlyProperties", []):
        value = resource.properties
        for key in pointer.split("/")[2:]:
            value = (value or {}).get(key)
        values.append(value)
    return values


def replaced(before, after):
    return [
        old
        for id, old in before.resources.items()
        if id not in after.resources
        or fixed_at_creation(old) != fixed_at_creation(after.resources[id])
    ]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_replaces_only_what_the_docs_say(name):
    before, after = (
        synthesize(config(fleets={key: edit[n] for key, edit in EDITS.items()})).cluster
        for n in (0, 1)
    )
    gone = [each for each in replaced(before, after) if f"/fleet-{name}/" in each.path]
    assert {each.type.partition("::")[2] for each in gone} == EDITS[name][2]
    assert all("/fleet-" in each.path for each in replaced(before, after))


@pytest.mark.parametrize("name", ["starter", "own-network", "lustre"])
def test_an_upgrade_replaces_nothing_that_the_first_release_deployed(name, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/project/released")
    released = json.loads(Path(f"config-{name}.resources.json").read_text())
    now = synthesize(tomllib.loads(Path(f"config-{name}.toml").read_text()))

    def as_written(resources):
        return SimpleNamespace(
            resources={
                id: SimpleNamespace(id=id, raw=raw, properties=raw.get("Properties", {}))
                for id, raw in resources.items()
                if raw["Type"].startswith("AWS::")
            }
        )

    for stack, before in released.items():
        after = getattr(now, stack).raw["Resources"]
        assert [each.id for each in replaced(as_written(before), as_written(after))] == []
        # Any change to a Capacity Block's environment, or to its launch template, replaces it.
        for id, raw in before.items():
            if raw.get("Properties", {}).get("ReplaceComputeEnvironment"):
                host = raw["Properties"]["ComputeResources"]["LaunchTemplate"]["LaunchTemplateId"]
                for each in (id, host["Ref"]):
                    assert after[each]["Properties"] == before[each]["Properties"]


def test_a_host_may_read_its_images_name_and_has_a_shell_only_on_request():
    def rights(data):
        cluster = synthesize(data).cluster
        policy = cluster.one("IAM::Policy", "HostRole")["PolicyDocument"]
        return policy["Statement"], str(cluster.one("IAM::Role", "HostRole")["ManagedPolicyArns"])

    (statement,), managed = rights(STARTER)
    assert statement["Action"] == "ssm:GetParameter" and "SSMManaged" not in managed
    assert statement["Resource"].endswith(":parameter/batchgang/research/fleets/*")
    assert "AmazonSSMManagedInstanceCore" in rights(MORE_RIGHTS)[1]


def test_new_tags_and_rights_replace_nothing():
    pairs = zip(synthesize(STARTER).templates, synthesize(MORE_RIGHTS).templates, strict=True)
    assert [replaced(*pair) for pair in pairs] == [[], [], []]


def test_a_new_fleet_in_a_new_zone_alters_only_the_list_of_fleets():
    before, after = synthesize(STARTER).cluster, synthesize(TWO_ZONES).cluster
    altered = [
        old.path
        for id, old in before.resources.items()
        if old.properties != after.resources[id].properties
    ]
    assert altered == ["batchgang-research-cluster/Cluster/Description/Resource"]
    assert len(after.all("EC2::Subnet")) == len(before.all("EC2::Subnet")) + 1


def test_renaming_and_removing_fleets_leaves_the_data_stack_as_it_is():
    renamed = config(fleets=WITHOUT_SHARED["fleets"])
    assert synthesize(renamed).data.raw == synthesize(STARTER).data.raw


def test_stacks_deploy_in_order_and_no_export_can_block_an_update():
    starter = synthesize(STARTER)
    assert starter.cluster.after == {"batchgang-research-data", "batchgang-research-images"}
    for template in starter.templates:
        assert "Fn::ImportValue" not in json.dumps(template.raw)
        assert not any("Export" in each for each in template.raw.get("Outputs", {}).values())
