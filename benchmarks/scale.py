"""A real main node with up to 1,000 simulated nodes of 8 ranks, and a job of 128 real nodes."""

import argparse
import asyncio
import re
import sys
import tempfile
import time
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import median

import psutil

from batchgang_runtime.model.live import LIVE_FILE
from batchgang_runtime.protocol.samples import sample_interval_s
from batchgang_runtime.system.processes.limits import allow_open_files
from results import judge, machine, spread
from simulated_nodes import PROCS, SimulatedNode, until_started
from support.gang import NO_CHECK, NOTHING, Gang, exit_codes

IDLE_S = 9
USUAL_FILE_LIMIT = ["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh"]


@dataclass(frozen=True)
class Run:
    join_s: float  # from the first dial to the last welcome
    start_s: float  # from then until the last node has the start signal
    verdict_s: float  # from the failure until the last node has the verdict
    idle_percent: float  # of a core
    busy_cpu_s: float  # the main node's, for all but its own start-up and the idle time
    peak_mib: float
    verdict_lines: float


async def simulate(count: int, all_fail: bool) -> Run:
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        options = [*NO_CHECK, f"--procs={PROCS}"]
        main = gang.node(0, count, ["sleep", "600"], *options, prefix=USUAL_FILE_LIMIT)
        main.wait_for("waiting for")
        watched = psutil.Process(main.process.pid)

        def cpu_s() -> float:
            return sum(watched.cpu_times()[:2])

        nodes = [SimulatedNode(node, count) for node in range(1, count)]
        dialled_at, cpu_before = time.monotonic(), cpu_s()
        lives = asyncio.gather(*(node.live(gang.port) for node in nodes))
        await asyncio.wait_for(until_started(nodes), 60)
        await asyncio.sleep(1)
        cpu_started = cpu_s()
        await asyncio.sleep(IDLE_S)
        idle_cpu_s, failed_at, peak_kib = cpu_s() - cpu_started, time.monotonic(), 0
        for node in nodes if all_fail else nodes[-1:]:
            node.fail(PROCS if all_fail else 1)
        # Not reaped yet, so its CPU time can still be read; its memory cannot.
        while found := peak_kib_of(watched.pid):
            peak_kib = found
            if time.monotonic() > failed_at + 60:
                sys.exit(f"the main node did not end:\n{main.output}")
            await asyncio.sleep(0.01)
        busy_cpu_s = cpu_s() - cpu_before - idle_cpu_s
        await lives
        if main.wait() != 1 or not (
            all_fail or gang.blame[2] == [(count - 1, (count - 1) * PROCS)]
        ):
            sys.exit(f"a wrong verdict:\n{main.verdict}")
        joined_at = max(node.joined_at for node in nodes)
        return Run(
            join_s=joined_at - dialled_at,
            start_s=max(node.started_at for node in nodes) - joined_at,
            verdict_s=max(node.finished_at for node in nodes) - failed_at,
            idle_percent=100 * idle_cpu_s / IDLE_S,
            busy_cpu_s=busy_cpu_s,
            peak_mib=peak_kib / 1024,
            verdict_lines=len(main.verdict.splitlines()),
        )


