"""The flags of `batchgang accept`."""

from pathlib import Path
from typing import Annotated

import typer

from batchgang.cli_options import ClusterOption, RegionOption


def accept(
    fleet: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The fleet to test. Default: the only fleet."),
    ] = None,
    nodes: Annotated[int, typer.Option(metavar="N", help="How many nodes, from 2.")] = 2,
    yes: Annotated[bool, typer.Option("--yes", help="Accept the cost without asking.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The result. Default: acceptance-TYPE-TIME.json."),
    ] = None,
    retire_host: Annotated[
        bool,
        typer.Option(
            "--retire-host", help="Also have one host leave the fleet, as a bad one would."
        ),
    ] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Test a deployed fleet with about ten short jobs.

    They train, fail, are cancelled, lose a node, time out and so on, and each is judged. It shows
    the cost and asks first, and writes a result that holds no account details.
    """
    from batchgang.acceptance.run import run_acceptance

    raise typer.Exit(
        run_acceptance(cluster, region, fleet, nodes, yes=yes, out=out, retire_host=retire_host)
    )
