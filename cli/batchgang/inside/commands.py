"""The commands that look into a running job. Each imports what it needs, so --help is quick."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from batchgang.cli_options import ClusterOption, RegionOption
from batchgang_runtime.model.errors import ConfigError

_COMMAND = "batchgang.command"

RunningJob = Annotated[
    str | None,
    typer.Argument(
        metavar="[JOB]",
        help="An id, the start of one, or a name. Default: a job that `local` is running, "
        "else your latest.",
        show_default=False,
    ),
]
NodeOption = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Default: the main node.", show_default=False)
]


def top(
    job: RunningJob = None,
    node: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show this node's ranks and GPUs.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Print it once, as into a pipe.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one snapshot as JSON.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Show each node of a running job at work, the worst first."""
    from batchgang.inside.top import run_top

    run_top(job, cluster, region, node=node, once=once, as_json=as_json)


def shell(
    job: RunningJob = None,
    node: NodeOption = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Open a shell on a node, in the job's folder and with its variables."""
    from batchgang.inside.enter import run_shell

    raise typer.Exit(run_shell(job, cluster, region, node))


class EndsWithACommand(TyperCommand):
    """The job may be left out, so only `--` tells it from the command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[at + 1 :]
        if not ctx.meta[_COMMAND] and {"-h", "--help"}.isdisjoint(args):
            raise ConfigError("no command to run", "Put one after --: batchgang exec -- nvidia-smi")
        return super().parse_args(ctx, args[:at])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND"]


def exec_(
    context: typer.Context,
    job: RunningJob = None,
    node: NodeOption = None,
    everywhere: Annotated[bool, typer.Option("--all", help="On every node that runs.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Run a command on a node, or on all, and exit with its code.

    Example: batchgang exec --all -- nvidia-smi
    """
    from batchgang.inside.enter import run_exec

    if everywhere and node is not None:
        raise ConfigError("--node and --all both choose the nodes", "Give one of them.")
    raise typer.Exit(run_exec(job, cluster, region, node, everywhere, context.meta[_COMMAND]))


def forward(
    words: Annotated[list[str], typer.Argument(metavar="[JOB] PORT", show_default=False)],
    node: NodeOption = None,
    local_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="P", help="Default: the same as PORT.")
    ] = None,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Bring a node's port to this machine, until Ctrl-C.

    Example: batchgang forward 6006
    """
    from batchgang.inside.enter import run_forward
    from batchgang_runtime.model.options import read_value, whole_number

    *job, last = words
    example = "For example: batchgang forward JOB 6006"
    if len(job) > 1:
        raise ConfigError("forward takes one job and one port", example)
    port = read_value("PORT", last, whole_number(1, 65535), example)
    raise typer.Exit(run_forward(next(iter(job), None), cluster, region, node, port, local_port))