async def swap(count: int) -> tuple[float, float]:
    """The seconds from a node's death until all have the new start signal, and the idle load."""
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        options = [*NO_CHECK, f"--procs={PROCS}", "--spares=1"]
        main = gang.node(0, count + 1, ["sleep", "600"], *options, prefix=USUAL_FILE_LIMIT)
        main.wait_for("waiting for")
        watched = psutil.Process(main.process.pid)
        nodes = [SimulatedNode(node, count + 1, spares=1) for node in range(1, count + 1)]
        lives = asyncio.gather(*(node.live(gang.port) for node in nodes))
        await asyncio.wait_for(until_started(nodes[:-1]), 60)
        await asyncio.sleep(1)
        cpu_before = sum(watched.cpu_times()[:2])
        await asyncio.sleep(IDLE_S)
        idle_percent = 100 * (sum(watched.cpu_times()[:2]) - cpu_before) / IDLE_S
        died_at = time.monotonic()
        nodes.pop(count // 2).die()
        await asyncio.wait_for(until_started(nodes, died_at), 60)
        main.process.terminate()
        await asyncio.wait_for(lives, 60)
        main.wait()
        return max(node.started_at for node in nodes) - died_at, idle_percent


async def watch(count: int, spares: int) -> tuple[float, float, float]:
    """While every node sends samples: the main node's share of a core, its MiB, the snapshot's."""
    total, interval_s = count + spares, sample_interval_s(count)
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        options, live = [*NO_CHECK, f"--procs={PROCS}", f"--spares={spares}"], Path(folder, "live")
        more = {"prefix": USUAL_FILE_LIMIT, "env": {LIVE_FILE: str(live)}}
        main = gang.node(0, total, ["sleep", "600"], *options, **more)
        main.wait_for("waiting for")
        watched = psutil.Process(main.process.pid)
        nodes = [SimulatedNode(n, total, spares, sends_samples=True) for n in range(1, total)]
        lives = asyncio.gather(*(node.live(gang.port) for node in nodes))
        await asyncio.wait_for(until_started(nodes[: count - 1]), 60)
        await asyncio.sleep(2 * interval_s)
        cpu_before = sum(watched.cpu_times()[:2])
        await asyncio.sleep(3 * interval_s)
        percent = 100 * (sum(watched.cpu_times()[:2]) - cpu_before) / (3 * interval_s)
        peak_mib, snapshot_mib = peak_kib_of(watched.pid) / 1024, live.stat().st_size / 2**20
        main.process.terminate()
        await asyncio.wait_for(lives, 60)
        main.wait()
        if {each["node"] for each in gang.report["stragglers"]} != {count - 1}:
            sys.exit(f"the late node was not named:\n{main.output}")
        return percent, peak_mib, snapshot_mib


def peak_kib_of(pid: int) -> int:
    """0 once it has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) if found else 0


def real_nodes_succeed(count: int) -> bool:
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        began = time.monotonic()
        codes = set(exit_codes(gang.nodes(count, NOTHING, *NO_CHECK)))
        print(f"{count} real nodes: {gang.report['summary']}, in {time.monotonic() - began:.0f} s")
    return codes == {0}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--real-nodes", type=int, default=128)
    arguments = parser.parse_args()
    allow_open_files(4096)
    print(f"median (range) of {arguments.rounds}; {machine()}")
    runs = {}
    for case in ((100, False), (1000, False), (100, True), (1000, True)):
        runs[case] = [asyncio.run(simulate(*case)) for _ in range(arguments.rounds)]
        print(f"{case[0]} simulated nodes, {'every rank fails' if case[1] else 'one rank fails'}")
        for each in fields(Run):
            print(f"  {each.name:<15}{spread((getattr(run, each.name) for run in runs[case]), '')}")
    swaps_s, loads = zip(*(asyncio.run(swap(1000)) for _ in range(arguments.rounds)), strict=True)
    print(f"1000 simulated nodes and a spare: a swap in {spread(swaps_s, ' s')}")
    print(f"  idle_percent   {spread(loads, '')}")
    watching = [asyncio.run(watch(1000, spares)) for spares in (0, 1)]
    for spares, (percent, peak_mib, snapshot_mib) in enumerate(watching):
        print(
            f"1000 simulated nodes that send samples, and {spares} spares: {percent:.1f}% of a "
            f"core, {peak_mib:.0f} MiB, a snapshot of {snapshot_mib:.1f} MiB"
        )
    largest = runs[1000, False] + runs[1000, True]
    growth = max(
        median(run.busy_cpu_s for run in runs[1000, all_fail])
        / median(run.busy_cpu_s for run in runs[100, all_fail])
        for all_fail in (False, True)
    )
    return judge(
        {
            "join, start and verdict each under 5 s": all(
                max(run.join_s, run.start_s, run.verdict_s) < 5 for run in largest
            ),
            "a swap is announced in under 2 s": max(swaps_s) < 2,
            "the main node under 150 MiB": all(run.peak_mib < 150 for run in largest),
            "and under 10% of a core while idle": all(run.idle_percent < 10 for run in largest)
            and max(loads) < 10,
            "with samples, under 15% of a core and 150 MiB": all(
                percent < 15 and peak_mib < 150 for percent, peak_mib, _ in watching
            ),
            f"ten times the nodes cost at most ten times the CPU ({growth:.1f}x)": growth <= 10,
            "the verdict stays under 20 lines": all(run.verdict_lines < 20 for run in largest),
            "the real nodes all succeed": real_nodes_succeed(arguments.real_nodes),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
