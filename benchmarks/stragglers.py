"""Whether a rank that is 30% slower is named in time, and healthy jobs are left alone."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from results import judge, machine, spread
from support.gang import NO_CHECK, SCRIPTS, Gang, exit_codes, script

JOB = "uneven_steps.py"
MOST_S, HEALTHY_S, SLOW_FROM_S = 60, 100, 10
LINES = {"slow_loader": "the loader's line", "slow_compute": "the model's line"}
HEALTHY = ("plain", "logs", "saves", "evaluates", "pipeline", "jitter")
NODES_AND_PROCS = {3: (3, 1), 8: (4, 2)}


def place_of(comment: str) -> str:
    lines = (SCRIPTS / JOB).read_text().splitlines()
    return f"{JOB}:{next(n for n, text in enumerate(lines, 1) if text.endswith(comment))}"


def seconds_to_name(story: str, ranks: int, turn: int) -> float | None:
    """None unless that rank alone is named, with its line. Every rank has its turn."""
    (nodes, procs), culprit = NODES_AND_PROCS[ranks], turn % ranks
    command = script(JOB, story, SLOW_FROM_S + MOST_S + 5, culprit, SLOW_FROM_S)
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        runs = gang.nodes(
            nodes, command, *NO_CHECK, f"--procs={procs}", env={"OMP_NUM_THREADS": "1"}
        )
        runs[culprit // procs].wait_for("slowing down")
        began = time.monotonic()
        while "straggler" not in runs[0].output and runs[0].process.poll() is None:
            time.sleep(0.2)
        took_s = time.monotonic() - began
        (gang.folder / "stop").touch()
        assert exit_codes(runs) == [0] * nodes, runs[0].output
        named = [(each["rank"], each["place"]) for each in gang.report["stragglers"]]
    if named == [(culprit, place_of(LINES[story]))] and took_s <= MOST_S:
        return took_s
    print(f"  {story}, rank {culprit} of {ranks}: {named} after {took_s:.0f} s", flush=True)
    return None


def is_left_alone(story: str, ranks: int) -> bool:
    nodes, procs = NODES_AND_PROCS[ranks]
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        command, env = script(JOB, story, HEALTHY_S), {"OMP_NUM_THREADS": "1"}
        runs = gang.nodes(nodes, command, *NO_CHECK, f"--procs={procs}", env=env)
        assert [run.process.wait(4 * HEALTHY_S) for run in runs] == [0] * nodes, runs[0].output
        for warning in (warnings := gang.report["warnings"]):
            print(f"  {story} on {ranks} ranks: {warning}", flush=True)
    return not warnings


@contextlib.contextmanager
def loaded(processes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["slow", "healthy"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=24, help="ranks, in jobs side by side")
    options, targets = parser.parse_args(), {}
    print(machine())
    for story, ranks in itertools.product(
        LINES if options.only != "healthy" else (), NODES_AND_PROCS
    ):
        with ThreadPoolExecutor(max(options.at_once // ranks, 1)) as pool:
            times = list(pool.map(partial(seconds_to_name, story, ranks), range(options.rounds)))
        named = [each for each in times if each is not None]
        when = spread(named, " s") if named else ""
        print(f"| {story} on {ranks} ranks | {len(named)} of {len(times)} | {when} |", flush=True)
        targets[f"{story} on {ranks} ranks is named within {MOST_S} s"] = named == times
    for hogs in (0, 2) if options.only != "slow" else ():
        # Real work on the cores is a load in itself, so it goes with the others.
        stories = itertools.cycle((*HEALTHY, "on_a_cpu") if hogs else HEALTHY)
        sizes = [8 if turn % 5 == 4 else 3 for turn in range(max(options.rounds // 2, 1))]
        with loaded(hogs), ThreadPoolExecutor(max(options.at_once // 4, 1)) as pool:
            quiet = list(pool.map(is_left_alone, stories, sizes))
        print(f"| healthy, beside {hogs} busy loops | {sum(quiet)} of {len(quiet)} |", flush=True)
        targets[f"no alarm beside {hogs} busy loops"] = all(quiet)
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
