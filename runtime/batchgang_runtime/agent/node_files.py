"""One node's files, from getting the job ready to tidying up after it."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.agent import checkpoint_folder
from batchgang_runtime.agent.check_logs import CheckLogs
from batchgang_runtime.agent.folders import JobFolders
from batchgang_runtime.agent.outputs import Outputs
from batchgang_runtime.agent.staging import Staging
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.pythons import pythons_for
from batchgang_runtime.launchers.uv_run import plan_packages
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.variables import (
    CHECKPOINT_DIR,
    OUTPUT_DIR,
    SCRATCH_DIR,
    SCRATCH_PATH,
    SHARED_DIR,
    SHARED_PATH,
)
from batchgang_runtime.protocol.control import Start
from batchgang_runtime.protocol.files import (
    CHOSEN,
    COMPARE_S,
    LOCAL,
    SHARED,
    CheckpointPlace,
    FilesSeen,
    Prepared,
    Problem,
    Stage,
    TransferError,
    Uploaded,
)
from batchgang_runtime.system import checkpoint_files
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.file_survey import look_at_files
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now

_COPY_LOGS_S = 5.0  # the job's own outputs wait for it


class NodeFiles:
    """Owns the folders, the data and the outputs of one node, in the agent's process."""

    def __init__(self, job: NodeJob, program: Program) -> None:
        self.job = job  # whole once `prepare` has succeeded
        self.check_logs = CheckLogs(job.scratch, job.hello.node)
        self._program = program
        self._is_main = job.hello.node == job.hello.main_node
        self._folders = JobFolders(job)
        self._staging = Staging(program)
        self._workspace: Path | None = None  # of a submitted job, as are its outputs
        self._outputs: Outputs | None = None
        self._working_folder = Path()
        self._staged_at = math.inf  # by the file system's clock

    async def prepare(self) -> Prepared:
        """Fetches a submitted job, and makes the folders."""
        deadline = now() + self.job.options.transfer_timeout
        try:
            file = await self._fetch(deadline) if self.job.place else JobFile([])
            self._working_folder = Path.cwd()
            checkpoints = await self._make_folders(file, deadline)
        except TransferError as error:
            return Prepared(error.problem)
        except ConfigError as error:
            return Prepared(Problem(str(error), error.advice))
        except OSError as error:
            summary = f"its folders cannot be made: {error.strerror or error}"
            advice = "Check the node's disk, and the shared file system."
            return Prepared(Problem(summary, advice, may_pass=True))
        if self._workspace:
            self._outputs = Outputs(self.job, self._working_folder, self._workspace, self._program)
        return Prepared(None, checkpoints, str(self._working_folder))

    async def find_mark(self, number: int) -> str:
        """Returns why the main node's mark is not in the checkpoint folder, or "" if it is."""
        folder = self.job.environ[CHECKPOINT_DIR]
        try:
            await run_with_timeout(partial(checkpoint_files.find_mark, folder, number))
        except OSError as error:
            return error.strerror or str(error)
        return ""

    async def stage(self, order: Stage) -> Problem | None:
        """Gets the data and runs the setup. Returns None if the ranks can start."""
        problem = await self._staging.run(self.job, order)
        if self._outputs and not problem:
            await self._outputs.take_baseline()
        self._staged_at = time.time()
        return problem

    def note_ranks_start(self, order: Start) -> None:
        if self._outputs:
            has_rank_0 = order.nodes[0] == self.job.hello.node
            self._outputs.note_ranks_start(are_the_first=has_rank_0 and not order.restart_count)

    async def compare(self, paths: Sequence[str]) -> FilesSeen:
        look = partial(look_at_files, self._working_folder, paths, self._staged_at)
        try:
            return await run_with_timeout(look, COMPARE_S)
        except OSError:
            return FilesSeen(is_known=False)

    async def keep_mirroring(self) -> None:
        """Uploads a submitted job's outputs now and then, until it is cancelled."""
        if self._outputs:
            await self._outputs.keep_mirroring()

    async def upload_the_rest(self) -> Uploaded:
        if self.check_logs.are_wanted:
            copy = partial(self.check_logs.copy_to, Path(self.job.environ[OUTPUT_DIR]))
            try:
                await run_with_timeout(copy, _COPY_LOGS_S)
            except OSError as error:
                self._program.console.warn(f"the check's logs were not kept: {error}")
        return await self._outputs.upload_the_rest() if self._outputs else Uploaded()

    async def tidy(self, *, all_saved: bool, all_ranks_ended: bool) -> None:
        """Removes a submitted job's workspace, or another job's empty folders."""
        await self._staging.close()
        try:
            if self.job.place and all_saved:
                timeout_s = self.job.options.transfer_timeout
                await run_with_timeout(self._folders.remove_workspace, timeout_s)
            elif all_ranks_ended:
                for folder in await run_with_timeout(self._folders.tidy):
                    if self._is_main:
                        self._program.console.say(f"the job wrote to {folder}")
        except OSError as error:
            self._program.console.warn(f"the job's folders were not tidied: {error}")

    async def _fetch(self, deadline: float) -> JobFile:
        assert self.job.place
        code = await run_with_timeout(self._folders.create_workspace)
        self._workspace = code.parent
        timeout_s = self.job.options.transfer_timeout
        answer = await self._program.s3.run(timeout_s, "fetch", self.job.place.url, str(code))
        file = JobFile.from_json(answer["job"])
        self.job = replace(self.job, command=file.command)
        if file.code_key:
            os.chdir(code)
            self._add_variables({"PWD": str(code)})
            await run_with_timeout(partial(self._make_links, code, file.links))
        self._add_variables(file.env | answer["secrets"])
        self._program.reports.keep_out(answer["secrets"])
        self._program.console.without_secrets = self._program.reports.without_secrets
        self.job = replace(self.job, workspace=self._workspace)
        await self._install_packages(file.requirements, code.parent / "env", deadline)
        return file

    async def _install_packages(self, file: str | None, overlay: Path, deadline: float) -> None:
        environ, say = self.job.environ, self._program.console.say
        packages, command = plan_packages(self.job.command, file, Surroundings(environ))
        self.job = replace(self.job, command=command)
        if packages:
            # Imported only here, so that other jobs' nodes use less memory.
            from batchgang_runtime.agent.packages.install import install_packages

            say(f"installing {packages}")
            where = pythons_for(command, environ)[0], packages, overlay, environ
            self._add_variables(
                await install_packages(self._program.children, *where, deadline, say)
            )

    def _make_links(self, code: Path, links: Mapping[str, str]) -> None:
        """Makes the upload's links into /shared and /scratch, which an archive may not hold."""
        mounts = {SHARED_PATH: SHARED_DIR, SCRATCH_PATH: SCRATCH_DIR}
        for name, target in links.items():
            path = code / name
            if not path.parent.resolve().is_relative_to(code) or os.path.lexists(path):
                raise ConfigError(f"the link {name!r} has no place in the code", "Submit again.")
            for mount, variable in mounts.items():
                if Path(target).is_relative_to(mount) and (here := self.job.environ.get(variable)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.symlink_to(here / Path(target).relative_to(mount))

    async def _make_folders(self, file: JobFile, deadline: float) -> CheckpointPlace:
        given, name = dict(self.job.environ), self.job.options.checkpoints
        kind = CHOSEN if given.get(CHECKPOINT_DIR) else SHARED if given.get(SHARED_DIR) else LOCAL
        own = self._working_folder / name if name else None
        if own:
            await run_with_timeout(partial(checkpoint_folder.refuse_unless_a_folder, own))
            if kind != CHOSEN and not (kind == SHARED and await self._is_in_a_copy(own)):
                given[CHECKPOINT_DIR] = str(own)
                kind = kind if self.job.place else CHOSEN
        create = partial(self._folders.create, given, file.checkpoint_id)
        self._add_variables(await run_with_timeout(create))
        folder = Path(self.job.environ[CHECKPOINT_DIR])
        if self._is_main and self.job.place:
            await self._fill(folder, own, file.copy_checkpoints, deadline)
        if own:
            is_a_copy = await self._is_in_a_copy(own)
            link = partial(checkpoint_folder.link_to_checkpoints, own, folder, is_a_copy=is_a_copy)
            await run_with_timeout(link)
        return CheckpointPlace(str(folder), kind, bool(file.checkpoint_id or file.copy_checkpoints))

    async def _is_in_a_copy(self, own: Path) -> bool:
        """Whether this is the node's own copy of a folder, and not the user's only one."""
        if not self._workspace:
            return False
        lasting = filter(None, map(self.job.environ.get, (SHARED_DIR, SCRATCH_DIR)))
        ask = partial(checkpoint_folder.is_ours_to_replace, own, self._workspace, lasting)
        return await run_with_timeout(ask)

    async def _fill(
        self, folder: Path, own: Path | None, copy_of: str | None, deadline: float
    ) -> None:
        shared, earlier, mark = self.job.environ.get(SHARED_DIR), None, None
        if shared:
            usual = self._folders.shared_checkpoints(shared)
            mark = usual.with_name(f".{usual.name}.filled")
        if copy_of:
            by_id = shared and not copy_of.startswith("/")
            earlier = (
                self._folders.shared_checkpoints(shared or "", copy_of) if by_id else Path(copy_of)
            )
            self._program.console.say(f"the checkpoints start as a copy of {earlier}")
        fill = partial(checkpoint_folder.fill_once, folder, mark, earlier, own)
        await run_with_timeout(partial(fill, self._program.console.warn), deadline - now())

    def _add_variables(self, variables: dict[str, str]) -> None:
        self.job = replace(self.job, environ={**self.job.environ, **variables})
