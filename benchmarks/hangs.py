"""What the probe costs a DDP loop, and whether hangs are named and slow jobs left alone."""

import argparse
import random
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from results import judge, machine, spread
from support.gang import NO_CHECK, Gang, exit_codes, script
from support.hang_stories import STORIES, summary_of

HANG_TIMEOUT_S = 3
MOST_OVERHEAD = 1.02
# Small steps, so that whatever the probe costs is a large part of them.
DDP_LOOP = """
import time, torch, torch.distributed as dist, torch.distributed.nn
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
def train(steps):
    for _ in range(steps):
        model(torch.ones(32, 256)).sum().backward()
train(200)
started = time.perf_counter()
train({steps})
print("seconds", time.perf_counter() - started)
del model
dist.destroy_process_group()
"""


def run_job(
    ranks: int, command: Sequence[str], *options: str, env: dict[str, str] | None = None
) -> tuple[int, str, str]:
    """Returns the exit code, the summary and the output. Each rank has a node of its own."""
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        runs = gang.nodes(ranks, command, *NO_CHECK, *options, env=env)
        codes = [run.wait() for run in runs]
        return codes[0], gang.report["summary"], runs[0].output


def loop_seconds(steps: int, *, probe: bool) -> float:
    env = {"OMP_NUM_THREADS": "1", "BATCHGANG_NO_PROBE": "0" if probe else "1"}
    _, _, output = run_job(2, [sys.executable, "-c", DDP_LOOP.format(steps=steps)], env=env)
    return float(re.findall(r"seconds (\S+)", output)[0])


def bare_seconds(steps: int) -> float:
    """With no supervisor at all."""
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        env = {"OMP_NUM_THREADS": "1", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(gang.port)}
        command = [sys.executable, "-c", DDP_LOOP.format(steps=steps)]
        runs = [gang.start(command, {**env, "RANK": rank}) for rank in "01"]
        exit_codes(runs)
        return float(re.findall(r"seconds (\S+)", runs[0].output)[0])


def overhead(rounds: int, steps: int) -> dict[str, bool]:
    cases: dict[str, Callable[[], float]] = {
        "as shipped": partial(loop_seconds, steps, probe=True),
        "no probe": partial(loop_seconds, steps, probe=False),
        "bare processes": partial(bare_seconds, steps),
    }
    shuffler = random.Random(0)
    timed = [
        {name: cases[name]() for name in shuffler.sample(list(cases), 3)} for _ in range(rounds)
    ]
    targets = {}
    for other in ("no probe", "bare processes"):
        ratios = [each["as shipped"] / each[other] for each in timed]
        print(f"{steps} DDP steps, against {other}: {spread(ratios, 'x')}")
        targets[f"a step takes under 2% longer than with {other}"] = median(ratios) < MOST_OVERHEAD
    return targets


def is_named(story: str) -> bool:
    ranks, _ = STORIES[story]
    command = script("hangs.py", story)
    code, summary, _ = run_job(ranks, command, f"--hang-timeout={HANG_TIMEOUT_S}")
    right = (code, summary) == (124, summary_of(story))
    if not right:
        print(f"  {story}: exit {code}, {summary}", flush=True)
    return right


def is_left_alone() -> bool:
    command = script("hang_slow_work.py", HANG_TIMEOUT_S + 2)
    code, summary, _ = run_job(2, command, f"--hang-timeout={HANG_TIMEOUT_S}")
    if code:
        print(f"  slow: exit {code}, {summary}", flush=True)
    return code == 0


def always(label: str, trial: Callable[[], bool], rounds: int, at_once: int) -> bool:
    with ThreadPoolExecutor(at_once) as pool:
        passed = sum(pool.map(lambda _: trial(), range(rounds)))
    print(f"| {label} | {passed} of {rounds} |", flush=True)
    return passed == rounds


def main() -> int:
    parts = ["overhead", "slow", *STORIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=5000, help="of the DDP loop")
    parser.add_argument("--at-once", type=int, default=1, help="hanging jobs side by side")
    options = parser.parse_args()
    repeat = partial(always, rounds=options.rounds, at_once=options.at_once)

    print(machine())
    targets = overhead(options.rounds, options.steps) if "overhead" in options.only else {}
    if stories := [each for each in STORIES if each in options.only]:
        named = [repeat(each, partial(is_named, each)) for each in stories]
        targets["every hang is named, with its rank and lines, in every run"] = all(named)
    if "slow" in options.only:
        alone = repeat("slow, and left alone", is_left_alone)
        targets["no slow job is stopped"] = alone
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
