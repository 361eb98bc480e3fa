"""What the check makes of the logs and counters of a fleet with EFA."""

import pytest

from batchgang_runtime.protocol.check import Traffic
from support.fake_gpus import EFA_LOG, P4D

MIB = 2**20


@pytest.fixture
def p4d(in_memory):
    """Makes jobs of healthy nodes. Keywords change the behaviour of the nodes in `sick`."""

    def make(nodes=2, sick=(1,), instance_type="p4d.24xlarge", check="strict", **changes):
        env = {**P4D, "BATCHGANG_INSTANCE_TYPE": instance_type}
        job = in_memory(nodes, gpus=2, check=check, env=env)
        for node in job.nodes:
            own = changes if node.index in sick else {}
            facts = {"expected_efas": 4, "efas": 4, "instance_id": f"i-0123456{node.index}"}
            traffic = {f"efa_{card}": Traffic(8 * MIB, 0) for card in range(4)}
            vars(node.behaviour).update(
                {"nccl_log": EFA_LOG, "traffic": traffic, "gb_s": 40.0, **own},
                facts=facts | own.get("facts", {}),
            )
        return job.start()

    return make


def proof(job):
    assert job.until_training().finish() == [0, 0]
    check = job.report.check
    found = [(each.kind, each.nodes) for each in check.findings]
    return check.efa_counters_read, check.efa_sent_bytes, check.gpudirect, found


def test_the_counters_and_gpudirect_are_part_of_the_proof(p4d):
    job = p4d()
    assert proof(job) == (True, 64 * MIB, True, [])
    assert "EFA's counters show 64 MiB sent; GPUDirect RDMA is in use" in job.main.output


def test_counters_that_one_node_cannot_read_are_said_to_be_missing(p4d):
    job = p4d(traffic={})
    assert proof(job) == (False, None, True, [("efa-counters", (1,))])
    assert "EFA's counters were not read" in job.main.output


@pytest.mark.parametrize(
    ("instance_type", "needs_it"),
    [
        ("p4d.24xlarge", True),
        ("p5en.48xlarge", True),
        ("p5.4xlarge", False),
        ("g5.48xlarge", False),
    ],
)
@pytest.mark.parametrize(("gone", "seen"), [("/GDRDMA", False), ("via NET/", None)])
def test_missing_gpudirect_is_a_warning_where_the_type_needs_it(
    p4d, instance_type, needs_it, gone, seen
):
    job = p4d(instance_type=instance_type, nccl_log=EFA_LOG.replace(gone, ""))
    assert proof(job) == (True, 64 * MIB, seen, [("gpudirect", (1,))] * needs_it)
    assert "GPUDirect RDMA is in use" not in job.main.output


def test_without_efa_none_of_that_is_claimed(in_memory):
    assert proof(in_memory(2, gpus=2, check="strict").start()) == (None, None, None, [])
