"""When a node asks its host to leave the fleet."""

import pytest

from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.files import Problem
from batchgang_runtime.protocol.training import Xid
from batchgang_runtime.system.gpus import Gpus

BAD_GPU = check.GpuHealth(("GPU 0 has uncorrected ECC errors",), (), "570")


@pytest.fixture
def on_a_fleet(in_memory):
    def make(nodes, setting="terminate", **options):
        env = {"BATCHGANG_BAD_HOSTS": setting}
        return in_memory(nodes, gpus=1, submitted=True, env=env, **options)

    return make


def break_gpus(job, *ranks):
    for rank in ranks:
        job.exit(rank, 1, "uncorrectable ECC error", known_error="gpu-fault")


def retired(job):
    nodes = tuple(node.index for node in job.nodes if node.retirements)
    assert job.stored_report.retired == nodes
    return nodes


@pytest.mark.parametrize(("setting", "fate"), [("terminate", "terminated"), ("reboot", "rebooted")])
def test_a_bad_host_leaves_after_its_upload_and_before_the_retry(on_a_fleet, setting, fate):
    job = on_a_fleet(2, setting).start().until_training()
    job.nodes[1].behaviour.upload_s = 100
    break_gpus(job, 1)
    assert job.wait() == [75, 75] and retired(job) == (1,)
    [(at, order)] = job.nodes[1].retirements
    assert job.nodes[1].s3.uploaded_at + 100 < at < job.main.ended_at and not order.after_exit
    assert f"The host of node 1 is being {fate}" in job.main.verdict


def test_a_replaced_nodes_host_leaves_while_the_job_goes_on(on_a_fleet):
    job = on_a_fleet(3, spares=1).start().until_gang_is(0, 1)
    break_gpus(job, 1)
    job.until_gang_is(0, 2).advance(10)
    assert job.nodes[1].retirements and job.nodes[1].code == 75
    assert job.finish()[0] == 0 and retired(job) == (1,)


@pytest.mark.parametrize("spares", [0, 1])
def test_the_main_host_leaves_last_and_lets_batch_hear_of_a_success(on_a_fleet, spares):
    job = on_a_fleet(2 + spares, spares=spares).start().until_gang_is(0, 1)
    break_gpus(job, 0)
    if spares:
        job.until_gang_is(2, 1).advance(100)
        assert not job.main.retirements
        job.finish()
    assert job.wait()[0] == (0 if spares else 75) and retired(job) == (0,)
    assert job.main.retirements[0][1].after_exit == bool(spares)


@pytest.mark.parametrize(
    ("flaw", "is_retired"), [({"health": BAD_GPU}, True), ({"check_crashes": True}, False)]
)
def test_only_a_finding_against_the_hardware_retires_a_host(on_a_fleet, flaw, is_retired):
    job = on_a_fleet(3, check="strict")
    vars(job.nodes[2].behaviour).update(flaw)
    assert job.start().wait() == [75] * 3 and retired(job) == (2,) * is_retired


def test_no_host_leaves_for_a_script_or_on_a_fleet_that_keeps_them(on_a_fleet):
    job = on_a_fleet(2).start().until_training()
    job.exit(1, 1, "KeyError")
    assert job.wait() == [1, 1] and retired(job) == ()
    job = on_a_fleet(2, "keep").start().until_training()
    break_gpus(job, 1)
    assert job.wait() == [75, 75] and retired(job) == ()


@pytest.mark.parametrize("spares", [0, 3])
def test_most_of_a_gang_is_never_retired(on_a_fleet, spares):
    job = on_a_fleet(3 + spares, spares=spares).start().until_gang_is(0, 1, 2)
    job.tell(1, Xid(0, 79))
    job.tell(2, Xid(0, 79))
    break_gpus(job, 1, 2)
    if spares:
        job.until_gang_is(0, 3, 4).finish()
    job.wait()
    assert retired(job) == () and "may not be the hardware" in job.main.output


def test_a_driver_that_is_broken_everywhere_retires_no_host(on_a_fleet):
    job = on_a_fleet(4, spares=2)
    for node in range(4):
        job.replace_node(node, gpus=Gpus(fault="nvidia-smi -L failed")).start(node * 10)
    assert job.wait()[0] == 75 and retired(job) == ()


def test_a_host_that_still_holds_outputs_stays(on_a_fleet):
    job = on_a_fleet(2).start().until_training()
    job.nodes[1].behaviour.upload_problem = Problem("AccessDenied")
    break_gpus(job, 1)
    assert job.wait() == [75, 75] and retired(job) == ()


def test_a_host_that_does_not_answer_is_not_reported_as_retired(on_a_fleet):
    job = on_a_fleet(2).start().until_training()
    job.nodes[1].behaviour.retire_problem = "the host did not answer in 45 s"
    break_gpus(job, 1)
    assert job.wait() == [75, 75] and job.report.retired == ()
    assert "node 1 may still be in the fleet: the host did not answer" in job.report.warnings[-1]


QUOTE = "Traceback (most recent call last): (RANK 1)\nRuntimeError: uncorrectable ECC error"


@pytest.mark.parametrize(("xid_on", "culprit", "gone"), [(None, 1, ()), (1, 1, (1,)), (3, 3, (3,))])
def test_an_error_that_a_checkpoint_passes_to_every_rank_is_only_its_sources(
    on_a_fleet, xid_on, culprit, gone
):
    job = on_a_fleet(5, spares=1).start().until_gang_is(0, 1, 2, 3)
    if xid_on:
        job.tell(xid_on, Xid(0, 79))
    for rank in range(4):
        said = {"evidence": QUOTE, "known_error": "gpu-fault", "after_s": rank / 10}
        job.exit(rank, 1, "uncorrectable ECC error", **said)
    job.until_gang_is(*(4 if node == culprit else node for node in range(4))).finish()
    assert job.report.recoveries[0].left == (culprit,) and retired(job) == gone


def test_an_error_that_several_nodes_print_is_no_proof_against_any(on_a_fleet):
    job = on_a_fleet(4).start().until_training()
    break_gpus(job, 0, 1)
    assert job.wait() == [75] * 4 and retired(job) == ()


@pytest.mark.parametrize(("after_s", "gone"), [(30, (0,)), (900, ())])
def test_a_main_node_without_gpus_waits_a_while_for_a_sound_one(on_a_fleet, after_s, gone):
    job = on_a_fleet(8)
    job.replace_node(0, gpus=Gpus(fault="it shows 7 of the 8 GPUs of its type")).start()
    job.nodes[1].start(after_s)
    job.until(lambda: job.report)
    assert retired(job) == gone and job.now < min(after_s, 180) + 15


def test_nodes_that_join_with_one_fault_are_counted_before_any_is_retired(on_a_fleet):
    job = on_a_fleet(4, min_nodes=1).start(0)
    for node in (1, 2, 3):
        job.replace_node(node, gpus=Gpus(fault="nvidia-smi -L failed")).start(node * 10)
    assert job.until_gang_is(0).finish()[0] == 0 and retired(job) == ()


def test_a_late_spare_that_lacks_an_efa_is_retired(on_a_fleet):
    job = on_a_fleet(3, spares=1, check="strict").start(0, 1).until_gang_is(0, 1)
    job.nodes[2].behaviour.facts = {"expected_efas": 4, "efas": 3}
    job.nodes[2].start()
    job.advance(30)
    assert job.finish() == [0, 0, 75] and retired(job) == (2,)
