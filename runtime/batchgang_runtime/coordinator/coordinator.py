"""What only the main node does: lead the nodes through the job, and give the verdict.

Batch reads the main node's exit code alone and kills the rest when it exits. So it waits for
every rank everywhere, and for every node to have stopped and uploaded.
"""

import asyncio
import signal
from collections.abc import Mapping

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.check.run import CheckResult
from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.generation import Generation
from batchgang_runtime.coordinator.join import gather_nodes
from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.coordinator.stack_requests import StackRequests
from batchgang_runtime.coordinator.states import OUTLIVES_A_GENERATION, State, new_state_machine
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.diagnosis.conclusion import judge_job, stacks_for_report
from batchgang_runtime.diagnosis.events import Event, NodeSignalled
from batchgang_runtime.diagnosis.restarts import is_futile
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.options import DEFAULT_PORT
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol.control import Finish, Hello, Kill, Signalled
from batchgang_runtime.protocol.files import MarkSought, Prepared, Problem, Staged, Uploaded
from batchgang_runtime.protocol.hangs import StacksWanted
from batchgang_runtime.protocol.wire import Envelope, Message
from batchgang_runtime.system.network.link import Link
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now, running

_REPORT_HEAD_START_S = 10.0  # one that is stuck must not use up the time until Batch's SIGKILL


