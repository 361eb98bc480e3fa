"""One node's files: it gets the job ready to run, and sees its outputs to S3."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from batchgang_runtime.agent.folders import JobFolders
from batchgang_runtime.agent.requirements import install_requirements
from batchgang_runtime.launchers.pythons import pythons_for
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import CHECKPOINT_DIR, OUTPUT_DIR, SHARED_DIR
from batchgang_runtime.protocol.files import (
    CHOSEN,
    LOCAL,
    SHARED,
    CheckpointPlace,
    MarkSought,
    Prepared,
    Problem,
    TransferError,
    Uploaded,
)
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system import checkpoint_files
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import in_background


class NodeFiles:
    def __init__(self, job: NodeJob, program: Program, send: Callable[[Message], None]) -> None:
        self.job = job  # whole once `Prepared` has been sent
        self._program = program
        self._send = send
        self._folders = JobFolders(job)
        self._ready = False
        self._working: asyncio.Task[None] | None = None
        self._uploading: asyncio.Task[Problem | None] | None = None

    def prepare(self) -> None:
        self._working = in_background(self._work())

    async def find_mark(self, number: int) -> None:
        folder, problem = self.job.environ[CHECKPOINT_DIR], ""
        try:
            await run_with_timeout(
                checkpoint_files.ANSWER_S, lambda: checkpoint_files.find_mark(folder, number)
            )
        except OSError as error:
            problem = error.strerror or str(error)
        self._send(MarkSought(problem))

    def upload_the_rest(self) -> "asyncio.Task[Problem | None]":
        self._uploading = self._uploading or in_background(self._upload_the_rest())
        return self._uploading

    async def close(self, *, all_ranks_ended: bool) -> None:
        """A node that has lost the main node still saves what it has."""
        if await self.upload_the_rest():
            return
        if self.job.place:
            await self._folders.remove_workspace()
        elif all_ranks_ended:
            for folder in self._folders.tidy():
                if self.job.hello.node == self.job.hello.main_node:
                    self._program.console.say(f"the job wrote to {folder}")

    async def _work(self) -> None:
        try:
            checkpoint_id = await self._fetch() if self.job.place else None
            given = self.job.environ
            create = partial(self._folders.create, given, checkpoint_id)
            self._add_variables(await run_with_timeout(checkpoint_files.ANSWER_S, create))
        except TransferError as error:
            self._send(Prepared(error.problem))
            return
        except ConfigError as error:
            self._send(Prepared(Problem(str(error), error.advice)))
            return
        except OSError as error:
            summary = f"its folders cannot be made: {error.strerror or error}"
            advice = "Check the node's disk, and the shared file system."
            self._send(Prepared(Problem(summary, advice, may_pass=True)))
            return
        self._ready = True
        if self.job.hello.node == self.job.hello.main_node:
            kind = (
                CHOSEN if given.get(CHECKPOINT_DIR) else SHARED if given.get(SHARED_DIR) else LOCAL
            )
            self._send(CheckpointPlace(self.job.environ[CHECKPOINT_DIR], kind, bool(checkpoint_id)))
        self._send(Prepared())
        while self.job.place:
            await asyncio.sleep(self.job.options.upload_interval)
            try:
                await self._mirror()
            except TransferError as error:
                self._program.console.warn(f"the outputs will be uploaded again, as {error}")

    async def _fetch(self) -> str | None:
        """Returns the job's checkpoint id."""
        assert self.job.place
        deadline = time.monotonic() + self.job.options.transfer_timeout
        code = self._folders.create_workspace()
        answer = await self._errand("fetch", self.job.place.url, str(code))
        file = JobFile.from_json(answer["job"])
        self.job = replace(self.job, command=file.command)
        if file.code_key:
            os.chdir(code)
            self._add_variables({"PWD": str(code)})
        self._add_variables(file.env | answer["secrets"])
        if file.requirements:
            self._program.console.say(f"installing {file.requirements}")
            python, overlay = pythons_for(file.command, self.job.environ)[0], code.parent / "env"
            children, environ = self._program.children, self.job.environ
            self._add_variables(
                await install_requirements(
                    children, python, file.requirements, overlay, environ, deadline
                )
            )
        return file.checkpoint_id

    async def _upload_the_rest(self) -> Problem | None:
        if self._working:
            self._working.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._working
        problem = None
        if self.job.place and self._ready:
            try:
                if files := await self._mirror():
                    self._program.console.say(f"{count(files, 'output file')} uploaded")
            except TransferError as error:
                problem = error.problem
                self._program.console.warn(f"the outputs were not all uploaded: {error}")
        if self.job.place:
            self._send(Uploaded(problem))
        return problem

    async def _mirror(self) -> int:
        job = self.job
        assert job.place
        prefix = job.place.node_outputs_prefix(job.hello.attempt, job.hello.node)
        ledger = str(job.scratch / "uploaded.json")
        return int(
            await self._errand("mirror", job.environ[OUTPUT_DIR], job.place.bucket, prefix, ledger)
        )

    async def _errand(self, name: str, *arguments: str) -> Any:
        return await self._program.s3.run(self.job.options.transfer_timeout, name, *arguments)

    def _add_variables(self, variables: dict[str, str]) -> None:
        self.job = replace(self.job, environ={**self.job.environ, **variables})
