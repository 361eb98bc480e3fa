"""What every node does, the main one included: follow the coordinator and report to it."""

import asyncio
import contextlib
import signal
from collections.abc import Sequence
from functools import partial

from batchgang_runtime.agent.check_process import CheckProcess
from batchgang_runtime.agent.lease import Lease
from batchgang_runtime.agent.machine import Machine
from batchgang_runtime.agent.rank_group import RankGroup
from batchgang_runtime.agent.states import State, new_state_machine
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.state_machine import IllegalMoveError
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict
from batchgang_runtime.protocol.check import CheckOrder, OpenCheck
from batchgang_runtime.protocol.control import (
    KILL_WAIT_S,
    RELEASE_WAIT_S,
    ClaimPort,
    Finish,
    Hello,
    Hurry,
    Kill,
    PortClaimed,
    Signalled,
    Start,
    Stop,
    Stopped,
)
from batchgang_runtime.protocol.files import (
    CompareFiles,
    FindMark,
    MarkSought,
    Stage,
    Staged,
    Upload,
    Uploaded,
)
from batchgang_runtime.protocol.hangs import StacksWanted, Survey, Views
from batchgang_runtime.protocol.spares import Dismiss, Renewal, Retire, Retired
from batchgang_runtime.protocol.wire import Envelope, Message, Send
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.processes.stopping import StopLimits
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import in_background

_NEW_WORK = (FindMark, OpenCheck, CheckOrder, Stage, Start)