class Coordinator:
    """Runs on the main node, beside that node's own agent.

    It owns what lasts for the whole job: the state, the roster and the transfers. What lasts for
    one start of the ranks is the current `Generation`'s.
    """

    def __init__(self, job: NodeJob, program: Program) -> None:
        self._job = job
        self._program = program
        self._states = new_state_machine()
        self._roster = Roster(
            job.hello,
            program.network,
            program.console,
            self._on_join,
            self._on_message,
            self._record,
        )
        self._generation = Generation(0, job, self._roster, program)
        self._transfers = Transfers()
        self._checkpoints = Checkpoints(job.environ)
        self._stack_requests = StackRequests(program.console, lambda: self._generation.stacks())
        self._check: CheckResult | None = None  # of the latest that was not cut short
        self._startup_s: dict[str, float] = {}
        self._phase_began = now()
        self._restart_was_futile = False
        self._interrupts = 0
        self._warned_of: set[str] = set()

    @property
    def _gang(self) -> Gang:
        return self._generation.gang

    async def open(self) -> Link:
        """Starts listening. Returns the link by which this node's own agent takes part."""
        return await self._roster.open(self._job.options.port or DEFAULT_PORT)

    async def run(self) -> Report:
        with running(self._stack_requests.serve(self._program.s3, self._job.place)):
            await self._prepare()
            report = await self._save(await self._run_with_restarts())
        self._states.enter(State.FINISHED)
        end = report.verdict
        self._gang.broadcast(Finish(end.outcome.value, end.exit_code, end.summary, end.cause.value))
        await self._roster.close()
        return report

    async def _prepare(self) -> None:
        gang = self._gang
        await gather_nodes(gang)
        self._note_end_of(State.JOINING)
        if not gang.troubled:
            self._states.enter(State.PREPARING)
            await self._transfers.await_preparations(gang)
        if not gang.troubled and not self._job.bench:
            await self._checkpoints.prove(gang, self._transfers.checkpoint_place(gang.own.node))
        self._note_end_of(State.PREPARING)

    async def _run_with_restarts(self) -> Verdict:
        """Returns the verdict on the last generation."""
        most, previous = self._job.options.restarts, None
        stamp = await self._checkpoints.stamp() if most else None
        while True:
            generation = self._generation
            verdict = await self._run_once(generation)
            if not generation.wants_restart(verdict):
                return verdict
            before, stamp = stamp, await self._checkpoints.stamp()
            failure = generation.as_failure(
                verdict, saved=stamp != before, has_checkpoints=stamp is not None
            )
            self._restart_was_futile = previous is not None and is_futile(previous, failure)
            # Ask again: a node may have been lost or signalled while the folder was read.
            if self._restart_was_futile or not generation.wants_restart(verdict):
                return verdict
            previous, number = failure, generation.number + 1
            self._program.console.warn(notices.restarting(verdict, number, most))
            self._generation = Generation(number, self._job, self._roster, self._program)

    async def _run_once(self, generation: Generation) -> Verdict:
        gang, job, enter = generation.gang, self._job, self._states.enter
        if not gang.troubled and (job.options.check != "off" or job.bench):
            enter(State.CHECKING)
            self._check = await generation.check(self._check) or self._check
            if not gang.troubled and not job.bench:
                enter(State.STOPPING)
                await generation.end_check()
                self._note_end_of(State.CHECKING)
        if not gang.troubled and not job.bench and generation.number == 0:
            enter(State.STAGING)
            await self._transfers.stage(gang)
            self._note_end_of(State.STAGING)
        if not gang.troubled and not job.bench:
            enter(State.TRAINING)
            await generation.train(self._check.p2p_limit if self._check else None)
        enter(State.STOPPING)
        verdict = await generation.stop(self._save_early)
        return await generation.compare_files(verdict, self._transfers.working_folders)

    def _note_end_of(self, phase: State) -> None:
        if not self._gang.troubled and self._generation.number == 0:
            self._startup_s[phase.value] = round(now() - self._phase_began, 3)
            self._phase_began = now()

    def _save_early(self, verdict: Verdict) -> "asyncio.Task[str | None]":
        return self._program.reports.save_early(self._report(verdict, {}))

    async def _save(self, verdict: Verdict) -> Report:
        """The report goes before the outputs too, in case the node is killed while it uploads."""
        self._states.enter(State.UPLOADING)
        uploads = {}
        if self._job.place:
            await asyncio.wait([self._save_early(verdict)], timeout=_REPORT_HEAD_START_S)
            uploads = await self._transfers.upload_outputs(self._gang)
        return await self._program.reports.save_final(self._report(verdict, uploads))

    def _report(self, verdict: Verdict, uploads: Mapping[int, Uploaded]) -> Report:
        generation, check = self._generation, self._check
        return Report(
            judge_job(verdict, generation.number, self._restart_was_futile, uploads),
            check.summary if check else None,
            self._job.run_id,
            self._job.hello.attempt,
            generation.gang.layout.node_count,
            generation.gang.layout.world_size,
            check.bench if check else None,
            generation.number,
            stacks_for_report(verdict, generation.record()),
            dict(self._startup_s),
            tuple(self._program.console.warnings),
        )

    def _record(self, event: Event) -> None:
        self._gang.record(event)

    def _on_join(self, hello: Hello) -> None:
        if hello.gpu_fault:
            self._gang.fail(verdicts.broken_gpus(hello.node, hello.gpu_fault))
        self._gang.wake()

    def _on_message(self, node: int, envelope: Envelope) -> None:
        message, current = envelope.message, self._generation.number
        if envelope.generation != current and not isinstance(message, OUTLIVES_A_GENERATION):
            self._warn_of(node, message, "it belongs to another start of the ranks")
        elif not self._states.expects(message):
            self._warn_of(node, message, f"it came while the job was {self._states.state.value}")
        else:
            self._handle(node, message)
            self._gang.wake()

    def _handle(self, node: int, message: Message) -> None:
        match message:
            case Prepared():
                self._transfers.on_prepared(node, message)
                if message.problem:
                    self._gang.fail(verdicts.not_prepared(node, message.problem))
            case MarkSought(why_not):
                self._checkpoints.on_answer(node, why_not)
            case Staged(problem=None):
                self._transfers.on_staged(node)
            case Staged(problem=Problem() as problem):
                self._gang.fail(verdicts.not_staged(node, problem))
            case Uploaded():
                self._transfers.on_uploaded(node, message)
            case StacksWanted():
                self._stack_requests.print_stacks()
            case Signalled(number):
                self._record(NodeSignalled(now(), node, self._roster.address_of(node), number))
                self._interrupts += number == signal.SIGINT and node == self._job.hello.node
                if self._interrupts > 1:
                    self._gang.broadcast(Kill())
            case _:
                self._generation.on_message(node, message)

    def _warn_of(self, node: int, message: Message, why: str) -> None:
        """Once for each kind of message and reason, as a thousand nodes may do the same."""
        kind = type(message).__name__
        if f"{kind} {why}" not in self._warned_of:
            self._warned_of.add(f"{kind} {why}")
            self._program.console.warn(f"ignored the message {kind} from node {node}: {why}")
