import pytest

from support.gang import NO_CHECK, exit_codes, python, script


@pytest.mark.parametrize(
    ("nodes", "fault", "code", "said"),
    [
        (2, "raise-before-init", 1, "FileNotFoundError: no such data set"),
        (3, "exit-after-victims", 7, "exited with code 7"),
        (3, "leave", 1, "exited with code 0 while rank"),
    ],
)
def test_the_culprit_is_named_and_never_a_victim(gang, nodes, fault, code, said):
    culprit = min(3, nodes - 1)
    runs = gang.nodes(nodes, script("all_reduce.py", fault, culprit), *NO_CHECK)
    assert exit_codes(runs) == [code] * nodes, runs[0].output
    assert gang.blame == ("failed", code, [(culprit, culprit)])
    assert f"rank {culprit} (node {culprit})" in runs[0].verdict
    assert said in runs[0].verdict
    assert len(runs[0].verdict.splitlines()) <= 15


def test_a_handled_traceback_is_not_a_cause(gang):
    code = """
import traceback
if os.environ['RANK'] == '0':
    try: 1 / 0
    except ZeroDivisionError: traceback.print_exc()
    open('logged', 'w')
    time.sleep(600)
while not os.path.exists('logged'): time.sleep(0.02)
sys.exit(9)
"""
    assert exit_codes(gang.nodes(2, python(code), *NO_CHECK)) == [9, 9]
    assert gang.blame == ("failed", 9, [(1, 1)])


def test_a_culprit_that_cannot_finish_exiting_is_still_named(gang):
    code = """
import atexit
if os.environ['RANK'] == '1':
    atexit.register(time.sleep, 600)
    raise KeyError('label')
time.sleep(1)
raise RuntimeError('[pair.cc:547] Connection closed by peer [127.0.0.1]:5000')
"""
    runs = gang.nodes(3, python(code), *NO_CHECK)
    assert exit_codes(runs) == [1, 1, 1]
    assert gang.blame == ("failed", 1, [(1, 1)])
    assert "KeyError: 'label'" in runs[0].verdict


def test_a_traceback_is_taken_from_the_error_file_if_none_was_printed(gang):
    code = """
from torch.distributed.elastic.multiprocessing.errors import record
@record
def train(): raise ValueError('only recorded')
try: train()
except ValueError: os._exit(3)
"""
    run = gang.single(python(code), *NO_CHECK)
    assert run.wait() == 3
    assert "ValueError: only recorded" in run.verdict


def test_a_ranks_own_75_does_not_make_batch_retry(gang):
    assert gang.single(python("sys.exit(75)"), *NO_CHECK).wait() == 1
    assert gang.blame == ("failed", 1, [(0, 0)])


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("./plain", 126)])
def test_a_command_that_cannot_start_fails_as_in_a_shell(gang, program, code):
    (gang.folder / "plain").write_text("not executable")
    run = gang.single([program], *NO_CHECK)
    assert run.wait() == code
    assert f"cannot run '{program}'" in run.verdict
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    ("story", "code", "said"),
    [
        ("logged, then lost a peer", 137, "SIGKILL"),
        ("logged, then aborted", 137, "SIGKILL"),
        ("victims exit in silence", 1, "ValueError: bad batch"),
        ("an exit handler fails too", 1, "ValueError: bad batch"),
        ("a SIGTERM handler raises", 1, "exited with code 0 while rank 1"),
    ],
)
def test_a_victim_that_looks_guilty_is_not_blamed(gang, story, code, said):
    runs = gang.nodes(3, script("confusing_failure.py", story), *NO_CHECK)
    assert exit_codes(runs) == [code] * 3, runs[0].output
    assert gang.blame == ("failed", code, [(2, 2)])
    assert said in runs[0].verdict


def test_the_culprit_is_found_under_torchrun(gang):
    command = ["torchrun", *script("all_reduce.py", "raise", 1)[1:]]
    runs = gang.nodes(2, command, "--per-node", *NO_CHECK)
    assert exit_codes(runs) == [1, 1]
    assert gang.blame[2] == [(1, 1)]
    assert "ValueError: bad batch" in gang.report["summary"]


@pytest.mark.parametrize(
    ("program", "said"), [("./windows", "Windows line ending"), ("windows", "not on the PATH")]
)
def test_a_script_that_exists_is_not_called_missing(gang, program, said):
    (gang.folder / "windows").write_bytes(b"#!/bin/sh\r\n")
    (gang.folder / "windows").chmod(0o755)
    run = gang.single([program], *NO_CHECK)
    assert run.wait() == 127
    assert said in run.verdict


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("python crash.py 2>&1 | tee log", 1),
        ("python crash.py; python -c 'print(1)'", 1),
        ("python crash.py || python -c 'import torch'", 0),
        ('python -c \'import subprocess; subprocess.run(["python", "crash.py"])\'', 0),
        ("python -c 'import optional' || true", 0),
    ],
)
def test_a_shell_cannot_hide_that_the_script_crashed(gang, line, code):
    (gang.folder / "torch.py").write_text("")  # which is quick to import
    (gang.folder / "crash.py").write_text("import torch\nraise ValueError('bad batch')")
    run = gang.single(["sh", "-c", line], *NO_CHECK)
    assert run.wait() == code, run.output
    assert ("ValueError: bad batch" in run.verdict) == bool(code)
