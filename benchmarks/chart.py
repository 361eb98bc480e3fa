"""Draws the manual's chart: the bandwidth test on 4 nodes whose links are shaped to 1 Gbit/s."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from batchgang.reports.files import read_report
from batchgang.reports.page import render_page
from support.gang import Gang, exit_codes
from support.network import Network

NODES, MBIT = 4, 1000
CHART = Path(__file__).parents[1] / "docs" / "bandwidth.svg"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(Path(folder)) as network,
        Gang(Path(folder)) as gang,
    ):
        hosts = [network.add_host(host, mbit=MBIT) for host in range(NODES)]
        fleet = {
            "address": network.address(0),
            "env": {"BATCHGANG_LINE_RATE_GBIT_S": f"{MBIT / 1000}"},
        }
        runs = [
            gang.node(n, NODES, [], "--bench", "-n", "10", prefix=at, **fleet)
            for n, at in enumerate(hosts)
        ]
        if any(exit_codes(runs)):
            sys.exit(runs[0].output)
        page = render_page(read_report(gang.report_file))
    style = re.findall("(?s)<style>.*?</style>", page)[0]
    frame, drawing = re.findall("<svg ([^>]*)>(.*?)</svg>", page)[0]
    paper = '<rect width="100%" height="100%" fill="var(--paper)"/>'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" {frame}>'
    CHART.write_text(f"{opening}{style}{paper}{drawing}</svg>\n")
    print(f"wrote {CHART}")


if __name__ == "__main__":
    main()
