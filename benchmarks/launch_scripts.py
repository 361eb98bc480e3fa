"""What a script adds to the same launch line given directly, from `local`'s start to its exit."""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from results import judge, machine, spread
from support.gang import NO_CHECK, Gang

MOST_S = 0.5
LINE = f"torchrun --standalone {Path(__file__).resolve().parent / 'jobs/first_all_reduce.py'}"
DIRECT = "the line itself"
SCRIPTS = {"run.sh": LINE, "an sbatch file with srun": f"#SBATCH --nodes=2\nsrun {LINE}"}


def seconds_of(case: str) -> float:
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        Path(folder, "run.sh").write_text(SCRIPTS.get(case, ""))
        began = time.monotonic()
        run = gang.local(2, LINE.split() if case == DIRECT else ["bash", "run.sh"], *NO_CHECK)
        assert run.wait() == 0, run.output
        return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    cases, order = [DIRECT, *SCRIPTS], random.Random(0)
    rounds = [
        {case: seconds_of(case) for case in order.sample(cases, len(cases))}
        for _ in range(parser.parse_args().rounds)
    ]
    print(machine())
    print(f"| {DIRECT} | {spread((each[DIRECT] for each in rounds), ' s')} |")
    targets = {}
    for case in SCRIPTS:
        added = [each[case] - each[DIRECT] for each in rounds]
        ratios = (each[case] / each[DIRECT] for each in rounds)
        print(f"| {case} adds | {spread(added, ' s')} | {spread(ratios, 'x')} |")
        targets[f"{case} adds under {MOST_S} s"] = median(added) < MOST_S
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
