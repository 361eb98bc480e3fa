import re

import pytest
from ec2_facts import ec2_types, efa_count, gpu_count

from batchgang_infra.model.catalog import catalog, exposes_iommu

FAMILIES = ["g4dn", "g5", "g6", "g6e", "p4d", "p4de", "p5", "p5e", "p5en", "p6-b200", "p6-b300"]


def sustained_gbit_s(network):
    if steady := re.fullmatch(r"(?:(\d+)x )?(\d+) Gigabit", network["NetworkPerformance"]):
        return int(steady[1] or 1) * int(steady[2])
    return network["NetworkCards"][0]["BaselineBandwidthInGbps"]  # of an "Up to" type


@pytest.mark.parametrize("name", catalog())
def test_the_catalog_agrees_with_ec2(name):
    ours, facts = catalog()[name], ec2_types()[name]
    assert ours.model_dump(exclude={"gpu_model"}) == {
        "vcpus": facts["VCpuInfo"]["DefaultVCpus"],
        "memory_gib": facts["MemoryInfo"]["SizeInMiB"] / 1024,
        "gpus": gpu_count(facts),
        "network_gbit_s": sustained_gbit_s(facts["NetworkInfo"]),
        "network_cards": facts["NetworkInfo"]["MaximumNetworkCards"],
        "efas": efa_count(facts),
        "nvme_gb": facts.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0),
        "cpu_vendor": facts["ProcessorInfo"]["Manufacturer"].lower(),
    }
    if ours.gpus:
        assert ours.gpu_model.split()[0] == facts["GpuInfo"]["Gpus"][0]["Name"]
    assert exposes_iommu(name) == facts["BareMetal"]
    assert "cluster" in facts["PlacementGroupInfo"]["SupportedStrategies"]
    assert facts["ProcessorInfo"]["SupportedArchitectures"] == ["x86_64"]


def test_every_size_of_each_gpu_family_is_there():
    expected = {name for name in ec2_types() if name.partition(".")[0] in FAMILIES}
    assert {name for name, each in catalog().items() if each.gpus} == expected


def test_an_account_without_gpu_quota_can_try_tcp_efa_and_nvme():
    cpu_types = [each for each in catalog().values() if not each.gpus]
    assert {bool(each.efas) for each in cpu_types} == {True, False}
    assert any(each.nvme_gb for each in cpu_types)
