import pytest

from batchgang.doctor.capacity import quota_of
from batchgang.doctor.finding import Status
from batchgang.doctor.network import judge_route, missing_rules
from batchgang_infra.model.catalog import catalog

ITSELF = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": "sg-1"}]}
ANYWHERE = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
ELSEWHERE = {"IpProtocol": "-1", "IpRanges": [{"CidrIp": "10.1.0.0/16"}]}
TCP = {**ITSELF, "IpProtocol": "tcp", "FromPort": 0, "ToPort": 65535}


@pytest.mark.parametrize(
    ("inward", "outward", "efa", "lacking"),
    [
        ([ITSELF], [ITSELF, ANYWHERE], True, []),
        ([ITSELF], [ANYWHERE], False, []),
        ([ITSELF], [ANYWHERE], True, ["to itself, which EFA needs"]),
        ([TCP], [ITSELF, ANYWHERE], True, ["from itself, which EFA needs"]),
        ([TCP], [ANYWHERE], False, []),
        ([{**TCP, "FromPort": 29400, "ToPort": 29500}], [ANYWHERE], False, ["from itself"]),
        ([ELSEWHERE], [ANYWHERE], False, ["from itself"]),
        ([], [], False, ["from itself", "to itself", "no HTTPS out"]),
    ],
)
def test_the_rules_that_a_group_lacks(inward, outward, efa, lacking):
    group = {"GroupId": "sg-1", "IpPermissions": inward, "IpPermissionsEgress": outward}
    found = missing_rules(group, "10.0.0.0/20", efa=efa)
    assert all(detail.endswith(end) for (detail, _), end in zip(found, lacking, strict=True))


def test_a_route_to_a_deleted_gateway_is_no_way_out():
    route = {"DestinationCidrBlock": "0.0.0.0/0", "TransitGatewayId": "tgw-1", "State": "active"}
    assert judge_route("subnet-1", route).detail == "out through tgw-1"
    assert judge_route("subnet-1", {**route, "State": "blackhole"}).status is Status.PROBLEM


def test_each_type_counts_against_its_own_quota():
    assert all(map(quota_of, catalog()))
    types = ["c6in.large", "g6e.xlarge", "gr6.4xlarge", "p6-b200.48xlarge", "trn1.2xlarge"]
    assert [quota_of(each)[0] for each in types] == ["Standard", "G and VT", "G and VT", "P", "Trn"]
    assert quota_of("mac2.metal") is None
