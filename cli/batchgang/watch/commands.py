"""The commands that watch jobs. Each imports what it needs, so that --help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchgang.cli_options import (
    JOB_HELP,
    ClusterOption,
    JsonOption,
    LastAttempt,
    RegionOption,
    flag,
    was_given,
)
from batchgang_runtime.model.errors import ConfigError

if TYPE_CHECKING:
    from batchgang.aws.cluster import Cluster
    from batchgang.aws.session import Aws

JobArgument = Annotated[
    str | None, typer.Argument(metavar="JOB", help=JOB_HELP, show_default=False)
]


@contextmanager
def _opened(name: str | None, region: str | None) -> Iterator[tuple["Aws", "Cluster"]]:
    from batchgang.aws.cluster import open_cluster
    from batchgang.aws.errors import aws_errors

    with aws_errors():
        yield open_cluster(name, region)


def ls(
    fleet: Annotated[str | None, typer.Option(metavar="NAME", help="Only this fleet's.")] = None,
    mine: Annotated[bool, typer.Option("--mine", help="Only yours.")] = False,
    user: Annotated[str | None, flag("--user", "NAME", "Only this user's.")] = None,
    states: Annotated[
        list[str] | None,
        flag(
            "--status",
            "STATE",
            "Only queued, running, succeeded, failed, cancelled, timed-out or stopped ones. "
            "Repeatable.",
        ),
    ] = None,
    tag: Annotated[
        list[str] | None, flag("--tag", "KEY[=VALUE]", "Only those with this tag. Repeatable.")
    ] = None,
    since: Annotated[
        str | None,
        flag("--since", "TIME", "All that had not ended by then: 2h, 7d or a date."),
    ] = None,
    limit: Annotated[
        int,
        flag(
            "--limit",
            "N",
            "How many ended jobs to list. Default: 20, or all with --since.",
            min=0,
            max=100_000,
        ),
    ] = 20,
    as_json: JsonOption = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    *,
    context: typer.Context,
) -> None:
    """List unfinished jobs and the latest ended ones, with what they cost.

    Example: batchgang ls --since 7d --mine
    """
    from batchgang.watch.explain.states import read_states
    from batchgang.watch.jobs.filters import read_since_ms
    from batchgang.watch.jobs.record import now_ms
    from batchgang.watch.views.listing import Wanted, show_jobs

    since_ms = None if since is None else read_since_ms(since, now_ms())
    most = limit if since is None or was_given(context, "limit") else None
    wanted = Wanted(fleet, mine, user, read_states(states or []), tag or [], since_ms, most)
    with _opened(cluster, region) as (aws, found):
        show_jobs(aws, found, wanted, as_json)


def status(
    job: JobArgument = None,
    as_json: JsonOption = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Say what a job runs, why it waits, or how it ended."""
    from batchgang.watch.jobs.find import find_job
    from batchgang.watch.views.status import show_status

    with _opened(cluster, region) as (aws, found):
        show_status(aws, found, find_job(aws, found, job), as_json)


def logs(
    job: JobArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends; exit with its code.")
    ] = False,
    node: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this node.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, metavar="R", help="Only this rank.")] = None,
    attempt: Annotated[
        int | None, typer.Option(min=1, metavar="A", help="Only this attempt.")
    ] = None,
    tail: Annotated[
        int | None, flag("--tail", "N", "Only the last N lines.", min=0, max=1_000_000)
    ] = None,
    since: Annotated[
        str | None, flag("--since", "TIME", "Only later lines: 10m, 2h, or a date and time.")
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", "-t", help="Put its time before each line.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Print every line; fold none.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object per line.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Print what a job's nodes wrote, merged in time order."""
    from batchgang.watch.follow import follow as follow_job
    from batchgang.watch.jobs.filters import read_since_ms
    from batchgang.watch.jobs.find import find_job
    from batchgang.watch.jobs.record import now_ms
    from batchgang.watch.logs.events import Selection
    from batchgang.watch.logs.printer import Style
    from batchgang.watch.logs.tail import only_the_last
    from batchgang.watch.views.log import show_log

    selection = Selection(
        node, rank, attempt, 0 if since is None else read_since_ms(since, now_ms())
    )
    usual = Style.LIKE_LOCAL if follow and node is None else Style.FOLDED
    style = Style.JSON if as_json else Style.RAW if raw else usual
    with _opened(cluster, region) as (aws, found):
        chosen = find_job(aws, found, job)
        if tail is not None:
            selection = only_the_last(aws, chosen, selection, tail)
        if follow:
            raise typer.Exit(follow_job(aws, found, chosen.id, selection, style, timestamps))
        show_log(aws, chosen, selection, style, timestamps)


def stacks(
    job: JobArgument = None, cluster: ClusterOption = None, region: RegionOption = None
) -> None:
    """Print where each rank of a running job is, with equal stacks grouped."""
    from batchgang.watch.jobs.find import find_job
    from batchgang.watch.jobs.stacks import fetch_stacks
    from batchgang.watch.terminal import Terminal

    with _opened(cluster, region) as (aws, found):
        Terminal().out(fetch_stacks(aws, find_job(aws, found, job)))


def cancel(
    job: JobArgument = None,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[JOB]...", help="More jobs.", show_default=False)
    ] = None,
    tag: Annotated[
        list[str] | None,
        flag("--tag", "KEY[=VALUE]", "All your unfinished jobs with this tag. Repeatable."),
    ] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Stop one job or several, whatever their state."""
    from batchgang.watch.views.cancel import cancel_jobs

    with _opened(cluster, region) as (aws, found):
        cancel_jobs(aws, found, [] if job is None else [job, *(more or [])], tag or [])


def download(
    job: Annotated[
        str | None,
        typer.Argument(metavar="JOB", help=f"{JOB_HELP} Or its s3:// folder.", show_default=False),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option("--to", "-o", metavar="FOLDER", help="Default: batchgang-runs/ID/output."),
    ] = None,
    attempt: LastAttempt = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that differ from the job's.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Only this file, folder or quoted glob. Repeatable."),
    ] = None,
    only_list: Annotated[
        bool, typer.Option("--list", help="List the files with their sizes, and fetch none.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --list: print JSON.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Fetch a job's outputs as one folder, or list them.

    Example: batchgang download --only out/final --only '*.json'
    """
    from batchgang.watch.views.download import download as download_job
    from batchgang.watch.views.download import list_outputs

    if as_json and not only_list:
        raise ConfigError("--json prints the list of files", "Add --list.")
    picks = only or []
    with _opened(cluster, region) as (aws, found):
        if only_list:
            return list_outputs(aws, found, job, attempt=attempt, picks=picks, as_json=as_json)
        code = download_job(
            aws, found, job, folder=to, attempt=attempt, overwrite=overwrite, picks=picks
        )
    raise typer.Exit(code)
