"""`batchgang report`, `bench` and `compare`. Each imports what it needs, to keep --help quick."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from batchgang.cli_options import (
    JOB_HELP,
    ClusterOption,
    JsonOption,
    LastAttempt,
    RegionOption,
    with_options,
)
from batchgang_runtime.model.bench_options import BENCH_OPTIONS
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import MOST_NODES, OPTIONS

_FOR_A_BENCH = (
    *("procs", "join_timeout", "node_timeout", "port", "report"),
    *("check", "check_timeout", "check_python", "min_bandwidth"),
)
_JOB_OPTIONS = [each for each in OPTIONS if each.name in _FOR_A_BENCH]

HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Write a self-contained page too.")
]


def _source(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, help="A report file, or a job.", show_default=False)


def report(
    job: Annotated[
        str | None,
        typer.Argument(metavar="JOB", help=f"{JOB_HELP} Or a report file.", show_default=False),
    ] = None,
    attempt: LastAttempt = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the stored report.")] = False,
    html: HtmlOption = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Print the verdict on a job that has ended."""
    from batchgang.reports.files import fetch_ending, names_a_file, read_report, write_page
    from batchgang.reports.text import show_report, show_stored

    if job and names_a_file(job):
        end, found_report = None, read_report(Path(job))
    else:
        end = fetch_ending(job, attempt, cluster, region)
        found_report = end.report
    if html:
        write_page(html, found_report, startup=end.startup if end else None)
    if end and as_json:
        show_stored(end)
    else:
        show_report(found_report, as_json)


@with_options([*BENCH_OPTIONS, *_JOB_OPTIONS])
def bench(
    fleet: Annotated[str | None, typer.Option(metavar="NAME", help="Run on this fleet.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine.")] = False,
    nodes: Annotated[
        int, typer.Option(min=1, max=MOST_NODES, metavar="N", help="How many nodes.")
    ] = 2,
    html: HtmlOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report; the table goes to standard error.")
    ] = False,
    image: Annotated[
        str | None, typer.Option(metavar="URI", help="Test this image instead of the fleet's.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable, such as NCCL's.")
    ] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    **flags: Any,
) -> None:
    """Measure the bandwidth of every collective, as nccl-tests does.

    Example: batchgang bench --fleet gpu --nodes 4 -b 1M -e 1G --html bench.html
    """
    from batchgang.reports.bench import BenchPlace, run_bench
    from batchgang.submit.arguments import parse_env

    if local == (fleet is not None):
        raise ConfigError("bench runs in one place", "Give either --fleet NAME or --local.")
    if local and image:
        raise ConfigError("--image is for a fleet: --local uses this machine's torch")
    place = BenchPlace(nodes, fleet, image, parse_env(env or [], os.environ), cluster, region)
    raise typer.Exit(run_bench(place, flags, html, as_json))


def compare(
    before: Annotated[str, _source("BEFORE")],
    after: Annotated[str, _source("AFTER")],
    html: HtmlOption = None,
    as_json: JsonOption = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Compare the bandwidth in two results."""
    from batchgang.reports.comparison import show_comparison
    from batchgang.reports.files import load_report, write_page

    reports = load_report(before, cluster, region), load_report(after, cluster, region)
    show_comparison(*reports, as_json)
    if html:
        write_page(html, reports[1], earlier=reports[0])
