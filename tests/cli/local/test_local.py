import contextlib
import os
import pty
import signal

import psutil
import pytest

from support.gang import (
    BIN,
    NO_CHECK,
    NOTHING,
    PRINT_ENVIRONMENT,
    SLEEP,
    exit_codes,
    python,
    script,
    wait_until,
)


def node_process(run, index):
    for child in psutil.Process(run.process.pid).children():
        if child.environ().get("AWS_BATCH_JOB_NODE_INDEX") == str(index):
            return child
    raise AssertionError(f"no node {index}")


def test_nodes_get_batchs_variables_and_a_fresh_token(gang):
    inside_batch = {"AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "127.0.0.9"}
    runs = [gang.local(3, PRINT_ENVIRONMENT, *NO_CHECK, env=inside_batch) for _ in range(2)]
    assert exit_codes(runs) == [0, 0]
    seen = runs[0].environments
    assert [e["AWS_BATCH_JOB_ID"].partition("#")[2] for e in seen] == ["0", "1", "2"]
    addresses = [e.get("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS") for e in seen]
    assert addresses == [None, "127.0.0.1", "127.0.0.1"]
    assert len({e["BATCHGANG_TOKEN"] for run in runs for e in run.environments}) == 2
    assert "no GPU is visible" in runs[0].output


def test_two_runs_at_once_do_not_collide(gang):
    runs = [gang.local(nodes, script("all_reduce.py"), *NO_CHECK) for nodes in (2, 3)]
    assert exit_codes(runs) == [0, 0]
    assert (runs[0].output.count("sum 3"), runs[1].output.count("sum 6")) == (2, 3)


def test_a_failure_gives_its_code_and_one_verdict_at_the_end(gang):
    code = "raise KeyError('label') if os.environ['RANK'] == '3' else time.sleep(600)"
    run = gang.local(2, python(code), "--procs", "2", *NO_CHECK)
    assert run.wait() == 1
    assert gang.blame == ("failed", 1, [(1, 3)])
    assert run.output.count("FAILED") == 1
    assert "rank 3 (node 1) exited with code 1: KeyError: 'label'" in run.verdict


def test_a_flag_wins_over_its_variable(gang):
    env = {"BATCHGANG_PROCS": "2", "BATCHGANG_CHECK": "off"}
    run = gang.local(1, PRINT_ENVIRONMENT, "--check", "strict", env=env)
    assert run.wait() == 0
    assert len(run.environments) == 2
    assert gang.report["check"]["passed"]


def test_gpus_are_dealt_out_if_there_are_enough(gang):
    gang.pretend_gpus(5)
    run = gang.local(2, PRINT_ENVIRONMENT, *NO_CHECK)
    assert run.wait() == 0
    assert [e["CUDA_VISIBLE_DEVICES"] for e in run.environments] == ["0,1", "0,1", "2,3", "2,3"]
    assert "each gets 2" in run.output
    assert "NCCL_HOSTID" not in run.environments[0]


def test_nodes_that_share_a_gpu_are_different_hosts_to_nccl(gang):
    gang.pretend_gpus(1)
    run = gang.local(3, PRINT_ENVIRONMENT, "--share-gpu", *NO_CHECK, env={"NCCL_HOSTID": "mine"})
    assert run.wait() == 0
    names = ("CUDA_VISIBLE_DEVICES", "NCCL_NET", "NCCL_SOCKET_IFNAME")
    assert {tuple(map(e.get, names)) for e in run.environments} == {("0", "Socket", "=lo")}
    assert len({e["NCCL_HOSTID"] for e in run.environments}) == 3
    assert "they take turns on its 1 GPU" in run.output


def test_ctrl_c_stops_everything_with_time_to_save(gang):
    run = gang.local(2, script("save_on_sigterm.py"), *NO_CHECK, start_new_session=True)
    run.wait_for("] up", 2)
    os.killpg(run.process.pid, signal.SIGINT)  # as a terminal sends it
    assert run.wait() == 130
    assert gang.blame == ("stopped", 130, [])
    assert len(list(gang.folder.glob("saved-*"))) == 2
    assert "Traceback" not in run.output


def test_ctrl_c_while_the_nodes_start_is_as_calm(gang):
    run = gang.local(4, SLEEP, *NO_CHECK)
    run.wait_for("starting 4 nodes")
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    assert "Traceback" not in run.output


def test_a_second_ctrl_c_skips_the_grace_period(gang):
    deaf = python("signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up'); time.sleep(600)")
    run = gang.local(2, deaf, *NO_CHECK, "--grace", "600")
    run.wait_for("] up", 2)
    run.signal(signal.SIGINT)
    run.wait_for("at the next Ctrl-C")
    run.signal(signal.SIGINT)
    assert run.wait() == 130


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_node_is_named(gang, node):
    run = gang.local(2, SLEEP, *NO_CHECK)
    run.wait_for("] up", 2)
    node_process(run, node).kill()
    assert run.wait() == 75
    assert gang.blame == ("bad_node", 75, [(node, None)])


def test_nothing_outlives_a_killed_local(gang):
    run = gang.local(2, script("leave_processes.py", "sleep"), *NO_CHECK)
    run.wait_for("] up", 2)
    run.signal(signal.SIGKILL)
    wait_until(lambda: not gang.processes(), "every process ending")


def test_a_users_module_cannot_shadow_the_standard_library(gang):
    (gang.folder / "random.py").write_text("raise SystemExit('shadowed')")
    assert gang.local(2, NOTHING, *NO_CHECK).wait() == 0


@pytest.mark.parametrize(
    ("terminal", "env", "coloured"),
    [(True, {}, True), (True, {"NO_COLOR": "1"}, False), (False, {}, False)],
)
def test_colour_is_only_for_a_terminal(gang, terminal, env, coloured):
    ours, theirs = pty.openpty() if terminal else os.pipe()
    run = gang.local(2, ["echo", "hi"], *NO_CHECK, env=env, stdout=theirs, stderr=theirs)
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):
        while piece := os.read(ours, 4096):
            output += piece
    os.close(ours)
    assert run.wait() == 0
    assert b"SUCCEEDED" in output
    assert (b"\x1b[" in output) == coloured


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--nodes", "0", "--", "true"], 2, "--nodes"),
        (["--procs", "many", "--", "true"], 78, "--procs is 'many'"),
        (["--nodes", "2"], 78, "no command to run"),
        (["--share-gpu", "--", "true"], 78, "--share-gpu needs a GPU, but no GPU is visible"),
    ],
)
def test_bad_input_gets_a_plain_error(gang, arguments, code, said):
    run = gang.start([BIN / "batchgang", "local", *arguments])
    assert run.wait() == code
    assert said in run.output
    assert "Traceback" not in run.output
