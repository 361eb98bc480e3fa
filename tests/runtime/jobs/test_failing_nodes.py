import signal
import socket

import pytest

from support.gang import NO_CHECK, NOTHING, SLEEP, exit_codes, script, wait_until


def start_sleepers(gang, count, *options):
    runs = gang.nodes(count, SLEEP, *NO_CHECK, *options)
    for run in runs:
        run.wait_for("] up")
    return runs


def test_missing_nodes_are_named_while_waiting_and_at_the_end(gang):
    child = gang.node(2, 4, NOTHING)
    child.wait_for("waiting for the main node")
    main = gang.node(0, 4, NOTHING, "--join-timeout", "5")
    assert exit_codes([main, child]) == [75, 75]
    assert "waiting for nodes 1, 3 (2 of 4 joined" in main.output
    assert gang.blame == ("bad_node", 75, [(1, None), (3, None)])
    assert "nodes 1, 3 did not join" in child.verdict


def test_a_child_gives_up_on_a_main_node_that_never_comes(gang):
    child = gang.node(1, 2, NOTHING, "--join-timeout", "1")
    assert child.wait() == 75
    assert f"main node (node 0) at 127.0.0.1:{gang.port}" in child.verdict
    assert not gang.report_file.exists()


def test_a_duplicate_node_ends_a_job_that_is_still_forming(gang):
    runs = [gang.node(index, 3, NOTHING) for index in (0, 1, 1)]
    assert exit_codes(runs) == [78, 78, 78]
    assert gang.blame == ("misconfigured", 78, [(1, None)])
    assert "node 1 is a duplicate" in runs[0].verdict


def test_a_duplicate_does_not_harm_a_running_job(gang):
    runs = start_sleepers(gang, 2)
    assert gang.node(1, 2, SLEEP, *NO_CHECK).wait() == 78
    runs[0].wait_for("node 1 is a duplicate")
    runs[0].signal(signal.SIGTERM)
    assert exit_codes(runs) == [143, 143]


@pytest.mark.parametrize(
    ("count", "options", "said"),
    [
        (3, [], "node count (AWS_BATCH_JOB_NUM_NODES): node 1 has 3, the main node (node 0) has 2"),
        (2, ["--procs", "4"], "processes per node (--procs): node 1 has 4"),
        (2, ["--per-node"], "--per-node: node 1 has on"),
    ],
)
def test_nodes_that_disagree_are_refused(gang, count, options, said):
    runs = [gang.node(0, 2, SLEEP), gang.node(1, count, SLEEP, *options)]
    assert exit_codes(runs) == [78, 78]
    assert all(said in run.verdict for run in runs)
    assert gang.blame == ("misconfigured", 78, [(1, None)])


def test_a_killed_node_is_named_and_its_processes_die_with_it(gang):
    runs = gang.nodes(3, script("leave_processes.py", "sleep"), *NO_CHECK, "--grace", "1")
    for run in runs:
        run.wait_for("] up")
    runs[2].signal(signal.SIGKILL)
    assert exit_codes(runs) == [75, 75, -9]
    assert gang.blame == ("bad_node", 75, [(2, None)])
    wait_until(lambda: not gang.processes(), "the killed node's processes ending")


def test_children_stop_by_themselves_when_main_is_killed(gang):
    gang.report_file.write_text('{"outcome": "succeeded"}')
    runs = start_sleepers(gang, 3)
    runs[0].signal(signal.SIGKILL)
    assert exit_codes(runs) == [-9, 75, 75]
    assert "the main node (node 0) was lost" in runs[1].verdict
    assert not gang.report_file.exists()  # an earlier job's would pass for this one's
    wait_until(lambda: not gang.processes(), "the killed node's processes ending")


def test_a_frozen_node_is_named(gang):
    runs = start_sleepers(gang, 3, "--node-timeout", "3")
    runs[1].signal(signal.SIGSTOP)
    assert runs[0].wait() == 75
    assert gang.blame == ("bad_node", 75, [(1, None)])
    assert "silent for 3 s" in runs[0].verdict
    runs[1].signal(signal.SIGCONT)
    assert exit_codes(runs) == [75, 75, 75]


def test_a_busy_port_is_named(gang):
    with socket.create_server(("", gang.port)):
        main = gang.node(0, 2, NOTHING)
        assert main.wait() == 78
    assert f"cannot listen on port {gang.port}" in main.verdict


def test_a_driver_that_does_not_answer_is_never_taken_for_no_gpus(gang):
    gang.program("nvidia-smi", "echo 'Failed to initialize NVML: version mismatch'; exit 18")
    runs = [gang.node(0, 2, SLEEP), gang.node(1, 2, SLEEP, env={"CUDA_VISIBLE_DEVICES": None})]
    assert exit_codes(runs) == [75, 75]
    assert gang.blame == ("bad_node", 75, [(1, None)])
    assert "version mismatch" in runs[0].verdict
