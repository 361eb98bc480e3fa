"""Decides which of a submitted job's files are this node's outputs, and has them uploaded."""

import asyncio
import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from batchgang_runtime.agent.checkpoint_folder import is_another_folder
from batchgang_runtime.diagnosis.left_behind import describe_left_behind
from batchgang_runtime.model.kinds_of_files import CACHE_VARIABLES
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.output_plan import (
    DEFAULT_LIMIT_BYTES,
    OutputPlan,
    Source,
    WorkingFolder,
)
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import CHECKPOINT_DIR, OUTPUT_DIR, SHARED_DIR
from batchgang_runtime.protocol.files import LeftBehind, TransferError, Uploaded
from batchgang_runtime.protocol.wire import read_record
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.program import Program

_TIME_TO_ANSWER_S = 10.0  # for the worker, once it has given up


class Outputs:
    """The output folder and what --output names are mirrored while the job runs.

    The checkpoints, and with no --output what the job made in its working folder, go at its end.
    """

    def __init__(
        self, job: NodeJob, working_folder: Path, workspace: Path, program: Program
    ) -> None:
        self._is_a_spare = job.size.is_flexible  # until its ranks start
        self._fetched_at_s = time.time() if job.size.is_flexible else 0.0
        self._job = job
        self._folder = working_folder
        self._workspace = workspace  # a job may empty or fill the temporary folder
        self._program = program
        self._ranks_have_started = False
        self._link_is_replaced = False
        self._warned_of: set[str] = set()

    def note_ranks_start(self, *, are_the_first: bool) -> None:
        """Only the first node of rank 0 sends the outputs that came with the code as they are.

        Another's stale copy could take the name of what a node that was replaced has written.
        """
        self._is_a_spare = False
        if are_the_first:
            self._fetched_at_s = 0.0

    async def take_baseline(self) -> None:
        """From now on, whatever changes in the working folder is the job's own doing."""
        self._ranks_have_started = True
        plan = self._plan(at_the_end=True, with_working_folder=True)
        if plan.working_folder:
            try:
                await self._run("baseline", plan.to_json())
            except TransferError as error:
                self._program.console.warn(f"the whole working folder counts as output: {error}")

    async def keep_mirroring(self) -> None:
        while True:
            await asyncio.sleep(self._job.options.upload_interval)
            await self._look_at_checkpoint_link()
            _, uploaded = await self._mirror(self._plan(at_the_end=False), last_round_s=0)
            if uploaded.problem:
                why = uploaded.problem.summary
                self._program.console.warn(f"the outputs will be uploaded again, as {why}")
            self._warn_in_time([*uploaded.left_behind, *await self._would_stay_behind()])

    async def upload_the_rest(self) -> Uploaded:
        named = self._job.options.output
        await self._look_at_checkpoint_link()
        absent = await self._absent(named)
        # If this node has none of them, they may be misspelled. That must lose no work.
        by_default = len(absent) == len(named)
        plan = self._plan(at_the_end=True, with_working_folder=by_default)
        files, uploaded = await self._mirror(plan, self._job.options.transfer_timeout)
        if uploaded.problem:
            why = uploaded.problem.summary
            self._program.console.warn(f"the outputs were not all uploaded: {why}")
        elif files:
            self._program.console.say(f"{count(files, 'output file')} uploaded")
        return replace(uploaded, absent=absent)

    def _plan(self, *, at_the_end: bool, with_working_folder: bool = False) -> OutputPlan:
        job, options, folder = self._job, self._job.options, self._folder
        named = [Source(os.path.normpath(folder / each), _name_of(each)) for each in options.output]
        if self._is_a_spare:
            named = []
        skipped = [str(self._workspace)]
        if options.checkpoints:
            own = Source(str(folder / options.checkpoints), options.checkpoints)
            skipped.append(own.path)
            if not self._uploads_checkpoints():
                named = [each for each in named if not Path(each.path).is_relative_to(own.path)]
            elif at_the_end and own not in named:
                named.append(own)
        working_folder, limit = None, options.output_limit
        if with_working_folder and self._ranks_have_started and limit != 0:
            caches = (job.environ[name] for name in CACHE_VARIABLES if job.environ.get(name))
            working_folder = WorkingFolder(
                str(folder),
                str(self._workspace / "baseline"),
                limit or DEFAULT_LIMIT_BYTES,
                tuple(os.path.normpath(folder / each) for each in caches),
            )
        sources = (Source(job.environ[OUTPUT_DIR], ""), *named)
        code = str(self._workspace / "code")
        return OutputPlan(sources, working_folder, tuple(skipped), code, self._fetched_at_s)

    def _uploads_checkpoints(self) -> bool:
        """Of a folder that all nodes share, one copy is enough."""
        hello, environ = self._job.hello, self._job.environ
        shared = environ.get(SHARED_DIR)
        is_shared = bool(shared and Path(environ[CHECKPOINT_DIR]).is_relative_to(shared))
        if is_shared and not self._link_is_replaced:
            return hello.node == hello.main_node
        return not self._is_a_spare

    async def _look_at_checkpoint_link(self) -> None:
        """`rm -rf DIR; mkdir DIR` leaves a plain folder, of which this node has the only copy."""
        name = self._job.options.checkpoints
        if not name or self._link_is_replaced:
            return
        own, folder = self._folder / name, self._job.environ[CHECKPOINT_DIR]
        with contextlib.suppress(OSError):
            if await run_with_timeout(partial(is_another_folder, own, Path(folder))):
                self._link_is_replaced = True
                self._program.console.warn(
                    f"the job replaced {name}, so what it saves there no longer reaches {folder}. "
                    "It comes back with the outputs, but no retry or --resume will find it. "
                    f"Delete what is in {name}, and not the folder itself"
                )

    async def _absent(self, paths: Sequence[str]) -> tuple[str, ...]:
        with contextlib.suppress(OSError):
            return await run_with_timeout(
                lambda: tuple(each for each in paths if not (self._folder / each).exists())
            )
        return ()

    async def _would_stay_behind(self) -> list[LeftBehind]:
        plan = self._plan(at_the_end=False, with_working_folder=not self._job.options.output)
        if plan.working_folder:
            with contextlib.suppress(TransferError):
                found = await self._run("left-behind", plan.to_json())
                return [read_record(LeftBehind, each) for each in found]
        return []

    def _warn_in_time(self, left_behind: Sequence[LeftBehind]) -> None:
        for each in left_behind:
            if each.reason not in self._warned_of:
                self._warned_of.add(each.reason)
                self._program.console.warn(f"as things stand, {describe_left_behind([each])}")

    async def _mirror(self, plan: OutputPlan, last_round_s: float) -> tuple[int, Uploaded]:
        """Also returns the number of files in S3."""
        place, hello = self._job.place, self._job.hello
        assert place
        prefix = place.node_outputs_prefix(hello.attempt, hello.node)
        where = place.bucket, prefix, str(self._workspace / "uploaded.json")
        try:
            answer = await self._run("mirror", plan.to_json(), *where, str(last_round_s))
        except TransferError as error:
            return 0, Uploaded(error.problem)
        return answer["files"], read_record(Uploaded, answer)

    async def _run(self, task: str, *arguments: str) -> Any:
        timeout_s = self._job.options.transfer_timeout + _TIME_TO_ANSWER_S
        return await self._program.s3.run(timeout_s, task, *arguments)


def _name_of(output: str) -> str:
    """A path outside the working folder comes back under its last name."""
    is_outside = output.startswith("/") or output.split("/")[0] == ".."
    name = Path(output).name if is_outside else output
    return "" if name in (".", "..") else name
