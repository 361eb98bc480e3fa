"""Gets a node's data, and runs its setup."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from batchgang_runtime.agent.setup_command import run_setup
from batchgang_runtime.model.data_sets import WORKING_COPY, DataSet, StageOrder, disk_problem
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.variables import RUNS, SCRATCH_DIR
from batchgang_runtime.protocol.files import Problem, Stage, TransferError
from batchgang_runtime.system.blocking import FILE_SYSTEM_TIMEOUT_S, run_with_timeout
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now
from batchgang_runtime.system.use_locks import UseLock

_POLL_S = 0.05
_RECORDS = Path(RUNS, ".data")


@dataclass
class _UsersFolder:
    """A --data folder that outlives the job. Other nodes and jobs may share it."""

    name: str
    record: Path
    lock: UseLock
    changed_go_to: str = ""  # set once it is filled; before that, no change is this job's


class Staging:
    """Holds the locks on the sets and folders that this node uses. The S3 worker does the work."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._sets: list[UseLock] = []
        self._folders: list[_UsersFolder] = []

    async def run(self, job: NodeJob, order: Stage) -> Problem | None:
        """Returns None once the data is there and the setup has succeeded. It may be cancelled."""
        deadline = now() + job.options.transfer_timeout
        for option in job.options.data:
            try:
                await self._stage(option, job, deadline)
            except (TransferError, OSError) as error:
                problem = disk_problem(error) if isinstance(error, OSError) else error.problem
                return replace(problem, summary=f"--data {option}: {problem.summary}")
        if job.options.setup:
            return await run_setup(job.options.setup, job, order, self._program)
        return None

    async def close(self) -> None:
        """Called once as the node ends, after the uploads, whether or not `run` was."""
        for folder in self._folders:
            try:
                await self._leave(folder)
            except (TransferError, OSError) as error:
                self._program.console.warn(f"the data is still in {folder.name}: {error}")
        for lock in self._sets:
            lock.end_use()

    async def _stage(self, option: str, job: NodeJob, deadline: float) -> None:
        data = DataSet.parse(option)
        cache = await run_with_timeout(partial(_make_cache, job.environ))
        cache /= _digest(f"{data.bucket}/{data.prefix}")
        self._sets.append(cached := UseLock(cache))
        locks, folder = [cached], None
        is_a_copy = await run_with_timeout(partial(_is_in_a_copy, data.folder, job))
        if not (is_a_copy and job.place):
            record = _RECORDS / _digest(data.folder)
            self._folders.append(folder := _UsersFolder(data.folder, record, UseLock(record)))
            locks.insert(0, folder.lock)

        def say(text: str) -> None:
            self._program.console.say(text)
            for lock in locks:
                lock.leave_note(text)

        async with contextlib.AsyncExitStack() as turns:
            shared = [await turns.enter_async_context(self._turn(each, deadline)) for each in locks]
            order = StageOrder(
                option,
                job=f"{job.run_id} {job.hello.attempt}",
                cache=str(cache),
                cache_is_shared=shared[-1],
                is_a_copy=is_a_copy,
                record=str(folder.record) if folder else "",
                folder_is_shared=bool(folder) and shared[0],
                timeout_s=round(max(deadline - now(), _POLL_S), 1),
            )
            worker = replace(self._program.s3, say=say)
            await worker.run(order.timeout_s, "stage", json.dumps(asdict(order)))
            for lock in locks:
                await run_with_timeout(lock.begin_use)
        if folder:
            run = re.sub(r"[^\w-]", "_", job.run_id, flags=re.ASCII)[:128]
            folder.changed_go_to = str(Path(RUNS, run, "changed-data", data.folder))

    async def _leave(self, folder: _UsersFolder) -> None:
        """The last node to leave a folder takes the data out of it."""
        folder.lock.end_use()
        if not folder.changed_go_to and not await run_with_timeout(_RECORDS.is_dir):
            return
        # One that never got the data does not wait for another that is still fetching it.
        patience_s = FILE_SYSTEM_TIMEOUT_S if folder.changed_go_to else 0
        with contextlib.suppress(_NoTurnError):
            async with self._turn(folder.lock, now() + patience_s, quiet=True) as is_shared:
                if is_shared:
                    return
                if await run_with_timeout(folder.record.exists):
                    arguments = folder.name, str(folder.record), folder.changed_go_to
                    await self._program.s3.run(FILE_SYSTEM_TIMEOUT_S, "unstage", *arguments)
                await run_with_timeout(partial(_remove_locks, folder.lock))

    @contextlib.asynccontextmanager
    async def _turn(
        self, lock: UseLock, deadline: float, *, quiet: bool = False
    ) -> AsyncIterator[bool]:
        """Yields whether others are using the thing. Shows the progress of whoever is ahead."""
        shown = ""
        try:
            while not await run_with_timeout(lock.take_turn):
                if now() >= deadline:
                    summary = "another node or job on this host was still fetching it"
                    advice = "If that is only slow, raise --transfer-timeout."
                    raise _NoTurnError(Problem(summary, advice, may_pass=True))
                note = await run_with_timeout(lock.read_note)
                if note and note != shown and not quiet:
                    self._program.console.say(f"elsewhere on this host: {note}")
                shown = note
                await asyncio.sleep(_POLL_S)
            yield await run_with_timeout(lock.others_use_it)
        finally:
            lock.end_turn()


class _NoTurnError(TransferError):
    pass


def _make_cache(environ: Mapping[str, str]) -> Path:
    """Each user has their own, as whoever can write to it decides what jobs read."""
    if scratch := environ.get(SCRATCH_DIR):
        cache = Path(scratch, f"batchgang-data-{os.getuid()}")
    else:
        home = environ.get("HOME") or os.path.expanduser("~")  # noqa: PTH111 - never raises
        cache = Path(environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "batchgang", "data")
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        advice = f"Remove it, or set {SCRATCH_DIR} to a folder of your own."
        raise TransferError(Problem(f"{cache} belongs to another user", advice))
    return cache.absolute()


def _is_in_a_copy(folder: str, job: NodeJob) -> bool:
    """A link in the code may lead to /shared, where files are the user's only ones."""
    here, named = Path.cwd(), job.environ.get(WORKING_COPY)
    is_a_copy = job.place is not None or bool(named and Path(os.path.realpath(named)) == here)
    return is_a_copy and Path(os.path.realpath(Path(folder).parent)).is_relative_to(here)


def _remove_locks(lock: UseLock) -> None:
    lock.remove()
    with contextlib.suppress(OSError):
        _RECORDS.rmdir()
        _RECORDS.parent.rmdir()


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=12).hexdigest()
