import re
import signal
import sys

from support.gang import NO_CHECK, SCRIPTS, exit_codes, python, script

EXAMPLE = [str(SCRIPTS.parents[1] / "examples/resume/train.py"), "--steps=30", "--save-every=10"]
COUNT = "count = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
SAVE = "open(os.environ['BATCHGANG_CHECKPOINT_DIR'] + f'/{count}', 'w')\n"


def test_a_rank_killed_mid_save_costs_nothing_but_time(gang):
    whole = gang.local(2, [sys.executable, *EXAMPLE], *NO_CHECK)
    assert whole.wait() == 0, whole.output
    command = script("recovery_killed_mid_save.py", "rank", *EXAMPLE)
    run = gang.local(2, command, *NO_CHECK, "--restarts", "2")
    assert run.wait() == 0, run.output
    assert "rank 1 (node 1) was killed by SIGKILL" in run.output
    assert "resumed after step 10" in run.output
    [expected], [found] = (re.findall(r"weights \w+", each.output) for each in (whole, run))
    assert found == expected
    assert gang.report["restarts"] == 1
    assert "exited 0, after 1 restart" in run.verdict


def test_every_rank_restarts_on_a_fresh_store_until_the_restarts_run_out(gang):
    code = """
e = os.environ
print('run', count, e['TORCHELASTIC_MAX_RESTARTS'], e['MASTER_PORT'])
open(f'up-{count}-' + e['RANK'], 'w')
while e['RANK'] == '0' or not os.path.exists(f'up-{count}-0'): time.sleep(0.02)
sys.exit(7)
"""
    runs = gang.nodes(2, python(COUNT + SAVE + code), *NO_CHECK, "--restarts", "2")
    assert exit_codes(runs) == [7, 7]
    main, child = (re.findall(r"\] run (\d) (\d) (\d+)", run.output) for run in runs)
    assert main == child
    assert [each[:2] for each in main] == [("0", "2"), ("1", "2"), ("2", "2")]
    assert len({each[2] for each in main}) > 1
    assert gang.blame == ("failed", 7, [(1, 1)])
    assert "after 2 restarts" in runs[0].verdict


def test_the_same_failure_twice_with_no_progress_ends_the_job(gang):
    run = gang.single(python("raise KeyError(os.getpid())"), *NO_CHECK, "--restarts", "9")
    assert run.wait() == 1
    assert gang.report["restarts"] == 1
    assert "the same way twice with no progress" in run.verdict


def test_an_earlier_starts_files_are_not_read_when_its_port_is_drawn_again(gang):
    (gang.folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if sys.argv[0].endswith('batchgang-node'):\n"
        "    import contextlib, batchgang_runtime.system.network.tcp as tcp\n"
        f"    tcp.claim_port = lambda: contextlib.nullcontext({gang.port})\n"
    )
    code = """
import json, batchgang_runtime.launchers.topology as t
mark = t.read_topology(os.environ).joined_mark
print('port', os.environ['MASTER_PORT'], 'joined', mark.exists())
mark.touch()
stack = 'Traceback (most recent call last):\\n  File "a", line 1\\nKeyError: stale'
if count == 0:
    with open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w') as file:
        json.dump({'message': {'extraInfo': {'py_callstack': stack}}}, file)
sys.exit(3 + count)
"""
    env = {"PYTHONPATH": str(gang.folder)}
    run = gang.single(python(COUNT + code), *NO_CHECK, "--restarts", "1", env=env)
    assert run.wait() == 4, run.output
    assert run.output.count(f"[rank 0] port {gang.port} joined False") == 2
    assert "exited with code 3: KeyError: stale" in run.output
    assert "stale" not in gang.report["summary"] + gang.report["evidence"]


def test_a_signal_during_the_stop_before_a_restart_is_obeyed(gang):
    code = """
if os.environ['RANK'] == '0':
    signal.signal(signal.SIGTERM, lambda *_: print('saving'))
    open('armed', 'w')
    while not os.path.exists('signalled'): time.sleep(0.02)
    sys.exit(0)
while not os.path.exists('armed'): time.sleep(0.02)
sys.exit(7)
"""
    run = gang.single(python(code), "--procs", "2", *NO_CHECK, "--restarts", "3", "--grace", "99")
    run.wait_for("saving")
    run.signal(signal.SIGTERM)
    (gang.folder / "signalled").touch()
    assert run.wait() in (7, 143)
    assert run.output.count("saving") == 1
