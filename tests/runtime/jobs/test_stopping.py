import shlex
import shutil
import signal
import sys

import psutil
import pytest

from support.gang import NO_CHECK, NOTHING, SLEEP, exit_codes, python, script, wait_until
from support.network import namespaces_work

SAVE = script("save_on_sigterm.py")


def checkpoints(gang):
    return [each.read_text() for each in gang.folder.glob("saved-*")]


@pytest.mark.parametrize(
    ("targets", "number", "blame"),
    [
        ([0], signal.SIGINT, ("stopped", 130, [])),
        ([2], signal.SIGTERM, ("bad_node", 75, [(2, None)])),
    ],
)
def test_a_signal_reaches_every_rank_once_and_is_never_a_success(gang, targets, number, blame):
    runs = gang.nodes(3, SAVE, "--procs", "2", *NO_CHECK)
    for run in runs:
        run.wait_for("] up", 2)
    for node in targets:
        runs[node].signal(number)
    assert exit_codes(runs) == [blame[1]] * 3
    assert gang.blame == blame
    assert checkpoints(gang) == ["after 1 signal"] * 6


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", f"{shlex.join(SAVE)}; echo done"],
        ["sh", "-c", f"trap 'echo caught' TERM; {shlex.join(SAVE)}; echo done"],
        ["sh", "-c", f"{shlex.join(SAVE)} | tee log"],
        ["bash", "-c", f"exec > >(tee log); exec {shlex.join(SAVE)}"],
        [*SAVE, "loader"],
        [*SAVE, "spawn"],
    ],
    ids=["shell", "shell with a trap", "pipe to tee", "exec to tee", "DataLoader", "spawn"],
)
def test_a_script_has_time_to_save(gang, command):
    run = gang.single(command, *NO_CHECK)
    run.wait_for("] up")
    run.signal(signal.SIGTERM)
    assert run.wait() == 143
    assert checkpoints(gang) == ["after 1 signal"]
    assert "Traceback" not in run.output


def test_sigkill_follows_the_grace_period(gang):
    deaf = python("signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up'); time.sleep(600)")
    run = gang.single(deaf, "--grace", "0.5", *NO_CHECK)
    run.wait_for("] up")
    run.signal(signal.SIGTERM)
    assert run.wait() == 143


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_that_waits_to_join_can_be_stopped_but_not_by_asking_for_stacks(gang, index):
    run = gang.node(index, 2, NOTHING)
    run.wait_for("waiting for")
    for times, number in enumerate((signal.SIGUSR1, signal.SIGQUIT), 1):
        run.signal(number)
        run.wait_for("no stacks to show", times)
    run.signal(signal.SIGTERM)
    assert run.wait() == 143
    assert "STOPPED" in run.verdict


def test_a_job_can_be_stopped_during_the_check(gang):
    runs = gang.nodes(2, SLEEP, env=gang.sabotage_check("time.sleep(600)"))
    runs[0].wait_for("checking")
    runs[0].signal(signal.SIGTERM)
    assert exit_codes(runs) == [143, 143]
    assert "] up" not in runs[0].output


@pytest.mark.parametrize("code", [0, 3])
def test_no_grandchild_is_left_behind(gang, code):
    hardest = ["bare"] if sys.platform == "linux" else []
    command = script("leave_processes.py", code, *hardest)
    assert exit_codes(gang.nodes(2, command, *NO_CHECK)) == [code, code]
    assert gang.processes() == []


def test_what_a_shell_started_before_exec_is_left_alone(gang):
    shell = ["sh", "-c", 'sleep 600 & echo $! > sidecar; exec "$@"', "sh"]
    assert gang.single(NOTHING, *NO_CHECK, prefix=shell).wait() == 0
    [sidecar] = gang.processes()
    assert sidecar.pid == int((gang.folder / "sidecar").read_text())
    sidecar.kill()
    wait_until(lambda: not gang.processes(), "the sidecar ending")


@pytest.mark.parametrize("launcher", [["--mount-proc"], [], ["--mount-proc", "tini", "--"]])
def test_it_works_as_pid_1_and_under_an_init(gang, launcher):
    if not namespaces_work() or not shutil.which("tini"):
        pytest.skip("needs Linux user namespaces and tini")
    command = ["sh", "-c", f"(sleep 0.01 &); sleep 0.5; echo parent $PPID; exec {shlex.join(SAVE)}"]
    run = gang.single(command, *NO_CHECK, prefix=["unshare", "-Urpf", *launcher])
    run.wait_for("] up")
    assert ("parent 1\n" in run.output) == ("tini" not in launcher)
    [pid_1] = psutil.Process(run.process.pid).children()
    assert psutil.STATUS_ZOMBIE not in [each.status() for each in pid_1.children(recursive=True)]
    pid_1.terminate()
    assert run.wait() == 143
    assert checkpoints(gang) == ["after 1 signal"]
