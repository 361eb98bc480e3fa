"""What being watched costs a training loop, in CPU time, which varies far less than step times."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from results import judge, machine, spread
from support.gang import NO_CHECK, Gang, exit_codes

JOB = Path(__file__).parent / "jobs/watched_loop.py"
MOST_PERCENT = 1.0


def measure(seconds: float, planted_percent: float) -> dict[str, float]:
    """Percent of the loop's time, on the main node of two."""
    command = [sys.executable, str(JOB), str(seconds), str(planted_percent)]
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        runs = gang.nodes(2, command, *NO_CHECK, env={"OMP_NUM_THREADS": "1"})
        assert exit_codes(runs) == [0, 0], runs[0].output
        return dict(json.loads(runs[0].output.partition("percent ")[2].partition("\n")[0]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=12, help="of the loop")
    options = parser.parse_args()
    print(machine())
    rounds = [
        (measure(options.seconds, 0), measure(options.seconds, MOST_PERCENT))
        for _ in range(options.rounds)
    ]
    for part in ("threads", "hook", "node"):
        print(f"{part}: {spread([plain[part] for plain, _ in rounds], '%')}")
    totals = [sum(plain.values()) for plain, _ in rounds]
    found = [planted["threads"] - plain["threads"] for plain, planted in rounds]
    print(f"in all: {spread(totals, '%')}\na planted 1% shows as {spread(found, '%')}")
    return judge(
        {
            "the method shows a planted 1%": all(0.8 < each < 1.3 for each in found),
            "being watched costs under 1%": median(totals) < MOST_PERCENT,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
