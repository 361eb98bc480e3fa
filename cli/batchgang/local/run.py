"""`batchgang local`: the same job as on Batch, with every node on this machine."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from batchgang.local.flags import DEFAULT_NODES, read_rehearsal
from batchgang.local.nodes import LocalNodes
from batchgang.local.plan import (
    MAIN_NODE,
    GpuShares,
    NodePlace,
    divide_gpus,
    local_options,
    node_environments,
    share_gpus,
)
from batchgang.local.rehearse import LocalJob, node_places
from batchgang.local.running import announced
from batchgang.submit.unexpanded import unexpanded_warnings
from batchgang_runtime.arguments import require_command
from batchgang_runtime.launchers.command_words import split_assignments
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.scripts import read_script
from batchgang_runtime.launchers.slurm_allocation import is_for_slurm, request_of
from batchgang_runtime.launchers.topology import Shape
from batchgang_runtime.model.batch import new_job_id
from batchgang_runtime.model.bench_options import bench_wanted
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.live import LIVE_FILE
from batchgang_runtime.model.options import option_flags, report_option, resolve_options
from batchgang_runtime.model.phrases import describe_exit
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.variables import VISIBLE_DEVICES
from batchgang_runtime.model.verdict import Cause, Verdict, bad_node, misconfigured
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.gpus import find_gpus
from batchgang_runtime.system.network.ports import claim_port
from batchgang_runtime.system.program import Program, run_program


def run_local(
    nodes: int | None, flags: Mapping[str, Any], command: Sequence[str], environ: Mapping[str, str]
) -> int:
    """Returns the job's exit code. `flags` holds the job options and what `Rehearsal` reads.

    With no `nodes`, a script's #SBATCH lines decide.
    """
    return run_program(partial(_run, nodes, flags, command, environ), environ)


async def _run(
    nodes: int | None,
    flags: Mapping[str, Any],
    command: Sequence[str],
    environ: Mapping[str, str],
    program: Program,
) -> Report:
    await program.reports.add_file(report_option(flags, environ))
    options = resolve_options(flags, environ)
    assigned, command = split_assignments(command)
    if not bench_wanted({}, command, environ):
        require_command(command, "batchgang local --nodes 2")
    rehearsal = read_rehearsal(flags, environ)
    rehearsal = replace(rehearsal, env={**rehearsal.env, **assigned})
    here = Surroundings({**environ, **rehearsal.env})
    script = read_script(command, here)
    nodes = nodes or request_of(script).nodes or DEFAULT_NODES
    size = GangSize.asked_for(nodes, options)
    for notice in rehearsal.notices:
        program.console.say(notice)
    for warning in unexpanded_warnings(command, rehearsal.env):
        program.console.warn(warning)
    # As on Batch, nothing else that --env sets has a say in finding the GPUs.
    mask = {name: value for name, value in rehearsal.env.items() if name == VISIBLE_DEVICES}
    gpus = await program.signals.unless_stopped(find_gpus(program.children, {**environ, **mask}))
    gpus_each = max(len(gpus.ids) // size.total, 1 if rehearsal.share_gpu else 0)
    options = local_options(command, options, nodes, gpus_each, here)
    if options.starts_launcher or is_for_slurm(script):
        from batchgang_runtime.launchers.preview import preview  # few jobs pay its memory

        # As a launch line, a script that wants more GPUs than there are is left to the nodes.
        for notice in preview(command, Shape(nodes, 0, options.procs), here).of_slurm:
            program.console.say(notice)
    shares = (share_gpus if rehearsal.share_gpu else divide_gpus)(gpus, size.total, options.procs)
    job = LocalJob(new_job_id("local"), size.total, command, options, rehearsal, environ)
    try:
        async with node_places(job, program) as (places, to_run):
            return await _run_nodes(replace(job, command=to_run), places, shares, program)
    except TransferError as error:
        why = error.problem
        verdict = misconfigured(Cause.NOT_PREPARED, why.summary, [], why.advice, why.evidence)
        return Report(verdict, job_id=job.id, attempt=1, nodes=nodes)


async def _run_nodes(
    job: LocalJob, places: Sequence[NodePlace], shares: GpuShares, program: Program
) -> Report:
    size = GangSize.within(job.nodes, job.options)
    program.console.say(f"starting {size.describe()} on this machine; {shares.notice}")
    environments = node_environments(
        job.shell,
        shares,
        places,
        env=job.rehearsal.env,
        job_id=job.id,
        token=secrets.token_hex(16),
        procs=job.options.procs,
        cores=_cores(),
    )

    # The verdict is taken from the report, so that it can be shown after every node's output.
    with claim_port() as port, announced(job.id) as live_file:
        environments[MAIN_NODE][LIVE_FILE] = str(live_file or "")
        options = replace(job.options, port=job.options.port or port, report=None)
        gang = LocalNodes(program, options.grace, size)
        arguments = [*option_flags(options), "--", *job.command]
        await gang.run(arguments, environments, [place.folder for place in places])

    # If we had to stop the main node ourselves, its report says only that.
    if gang.report and (program.signals.received or not gang.gave_up):
        return gang.report
    return Report(_lost_node(gang.exit_codes), job_id=job.id, attempt=1, nodes=size.wanted)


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
