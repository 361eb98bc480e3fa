"""When a node asks its host to leave the fleet."""

import pytest

from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.files import Problem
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
    break_gpus(job, 1, 2)
    if spares:
        job.until_gang_is(0, 3, 4).finish()
    job.wait()
    assert retired(job) == () and "may not be their hardware" in job.main.output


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
