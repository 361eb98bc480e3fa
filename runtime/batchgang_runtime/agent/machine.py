"""What an agent's orders act on: this node's files and processes. Tests put a fake in its place."""

from collections.abc import Mapping
from dataclasses import replace

from batchgang_runtime.agent.check_process import CheckProcess
from batchgang_runtime.agent.entry import EntryOffer
from batchgang_runtime.agent.network_variables import network_variables
from batchgang_runtime.agent.node_files import NodeFiles
from batchgang_runtime.agent.rank_group import RankGroup
from batchgang_runtime.agent.retirement import ask_host_to_leave
from batchgang_runtime.model.fleet import RETIRE_DIR
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.protocol.check import P2P_LIMITS
from batchgang_runtime.protocol.control import Start
from batchgang_runtime.protocol.files import Problem, Stage
from batchgang_runtime.protocol.spares import Retire
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.processes.stopping import LEFTOVER_GRACE_S, StopLimits, stop_family
from batchgang_runtime.system.program import Program


class Machine:
    """Owns what outlasts a generation: the files, the check's process and the shell's socket."""

    def __init__(self, job: NodeJob, program: Program) -> None:
        self.files = NodeFiles(job, program)
        self._retire_folder = job.environ.get(RETIRE_DIR, "")  # a job's --env cannot change it
        self._program = program
        self._network_variables: dict[str, str] | None = None
        self._check: CheckProcess | None = None
        self._rank_variables: Mapping[str, str] = {}
        self._entry = EntryOffer(
            job.run_id, job.hello.node, lambda: self._rank_variables or self.files.job.environ
        )

    def open_check(self, own_address: str, send: Send, *, stays_warm: bool) -> CheckProcess:
        if not (self._check and self._check.is_usable):
            self._start_check_process(own_address)
        assert self._check
        self._check.begin(send, stays_warm=stays_warm)
        return self._check

    async def stage(self, order: Stage) -> Problem | None:
        problem = await self.files.stage(order)
        # The setup may have changed torch, and the next check should use what the ranks do.
        if self.files.job.options.setup and not problem and self._check and self._check.is_usable:
            self._start_check_process("")
        return problem

    def close(self) -> None:
        self._entry.close()
        if self._check:
            self._check.close()

    def kill_all_at(self, deadline: float) -> None:
        self._program.children.kill_all_at(deadline)

    async def retire_host(self, order: Retire) -> str:
        return await ask_host_to_leave(self._retire_folder, order)

    async def stop_setup(self, limits: StopLimits) -> list[int]:
        """Ends what a cancelled setup has started. Returns the pids that SIGKILL has not ended."""
        limits.cut(LEFTOVER_GRACE_S)
        return await stop_family(self._program.children, limits)

    def start_ranks(self, order: Start, generation: int, own_address: str, send: Send) -> RankGroup:
        job = self._job(own_address)
        job = replace(job, environ={**job.environ, **P2P_LIMITS.get(order.p2p_limit or "", {})})
        ranks = RankGroup(job, order, generation, own_address, self._program, send)
        self._rank_variables = ranks.variables
        return ranks

    def _start_check_process(self, own_address: str) -> None:
        if self._check:
            self._check.close()
        self._check = CheckProcess(self._job(own_address), self.files.check_logs, self._program)

    def _job(self, own_address: str) -> NodeJob:
        """The prepared job, with the network's variables."""
        job = self.files.job
        if self._network_variables is None:
            self._network_variables = network_variables(job, own_address, self._program.console)
        return replace(job, environ={**job.environ, **self._network_variables})
