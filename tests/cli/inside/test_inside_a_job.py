"""`top`, `shell`, `exec` and `forward` on real nodes, and against the stand-in for the plugin."""

import json
import os
import pty
import random
import select
import signal
import subprocess
import termios
import time
import urllib.request
from contextlib import contextmanager

import psutil
import pytest

from batchgang_runtime.model.live import GangUse, NodeView, Snapshot
from batchgang_runtime.system.network.ports import claim_port
from support.gang import BIN, NO_CHECK, PATIENCE_S, SLEEP, python, wait_until
from support.watched_jobs import submit_with_place

SERVE_THEN_FAIL = """
import http.server, os, sys, threading, time
server = http.server.HTTPServer(("127.0.0.1", 6006), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("up", file=open("whose", "w"), end=os.environ["RANK"], flush=True)
print("serving")
while not os.path.exists("fail"): time.sleep(0.05)
sys.exit(9)
"""


@contextmanager
def in_a_terminal(words, env, cwd=None):
    """Yields a function that types something, and returns all that is shown once `awaited` is."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    argv, env = ["setsid", "--ctty", BIN / "batchgang", *words], {**env, "TERM": "xterm"}
    process, shown = subprocess.Popen(argv, env=env, cwd=cwd, **streams), bytearray()

    def converse(typed, awaited):
        os.write(ours, typed.encode())
        deadline = time.monotonic() + PATIENCE_S
        while awaited.encode() not in shown:
            assert time.monotonic() < deadline, shown.decode()
            if select.select([ours], [], [], 0.1)[0]:
                shown.extend(os.read(ours, 65536))
        return shown.decode(errors="replace")

    before = termios.tcgetattr(theirs)
    try:
        yield converse
        assert process.wait(PATIENCE_S) == 0
        assert termios.tcgetattr(theirs) == before
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def batchgang(gang, *words):
    argv = [BIN / "batchgang", *words]
    return subprocess.run(argv, env=gang.environ, capture_output=True, timeout=PATIENCE_S)


def test_a_submitted_job_can_be_watched_entered_and_held(aws):
    (aws.folder / "job.py").write_text(SERVE_THEN_FAIL)
    options = "--fleet", "cpu", "--nodes", "2", *NO_CHECK, "--hold-on-failure", "1h"
    run = aws.start("submit", *options, "--env", "WORD=a b", "--", "python", "job.py")
    run.wait_for("serving")
    assert "its nodes are held for 1 h, which costs up to $0.34" in run.output

    nodes = json.loads(aws.run("top", "--json").stdout)["nodes"]
    assert [(each["node"], each["use"]["ranks"][0]["rank"]) for each in nodes] == [(0, 0), (1, 1)]
    assert all(each["use"]["memory"]["used"] and each["use"]["scratch"] for each in nodes)
    assert [each["held"] for each in json.loads(aws.run("ls", "--json").stdout)] == [False]
    assert "Pace: unknown. GPU use: no GPUs." in aws.run("status").stdout

    words = ["", "it's", '"$HOME" {{x}} #é', "two\nlines"]
    shown = "import os, sys; print(sys.argv[1:], os.environ['WORD'], open('whose').read())"
    done = aws.run("exec", "--node", "1", "--", "python", "-c", f"{shown}; sys.exit('no')", *words)
    assert (done.returncode, done.stdout, done.stderr) == (1, f"{words} a b up1\n", "no\n")
    done = aws.run("exec", "--all", "--", "sh", "-c", 'printf "r$RANK"; exit $((RANK * 5))')
    assert (done.returncode, sorted(done.stdout.splitlines())) == (
        5,
        ["[node 0] r0", "[node 1] r1"],
    )
    assert "exited with code 5 on node 1" in done.stderr

    with claim_port() as port:
        tunnel = aws.start("forward", "6006", "--node", "1", "--local-port", str(port))
        tunnel.wait_for("opened")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http://127.0.0.1:{port}/whose", timeout=PATIENCE_S).read() == b"up1"
        assert "give --local-port" in aws.run("forward", str(port)).stderr
        tunnel.signal(signal.SIGTERM)
        tunnel.wait()

    with in_a_terminal(["shell", "--node", "1"], aws.env) as converse:
        converse('echo "rank $RANK has" *.py\n', "rank 1 has job.py")
        converse("touch fail; exit\n", "Exiting session")
    run.wait_for("holding 2 nodes for 1 h, which bills up to 2 node-hours")
    wait_until(lambda: "Its nodes are held for 59 min" in aws.run("status").stdout, "the hold")
    assert "RUNNING (failed, held)" in aws.run("ls").stdout
    assert aws.run("report").stdout.startswith("FAILED: rank 1 (node 1) exited with code 9")
    assert aws.run("exec", "--node", "1", "--", "cat", "whose").stdout == "up1"
    aws.run("cancel")
    assert run.wait() == 9
    assert "FAILED: rank 1 (node 1) exited with code 9" in run.verdict
    assert "has ended" in aws.run("top").stderr


def running(aws, nodes=2, fleet="cpu"):
    aws.plan(simulated=True)
    job, place = submit_with_place(aws, nodes, fleet)
    aws.wait(job, "RUNNING", node=nodes - 1)
    views = tuple(NodeView(node, "gang") for node in range(nodes))
    text = Snapshot(job, 1, "staging", 9, 5, GangUse(), views).to_json()
    aws.client("s3").put_object(Bucket=place.bucket, Key=place.live_key, Body=text)
    return job


def test_top_makes_the_same_calls_whatever_the_size(aws):
    calls = []
    for nodes in (2, 250):
        job, before = running(aws, nodes, "large"), aws.calls()
        assert f"staging, {nodes} nodes" in aws.run("top", job).stdout
        calls.append(aws.calls() - before)
    assert calls[0] == calls[1] and calls[0]["s3:GetObject"] == 1


def test_an_earlier_attempts_figures_are_not_shown(aws):
    job = running(aws)
    assert json.loads(aws.run("status", job, "--json").stdout)["live"]["phase"] == "staging"
    aws.exit(job, 0, 75)
    aws.wait(job, "RUNNING", attempt=2)
    assert json.loads(aws.run("status", job, "--json").stdout)["live"] is None


def refusal(done):
    assert (done.returncode, done.stdout) == (78, ""), done.stderr
    return done.stderr.removeprefix("error: ").splitlines()


def test_each_obstacle_gets_one_clear_line(aws, iam):
    job = running(aws)
    [line] = refusal(aws.run("shell", job, env={"PATH": str(BIN)}))
    assert line.startswith("AWS's session-manager-plugin is not on your PATH: install it from")
    assert refusal(aws.run("shell", job, "--node", "2")) == [
        "--node is 2, but the job has nodes 0 to 1"
    ]
    [line] = refusal(aws.run("exec", job, "--", "true"))  # the plugin itself exits 0
    assert "no exit code came" in line and "Unable to start command" in line
    aws.exit(job, 1, 0)
    assert refusal(aws.run("shell", job, "--node", "1"))[0].startswith("node 1 is not running")
    for action, words in [
        ("ssm:StartSession", ["forward", job, "28999"]),
        ("ecs:ExecuteCommand", ["exec", job, "--", "true"]),
        ("ecs:DescribeTasks", ["shell", job]),
    ]:
        iam.deny(action)
        [line] = refusal(aws.run(*words))
        assert line.startswith(f"AWS denied {action}") and line.endswith(
            aws.cluster["shell_policy"]
        )
    assert len(iam.denials()) == 3


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["exec", "nvidia-smi"], "Put one after --"),
        (["exec", "--all", "--node", "1", "--", "true"], "Give one of them"),
        (["forward", "train"], "PORT is 'train', but must be a whole number from 1 to 65535"),
        (["top", "local-20260101-000000-abcdef"], "`local` is not running a job"),
    ],
)
def test_bad_input_names_its_fix(gang, words, said):
    done = batchgang(gang, *words)
    assert done.returncode == 78 and said in done.stderr.decode()


def test_a_local_job_is_found_from_another_terminal(gang):
    run = gang.local(2, SLEEP, *NO_CHECK)
    run.wait_for("up", times=2)
    with in_a_terminal(["top"], gang.environ) as converse:
        assert "training, 2 nodes" in converse("", "scratch")
        converse("q", "\x1b[?1049l")  # it has given the screen back

    data = "import random; sys.stdout.buffer.write(random.Random(0).randbytes(300_000))"
    assert batchgang(gang, "exec", "--", *python(data)).stdout == random.Random(0).randbytes(
        300_000
    )
    assert batchgang(gang, "exec", "--", "no-such-program").returncode == 127
    assert batchgang(gang, "exec", "--", "sh", "-c", "kill -9 $$").returncode == 137
    assert b"has nodes 0 to 1" in batchgang(gang, "exec", "--node", "5", "--", "true").stderr

    words = "exec", "--", *python("print('pid', os.getpid(), flush=True); time.sleep(600)")
    stopped = gang.start([BIN / "batchgang", *words])
    stopped.wait_for("\n")
    stopped.signal(signal.SIGINT)
    assert stopped.wait() == 130
    wait_until(lambda: not psutil.pid_exists(int(stopped.output.split()[1])), "the command's end")

    run.signal(signal.SIGINT)
    run.wait()
    assert not list(gang.folder.glob("batchgang-live-*"))
