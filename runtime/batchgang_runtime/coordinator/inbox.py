"""Takes what nodes say, and what befalls them, to the part of the coordinator that it concerns."""

import signal
from collections.abc import Callable

from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.generation import Generation
from batchgang_runtime.coordinator.pool import Pool
from batchgang_runtime.coordinator.progress import Progress
from batchgang_runtime.coordinator.states import CLOSING, OUTLIVES_A_GENERATION, State
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis import blame, verdicts
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol.control import Hello, Kill, Signalled
from batchgang_runtime.protocol.files import MarkSought, Prepared, Problem, Staged, Uploaded
from batchgang_runtime.protocol.hangs import StacksWanted
from batchgang_runtime.protocol.samples import NodeSample
from batchgang_runtime.protocol.spares import Retired
from batchgang_runtime.protocol.wire import Envelope, Message
from batchgang_runtime.system.tasks import now


class Inbox:
    """The roster's receiver. It drops messages that fit no state or an earlier generation."""

    def __init__(
        self,
        progress: Progress,
        pool: Pool,
        transfers: Transfers,
        checkpoints: Checkpoints,
        print_stacks: Callable[[], None],
        on_sample: Callable[[int, NodeSample], None],
    ) -> None:
        self._progress = progress
        self._pool = pool
        self._transfers = transfers
        self._checkpoints = checkpoints
        self._print_stacks = print_stacks
        self._on_sample = on_sample
        self._main_node = progress.gang.own.node
        self._interrupts = 0
        self._warned_of: set[str] = set()

    def on_join(self, hello: Hello) -> None:
        if hello.gpu_fault:
            verdict = verdicts.broken_gpus(hello.node, hello.gpu_fault)
            self._pool.departures.accuse(verdict)
            self._fail(hello.node, verdict)
        self._pool.on_join()
        self._progress.gang.wake()

    def on_event(self, node: int, event: Event) -> None:
        """`node` is the one that it came from, or whose link it is about."""
        gang = self._progress.gang
        is_a_stop = isinstance(event, NodeSignalled) and blame.is_a_stop(event, gang.layout)
        if node in gang.members or node == self._main_node or is_a_stop:
            gang.record(event)
        elif isinstance(event, NodeLost | NodeSignalled):
            self._on_trouble_outside_the_gang(node, event)
        gang.wake()

    def on_message(self, node: int, envelope: Envelope) -> None:
        message, gang, states = envelope.message, self._progress.gang, self._progress.states
        if isinstance(message, NodeSample):  # it wakes nobody, and one that is late is dropped
            if envelope.generation == gang.generation and states.state is State.TRAINING:
                self._on_sample(node, message)
            return
        is_of_the_job = isinstance(message, OUTLIVES_A_GENERATION)
        if node not in gang.members:
            # What else a node says as it leaves, or a spare as the job ends, no longer matters.
            if spare := self._pool.spares.generation_of(node):
                self._handle(node, message, spare)
            elif is_of_the_job:
                self._handle(node, message, self._progress.generation)
        elif envelope.generation != gang.generation and not is_of_the_job:
            self._warn_of(node, message, "it belongs to another start of the ranks")
        elif not states.expects(message):
            self._warn_of(node, message, f"it came while the job was {states.state.value}")
        else:
            self._handle(node, message, self._progress.generation)
        gang.wake()

    def _handle(self, node: int, message: Message, generation: Generation) -> None:
        match message:
            case Prepared(problem=Problem() as problem) if node == self._main_node:
                self._progress.gang.fail(verdicts.not_prepared(node, problem))
            case Prepared(problem=Problem() as problem):
                self._fail(node, verdicts.not_prepared(node, problem))
            case Prepared():
                self._transfers.on_prepared(node, message)
            case MarkSought(why_not):
                self._checkpoints.on_answer(node, why_not)
            case Staged(problem=None):
                self._transfers.on_staged(node)
            case Staged(problem=Problem() as problem):
                self._fail(node, verdicts.not_staged(node, problem))
            case Uploaded():
                self._transfers.on_uploaded(node, message)
            case Retired(why_not):
                self._pool.departures.on_retired(node, why_not)
            case StacksWanted():
                self._print_stacks()
            case Signalled(number):
                self._on_signal(node, number)
            case _:
                generation.on_message(node, message)

    def _on_signal(self, node: int, number: int) -> None:
        gang = self._progress.gang
        self.on_event(node, NodeSignalled(now(), node, gang.roster.address_of(node), number))
        self._interrupts += number == signal.SIGINT and node == self._main_node
        if self._interrupts > 1:
            gang.roster.broadcast(Kill(), gang.generation, gang.roster.connected)

    def _fail(self, node: int, verdict: Verdict) -> None:
        if node in self._progress.gang.members:
            self._progress.gang.fail(verdict)
        else:
            self._on_trouble_outside_the_gang(node, Fault(now(), verdict))

    def _on_trouble_outside_the_gang(self, node: int, event: Event) -> None:
        pool, gang = self._pool, self._progress.gang
        if isinstance(event, NodeLost):
            pool.spares.release([node])
        if pool.is_out(node) or gang.is_doomed or self._progress.states.state in CLOSING:
            return
        is_cut_off = isinstance(event, NodeLost) and event.amid_silence
        if is_cut_off and gang.members - {self._main_node}:
            gang.record(event)
        else:
            pool.leave_out([node], pool.verdict_on(event))

    def _warn_of(self, node: int, message: Message, why: str) -> None:
        """Once for each kind of message and reason, as a thousand nodes may do the same."""
        kind = type(message).__name__
        if f"{kind} {why}" not in self._warned_of:
            self._warned_of.add(f"{kind} {why}")
            self._progress.gang.console.warn(f"ignored the message {kind} from node {node}: {why}")
