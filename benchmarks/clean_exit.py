"""Whether the scripts that we ship exit as they should when gloo's threads are short of time.

Each script gets one process that runs its imports and then forks two ranks for every run.
"""

import argparse
import ast
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from results import judge, machine

# The command, and the exit code that both ranks should have.
CASES = {
    "resume": ("examples/resume/train.py --steps 2", 0),
    "raise": ("tests/scripts/all_reduce.py raise 1", 1),
    "ddp": ("examples/ddp/train.py", 0),
    "fsdp2": ("examples/fsdp2/train.py", 0),
    "starter": ("cli/batchgang/init/templates/train.py.txt", 0),
    "demo": ("cli/batchgang/demo/train.py --steps 2", 0),
}
ENVIRONMENT = {
    "WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # a process with threads cannot fork safely
    "OPENBLAS_NUM_THREADS": "1",
}
STALL_S = 5
OUTCOMES = ("clean", "hung", "aborted", "other")


def run_imports(script: str) -> None:
    """Only the script's own, because when a module is imported decides what keeps a group alive."""
    tree = ast.parse(Path(script).read_text())
    tree.body = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
    exec(compile(tree, script, "exec"), {})
    if "torch.distributed.nn" in sys.modules:  # then this slow one can no longer hold the group
        importlib.import_module("torch._dynamo")
    gc.freeze()


def starve_gloo() -> None:
    """Makes gloo's workers the last to get the core, as on a very busy machine."""
    dist: Any = importlib.import_module("torch.distributed")
    join = dist.init_process_group

    def join_and_starve(backend: str) -> None:
        join(backend)
        time.sleep(0.05)  # for the workers to name themselves
        for thread in Path("/proc/self/task").iterdir():
            if (thread / "comm").read_text() == "pt_gloo_runloop\n":
                os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)

    dist.init_process_group = join_and_starve


def be_rank(rank: int, port: int, folder: str) -> NoReturn:
    """Leaves by Python's own shutdown, so no caller may have a `with` or a `finally` open."""
    os.chdir(folder)
    log = os.open(f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(BATCHGANG_CHECKPOINT_DIR=folder, BATCHGANG_OUTPUT_DIR=folder)
    sys.setswitchinterval(1)  # a thread that wants the GIL waits until it is given up
    if "raise" not in sys.argv:  # to abort, a worker must be in time to ask for the GIL
        starve_gloo()
    # The script's globals must live until the shutdown, as they do under `python train.py`.
    globals()["script_globals"] = runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit(0)


def main_thread_ticks(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]


def wait_for(pids: list[int]) -> list[int | None]:
    """Returns the exit codes. A rank is killed, and has None, once no main thread does any work."""
    codes: dict[int, int] = {}
    ticks: list[list[str]] = []
    moved = time.monotonic()
    while running := [pid for pid in pids if pid not in codes]:
        if (latest := list(map(main_thread_ticks, running))) != ticks:
            ticks, moved = latest, time.monotonic()
        elif time.monotonic() - moved > STALL_S:
            break
        time.sleep(0.05)
        for pid in running:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[pid] = os.waitstatus_to_exitcode(status)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return [codes.get(pid) for pid in pids]


def run_once(expected: int) -> str:
    folder = tempfile.mkdtemp(dir=Path.cwd())
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    pids = []
    for rank in range(2):
        pids.append(os.fork() or be_rank(rank, port, folder))
        time.sleep(0.1)  # a rank that finds no store yet waits long to try again
    codes = wait_for(pids)
    if None in codes:
        return "hung"
    if -signal.SIGABRT in codes:
        return "aborted"
    return "clean" if codes == [expected] * 2 else "other"


def fork_runs(case: str, root: Path, runs: int) -> None:
    command, expected = CASES[case]
    script, *arguments = command.split()
    sys.argv = [str(root / script), *arguments]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    run_imports(sys.argv[0])
    print(json.dumps([run_once(expected) for _ in range(runs)]))


def always_clean(case: str, root: Path, runs: int) -> bool:
    command = [sys.executable, __file__, f"--fork={case}", f"--root={root}", f"--runs={runs}"]
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output(command, cwd=folder, env=os.environ | ENVIRONMENT)
    counts = Counter(json.loads(output))
    print(f"| {case} | {' | '.join(str(counts[each]) for each in OUTCOMES)} |", flush=True)
    return counts["clean"] == runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=2, help="scripts that share the one core")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parents[1], help="the checkout with the scripts"
    )
    parser.add_argument("--fork", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    root = options.root.resolve()
    if options.fork:
        fork_runs(options.fork, root, options.runs)
        return 0

    print(machine())
    print(f"| script | {' | '.join(OUTCOMES)} |", flush=True)
    with ThreadPoolExecutor(options.at_once) as pool:
        clean = list(pool.map(partial(always_clean, root=root, runs=options.runs), options.only))
    return judge({"every rank exits, with the right code, in every run": all(clean)})


if __name__ == "__main__":
    sys.exit(main())
