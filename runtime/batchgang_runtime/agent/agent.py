"""What every node does, the main one included: follow the coordinator and report to it."""

import asyncio
import signal
from dataclasses import replace
from pathlib import Path

from batchgang_runtime.agent.check_process import CheckProcess
from batchgang_runtime.agent.network_variables import network_variables
from batchgang_runtime.agent.node_files import NodeFiles
from batchgang_runtime.agent.rank import Rank
from batchgang_runtime.agent.rank_group import start_ranks
from batchgang_runtime.agent.rank_monitor import RankMonitor
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.variables import OUTPUT_DIR
from batchgang_runtime.model.verdict import Outcome, Verdict
from batchgang_runtime.protocol.check import CheckOrder, OpenCheck
from batchgang_runtime.protocol.control import Finish, Kill, Signalled, Start, Stop, Stopped
from batchgang_runtime.protocol.files import FindMark, Upload
from batchgang_runtime.protocol.hangs import StacksWanted, Survey, Views, folder_name
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.processes.signals import on_stack_signals
from batchgang_runtime.system.processes.stopping import stop_family
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import in_background

_LEFTOVER_GRACE_S = 2.0


class Agent:
    def __init__(self, job: NodeJob, link: Link, program: Program) -> None:
        self._porter = NodeFiles(job, program, link.send)
        self._hello = job.hello
        self._link = link
        self._program = program
        self._network: dict[str, str] | None = None
        self._check = CheckProcess(program, link.send)
        self._ranks: list[Rank] = []
        self._lookout: RankMonitor | None = None
        self._seeking: asyncio.Task[None] | None = None
        self._out_of_grace = False
        self._stopping: asyncio.Task[None] | None = None

    async def run(self) -> Verdict:
        self._program.signals.listen(self._on_signal)
        on_stack_signals(lambda: self._link.send(StacksWanted()))
        self._porter.prepare()
        heard_verdict = False
        try:
            verdict, heard_verdict = await self._follow_orders(), True
        except LinkLostError as lost:
            verdict = verdicts.main_lost(self._hello.main_node, str(lost))
            if received := self._program.signals.received:
                verdict = verdicts.stopped_by(received[0], f"node {self._hello.node}")
            elif self._ranks:
                self._program.console.say(f"{verdict.summary}; stopping this node's ranks")
            self._program.console.hurry()
        self._link.close()
        await self._stop()
        await self._porter.close(all_ranks_ended=heard_verdict)
        return verdict

    async def _follow_orders(self) -> Verdict:
        while True:
            match await self._link.receive():
                case OpenCheck() | Start() if self._program.signals.received:
                    pass
                case OpenCheck(main_address=address):
                    self._stopping, self._out_of_grace = None, False
                    self._check.open(self._job(address))
                case CheckOrder() as order:
                    self._check.pass_on(order)
                case FindMark(number):
                    self._seeking = in_background(self._porter.find_mark(number))
                case Start() as order:
                    self._start(order)
                case Survey() as order if self._lookout:
                    self._lookout.survey(order)
                case Survey(number):
                    self._link.send(Views(number, (), last=True))
                case Stop(job_failed, grace_s):
                    if job_failed:
                        self._program.console.hurry()
                    self._stop(grace_s).add_done_callback(self._confirm_stop)
                case Kill():
                    self._out_of_grace = True
                case Upload():
                    self._porter.upload_the_rest()
                case Finish(outcome=outcome, exit_code=code, summary=summary):
                    return Verdict(Outcome(outcome), code, summary)

    def _start(self, order: Start) -> None:
        self._stopping, self._out_of_grace = None, False
        job, send = self._job(order.master_address), self._link.send
        own_address = self._link.local_address or order.master_address
        self._ranks = start_ranks(job, order, own_address, self._program, send)
        folder = Path(job.environ[OUTPUT_DIR], folder_name(order.restart_count))
        console = self._program.console
        self._lookout = RankMonitor(self._ranks, job.hello.nodes, order, folder, console, send)

    def _job(self, main_address: str) -> NodeJob:
        """The prepared job, with the network's variables."""
        job = self._porter.job
        if self._network is None:
            own_address = self._link.local_address or main_address
            self._network = network_variables(job, own_address, self._program.console)
        return replace(job, environ={**job.environ, **self._network, **self._check.remedies})

    def _on_signal(self, number: int) -> None:
        # Sent first, so that the main node never takes the exits that follow for a success.
        self._link.send(Signalled(number))
        if self._program.signals.received.count(signal.SIGINT) > 1:
            self._out_of_grace = True
        self._stop()

    def _confirm_stop(self, stopping: "asyncio.Task[None]") -> None:
        if not stopping.cancelled():
            stopping.result()
            self._link.send(Stopped())

    def _stop(self, grace_s: float | None = None) -> "asyncio.Task[None]":
        if self._stopping is None:
            if self._lookout:
                self._lookout.close()
                self._lookout = None
            self._program.children.reap()  # a rank that has already ended was not asked to
            for rank in self._ranks:
                rank.mark_asked_to_stop()
            self._stopping = asyncio.create_task(
                self._end_processes(grace_s or self._hello.grace_s)
            )
        return self._stopping

    async def _end_processes(self, grace_s: float) -> None:
        await self._check.close()
        if not any(rank.running for rank in self._ranks):
            grace_s = min(grace_s, _LEFTOVER_GRACE_S)
        survivors = await stop_family(
            self._program.children, grace_s, cut_short=lambda: self._out_of_grace
        )
        if survivors:
            self._program.console.warn(f"SIGKILL has not ended {numbered('pid', survivors)}")
        for rank in self._ranks:
            rank.close()
