"""Start-up time, supervisor memory and time to end a crashed job, beside static torchrun.

Both run two nodes on loopback, in shuffled order within each round. Exits 1 on a missed target.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from batchgang_runtime.model.batch import Identity, batch_variables
from batchgang_runtime.system.network.interfaces import LOOPBACK
from batchgang_runtime.system.network.ports import claim_port
from results import judge, machine, spread

BIN = Path(sys.executable).parent
SCRIPT = str(Path(__file__).resolve().parent / "jobs" / "first_all_reduce.py")
NODES = 2
RUN_LIMIT_S = 120
CRASH_CAP_S = 10
SHARED = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}

# From a node's index, a port and the processes per node, to what goes before the script's path.
Launcher = Callable[[int, int, int], list[str]]


def torchrun(node: int, port: int, procs: int) -> list[str]:
    topology = [f"--nnodes={NODES}", f"--node-rank={node}", f"--nproc-per-node={procs}"]
    return [str(BIN / "torchrun"), *topology, f"--master-addr={LOOPBACK}", f"--master-port={port}"]


def batchgang(check: str, node: int, port: int, procs: int) -> list[str]:
    flags = [f"--port={port}", f"--procs={procs}", f"--check={check}", "--report=report.json"]
    return [str(BIN / "batchgang-node"), *flags, "--", sys.executable]


@dataclass(frozen=True)
class Run:
    start_up_s: float
    check_s: float | None
    supervisor_mib: float
    after_death_s: float | None


def run(launcher: Launcher, procs: int, *words: str) -> Run:
    with claim_port() as port, tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "log"), Path(folder, "report.json")
        started = time.time()
        with log.open("ab") as file:
            nodes = [
                psutil.Popen(
                    [*launcher(node, port, procs), SCRIPT, *words],
                    env=os.environ | SHARED | batch_variables(Identity(NODES, node, 0, LOOPBACK)),
                    cwd=folder,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                )
                for node in range(NODES)
            ]
        try:
            memory_mib = 0.0
            if words:
                wait_for(lambda: len(times("reduced", log)) == NODES * procs, RUN_LIMIT_S)
                memory_mib = max(map(supervisor_mib, nodes))
                wait_for(lambda: bool(times("died", log)), RUN_LIMIT_S)
            limit_s = CRASH_CAP_S if words else RUN_LIMIT_S
            wait_for(lambda: all(node.poll() is not None for node in nodes), limit_s)
            ended = time.time()
        finally:
            for node in nodes:
                if node.poll() is None:
                    node.send_signal(signal.SIGTERM)
                node.wait(RUN_LIMIT_S)
        reduced, died = times("reduced", log), times("died", log)
        if len(reduced) != NODES * procs or bool(died) != bool(words):
            sys.exit(f"a run did not go as planned:\n{log.read_text()}")
        check = json.loads(report.read_text())["check"] if report.exists() else None
        after_death_s = ended - died[0] if died else None
        return Run(max(reduced) - started, check and check["seconds"], memory_mib, after_death_s)


def times(event: str, log: Path) -> list[float]:
    line = rf"(?m)^(?:\[rank \d+\] )?{event} at ([\d.]+)\n"  # not the verdict's quotation of it
    return [float(each) for each in re.findall(line, log.read_text())]


def wait_for(condition: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def supervisor_mib(node: psutil.Process) -> float:
    """Resident memory of the launcher and of every helper of its own."""
    total = node.memory_info().rss
    for child in node.children():
        with contextlib.suppress(psutil.Error):
            total += 0 if SCRIPT in child.cmdline() else child.memory_info().rss
    return float(total / 2**20)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--procs", type=int, default=2, help="processes per node")
    arguments = parser.parse_args()
    unchecked, checked = partial(batchgang, "off"), partial(batchgang, "strict")
    cases: dict[str, tuple[Launcher, tuple[str, ...]]] = {
        "torchrun": (torchrun, ()),
        "unchecked": (unchecked, ()),
        "checked": (checked, ()),
        "torchrun crash": (torchrun, ("crash",)),
        "crash": (checked, ("crash",)),
        "idle crash": (unchecked, ("crash", "idle")),
    }
    run(torchrun, arguments.procs)  # fills the page cache
    runs: dict[str, list[Run]] = {name: [] for name in cases}
    shuffler = random.Random(0)
    for _ in range(arguments.rounds):
        for name in shuffler.sample(list(cases), len(cases)):
            launcher, words = cases[name]
            runs[name].append(run(launcher, arguments.procs, *words))
    print(
        f"{NODES} nodes x {arguments.procs}, {arguments.rounds} rounds, median (range); {machine()}"
    )
    return judge(show(runs))


def show(runs: dict[str, list[Run]]) -> dict[str, bool]:
    """Returns whether each target was met."""

    def column(name: str, field: str) -> list[float]:
        return [getattr(each, field) for each in runs[name]]

    def ratios(name: str) -> list[float]:
        pairs = zip(column(name, "start_up_s"), column("torchrun", "start_up_s"), strict=True)
        return [ours / theirs for ours, theirs in pairs]

    for label, values, unit in [
        ("start-up, torchrun", column("torchrun", "start_up_s"), " s"),
        ("start-up, --check off", column("unchecked", "start_up_s"), " s"),
        ("  ratio", ratios("unchecked"), "x"),
        ("start-up, with the check", column("checked", "start_up_s"), " s"),
        ("  ratio", ratios("checked"), "x"),
        ("  the check itself", column("checked", "check_s"), " s"),
        ("memory, torchrun", column("torchrun crash", "supervisor_mib"), " MiB"),
        ("memory, batchgang-node", column("crash", "supervisor_mib"), " MiB"),
        ("death to last exit, torchrun", column("torchrun crash", "after_death_s"), " s"),
        ("death to last exit, batchgang", column("crash", "after_death_s"), " s"),
        ("  with the other ranks idle", column("idle crash", "after_death_s"), " s"),
    ]:
        print(f"{label:<32}{spread(values, unit)}")
    deaths = column("crash", "after_death_s") + column("idle crash", "after_death_s")
    return {
        "median start-up with --check off at most 0.8x": median(ratios("unchecked")) <= 0.8,
        "median start-up with the check at most 1.3x": median(ratios("checked")) <= 1.3,
        "supervisor always at most 40 MiB": max(column("crash", "supervisor_mib")) <= 40,
        "death to last exit always under 3 s": max(deaths) < 3,
    }


if __name__ == "__main__":
    sys.exit(main())
