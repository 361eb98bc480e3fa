"""`batchgang shared`. Each command imports what it needs, so that --help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from batchgang.cli_options import ClusterOption, JsonOption, RegionOption

if TYPE_CHECKING:
    from batchgang.shared.job import SharedJob

shared = typer.Typer(
    help="List, fetch, add and remove files on /shared.\n\n"
    "Each command runs a one-node job on the cheapest fleet, and first says what that costs. "
    "Paths on /shared are relative to it, or start with it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Fleet = Annotated[
    str | None, typer.Option(metavar="NAME", help="Run the job here. Default: the cheapest fleet.")
]
Timeout = Annotated[str, typer.Option(metavar="TIME", help="The most that the job may run.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that are there.")]


@contextmanager
def _job(
    cluster: str | None, region: str | None, fleet: str | None, timeout: str
) -> Iterator["SharedJob"]:
    from batchgang.aws.cluster import open_cluster
    from batchgang.aws.errors import aws_errors
    from batchgang.shared.job import SharedJob, read_timeout

    timeout_s = read_timeout(timeout)
    with aws_errors():
        yield SharedJob(*open_cluster(cluster, region), fleet, timeout_s)


@shared.command()
def ls(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder or a file.")] = "/shared",
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="List the folders inside too.")
    ] = False,
    as_json: JsonOption = False,
    fleet: Fleet = None,
    timeout: Timeout = "15m",
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """List a folder, with sizes and times."""
    from batchgang.shared.listing import list_folder

    with _job(cluster, region, fleet, timeout) as job:
        list_folder(job, path, recursive, as_json)


@shared.command()
def get(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file or folder on /shared.")],
    to: Annotated[
        str, typer.Argument(metavar="TO", help="The copy's path. Ending in /, its folder.")
    ] = "./",
    overwrite: Overwrite = False,
    fleet: Fleet = None,
    timeout: Timeout = "2h",
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Copy a file or folder from /shared to this machine."""
    from batchgang.shared.get import get_files

    with _job(cluster, region, fleet, timeout) as job:
        raise typer.Exit(get_files(job, path, to, overwrite))


@shared.command()
def put(
    source: Annotated[str, typer.Argument(metavar="PATH", help="A file or folder here.")],
    to: Annotated[
        str, typer.Argument(metavar="TO", help="The copy's path. Ending in /, its folder.")
    ] = "/shared/",
    overwrite: Overwrite = False,
    fleet: Fleet = None,
    timeout: Timeout = "2h",
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Copy a file or folder from this machine to /shared. No ignore rule applies."""
    from batchgang.shared.put import put_files

    with _job(cluster, region, fleet, timeout) as job:
        put_files(job, source, to, overwrite)


@shared.command()
def rm(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="What to remove.")],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Remove folders, with all in them.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    fleet: Fleet = None,
    timeout: Timeout = "2h",
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Remove files or folders from /shared, for good."""
    from batchgang.shared.remove import remove_files

    with _job(cluster, region, fleet, timeout) as job:
        raise typer.Exit(remove_files(job, paths, recursive, yes))
