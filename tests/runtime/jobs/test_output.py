import os
import signal
import subprocess
import time

import psutil
import pytest

from support.gang import NO_CHECK, exit_codes, python, script, wait_until

MEMORY_LIMIT = 40 * 2**20
WAIT_FOR_GO = "\nwhile not os.path.exists('go'): time.sleep(0.02)"


def memory_of(run):
    return psutil.Process(run.process.pid).memory_info().rss


def test_lines_are_live_whole_tagged_and_on_their_own_stream(gang):
    code = """
for i in range(300):
    os.write(1, f"{os.environ['RANK']} says".encode())
    os.write(1, f" {i}\\n".encode())
print('to stderr', file=sys.stderr)"""
    code += WAIT_FOR_GO + "\nsys.stdout.write('no newline')"
    with (gang.folder / "stdout").open("wb") as stdout:
        run = gang.single(python(code), "--procs", "3", *NO_CHECK, stdout=stdout)
    run.wait_for("] to stderr", 3)
    (gang.folder / "go").touch()
    assert run.wait() == 0
    lines = (gang.folder / "stdout").read_text().splitlines()
    assert len(lines) == 3 * 301
    for rank in range(3):
        own = [line[9:] for line in lines if line.startswith(f"[rank {rank}] ")]
        assert own == [f"{rank} says {i}" for i in range(300)] + ["no newline"]


def test_a_progress_bar_is_live_and_does_not_flood_the_log(gang):
    code = "for i in range(200_001): sys.stderr.write(f'\\rstep {i}')" + WAIT_FOR_GO
    run = gang.single(python(code), *NO_CHECK)
    run.wait_for("[rank 0] step 200000\n")
    (gang.folder / "go").touch()
    assert run.wait() == 0
    assert run.output.count("step 200000") == 1
    assert run.output.count("step") < 100
    assert "\r" not in run.output


def test_bytes_that_are_not_utf8_are_escaped_in_the_log_and_the_report(gang):
    run = gang.single(python("os.write(2, b'caf\\xc3\\xa9 \\xff\\n'); sys.exit(2)"), *NO_CHECK)
    assert run.wait() == 2
    assert "[rank 0] café \\xff\n" in run.output
    assert "café \\xff" in gang.report["evidence"]


@pytest.mark.parametrize("through_local", [False, True])
def test_a_line_of_100_mb_passes_whole_in_flat_memory(gang, through_local):
    code = """
open('ready', 'w')
while not os.path.exists('write'): time.sleep(0.02)
sys.stdout.write('Z' * 100_000_000)
open('written', 'w')"""
    options = (python(code + WAIT_FOR_GO), *NO_CHECK)
    run = gang.local(1, *options) if through_local else gang.single(*options)
    wait_until((gang.folder / "ready").exists, "the rank")
    before = memory_of(run)
    (gang.folder / "write").touch()
    wait_until((gang.folder / "written").exists, "the write")
    assert memory_of(run) - before < 5 * 2**20  # a twentieth of the line
    assert through_local or memory_of(run) < MEMORY_LIMIT  # which is a supervisor's
    (gang.folder / "go").touch()
    assert run.wait() == 0
    assert run.output.count("Z") == 100_000_000


@pytest.mark.parametrize("through_local", [False, True])
def test_a_slow_reader_loses_nothing_and_delays_no_heartbeat(gang, through_local):
    flood = "\nfor i in range(60_000): print(i, 'x' * 100)"
    command = python("open(f'ready{os.environ[\"RANK\"]}', 'w')" + WAIT_FOR_GO + flood)
    options = (command, *NO_CHECK, "--node-timeout", "3")
    if through_local:
        runs = [gang.local(2, *options, stdout=subprocess.PIPE)]
    else:
        runs = [gang.node(1, 2, *options, stdout=subprocess.PIPE), gang.node(0, 2, *options)]
    with runs[0].process.stdout as reader:
        wait_until((gang.folder / "ready1").exists, "the rank")
        before = memory_of(runs[0])
        (gang.folder / "go").touch()
        first = reader.readline()
        time.sleep(5)
        assert memory_of(runs[0]) - before < 3 * 2**20  # half of what one rank writes
        lines = [line for line in (first, *reader) if line.startswith(b"[rank 1]")]
    assert set(exit_codes(runs)) == {0}
    assert [int(line.split()[2]) for line in lines] == list(range(60_000))


def test_a_reader_that_never_reads_does_not_hang_the_job(gang):
    command = python(
        "for i in range(100): print('x' * 1_000_000)\nopen('written', 'w')" + WAIT_FOR_GO
    )
    run = gang.single(command, *NO_CHECK, stdout=subprocess.PIPE)
    with run.process.stdout:
        wait_until((gang.folder / "written").exists, "the writes")
        assert memory_of(run) < MEMORY_LIMIT
        (gang.folder / "go").touch()
        assert run.wait() == 0
    assert "SUCCEEDED" in run.verdict


def test_a_stopped_job_gets_its_verdict_past_a_backlog(gang):
    command = python("open('started', 'w')\nwhile True: print('x' * 99)")
    run = gang.single(command, *NO_CHECK, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    received = b""
    with run.process.stdout as reader:
        while received.count(b"\n") < 1500:
            received += os.read(reader.fileno(), 4096)
            time.sleep(0.02)
        run.signal(signal.SIGTERM)
        while piece := os.read(reader.fileno(), 4096):
            received += piece
            time.sleep(0.1)
    assert run.wait() == 143
    assert b"lines of output that were not read in time" in received
    assert b"[verdict] STOPPED" in received.splitlines()[-2]
    assert all(line.startswith(b"[") for line in received.splitlines())


def test_a_slow_reader_does_not_use_up_the_time_to_save(gang):
    run = gang.single(script("save_on_sigterm.py", "chatty"), *NO_CHECK, stdout=subprocess.PIPE)
    with run.process.stdout as reader:
        reader.readline()
        run.signal(signal.SIGTERM)
        while os.read(reader.fileno(), 1 << 20 if (gang.folder / "saved-0").exists() else 1024):
            time.sleep(0.1)
    assert run.wait() == 143
    assert (gang.folder / "saved-0").exists()


def test_a_trickling_reader_of_many_local_nodes_loses_nothing(gang):
    command = python("for i in range(20_000): print('x' * 99)")
    run = gang.local(4, command, *NO_CHECK, stdout=subprocess.PIPE)
    with run.process.stdout as reader:
        received = b""
        for _ in range(200):  # longer than any one node would wait for its turn
            received += os.read(reader.fileno(), 1024)
            time.sleep(0.1)
        received += reader.read()
    assert run.wait() == 0
    assert received.count(b"\n") == 80_000


@pytest.mark.parametrize("how", ["reader", "descriptors"])
def test_closed_output_does_not_end_the_job(gang, how):
    command = python("for i in range(50_000): print('x' * 100)\nsys.exit(4)")
    if how == "reader":
        run = gang.single(command, *NO_CHECK, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        run.process.stdout.close()
    else:
        run = gang.single(command, *NO_CHECK, prefix=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    assert run.wait() == 4
    assert gang.blame == ("failed", 4, [(0, 0)])
