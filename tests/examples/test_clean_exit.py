"""The scripts that we ship end gloo's threads in destroy_process_group(), and no later.

A thread that outlives that call hangs or aborts the rank only now and then, but it can be counted
in every run. docs/troubleshooting.md has the reasons, and benchmarks/clean_exit.py the failures.
"""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COUNT_WORKERS = """
import contextlib, pathlib, runpy, sys, time
import torch.distributed as dist

def workers():
    names = []
    for file in pathlib.Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has just ended
            names.append(file.read_text())
    return names.count("pt_gloo_runloop\\n")

def settles(condition):
    deadline = time.monotonic() + 10  # /proc lags behind a thread's start and end
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())

def destroy_and_count(*arguments, destroy=dist.destroy_process_group):
    print("workers ran:", settles(workers))
    destroy(*arguments)
    print("workers ended:", settles(lambda: not workers()))

dist.destroy_process_group = destroy_and_count
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("cli/batchgang/acceptance/workload.py train", 0),
        ("cli/batchgang/demo/train.py --steps 1", 0),
        ("cli/batchgang/init/templates/train.py.txt", 0),
        ("examples/ddp/train.py", 0),
        ("examples/resume/train.py --steps 1", 0),
        ("tests/scripts/all_reduce.py raise 0", 1),
    ],
)
def test_destroying_the_group_ends_its_threads(gang, command, code):
    script, *arguments = command.split()
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(gang.port), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"BATCHGANG_OUTPUT_DIR": str(gang.folder), "BATCHGANG_CHECKPOINT_DIR": str(gang.folder)}
    run = gang.start([sys.executable, "-c", COUNT_WORKERS, str(ROOT / script), *arguments], env)
    assert run.wait() == code, run.output
    assert "workers ran: True\nworkers ended: True\n" in run.output
