"""`batchgang local`: the same job as on Batch, with every node on this machine."""

import os
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from batchgang.local.nodes import LocalNodes, node_program
from batchgang.local.plan import MAIN_NODE, local_options, node_environments, share_gpus
from batchgang_runtime.arguments import require_command
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.model.batch import new_job_id
from batchgang_runtime.model.bench_options import bench_wanted
from batchgang_runtime.model.options import option_flags, report_option, resolve_options
from batchgang_runtime.model.phrases import count, describe_exit
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, Verdict, bad_node
from batchgang_runtime.system.gpus import find_gpus
from batchgang_runtime.system.network.ports import claim_port
from batchgang_runtime.system.program import Program, run_program


def run_local(
    nodes: int, flags: Mapping[str, Any], command: Sequence[str], environ: Mapping[str, str]
) -> int:
    """Returns the job's exit code."""
    return run_program(partial(_run, nodes, flags, command, environ), environ)


async def _run(
    nodes: int,
    flags: Mapping[str, Any],
    command: Sequence[str],
    environ: Mapping[str, str],
    program: Program,
) -> Report:
    await program.reports.add_file(report_option(flags, environ))
    options = resolve_options(flags, environ)
    if not bench_wanted({}, command, environ):
        require_command(command, "batchgang local --nodes 2")
    gpus = await program.signals.unless_stopped(find_gpus(program.children, environ))
    options = local_options(command, options, nodes, gpus, Surroundings(environ))
    shares = share_gpus(gpus, nodes, options.procs)
    program.console.say(f"starting {count(nodes, 'node')} on this machine; {shares.notice}")
    job_id = new_job_id("local")
    environments = node_environments(
        environ,
        shares,
        job_id=job_id,
        token=secrets.token_hex(16),
        procs=options.procs,
        cores=_cores(),
    )

    # The verdict is taken from the report, so that it can be shown after every node's output.
    with claim_port() as port, tempfile.TemporaryDirectory(prefix="batchgang-") as scratch:
        report_file = Path(scratch, "report.json")
        options = replace(options, port=options.port or port, report=str(report_file))
        gang = LocalNodes(program, options.grace)
        await gang.run([*node_program(), *option_flags(options), "--", *command], environments)
        report = Report.from_json(report_file.read_text()) if report_file.exists() else None

    # If we had to stop the main node ourselves, its report says only that.
    if report and (program.signals.received or not gang.gave_up):
        return report
    return Report(_lost_node(gang.exit_codes), job_id=job_id, attempt=1, nodes=nodes)


def _lost_node(exit_codes: Mapping[int, int]) -> Verdict:
    """The verdict when the main node gave none."""
    main_was_killed = exit_codes.get(MAIN_NODE, -1) < 0
    node = MAIN_NODE if main_was_killed else next(iter(exit_codes))
    who = f"the main node (node {node})" if node == MAIN_NODE else f"node {node}"
    how = describe_exit(exit_codes[node]) if node in exit_codes else "does not answer"
    cause = Cause.MAIN_NODE_LOST if node == MAIN_NODE else Cause.NODE_LOST
    return bad_node(cause, f"{who} was lost: its batchgang-node {how}", [node], "")


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