class Agent:
    """Runs on every node. It decides what happens there and when; `machine` does it.

    The check or the ranks of the moment say everything under the number of the generation that
    started them, so the coordinator can tell if any of it comes late.
    """

    def __init__(
        self,
        hello: Hello,
        link: Link,
        program: Program,
        machine: Machine,
        lease: Lease | None = None,
    ) -> None:
        self._hello = hello
        self._link = link
        self._console = program.console
        self._signals = program.signals
        self._machine = machine
        self._lease = lease
        self._network = program.network
        self._port_claims = contextlib.ExitStack()
        self._states = new_state_machine()
        self._generation = 0
        self._check: CheckProcess | None = None
        self._staging: asyncio.Task[None] | None = None
        self._ranks: RankGroup | None = None
        self._limits = StopLimits(hello.grace_s, RELEASE_WAIT_S)  # of the next or current stop
        self._stopping: asyncio.Task[tuple[int, ...]] | None = None
        self._keeping_files: asyncio.Task[None]
        self._uploading: asyncio.Task[Uploaded] | None = None

    @property
    def _state(self) -> State:
        return self._states.state

    async def run(self) -> Verdict:
        self._keeping_files = in_background(self._prepare_and_mirror())
        self._signals.listen(self._on_signal)
        self._signals.on_stacks_wanted = lambda: self._send(StacksWanted())
        try:
            last_order = await self._follow_orders()
        except LinkLostError as lost:
            verdict = self._verdict_without_main(lost)
            await self._finish(heard_verdict=False)
        except Exception:
            await self._finish(heard_verdict=False)
            raise
        else:
            verdict = self._verdict_in(last_order)
            await self._finish(heard_verdict=isinstance(last_order, Finish))
        return verdict

    def _verdict_in(self, order: Finish | Dismiss) -> Verdict:
        cause = Cause(order.cause)
        if isinstance(order, Dismiss):
            return verdicts.dismissed(self._hello.node, order.summary, cause)
        return Verdict(Outcome(order.outcome), order.exit_code, order.summary, cause=cause)

    async def _finish(self, *, heard_verdict: bool) -> None:
        """However the job ended, the node stops its ranks and saves what it has."""
        self._states.enter(State.FINISHED)
        self._link.close()
        # Other ranks may be about to take the place of these, which must then save nothing more.
        self._limits.cut(0 if self._lease and not heard_verdict else None, KILL_WAIT_S)
        await self._stop()
        self._machine.close()
        self._port_claims.close()
        if self._lease:
            self._lease.close()
        all_saved = (await self._upload()).problem is None
        await self._machine.files.tidy(all_saved=all_saved, all_ranks_ended=heard_verdict)

    async def _follow_orders(self) -> Finish | Dismiss:
        while True:
            envelope = await self._link.receive()
            if self._lease and isinstance(envelope.message, Renewal):
                self._lease.on_renewal(envelope.message)
                continue
            order = self._accept(envelope)
            if isinstance(order, Finish | Dismiss):
                return order
            if self._lease:
                self._lease.raise_if_over()
            self._obey(order)

    def _accept(self, envelope: Envelope) -> Message:
        """Raises for an order that does not fit. If it were ignored, the gang could hang."""
        order, generation = envelope.message, envelope.generation
        if generation < self._generation or not self._states.expects(order):
            raise IllegalMoveError(
                f"got {type(order).__name__} for generation {generation} "
                f"while {self._state.value} in generation {self._generation}"
            )
        self._generation = generation
        return order

    def _obey(self, order: Message) -> None:
        send = partial(self._link.send, generation=self._generation)
        own_address = self._link.local_address
        match order:
            case _ if self._state is State.SIGNALLED and isinstance(order, _NEW_WORK):
                pass  # the main node will hear of the signal, and wait for none of these
            case FindMark(number):
                in_background(self._find_mark(number))
            case OpenCheck(main_address, stays_warm):
                self._begin(State.CHECKING)
                own_address = own_address or main_address
                self._check = self._machine.open_check(own_address, send, stays_warm=stays_warm)
            case CheckOrder() if self._check:
                self._check.pass_on(order)
            case Stage():
                self._begin(State.STAGING)
                self._staging = in_background(self._stage(order))
            case ClaimPort():
                send(PortClaimed(self._port_claims.enter_context(self._network.claim_port())))
            case Start(master_address=address):
                self._begin(State.TRAINING)
                own_address = own_address or address
                self._machine.files.note_ranks_start(order)
                self._ranks = self._machine.start_ranks(order, self._generation, own_address, send)
            case Survey() if self._ranks:
                self._ranks.survey(order)
            case Survey(number):
                send(Views(number, (), last=True))
            case Stop(job_failed, kill_wait_s, grace_s):
                self._limits.cut(grace_s, kill_wait_s)
                if job_failed:
                    self._console.hurry()
                if self._state in (State.CHECKING, State.STAGING, State.TRAINING):
                    self._states.enter(State.STOPPING)
                self._stop().add_done_callback(
                    lambda done: done.cancelled() or send(Stopped(done.result()))
                )
            case CompareFiles(paths):
                in_background(self._compare_files(paths, send))
            case Kill():
                self._limits.cut(grace_s=0)
            case Hurry():
                self._console.hurry()
                self._limits.cut(kill_wait_s=KILL_WAIT_S)
            case Upload():
                self._states.enter(State.UPLOADING)
                self._upload().add_done_callback(
                    lambda done: done.cancelled() or send(done.result())
                )
            case Retire():
                in_background(self._retire(order, send))

    def _begin(self, state: State) -> None:
        self._states.enter(state)
        self._staging = self._stopping = None
        self._limits = StopLimits(self._hello.grace_s, RELEASE_WAIT_S)

    def _send(self, message: Message) -> None:
        self._link.send(message, self._generation)

    def _on_signal(self, number: int) -> None:
        # Sent first, so that the main node never takes the exits that follow for a success.
        self._send(Signalled(number))
        interrupted_again = self._signals.received.count(signal.SIGINT) > 1
        self._limits.cut(0 if interrupted_again else None, KILL_WAIT_S)
        if self._state not in (State.SIGNALLED, State.UPLOADING, State.FINISHED):
            self._states.enter(State.SIGNALLED)
            self._stop()

    def _verdict_without_main(self, lost: LinkLostError) -> Verdict:
        self._console.hurry()
        if self._signals.received:
            return verdicts.stopped_by(self._signals.received[0], f"node {self._hello.node}")
        verdict = verdicts.main_lost(self._hello.main_node, str(lost))
        if lost.own_pause_s:
            verdict = verdicts.stood_still(
                self._hello.node, self._hello.main_node, lost.own_pause_s
            )
        if self._ranks:
            self._console.say(f"{verdict.summary}; stopping this node's ranks")
        return verdict

    async def _prepare_and_mirror(self) -> None:
        prepared = await self._machine.files.prepare()
        self._send(prepared)
        if not prepared.problem:
            if self._state is State.PREPARING:
                self._states.enter(State.IDLE)
            await self._machine.files.keep_mirroring()

    async def _find_mark(self, number: int) -> None:
        self._send(MarkSought(await self._machine.files.find_mark(number)))

    async def _compare_files(self, paths: Sequence[str], send: Send) -> None:
        send(await self._machine.files.compare(paths))

    async def _retire(self, order: Retire, send: Send) -> None:
        send(Retired(await self._machine.retire_host(order)))

    async def _stage(self, order: Stage) -> None:
        problem = await self._machine.stage(order)
        self._states.enter(State.IDLE)
        self._send(Staged(problem))

    def _stop(self) -> "asyncio.Task[tuple[int, ...]]":
        """Joins the stop that is under way, if there is one. The result is the surviving pids."""
        if self._stopping is None:
            if self._staging:
                self._staging.cancel()
            self._stopping = in_background(self._end_processes(self._check, self._ranks))
            self._check = self._ranks = None
        return self._stopping

    async def _end_processes(
        self, check: CheckProcess | None, ranks: RankGroup | None
    ) -> tuple[int, ...]:
        survivors = []
        if self._staging:
            await asyncio.wait([self._staging])
            survivors = await self._machine.stop_setup(self._limits)
        elif work := check or ranks:
            survivors = await work.stop(self._limits)
        if survivors:
            self._console.warn(f"SIGKILL has not ended {numbered('pid', survivors)}")
        if self._state is State.STOPPING:
            self._states.enter(State.IDLE)
        return tuple(survivors)

    def _upload(self) -> "asyncio.Task[Uploaded]":
        self._uploading = self._uploading or in_background(self._upload_the_rest())
        return self._uploading

    async def _upload_the_rest(self) -> Uploaded:
        self._keeping_files.cancel()
        await asyncio.wait([self._keeping_files])
        return await self._machine.files.upload_the_rest()
