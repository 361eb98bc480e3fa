"""One node's life: identify, join, and then follow or lead the job."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.agent.agent import Agent
from batchgang_runtime.agent.lease import Lease
from batchgang_runtime.agent.machine import Machine
from batchgang_runtime.arguments import parse_arguments, require_command
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.launchers.command_words import split_assignments
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.start import options_for
from batchgang_runtime.model import batch
from batchgang_runtime.model.batch import Identity
from batchgang_runtime.model.bench_options import bench_wanted
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.fleet import read_fleet
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.job_file import JOB_URL, JobPlace
from batchgang_runtime.model.live import LIVE_FILE
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.options import (
    DEFAULT_PORT,
    JobOptions,
    read_value,
    report_option,
    resolve_options,
)
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.tags import child_tag
from batchgang_runtime.protocol.control import PROTOCOL, Hello
from batchgang_runtime.system.gpus import Gpus, find_gpus
from batchgang_runtime.system.network.dialer import UnreachableError, dial
from batchgang_runtime.system.program import Program, run_program

_NO_SPARES_IN_A_BENCH = "Leave out --spares and --min-nodes."

NewMachine = Callable[[NodeJob, Program], Machine]


def run_node(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    has_caller: bool = False,
    on_report: Callable[[Report], None] | None = None,
) -> int:
    """Returns the exit code. A caller gets a report from every node, not only the main one."""
    return run_program(partial(_run, argv, environ, has_caller), environ, on_report)


async def _run(
    argv: Sequence[str], environ: Mapping[str, str], has_caller: bool, program: Program
) -> Report:
    flags, command = parse_arguments(argv)
    if has_caller or batch.may_be_main(environ):  # first, so that bad input gets a report too
        await program.reports.add_file(report_option(flags, environ))
    options = resolve_options(flags, environ)
    assigned, command = split_assignments(command)
    environ = {**environ, **assigned}
    url = environ.get(JOB_URL) if not command else None
    place = read_value(JOB_URL, url, JobPlace.from_url) if url else None
    bench = bench_wanted(flags, command, environ)
    read_fleet(environ)  # to refuse bad variables at once
    if not place and not bench:
        require_command(command, "batchgang-node")
    identity = batch.read_identity(environ)
    if not identity.is_main:
        program.console.tag = child_tag(identity.node)
    elif place:
        where = place.bucket, place.report_key(identity.attempt)
        program.reports.add_object(*where, options.transfer_timeout, program.console.warn)
    size = GangSize.within(identity.nodes, options)
    if bench and size.is_flexible:
        raise ConfigError("the bandwidth test measures every node", _NO_SPARES_IN_A_BENCH)
    if not batch.is_multi_node_job(environ):
        program.console.say("no AWS Batch multi-node variables are set: running as a single node")

    gpus = await program.signals.unless_stopped(find_gpus(program.children, environ))
    options = options_for(command, options, size.wanted, len(gpus.ids), Surroundings(environ))
    hello = hello_of(identity, options, gpus)
    # Nodes that were given no job id must still agree on one.
    run_id = identity.job_id or (batch.new_job_id("run") if identity.nodes == 1 else "none")
    with tempfile.TemporaryDirectory(prefix="batchgang-", ignore_cleanup_errors=True) as scratch:
        live_file = environ.get(LIVE_FILE) or (f"{scratch}/live.json" if place else None)
        job = NodeJob(hello, options, command, environ, run_id, Path(scratch), place, bench)
        job = replace(job, live_file=Path(live_file) if live_file else None)
        return await take_part(job, identity, program, Machine)


async def take_part(
    job: NodeJob, identity: Identity, program: Program, new_machine: NewMachine
) -> Report:
    """Runs this node's agent until the job ends, and on the main node the coordinator too."""
    if not identity.is_main:
        return await _follow(job, identity, program, new_machine)
    from batchgang_runtime.coordinator.coordinator import Coordinator  # children do without it

    coordinator = Coordinator(job, program)
    agent = Agent(job.hello, await coordinator.open(), program, new_machine(job, program))
    report, _ = await asyncio.gather(coordinator.run(), agent.run())
    return report


async def _follow(
    job: NodeJob, identity: Identity, program: Program, new_machine: NewMachine
) -> Report:
    assert identity.main_address
    address, port = identity.main_address, job.options.port or DEFAULT_PORT
    timeout_s = job.options.join_timeout
    try:
        dialling = dial(program.network, address, port, job.hello, timeout_s, program.console.say)
        link, welcome = await program.signals.unless_stopped(dialling)
    except UnreachableError as why:
        return Report(
            verdicts.main_unreachable(identity.main_node, address, port, timeout_s, str(why))
        )
    program.console.say(f"joined the main node (node {identity.main_node}) at {address}:{port}")
    if welcome.attempt != identity.attempt:
        program.console.say(
            f"this is attempt {welcome.attempt}, though {batch.ATTEMPT} was {identity.attempt} here"
        )
        job = job.in_attempt(welcome.attempt)
    machine = new_machine(job, program)
    lease = (
        Lease(link, welcome.node_timeout_s, machine.kill_all_at) if welcome.needs_lease else None
    )
    verdict = await Agent(job.hello, link, program, machine, lease).run()
    return Report(verdict, job_id=job.run_id, attempt=welcome.attempt, nodes=job.size.wanted)


def hello_of(identity: Identity, options: JobOptions, gpus: Gpus) -> Hello:
    return Hello(
        protocol=PROTOCOL,
        job_id=identity.job_id,
        attempt=identity.attempt,
        token=identity.token,
        node=identity.node,
        nodes=identity.nodes,
        main_node=identity.main_node,
        procs=options.procs or len(gpus.ids) or 1,
        per_node=options.per_node,
        gpus=len(gpus.ids),
        gpu_fault=gpus.fault,
        node_timeout_s=options.node_timeout,
        grace_s=options.grace,
        spares=options.spares,
        min_nodes=options.min_nodes or 0,
    )
