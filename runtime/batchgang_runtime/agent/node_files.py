"""One node's files: it gets the job ready to run, and sees its outputs to S3."""

import asyncio
import os
import time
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
    Prepared,
    Problem,
    TransferError,
)
from batchgang_runtime.system import checkpoint_files
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.program import Program


class NodeFiles:
    def __init__(self, job: NodeJob, program: Program) -> None:
        self.job = job  # whole once `prepare` has succeeded
        self._program = program
        self._folders = JobFolders(job)
        self._ready = False

    async def prepare(self) -> Prepared:
        """Fetches a submitted job, and makes the folders."""
        try:
            checkpoint_id = await self._fetch() if self.job.place else None
            given = self.job.environ
            create = partial(self._folders.create, given, checkpoint_id)
            self._add_variables(await run_with_timeout(create))
        except TransferError as error:
            return Prepared(error.problem)
        except ConfigError as error:
            return Prepared(Problem(str(error), error.advice))
        except OSError as error:
            summary = f"its folders cannot be made: {error.strerror or error}"
            advice = "Check the node's disk, and the shared file system."
            return Prepared(Problem(summary, advice, may_pass=True))
        self._ready = True
        kind = CHOSEN if given.get(CHECKPOINT_DIR) else SHARED if given.get(SHARED_DIR) else LOCAL
        folder = self.job.environ[CHECKPOINT_DIR]
        return Prepared(checkpoints=CheckpointPlace(folder, kind, bool(checkpoint_id)))

    async def find_mark(self, number: int) -> str:
        """Returns why the main node's mark is not in the checkpoint folder, or "" if it is."""
        folder = self.job.environ[CHECKPOINT_DIR]
        try:
            await run_with_timeout(partial(checkpoint_files.find_mark, folder, number))
        except OSError as error:
            return error.strerror or str(error)
        return ""

    async def keep_mirroring(self) -> None:
        """Uploads a submitted job's outputs now and then, until it is cancelled."""
        while self.job.place:
            await asyncio.sleep(self.job.options.upload_interval)
            try:
                await self._mirror()
            except TransferError as error:
                self._program.console.warn(f"the outputs will be uploaded again, as {error}")

    async def upload_the_rest(self) -> Problem | None:
        """Returns None if S3 has all the outputs, or if there is nothing to upload."""
        try:
            if self.job.place and self._ready and (files := await self._mirror()):
                self._program.console.say(f"{count(files, 'output file')} uploaded")
        except TransferError as error:
            self._program.console.warn(f"the outputs were not all uploaded: {error}")
            return error.problem
        return None

    async def tidy(self, *, all_ranks_ended: bool) -> None:
        """Removes a submitted job's workspace, or another job's empty folders."""
        try:
            if self.job.place:
                timeout_s = self.job.options.transfer_timeout
                await run_with_timeout(self._folders.remove_workspace, timeout_s)
            elif all_ranks_ended:
                for folder in await run_with_timeout(self._folders.tidy):
                    if self.job.hello.node == self.job.hello.main_node:
                        self._program.console.say(f"the job wrote to {folder}")
        except OSError as error:
            self._program.console.warn(f"the job's folders were not tidied: {error}")

    async def _fetch(self) -> str | None:
        """Returns the job's checkpoint id."""
        assert self.job.place
        deadline = time.monotonic() + self.job.options.transfer_timeout
        code = await run_with_timeout(self._folders.create_workspace)
        answer = await self._run_s3_worker("fetch", self.job.place.url, str(code))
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

    async def _mirror(self) -> int:
        job = self.job
        assert job.place
        prefix = job.place.node_outputs_prefix(job.hello.attempt, job.hello.node)
        ledger = str(job.scratch / "uploaded.json")
        return int(
            await self._run_s3_worker(
                "mirror", job.environ[OUTPUT_DIR], job.place.bucket, prefix, ledger
            )
        )

    async def _run_s3_worker(self, task: str, *arguments: str) -> Any:
        return await self._program.s3.run(self.job.options.transfer_timeout, task, *arguments)

    def _add_variables(self, variables: dict[str, str]) -> None:
        self.job = replace(self.job, environ={**self.job.environ, **variables})
