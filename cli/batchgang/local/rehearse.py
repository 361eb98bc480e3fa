"""Gets the nodes' folders and packages ready before they start, and tidies up after them."""

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from batchgang.local.flags import Rehearsal
from batchgang.local.plan import MAIN_NODE, NodePlace
from batchgang.local.run_folder import earlier_checkpoints, sole_use_of
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.uv_run import plan_packages
from batchgang_runtime.model.data_sets import DataSet
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.variables import CHECKPOINT_DIR, RUNS
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.processes.signals import StoppedEarlyError
from batchgang_runtime.system.processes.stopping import StopLimits, stop_family
from batchgang_runtime.system.program import Program


@dataclass(frozen=True)
class LocalJob:
    id: str
    nodes: int  # with the spares
    command: Sequence[str]
    options: JobOptions
    rehearsal: Rehearsal
    shell: Mapping[str, str]  # the variables that `local` was started with


@contextlib.asynccontextmanager
async def node_places(
    job: LocalJob, program: Program
) -> AsyncIterator[tuple[list[NodePlace], Sequence[str]]]:
    """Also yields the command to run. Raises ConfigError, or TransferError if an install fails."""
    rehearsal, environ = job.rehearsal, {**job.shell, **job.rehearsal.env}
    file = rehearsal.requirements
    if file is not None and not os.path.isfile(file):  # noqa: PTH113 (Path's raises if too long)
        raise ConfigError(f"--requirements is {file[:200]!r}, which is not a file")
    earlier = earlier_checkpoints(rehearsal, job.options.checkpoints, environ, Path())

    async with contextlib.AsyncExitStack() as stack:
        places = [NodePlace()] * job.nodes
        if rehearsal.isolate:
            places, file = await stack.enter_async_context(_isolated(job, earlier, program))
        elif earlier:
            stack.enter_context(sole_use_of(earlier))
            places = [NodePlace(None, {CHECKPOINT_DIR: str(earlier)})] * job.nodes
        folder = places[MAIN_NODE].folder or Path()
        packages, command = plan_packages(job.command, file, Surroundings(environ, folder))
        if packages:
            from batchgang.local.packages import install

            scratch = tempfile.TemporaryDirectory(prefix="batchgang-", ignore_cleanup_errors=True)
            installing = install(
                program,
                packages,
                command=command,
                environ=environ | dict(places[MAIN_NODE].variables),
                folder=folder,
                overlay=Path(stack.enter_context(scratch), "env"),
                timeout_s=job.options.transfer_timeout,
            )
            found = await program.signals.unless_stopped(installing)
            places = [replace(each, variables={**each.variables, **found}) for each in places]
        yield places, command


@contextlib.asynccontextmanager
async def _isolated(
    job: LocalJob, earlier: Path | None, program: Program
) -> AsyncIterator[tuple[list[NodePlace], str | None]]:
    """Also yields the path that --requirements has in a copy."""
    from batchgang.local import isolation
    from batchgang.submit.data import make_room
    from batchgang.submit.describe import command_warnings
    from batchgang.submit.folder import list_folder, requirements_in_upload
    from batchgang.submit.spec import JobSpec

    rehearsal, console, timeout_s = job.rehearsal, program.console, job.options.transfer_timeout
    warnings: list[str] = []  # the console is not for other threads

    def go_on() -> None:
        if program.signals.received:
            raise StoppedEarlyError(program.signals.received[0])

    try:
        listing = await program.signals.unless_stopped(
            run_with_timeout(partial(list_folder, Path()), timeout_s)
        )
        data = list(map(DataSet.parse, job.options.data))
        listing = make_room(listing, data)
        file = requirements_in_upload(rehearsal.requirements, listing)
        for notice in listing.notices:
            console.say(notice)
        made = [*(each.folder for each in data), *filter(None, [job.options.checkpoints])]
        warnings += command_warnings(JobSpec(job.command), listing, made)
        copies = isolation.IsolatedNodes(listing, job.id, job.nodes)
        console.say(f"each node works in its own copy of the upload, under {RUNS}/{job.id}")
        resumed, copied = (None, earlier) if rehearsal.resume is None else (earlier, None)
        wishes = isolation.CheckpointWishes(job.options.checkpoints, resumed, copied)
        tidy_others = partial(isolation.tidy_killed_jobs, listing.root)
        for line in await run_with_timeout(tidy_others, timeout_s):
            console.say(line)
        create = partial(copies.create, job.shell, rehearsal.env, wishes, warnings.append, go_on)
        places = await run_with_timeout(create, timeout_s)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise ConfigError(
            f"--isolate cannot make the nodes' folders: {where}{error.strerror or error}",
            f"It needs to write a copy of the upload for each node to {RUNS}/.",
        ) from None
    for warning in warnings:
        console.warn(warning)

    try:
        yield places, file
    finally:
        # Nothing may write while the copies are compared.
        await stop_family(program.children, StopLimits(0))
        try:
            for path in await run_with_timeout(partial(copies.absent, job.options.output)):
                console.warn(f"no node has {path}, which --output names")
            for line in await run_with_timeout(copies.finish, timeout_s):
                console.say(line)
        except (OSError, ValueError) as error:
            console.warn(f"the nodes' files are in {copies.folder}, which was not tidied: {error}")
