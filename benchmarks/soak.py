"""Seeded random jobs: no false success, wrong culprit, wrong stop, endless wait or leftover."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from results import judge, machine
from support import soak, swap_soak
from support.gang import Gang
from support.in_memory import soak as soak_in_memory
from support.in_memory import swap_soak as swap_soak_in_memory


def with_real_processes(seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        return str(soak.play(soak.draw(seed), gang))


def with_real_spares(seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        return str(swap_soak.play(swap_soak.draw(seed), gang))


def outcome_of(run: Callable[[int], str], seed: int) -> str:
    try:
        return run(seed)
    except Exception:
        print(f"seed {seed}: {traceback.format_exc(limit=-1)}", flush=True)
        return "WRONG"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--in-memory", type=int, default=10_000, metavar="JOBS")
    parser.add_argument("--jobs", type=int, default=300, help="with real processes")
    parser.add_argument("--swaps-in-memory", type=int, default=5_000, metavar="JOBS")
    parser.add_argument("--swaps", type=int, default=100, help="with real processes and spares")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3)
    arguments = parser.parse_args()
    print(machine(), flush=True)
    targets = {}
    for how, run, jobs in (
        ("in memory", soak_in_memory.play_and_judge, arguments.in_memory),
        ("with spares in memory", swap_soak_in_memory.play_and_judge, arguments.swaps_in_memory),
        ("with real processes", with_real_processes, arguments.jobs),
        ("with real spares", with_real_spares, arguments.swaps),
    ):
        seeds = range(arguments.first_seed, arguments.first_seed + jobs)
        with ProcessPoolExecutor(arguments.at_once) as pool:
            outcomes = Counter(pool.map(partial(outcome_of, run), seeds))
        if jobs:
            print(f"{how}: {', '.join(f'{n} {name}' for name, n in outcomes.most_common())}")
            targets[f"all {jobs} jobs {how} end rightly"] = "WRONG" not in outcomes
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
