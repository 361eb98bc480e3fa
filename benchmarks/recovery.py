"""From a fault to the next all_reduce, and goodput, beside torchrun's elastic mode."""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from results import judge, machine, spread
from support.gang import BIN, Gang, wait_until
from support.network import Network

JOB = Path(__file__).parent / "jobs/steady_steps.py"
NODE_TIMEOUT_S = 5
CAP_S = 90
RANK, PROCESSES, HOST = "a rank is killed", "a node's processes are killed", "a host vanishes"


class Step(NamedTuple):
    at: float
    host: int
    pid: int
    rank: int
    number: int


class Job:
    """Host 0 leads under both launchers, and is never struck."""

    def __init__(self, gang: Gang, network: Network, nodes: int, spares: int, ours: bool) -> None:
        self._gang, self._network, self._nodes = gang, network, nodes
        self._unused: list[int] = []  # torchrun's hosts that have no agent yet
        gang.environ["OMP_NUM_THREADS"] = "1"
        for host in range(nodes + spares):
            network.add_host(host, name_resolves_to=network.address(host))
        if ours:
            options = [f"--spares={spares}", "--restarts=100", f"--node-timeout={NODE_TIMEOUT_S}"]
            for host, prefix in network.hosts.items():
                where = {
                    "address": network.address(0),
                    "prefix": prefix,
                    "env": {"HOST": str(host)},
                }
                gang.node(host, nodes + spares, [sys.executable, JOB], *options, **where)
            self._await_steps()
        else:
            for host in range(nodes):
                self._start_torchrun(host)
            self._await_steps()
            self._unused = list(range(nodes, nodes + spares))
            self.add_waiting_agent()
        time.sleep(8)  # for torchrun's waiting agents to have imported torch

    def add_waiting_agent(self) -> None:
        """One at a time: with two that wait, torchrun can fail to train again at all."""
        if self._unused:
            self._start_torchrun(self._unused.pop(0))

    def steps(self) -> list[Step]:
        file = self._gang.folder / "steps"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [Step(float(at), *map(int, rest)) for at, *rest in map(str.split, lines)]

    def strike(self, fault: str) -> float:
        """Returns when that was."""
        victim = next(each for each in reversed(self.steps()) if each.host != 0)
        processes = [
            each
            for each in self._gang.processes()
            if each.info["environ"]["HOST"] == str(victim.host)
        ]
        if fault == HOST:
            self._network.unplug(victim.host)
        at = time.time()
        for pid in [victim.pid] if fault == RANK else [each.pid for each in processes]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return at

    def seconds_to_recover(self, fault: str) -> float | None:
        old = {each.pid for each in self.steps()}
        at = self.strike(fault)
        while time.time() < at + CAP_S:
            if new := [each.at for each in self.steps() if each.pid not in old]:
                return min(new) - at
            time.sleep(0.25)
        return None

    def _await_steps(self) -> None:
        wait_until(lambda: len(self.steps()) > 10 * self._nodes, "the first steps")

    def _start_torchrun(self, host: int) -> None:
        address = self._network.address
        flags = [
            f"--nnodes={self._nodes}",
            "--max-restarts=100",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={address(0)}:29500",
            f"--rdzv-conf=is_host={int(host == 0)}",
            f"--local-addr={address(host)}",
        ]
        # With the agent's store, restarted ranks can find the addresses of the old ones.
        variables = {"HOST": str(host), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self._gang.start([*self._network.hosts[host], BIN / "torchrun", *flags, JOB], variables)


@contextlib.contextmanager
def running(nodes: int, spares: int, ours: bool) -> Iterator[Job]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(Path(folder)) as network,
        Gang(Path(folder)) as gang,
    ):
        try:
            yield Job(gang, network, nodes, spares, ours)
        finally:
            while left := gang.processes():
                for process in left:
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def recovery_s(fault: str, nodes: int, ours: bool) -> float | None:
    # A waiting agent can take a restarting one's place, which costs torchrun over a minute.
    with running(nodes, int(fault != RANK), ours) as job:
        return job.seconds_to_recover(fault)


def steps_per_s(faults: list[str | None], nodes: int, ours: bool) -> float:
    """Each minute begins with its fault. A step that is taken twice counts once."""
    with running(nodes, sum(each in (PROCESSES, HOST) for each in faults), ours) as job:
        began, first = time.time(), job.steps()[-1].number
        for minute, fault in enumerate(faults, start=1):
            if fault:
                job.strike(fault)
            time.sleep(max(began + 60 * minute - 15 - time.time(), 0))
            job.add_waiting_agent()
            time.sleep(max(began + 60 * minute - time.time(), 0))
        return (job.steps()[-1].number - first) / (time.time() - began)


def compare_recoveries(nodes: int, rounds: int) -> dict[str, bool]:
    cases = [(fault, ours) for fault in (RANK, PROCESSES, HOST) for ours in (False, True)]
    times: dict[tuple[str, bool], list[float]] = {case: [] for case in cases}
    for number in range(rounds):
        for case in random.Random(number).sample(cases, len(cases)):
            times[case].append(recovery_s(case[0], nodes, case[1]) or CAP_S)
    ratios = {}
    print(f"| Fault | torchrun | batchgang | Ratio | (capped at {CAP_S} s)")
    for fault in (RANK, PROCESSES, HOST):
        theirs, ours = times[fault, False], times[fault, True]
        ratios[fault] = [a / b for a, b in zip(ours, theirs, strict=True)]
        cells = fault, spread(theirs, " s"), spread(ours, " s"), spread(ratios[fault], "x")
        print(f"| {' | '.join(cells)} |", flush=True)
    most_s = NODE_TIMEOUT_S + median(times[RANK, False])
    return {
        f"{RANK}: at most 1.0x": median(ratios[RANK]) <= 1.0,
        f"{PROCESSES}: at most 0.5x": median(ratios[PROCESSES]) <= 0.5,
        f"{HOST}: at most --node-timeout and torchrun's first row, {most_s:.1f} s": (
            median(times[HOST, True]) <= most_s
        ),
    }


def compare_goodput(nodes: int) -> None:
    for name, ours in (("torchrun", False), ("batchgang", True)):
        share = steps_per_s([PROCESSES, HOST, RANK], nodes, ours) / steps_per_s([None], nodes, ours)
        print(f"goodput of {name}, with one fault a minute: {share:.0%}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=3, help="that train")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-goodput", action="store_true")
    arguments = parser.parse_args()
    print(f"median (range) of {arguments.rounds}; {machine()}", flush=True)
    targets = compare_recoveries(arguments.nodes, arguments.rounds) if arguments.rounds else {}
    if not arguments.no_goodput:
        compare_goodput(arguments.nodes)
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
