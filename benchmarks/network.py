"""The check on shaped links, in network namespaces: its accuracy, its aim and its cost."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from results import judge, machine, spread
from support.gang import NOTHING, Gang, Run, exit_codes, wait_until
from support.network import Network

RATES_MBIT = (200, 1000)
SLOWER = 3
MOST_OWN_S = 5
NOTE_TORCH_LOADED = Path(__file__).parent / "jobs/note_torch_loaded.py"
# The report holds no clock time, so the check's end is taken from when this line appears.
CHECK_ENDED = re.compile(r"check \w+ (in|after) [\d.]+ s: ")


@dataclass(frozen=True)
class Checked:
    report: Any
    own_s: float  # from when the last node had torch loaded until the check ended


def iperf3_gb_s(network: Network, hosts: Sequence[list[str]]) -> float:
    serve = [*hosts[0], "iperf3", "--server", "--one-off", "--forceflush"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        assert server.stdout
        server.stdout.readline()
        send = [*hosts[1], "iperf3", "--client", network.address(0), "--time", "3", "--json"]
        answer = subprocess.run(send, capture_output=True, check=True, timeout=60).stdout
        server.communicate(timeout=60)
    return float(json.loads(answer)["end"]["sum_received"]["bits_per_second"] / 8e9)


def end_of_check(main: Run) -> float:
    """Returns when it was seen, which is never too early. A failed check ends with its job."""
    wait_until(
        lambda: CHECK_ENDED.search(main.output) or main.process.poll() is not None,
        lambda: f"the check's end in\n{main.output}",
    )
    return time.monotonic()


def checked(network: Network, hosts: Sequence[list[str]]) -> Checked:
    """Runs a job that does nothing but the check."""
    with tempfile.TemporaryDirectory() as folder, Gang(Path(folder)) as gang:
        moments = Path(folder, "torch-loaded")
        moments.touch()
        env = gang.sabotage_check(NOTE_TORCH_LOADED.read_text())
        env["TORCH_LOADED_FILE"] = str(moments)
        runs = [
            gang.node(n, len(hosts), NOTHING, prefix=at, address=network.address(0), env=env)
            for n, at in enumerate(hosts)
        ]
        ended_at = end_of_check(runs[0])
        exit_codes(runs)
        loaded_at = [float(each) for each in moments.read_text().split()]
        assert len(loaded_at) == len(hosts), f"not every node loaded torch once:\n{runs[0].output}"
        return Checked(gang.report, ended_at - max(loaded_at))


def names_the_slow_node(network: Network, hosts: Sequence[list[str]], mbit: int, turn: int) -> bool:
    """By turns it is slow both ways, in sending, or in receiving."""
    node, slow = turn % len(hosts), mbit // SLOWER
    sends, receives = [(slow, slow), (slow, mbit), (mbit, slow)][turn % 3]
    network.shape(node, sends=sends, receives=receives)
    report = checked(network, hosts).report
    network.shape(node, sends=mbit, receives=mbit)
    named = (report["exit_code"], report["culprits"]) == (75, [{"node": node, "rank": None}])
    if not named:
        print(f"  missed node {node}: {report['summary']}; pairs: {report['check']['pairs']}")
    return named


def measure(nodes: int, mbit: int, rounds: int) -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        hosts = [network.add_host(host, mbit=mbit) for host in range(nodes)]
        truth = iperf3_gb_s(network, hosts)
        runs = [checked(network, hosts) for _ in range(rounds)]
        tries = range(rounds if nodes > 2 else 0)
        named = sum(names_the_slow_node(network, hosts, mbit, turn) for turn in tries)
    healthy, own_s = [each.report for each in runs], [each.own_s for each in runs]
    alarms = sum(bool(each["exit_code"] or each["check"]["findings"]) for each in healthy)
    shares = [(each["check"]["network_gb_s"] or 0) / truth for each in healthy]
    total_s = [each["check"]["seconds"] for each in healthy]
    case = f"{nodes} nodes, {mbit} Mbit/s"
    print(
        f"{case}: iperf3 {truth * 8000:.0f} Mbit/s; the check {spread(shares, 'x')} of it, in "
        f"{spread(own_s, ' s')} without `import torch` and {spread(total_s, ' s')} in all; "
        f"slow node named {named}/{len(tries)}; alarms {alarms}/{rounds}",
        flush=True,
    )
    return {
        f"{case}: always within 10% of iperf3": all(0.9 <= each <= 1.1 for each in shares),
        f"{case}: no miss and no false alarm": named == len(tries) and not alarms,
        f"{case}: without `import torch`, a healthy check always takes under {MOST_OWN_S} s": (
            max(own_s) < MOST_OWN_S
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="healthy and slow runs per case")
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--mbit", type=int, nargs="+", default=RATES_MBIT)
    arguments = parser.parse_args()
    if not shutil.which("iperf3"):
        parser.error("iperf3 must be on the PATH")
    print(f"median (range); {machine()}")
    targets: dict[str, bool] = {}
    for nodes in arguments.nodes:
        for mbit in arguments.mbit:
            targets |= measure(nodes, mbit, arguments.rounds)
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
