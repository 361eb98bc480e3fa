"""The `batchgang` command. Each command imports what it needs, so that --help is quick."""

import contextlib
import errno
import os
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from batchgang.acceptance.command import accept
from batchgang.cli_options import (
    ClusterOption,
    JobFileOption,
    JsonOption,
    RegionOption,
    given_flags,
    was_given,
    with_job_options,
)
from batchgang.help_groups import GroupedCommands
from batchgang.inside.commands import EndsWithACommand, exec_, forward, shell, top
from batchgang.local.flags import DEFAULT_NODES, with_local_flags
from batchgang.reports.commands import bench, compare, report
from batchgang.shared.commands import shared
from batchgang.submit.arguments import JOB_OUTPUTS
from batchgang.submit.command import submit
from batchgang.watch.commands import cancel, download, logs, ls, stacks, status
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import MOST_NODES

app = typer.Typer(
    help="Multi-node PyTorch training for AWS Batch.",
    cls=GroupedCommands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing Rich would double the time of --help
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_ENDS_WITH_A_COMMAND = {"allow_interspersed_args": False}

Nodes = Annotated[
    int, typer.Option(min=1, max=MOST_NODES, metavar="N", help="How many nodes train.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"batchgang {version('batchgang')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command(context_settings=_ENDS_WITH_A_COMMAND)
@with_job_options
@with_local_flags
def local(
    context: typer.Context,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="What each rank runs.", show_default=False),
    ] = None,
    nodes: Nodes = DEFAULT_NODES,
    file: JobFileOption = None,
    **flags: Any,
) -> None:
    """Run a job on this machine, as Batch would on several.

    A `submit` line works unchanged. Add --isolate to find what would go wrong only on Batch.

    Example: batchgang local --nodes 2 -- python train.py
    """
    from batchgang.local.run import run_local

    given = nodes if was_given(context, "nodes") else None
    if file is not None or any(JOB_OUTPUTS in each for each in flags["data"] or []):
        from batchgang.local.from_submit import with_file_and_outputs

        flags = with_file_and_outputs(given_flags(context, {"copy_from": "from"}), os.environ)
        given, command = flags.get("nodes"), flags.get("command")
    raise typer.Exit(run_local(given, flags, command or [], os.environ))


@app.command()
@with_job_options
def demo(
    nodes: Nodes = 2,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Training steps.")] = 300,
    **flags: Any,
) -> None:
    """Train a small language model across nodes on this machine."""
    from batchgang.demo.launch import run_demo

    raise typer.Exit(run_demo(nodes, steps, flags, os.environ))


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write; it is made if need be.")] = Path(),
) -> None:
    """Write a cluster's config, its CDK app and a starter script."""
    from batchgang.init.scaffold import NEXT_STEPS, scaffold

    typer.echo("\n".join([*scaffold(folder), "", NEXT_STEPS]))


@app.command()
def instances(
    prefix: Annotated[str, typer.Argument(help="Only the types that start with this.")] = "",
    as_json: JsonOption = False,
) -> None:
    """List the instance types that a fleet can have."""
    from batchgang.instances import show_instances

    show_instances(prefix, as_json)


@app.command()
def doctor(
    fleet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this fleet.", show_default=False)
    ] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the account and the cluster before money is spent.

    It changes nothing, works before the deploy too, and exits with 1 if it finds a problem.
    """
    from batchgang.doctor.run import run_doctor

    raise typer.Exit(run_doctor(cluster, region, fleet, as_json))


app.command(context_settings=_ENDS_WITH_A_COMMAND)(submit)
for _watching in (ls, status, logs, top, stacks, shell):
    app.command()(_watching)
app.command("exec", cls=EndsWithACommand)(exec_)
for _command in (forward, cancel, report, download, bench, compare, accept):
    app.command()(_command)
app.add_typer(shared, name="shared")


def main() -> None:
    try:
        try:
            app(prog_name="batchgang")
        finally:
            if sys.stdout:
                sys.stdout.flush()  # at exit, a full disk would get Python's own complaint
    except ConfigError as error:
        from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED

        _fail(error.full_text, EXIT_MISCONFIGURED)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        what = error.filename or "the output"
        _fail(f"cannot write {what}: {error.strerror}\nFree some space, or write elsewhere.", 1)


def _fail(text: str, code: int) -> NoReturn:
    from batchgang.watch.terminal import harmless

    with contextlib.suppress(OSError):  # standard error may be on that disk too
        typer.echo(harmless(text), err=True)
    sys.exit(code)
