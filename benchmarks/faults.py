"""Faults under batchgang and under static torchrun: 3 nodes in namespaces, node 2 at fault."""

import argparse
import contextlib
import re
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from results import judge, machine
from support.gang import BIN, NO_CHECK, Gang, wait_until
from support.network import Network

SCRIPT = str(Path(__file__).resolve().parent / "jobs" / "faulty.py")
NODES, CULPRIT = 3, 2
TIMEOUT_S = 5  # batchgang's for a join, a silent node and a hang
TIMEOUTS = [f"--{name}-timeout={TIMEOUT_S}" for name in ("join", "node", "hang")]
CRASH_S, WAIT_S = 3, TIMEOUT_S + 5
# torchrun has no flag for its exit barrier of 300 s.
SHORT_BARRIER = (
    "from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent as A;"
    "real = A.__init__; A.__init__ = lambda *a, **k: real(*a, **k, exit_barrier_timeout=3);"
    "from torch.distributed.run import main; main()"
)


@dataclass(frozen=True)
class Fault:
    name: str
    label: str
    limit_s: float
    exit_code: int | None = None  # None: any but 0
    culprit: int | None = CULPRIT
    at_start: bool = False


FAULTS = [
    Fault("missing", "A node never starts", WAIT_S, 75, at_start=True),
    Fault("duplicate", "Two nodes have one index", CRASH_S, 78, culprit=1, at_start=True),
    Fault("procs", "A node has more processes", CRASH_S, 78, at_start=True),
    Fault("raise", "A rank raises", CRASH_S, 1),
    Fault("early-raise", "It raises before init_process_group", CRASH_S, 1),
    Fault("sigkill", "It is killed", CRASH_S, 137),
    Fault("partition", "Its node is cut off", WAIT_S, 75),
    Fault("skip", "It skips an all_reduce", CRASH_S),
    Fault("broadcast", "It calls broadcast instead", WAIT_S, 124),
    Fault("shape", "It passes another shape", CRASH_S),
    Fault("sigstop", "It is suspended", WAIT_S, 124),
    Fault("sleep", "It sleeps", WAIT_S, 124),
    Fault("sigterm", "SIGTERM to the main node", CRASH_S, 143, culprit=None),
    Fault("late-write", "It writes for 8 s longer", CRASH_S, 0, culprit=None),
    Fault("late-failure", "It fails after the others finish", CRASH_S, 1),
    Fault("late-barrier", "It outlasts torchrun's exit barrier (cut to 3 s)", CRASH_S, 0, None),
]


@dataclass(frozen=True)
class Result:
    seconds: float | None  # from the fault to the last exit; None if capped
    exit_code: int | None
    blamed: list[int]
    cut_short: bool  # the main node said 0 while another still worked

    def describe(self, fault: Fault, cap_s: float) -> str:
        ending = f"over {cap_s:g} s (capped)" if self.seconds is None else f"{self.seconds:.1f} s"
        if self.exit_code is not None:
            ending += f", exit {self.exit_code}" + " too soon" * self.cut_short
        if fault.culprit is None:
            return ending
        right = self.blamed == [fault.culprit]
        return f"{ending}, {'right' if right else 'wrong node' if self.blamed else 'no name'}"

    def is_right(self, fault: Fault) -> bool:
        code_fits = (
            bool(self.exit_code) if fault.exit_code is None else self.exit_code == fault.exit_code
        )
        culprits = [] if fault.culprit is None else [fault.culprit]
        return code_fits and self.blamed == culprits and not self.cut_short


def start_node(gang: Gang, network: Network, host: int, fault: str, ours: bool) -> Any:
    prefix = network.hosts[host]
    index = 1 if fault == "duplicate" and host == CULPRIT else host
    procs = 2 if fault == "procs" and host == CULPRIT else 1
    if ours:
        options = [*NO_CHECK, *TIMEOUTS, f"--procs={procs}"]
        command = [sys.executable, SCRIPT, fault]
        return gang.node(index, NODES, command, *options, prefix=prefix, address=network.address(0))
    launcher = (
        [sys.executable, "-c", SHORT_BARRIER] if fault == "late-barrier" else [BIN / "torchrun"]
    )
    topology = [f"--nnodes={NODES}", f"--node-rank={index}", f"--nproc-per-node={procs}"]
    argv = [*prefix, *launcher, *topology, f"--master-addr={network.address(0)}", SCRIPT, fault]
    return gang.start(argv, {"GLOO_SOCKET_IFNAME": "eth0"})


def run(fault: Fault, ours: bool, cap_s: float) -> Result:
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(Path(folder)) as network,
        Gang(Path(folder)) as gang,
    ):
        for host in range(NODES):
            network.add_host(host)
        gang.environ["OMP_NUM_THREADS"] = "1"
        marker, began = Path(folder, "fault"), time.time()
        started = range(NODES - (fault.name == "missing"))
        runs = [start_node(gang, network, host, fault.name, ours) for host in started]
        cut_short = False
        if fault.name.startswith("late"):
            wait_until(lambda: marker.exists() or runs[0].process.poll() is not None, "its end")
            cut_short = runs[0].process.poll() == 0 and not Path(folder, "written").exists()
        if not fault.at_start:
            wait_until(marker.exists, "the fault")
            began = marker.stat().st_mtime
        if fault.name == "partition":
            network.unplug(CULPRIT)
            began = time.time()
        elif fault.name == "sigterm":
            runs[0].signal(signal.SIGTERM)
            began = time.time()
        while (
            running := any(r.process.poll() is None for r in runs)
        ) and time.time() < began + cap_s:
            time.sleep(0.01)
        seconds, code = None if running else time.time() - began, runs[0].process.poll()
        blamed = (
            [node for node, _ in gang.blame[2]] if ours and code else root_cause(runs[0].output)
        )
        while left := gang.processes():  # all that was capped
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
    return Result(seconds, code, blamed, cut_short)


def root_cause(output: str) -> list[int]:
    """The rank that torchrun's summary gives."""
    return [int(rank) for rank in re.findall(r"(?s)Root Cause.*?rank +: (\d+)", output)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[each.name for each in FAULTS])
    parser.add_argument("--ours", action="store_true", help="leave torchrun out")
    parser.add_argument("--cap", type=float, default=20, help="seconds to wait after a fault")
    arguments = parser.parse_args()
    print(f"{machine()}\n| Fault | torchrun | batchgang |\n|---|---|---|")
    wrong, slow = [], []
    for fault in (each for each in FAULTS if each.name in (arguments.only or [each.name])):
        theirs = (
            ""
            if arguments.ours
            else run(fault, False, arguments.cap).describe(fault, arguments.cap)
        )
        result = run(fault, True, arguments.cap)
        print(f"| {fault.label} | {theirs} | {result.describe(fault, arguments.cap)} |", flush=True)
        if not result.is_right(fault):
            wrong.append(fault.name)
        if result.seconds is None or result.seconds > fault.limit_s:
            slow.append(fault.name)
    return judge(
        {
            " ".join(["the right exit code and culprit for every fault", *wrong]): not wrong,
            " ".join([f"crashes end in {CRASH_S} s, and waits in {WAIT_S} s", *slow]): not slow,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
