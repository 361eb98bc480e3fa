"""Whether hangs are named and slow jobs left alone."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from results import judge, machine
from support.gang import NO_CHECK, Gang, script
from support.hang_stories import STORIES, summary_of

HANG_TIMEOUT_S = 3


def run_job(ranks: int, command: Sequence[str], *options: str) -> tuple[int, str]:
    """Returns the exit code and the summary. Each rank has a node of its own."""
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        runs = gang.nodes(ranks, command, *NO_CHECK, *options)
        codes = [run.wait() for run in runs]
        return codes[0], gang.report["summary"]


def is_named(story: str) -> bool:
    ranks, _ = STORIES[story]
    command = script("hangs.py", story)
    code, summary = run_job(ranks, command, f"--hang-timeout={HANG_TIMEOUT_S}")
    right = (code, summary) == (124, summary_of(story))
    if not right:
        print(f"  {story}: exit {code}, {summary}", flush=True)
    return right


def is_left_alone() -> bool:
    command = script("hang_slow_work.py", HANG_TIMEOUT_S + 2)
    code, summary = run_job(2, command, f"--hang-timeout={HANG_TIMEOUT_S}")
    if code:
        print(f"  slow: exit {code}, {summary}", flush=True)
    return code == 0


def always(label: str, trial: Callable[[], bool], rounds: int, at_once: int) -> bool:
    with ThreadPoolExecutor(at_once) as pool:
        passed = sum(pool.map(lambda _: trial(), range(rounds)))
    print(f"| {label} | {passed} of {rounds} |", flush=True)
    return passed == rounds


def main() -> int:
    parts = ["slow", *STORIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--at-once", type=int, default=1, help="hanging jobs side by side")
    options = parser.parse_args()
    repeat = partial(always, rounds=options.rounds, at_once=options.at_once)

    print(machine())
    targets = {}
    if stories := [each for each in STORIES if each in options.only]:
        named = [repeat(each, partial(is_named, each)) for each in stories]
        targets["every hang is named, with its rank and lines, in every run"] = all(named)
    if "slow" in options.only:
        alone = repeat("slow, and left alone", is_left_alone)
        targets["no slow job is stopped"] = alone
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
