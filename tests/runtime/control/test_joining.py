"""How the gang forms, or fails to."""

import signal

import pytest

from batchgang_runtime.system.gpus import Gpus


def test_nodes_may_come_in_any_order_and_main_holds_rank_0(in_memory):
    job = in_memory(4, main=2, procs=2)
    for node, after_s in zip(job.nodes, (40, 0, 20, 5), strict=True):
        node.start(after_s)
    job.until_training()
    assert [list(node.ranks.numbers) for node in job.nodes] == [[2, 3], [4, 5], [0, 1], [6, 7]]
    assert {node.ranks.order.master_address for node in job.nodes} == {"10.0.0.3"}
    assert job.finish() == [0] * 4
    assert job.cause == "completed"


def test_missing_nodes_are_named_while_waiting_and_at_the_end(in_memory):
    job = in_memory(4).start(2)
    main, child = job.main, job.nodes[2]
    job.until(lambda: "waiting for the main node" in child.output)
    main.start()
    assert job.wait() == [75, 75]
    assert "waiting for nodes 1, 3 (2 of 4 joined" in main.output
    assert (job.blame, job.cause) == (("bad_node", 75, [(1, None), (3, None)]), "node_missing")
    assert "nodes 1, 3 did not join" in child.verdict
    assert 1800 < main.ended_at < 1810


@pytest.mark.parametrize(
    ("mishap", "why"),
    [(None, "connection refused"), ("cut_off", "no answer"), ("freeze", "no answer")],
)
def test_a_child_gives_up_on_a_main_node_that_never_answers(in_memory, mishap, why):
    job = in_memory(2, join_timeout=100)
    if mishap:
        job.start(0).advance(1)
        getattr(job.main, mishap)()
    child = job.nodes[1].start()
    job.until(lambda: child.code is not None, 110)
    assert child.code == 75
    assert f"main node (node 0) at 10.0.0.1:29400 within 100 s: {why}" in child.verdict
    assert child.output.count("waiting for the main node") == 4


@pytest.mark.parametrize("stall_s", [13, 100])
def test_a_main_node_that_stalls_during_the_join_blames_no_one(in_memory, stall_s):
    job = in_memory(3, node_timeout=120).start(0, 1)
    job.advance(5)
    job.main.freeze()
    job.start(2).advance(stall_s)
    job.main.thaw()
    assert job.until_training().finish() == [0, 0, 0]
    assert "warning" not in job.main.output


def test_a_node_that_dies_while_others_are_awaited_ends_the_job_at_once(in_memory):
    job = in_memory(3).start(0, 1)
    job.advance(5)
    job.nodes[1].kill()
    assert job.wait() == [75, -9]
    assert (job.blame, job.cause) == (("bad_node", 75, [(1, None)]), "node_lost")
    assert job.main.ended_at < 7


def test_a_duplicate_node_ends_a_job_that_is_still_forming(in_memory):
    job = in_memory(3).start(0, 1)
    twin = job.add_node(1).start(after_s=1)
    assert [*job.wait(), twin.code] == [78, 78, 78]
    assert (job.blame, job.cause) == (("misconfigured", 78, [(1, None)]), "nodes_disagree")
    assert "node 1 is a duplicate" in job.main.verdict


def test_a_duplicate_does_not_harm_a_running_job(in_memory):
    job = in_memory(2).start().until_training()
    twin = job.add_node(1).start()
    job.advance(5)
    assert twin.code == 78
    assert "node 1 is a duplicate" in job.main.output
    job.main.signal(signal.SIGTERM)
    assert job.wait() == [143, 143]


@pytest.mark.parametrize(
    ("difference", "said"),
    [
        ({"nodes": 3}, "(AWS_BATCH_JOB_NUM_NODES): node 1 has 3, the main node (node 0) has 2"),
        ({"options": {"procs": 4}}, "processes per node (--procs): node 1 has 4"),
        ({"options": {"per_node": True}}, "--per-node: node 1 has on"),
    ],
)
def test_nodes_that_disagree_are_refused(in_memory, difference, said):
    job = in_memory(2)
    job.nodes[1] = job.add_node(1, **difference)
    assert job.start().wait() == [78, 78]
    assert all(said in node.verdict for node in job.nodes)
    assert job.blame == ("misconfigured", 78, [(1, None)])


@pytest.mark.parametrize(
    ("identity", "said"),
    [
        ({"job_id": "job-2"}, "another job"),
        ({"attempt": 2}, "another attempt"),
        ({"token": "guéss"}, "wrong token"),
        ({"token": ""}, "wrong token"),
    ],
)
def test_a_node_from_elsewhere_is_turned_away_and_the_job_goes_on(in_memory, identity, said):
    job = in_memory(2).start(0)
    stranger = job.add_node(1, nodes=3, **identity).start()
    job.advance(5)
    assert stranger.code == 78
    assert said in stranger.verdict
    assert job.start(1).until_training().finish() == [0, 0]


def test_a_child_that_counts_fewer_attempts_takes_the_main_nodes_number(in_memory):
    job = in_memory(2, submitted=True)
    job.main = job.nodes[0] = job.add_node(0, attempt=3)
    job.hosts["10.0.0.1"] = job.main.host
    assert job.start().until_training().finish() == [0, 0]
    child = job.nodes[1]
    assert (child.job.hello.attempt, child.report.attempt, job.report.attempt) == (3, 3, 3)
    assert child.job.environ["AWS_BATCH_JOB_ATTEMPT"] == "3"
    assert "this is attempt 3, though AWS_BATCH_JOB_ATTEMPT was 1 here" in child.output


def test_the_report_says_where_the_time_before_training_went(in_memory):
    job = in_memory(2, check="strict", restarts=1).start(0)
    job.nodes[1].start(after_s=100)
    job.until_training().exit(1, 7)
    job.advance(500)
    job.until_training(1).finish()
    startup = job.report.startup
    assert list(startup) == ["joining", "preparing", "checking", "staging"]
    assert startup["joining"] == pytest.approx(100, abs=1)
    assert sum(startup.values()) < 150  # the check before a restart is no part of it


def test_a_phase_that_the_job_did_not_get_through_has_no_time(in_memory):
    job = in_memory(2).start(0)
    job.wait()
    assert job.report.startup == {}


def test_a_node_whose_gpus_cannot_be_listed_is_a_bad_node(in_memory):
    job = in_memory(2)
    job.nodes[1] = job.add_node(1, gpus=Gpus(fault="version mismatch"))
    assert job.start().wait() == [75, 75]
    assert (job.blame, job.cause) == (("bad_node", 75, [(1, None)]), "gpus_unusable")


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_can_be_stopped_while_it_waits_to_join(in_memory, index):
    job = in_memory(2).start(index)
    job.nodes[index].signal(signal.SIGTERM, after_s=5)
    assert job.wait() == [143]
    assert "STOPPED" in job.nodes[index].verdict


@pytest.mark.parametrize("index", [0, 1])
def test_asking_for_stacks_does_not_disturb_the_join(in_memory, index):
    job = in_memory(2).start(index)
    job.nodes[index].signal(signal.SIGUSR1, after_s=5)
    job.nodes[1 - index].start(after_s=10)
    assert job.until_training().finish() == [0, 0]


def test_a_node_that_comes_during_the_uploads_is_not_waited_for(in_memory):
    job = in_memory(2, submitted=True, join_timeout=60).start(0)
    job.main.behaviour.upload_s = 20
    job.nodes[1].start(after_s=70)
    assert job.wait() == [75, 75]
    assert job.main.ended_at < 90
