"""The probe must reach every rank, and change nothing for it."""

import json
import subprocess
import sys
import time

import pytest

from support.gang import NO_CHECK, python

THREADS = "len(os.listdir('/proc/self/task'))"
TWO_RANKS = ("--procs", "2", *NO_CHECK, "--hang-timeout", "2")


def ran(gang, command, **more):
    run = gang.single(command, *NO_CHECK, **more)
    assert run.wait() == 0, run.output
    return [line[9:] for line in run.output.splitlines() if line.startswith("[rank 0] ")]


def test_a_script_sees_the_same_python_with_and_without_it(gang):
    (gang.folder / "own").mkdir()
    (gang.folder / "own/sitecustomize.py").write_text("import sys; sys.customized = 1")
    code = """
import json, sitecustomize, threading
mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
print(json.dumps([sys.path, sitecustomize.__file__, sys.customized, threading.active_count(),
    list(mask), sys.excepthook is sys.__excepthook__, 'torch' in sys.modules]))
"""
    command, env = python(code + f"print({THREADS})"), {"PYTHONPATH": "own"}
    probed, threads = ran(gang, command, env=env)
    plain, plain_threads = ran(gang, command, env={**env, "BATCHGANG_NO_PROBE": "1"})
    assert json.loads(probed) == json.loads(plain)
    assert (threads, plain_threads) == ("2", "1")


def test_it_starts_behind_a_shell_in_a_python_without_batchgang(gang):
    venv = gang.start([sys.executable, "-m", "venv", "--without-pip", "bare"])
    assert venv.wait() == 0
    line = f'bare/bin/python -W error -X dev -c "import os; print({THREADS})"; true'
    long_path = gang.folder / ("x" * 120)  # too long for a socket's
    long_path.mkdir()
    assert ran(gang, ["sh", "-c", line], env={"TMPDIR": str(long_path)}) == ["2"]


def test_it_stays_out_of_a_data_loaders_workers(gang):
    (gang.folder / "load.py").write_text(
        "import multiprocessing, os\n"
        f"def work(): print({THREADS})\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn', 'forkserver'):\n"
        "        worker = multiprocessing.get_context(method).Process(target=work)\n"
        "        worker.start(); worker.join()\n"
    )
    assert ran(gang, [sys.executable, "load.py"]) == ["1", "1", "1"]


def test_a_script_that_closes_every_descriptor_gets_nothing_written_to_its_files(gang):
    code = "os.closerange(3, 100); files = [open(f'f{n}', 'w') for n in range(8)]; time.sleep(1)"
    run = gang.single(python(code), *NO_CHECK, "--hang-timeout", "1")
    assert run.wait() == 0
    assert [each.read_text() for each in gang.folder.glob("f?")] == [""] * 8


def with_a_bare_barrier(gang, rank_1):
    """Rank 0 waits for rank 1 in a torch that has nothing but a barrier."""
    package = gang.folder / "torch/distributed"
    package.mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    (package / "distributed_c10d.py").write_text(
        "import os, time\ndef barrier():\n    while not os.path.exists('come'): time.sleep(0.1)"
    )
    return python(
        "from torch.distributed.distributed_c10d import barrier\n"
        f"barrier() if os.environ['RANK'] == '0' else ({rank_1}, open('come', 'w'))"
    )


def test_a_torch_that_lacks_what_it_reads_is_diagnosed_from_stacks(gang):
    command = with_a_bare_barrier(gang, "time.sleep(600)")
    assert gang.single(command, *TWO_RANKS).wait() == 124
    assert gang.blame == ("hung", 124, [(0, 1)])


def test_a_job_is_told_once_that_nccl_cannot_be_seen(gang):
    code = """
from types import SimpleNamespace as Thing
class Group:
    _device_types = ['cuda']
    def _get_backend(self, _): return Thing(name=lambda: 'nccl', _get_sequence_number_for_group=two)
two = lambda: 2
sys.modules['torch.distributed.distributed_c10d'] = Thing(_world=Thing(pg_names={Group(): '0'}))
while not os.path.exists('told'): time.sleep(0.02)
if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)
time.sleep(0.5)
"""
    run = gang.single(python(code), *TWO_RANKS, "--restarts", "1")
    run.wait_for("warning: no flight recorder shows NCCL's collectives")
    (gang.folder / "told").touch()
    assert (run.wait(), gang.report["restarts"]) == (0, 1), run.output
    assert run.output.count("no flight recorder") == 1


def test_a_job_that_hung_is_restarted(gang):
    once = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and time.sleep(600)"
    run = gang.single(with_a_bare_barrier(gang, once), *TWO_RANKS, "--restarts", "1")
    assert run.wait() == 0, run.output
    assert (gang.report["restarts"], gang.report["stacks"]) == (1, "")


def test_a_rank_that_waits_for_a_slow_reader_has_not_hung(gang):
    command = with_a_bare_barrier(gang, "print('a line\\n' * 500_000)")
    run = gang.single(command, *TWO_RANKS, stdout=subprocess.PIPE)
    with run.process.stdout as lines:
        lines.readline()
        time.sleep(5)  # far beyond the timeout
        assert lines.read().endswith(b"\n")
    assert run.wait() == 0, run.output


def test_an_exception_is_known_though_nothing_printed_it(gang):
    run = gang.single(python("sys.excepthook = lambda *_: None\n{}['label']"), *NO_CHECK)
    assert run.wait() == 1
    assert "exited with code 1: KeyError: 'label'" in run.verdict


@pytest.mark.parametrize("then", ["python -c 'exit(4)'", "python -c 'import helper; exit(4)'"])
def test_another_pythons_exception_is_not_taken_for_the_ranks(gang, then):
    (gang.folder / "helper.py").write_text("import os; os.system('python -c 1/0 2>/dev/null')")
    run = gang.single(["sh", "-c", f"python -c 1/0 2>/dev/null; {then}"], *NO_CHECK)
    assert run.wait() == 4
    assert "ZeroDivisionError" not in run.output


@pytest.mark.parametrize(
    ("fault", "said"), [("raise", "ValueError: bad batch"), ("kill", "was killed by SIGKILL")]
)
def test_a_failed_worker_of_a_launcher_is_named_by_its_true_rank(gang, fault, said):
    (gang.folder / "fail.py").write_text(
        "import os, time\n"
        "if os.environ['RANK'] != '1': time.sleep(600)\n"
        f"if {fault == 'kill'}: os.kill(os.getpid(), 9)\n"
        "raise ValueError('bad batch')\n"
    )
    run = gang.single(["torchrun", "--nproc-per-node=3", "fail.py"], *NO_CHECK)
    assert run.wait() == 1
    assert gang.blame == ("failed", 1, [(0, 1)])
    assert said in gang.report["summary"]
