import signal
import socket

from support.gang import NO_CHECK, NOTHING, SLEEP, exit_codes, script, wait_until


def start_sleepers(gang, count, *options):
    runs = gang.nodes(count, SLEEP, *NO_CHECK, *options)
    for run in runs:
        run.wait_for("] up")
    return runs


def test_a_child_gives_up_on_a_main_node_that_never_comes(gang):
    child = gang.node(1, 2, NOTHING, "--join-timeout", "1")
    assert child.wait() == 75
    assert f"main node (node 0) at 127.0.0.1:{gang.port}" in child.verdict
    assert not gang.report_file.exists()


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
