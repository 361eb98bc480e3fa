"""Real processes that cannot finish, that leave others behind, or that hide their error."""

import pytest

from support.gang import NO_CHECK, python

QUICK = (*NO_CHECK, "--hang-timeout", "2")
IMPORTS = "import atexit, concurrent.futures, ctypes, threading\n"
SPINS = "class Spins:\n  def __del__(self):\n    while True: pass\nkept = Spins()"


@pytest.mark.parametrize(
    ("code", "held_by"),
    [
        ("atexit.register(lambda: time.sleep(600))", "an exit handler at <string>:4"),
        (
            "threading.Thread(None, lambda: time.sleep(600), 'log').start()",
            "thread log at <string>:4",
        ),
        (
            "concurrent.futures.ThreadPoolExecutor(1, 'io').submit(lambda: time.sleep(600))",
            "thread io_0 at <string>:4",
        ),
        ("ctypes.PyDLL(None).sleep(600)", "a call that holds the GIL at <string>:4"),
        (SPINS, "a destructor"),
    ],
    ids=["exit handler", "thread", "pool", "GIL", "destructor"],
)
def test_a_rank_that_is_stuck_on_its_way_out_is_named(gang, code, held_by):
    command = python(f"{IMPORTS}if os.environ['RANK'] == '0': sys.exit()\n{code}")
    run = gang.single(command, "--procs", "2", *QUICK)
    assert run.wait() == 124, run.output
    assert (gang.blame[2], gang.report["cause"]) == ([(0, 1)], "stuck_at_exit")
    assert f"rank 1 (node 0) cannot exit, held by {held_by}, and every" in gang.report["summary"]
    assert ("daemon=True" in gang.report["advice"]) == held_by.startswith("thread")


def test_an_exit_handler_that_writes_has_all_the_time_it_needs(gang):
    code = "atexit.register(lambda: [(print('.'), time.sleep(0.2)) for _ in range(20)])"
    run = gang.single(python(IMPORTS + code), *QUICK)
    assert run.wait() == 0, run.output


def test_ranks_that_all_raised_and_cannot_exit_fail_with_their_error(gang):
    code = "threading.Thread(target=time.sleep, args=[600]).start()\nraise ValueError('bad batch')"
    run = gang.single(python(IMPORTS + code), "--procs", "2", *QUICK)
    assert run.wait() == 1, run.output
    assert gang.report["summary"].endswith("ValueError: bad batch")
    assert 'File "<string>", line 4' in gang.report["evidence"]


@pytest.mark.parametrize(
    ("handler", "limit", "cause"),
    [("finally", "--hang-timeout", "hang"), ("except KeyError", "--idle-timeout", "idle")],
)
def test_a_rank_that_rests_in_a_handler_is_named_with_its_error(gang, handler, limit, cause):
    code = f"try: {{}}['label']\n{handler}: time.sleep(600)"
    run = gang.single(python(code), *NO_CHECK, limit, "2s")
    assert run.wait() == 124, run.output
    assert gang.report["cause"] == cause
    assert gang.report["summary"].startswith(
        "rank 0 (node 0) raised KeyError: 'label' at <string>:2"
    )


def test_an_error_that_was_printed_ahead_of_a_stuck_exit_is_not_lost(gang):
    code = """import traceback
threading.Thread(target=time.sleep, args=[600]).start()
try: raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
except RuntimeError: traceback.print_exc(); sys.exit(1)"""
    run = gang.single(python(IMPORTS + code), *QUICK)
    assert run.wait() == 75, run.output
    assert "uncorrectable ECC error" in gang.report["summary"]


def test_a_helper_that_raised_and_cannot_exit_does_not_fail_its_rank(gang):
    (gang.folder / "torch.py").write_text("")
    (gang.folder / "helper.py").write_text(
        "import threading, time, torch\n"
        "threading.Thread(target=time.sleep, args=[4]).start()\n1 / 0"
    )
    work = "import time, torch\nfor _ in range(20): print('.'); time.sleep(0.2)"
    run = gang.single(
        ["sh", "-c", f'(sleep 0.3; python helper.py) & python -c "{work}"; wait'], *QUICK
    )
    assert run.wait() == 0, run.output


@pytest.mark.parametrize(
    ("line", "code", "named"),
    [
        ("nohup python train.py &", 1, "python train.py"),
        ("(sleep 2; exec python train.py) &", 1, "python train.py"),
        ("python train.py 0; python train.py &", 1, "python train.py"),
        ("python train.py crash & sleep 0.1", 1, ""),
        ("python train.py & python -c 'import time; time.sleep(1)'", 0, "python train.py"),
        ("python train.py 0.2 &", 0, ""),
        ("sleep 600 & python train.py 0", 0, "sleep 600"),
    ],
    ids=["trainer", "late", "second stage", "crashing", "server", "finishing", "daemon"],
)
def test_what_is_left_in_the_background(gang, line, code, named):
    (gang.folder / "torch.py").write_text("")  # which is quick to import
    (gang.folder / "train.py").write_text(
        "import sys, time, torch\ntime.sleep(0.2)\ntime.sleep(float((sys.argv + [600])[1]))"
    )
    run = gang.single(["sh", "-c", line], *NO_CHECK, "--grace", "4")
    assert run.wait() == code, run.output
    assert (f"left running on node 0: {named}" in run.verdict) == bool(named)


@pytest.mark.parametrize(
    ("before", "store", "code"),
    [("", "env://", 1), ("PYTHONPATH=", "env://", 1), ("", "file://$PWD/store", 0)],
    ids=["trainer", "trainer without the probe", "server"],
)
def test_one_that_joined_the_jobs_group_is_the_trainer_whatever_ran_beside_it(
    gang, before, store, code
):
    (gang.folder / "left.py").write_text(
        "import sys, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo', sys.argv[1], rank=0, world_size=1)\n"
        "open('up', 'w'); time.sleep(600)"
    )
    client = "import os, time\nwhile not os.path.exists('up'): time.sleep(0.1)\ntime.sleep(0.6)"
    run = gang.single(
        ["sh", "-c", f'{before} python left.py {store} & python -c "{client}"'], *NO_CHECK
    )
    assert run.wait() == code, run.output


@pytest.mark.parametrize(
    "call",
    [
        "run(child, check=True)",
        "run(child, check=True, capture_output=True)",
        "check_output(child, stderr=-2)",
    ],
)
def test_a_wrappers_child_has_the_first_word(gang, call):
    child = python("{}['label']")
    run = gang.single(python(f"import subprocess; child = {child}; subprocess.{call}"), *NO_CHECK)
    assert run.wait() == 1
    assert gang.report["summary"] == "rank 0 (node 0) exited with code 1: KeyError: 'label'"


def test_a_loss_of_nan_is_remarked_on(gang):
    run = gang.single(
        python("for loss in 1.5, *[float('nan')] * 3: print('loss', loss)"), *NO_CHECK
    )
    assert run.wait() == 0
    assert "warning: rank 0 prints its loss as NaN" in run.output
    assert gang.report["summary"].endswith("exited 0, but the loss was NaN")
