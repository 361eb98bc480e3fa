"""The flags of `batchgang submit`."""

import os
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer

from batchgang.cli_options import (
    ClusterOption,
    JobFileOption,
    RegionOption,
    flag,
    given_flags,
    with_job_options,
)
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import report_option


@with_job_options
def submit(
    context: typer.Context,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="What each rank runs.", show_default=False),
    ] = None,
    file: JobFileOption = None,
    like: Annotated[
        str | None, flag("--like", "JOB", "Run that job again, with what is given here changed.")
    ] = None,
    new_code: Annotated[
        bool, flag("--new-code", None, "With --like: send this folder, not that job's code.")
    ] = False,
    without: Annotated[
        list[str] | None,
        flag("--without", "OPTION", "With --like: drop that job's option, such as after or data."),
    ] = None,
    fleet: Annotated[
        str | None, flag("--fleet", "NAME", "Where it runs. Default: the only fleet.")
    ] = None,
    nodes: Annotated[
        int, flag("--nodes", "N", "How many nodes train. Default: #SBATCH's, else 1.")
    ] = 1,
    name: Annotated[
        str | None, flag("--name", "NAME", "The job's name. Default: the script's.")
    ] = None,
    env: Annotated[
        list[str] | None,
        flag("--env", "NAME=VALUE", "A variable for the ranks; NAME alone copies this shell's."),
    ] = None,
    secret: Annotated[
        list[str] | None,
        flag("--secret", "NAME=ID", "A variable that each node reads from Secrets Manager."),
    ] = None,
    requirements: Annotated[
        str | None,
        flag(
            "--requirements",
            "FILE",
            "A requirements file or pyproject.toml that each node installs.",
        ),
    ] = None,
    image: Annotated[
        str | None,
        flag("--image", "URI", "An image that holds batchgang-node. Default: the fleet's."),
    ] = None,
    timeout: Annotated[
        str | None,
        flag(
            "--timeout", "TIME", "End an attempt after 3600, 90m, 12h or 2d. Default: the fleet's."
        ),
    ] = None,
    max_cost: Annotated[
        str | None,
        flag("--max-cost", "USD", "Stop in time to save before all attempts cost this much."),
    ] = None,
    after: Annotated[
        list[str] | None,
        flag("--after", "JOB", "Wait for that job, and run only if it succeeds. Repeatable."),
    ] = None,
    retries: Annotated[
        int, flag("--retries", "N", "Further attempts after a bad node, 0 to 9. Default: 1.")
    ] = 1,
    resume: Annotated[
        str | None, flag("--resume", "JOB", "Use the checkpoint folder of a job that has ended.")
    ] = None,
    from_job: Annotated[
        str | None, flag("--from", "JOB", "Start from a copy of an ended job's checkpoints.")
    ] = None,
    tag: Annotated[list[str] | None, flag("--tag", "KEY=VALUE", "A tag for the job.")] = None,
    no_upload: Annotated[
        bool, flag("--no-upload", None, "Send no folder: the code is in the image or /shared.")
    ] = False,
    detach: Annotated[bool, flag("--detach", None, "Print the job's id and return.")] = False,
    dry_run: Annotated[
        bool, flag("--dry-run", None, "Print what would be sent, as JSON, and send nothing.")
    ] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
    **flags: Any,
) -> None:
    """Run a job on AWS Batch, and follow it to its verdict.

    The working folder goes with it. The exit code is the job's. Ctrl-C leaves the job running.

    Example: batchgang submit --fleet gpu --nodes 2 -- python train.py
    """
    from batchgang.aws.cluster import open_cluster
    from batchgang.notices import Notices
    from batchgang.submit.compose import compose_job
    from batchgang.submit.job_toml import read_job_toml
    from batchgang.submit.run import run_submit, show_plan
    from batchgang.submit.settings import from_flags, merged
    from batchgang.submit.spec import JobSpec

    given = given_flags(context, renamed={"from_job": "from"})
    in_file = read_job_toml(Path(given.pop("file"))) if file is not None else {}
    chosen = {**in_file, **given}
    cluster, region = chosen.get("cluster"), chosen.get("region")
    detach = bool(chosen.get("detach"))
    if (chosen.get("new_code") or chosen.get("without")) and "like" not in chosen:
        raise ConfigError("--new-code and --without are for --like", "Name the job to run again.")
    if detach and chosen.get("report"):
        advice = "Once the job has ended, `batchgang report --json` prints it."
        raise ConfigError("--report is written at the job's end, which --detach skips", advice)

    with ExitStack() as cleanup:

        def make_spec() -> JobSpec:
            settings = merged(in_file, from_flags(given, os.environ))
            opened = cache(partial(open_cluster, cluster, region))
            return compose_job(settings, Path(), opened, Notices(), cleanup)

        if chosen.get("dry_run"):
            show_plan(make_spec(), cluster, region)
            return
        report_file = None if detach else report_option(flags, os.environ) or in_file.get("report")
        code = run_submit(make_spec, cluster, region, detach=detach, report_file=report_file)
    raise typer.Exit(code)
