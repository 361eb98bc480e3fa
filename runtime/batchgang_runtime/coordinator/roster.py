"""The main node's view of its nodes: who has joined, and what they say."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from batchgang_runtime.coordinator.listener import Listener
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.diagnosis.admission import disagreement, why_a_stranger
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.protocol.control import Hello, Refused, Welcome
from batchgang_runtime.protocol.spares import KILL_MARGIN_S, Renewal, lease_s, renewal_interval_s
from batchgang_runtime.protocol.wire import Envelope, Message, encode
from batchgang_runtime.system.network.interfaces import LOOPBACK
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.network.tcp import Network
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.tasks import Changes, in_background, now

_MOST_STRANGER_WARNINGS = 5
_FAREWELL_S = 2.0


@dataclass(frozen=True)
class Member:
    hello: Hello
    link: Link


class Receiver(Protocol):
    def on_join(self, hello: Hello) -> None: ...
    def on_message(self, node: int, envelope: Envelope) -> None: ...
    def on_event(self, node: int, event: Event) -> None: ...


class Roster:
    """Owns the links to the nodes, for the whole job."""

    def __init__(self, own: Hello, size: GangSize, network: Network, console: Console) -> None:
        self.members: dict[int, Member] = {}
        self.connected: set[int] = set()
        self.main_address = LOOPBACK  # until a child shows which address it was given
        self.changes = Changes()  # woken by whatever a node says or suffers
        self.is_formed = False  # the job needs no node that has yet to join
        self.typical = own  # the main node's greeting, with a sound node's GPUs if its own fail
        self.proved_sound: set[int] = set()  # the nodes that have ever passed the check
        self.fenced_at = -math.inf  # from when no node that has gone can still have ranks
        self._own = own
        self._grants_leases = size.is_flexible
        self._renewed_at: dict[int, float] = {}
        self._forgotten: set[int] = set()
        self._network = network
        self._console = console
        self._receiver: Receiver
        self._listener = Listener(network, own.nodes, self._admit, self._note_stranger)
        self._readers: list[asyncio.Task[None]] = []
        self._strangers = 0
        self._heard_until_lost: set[int] = set()  # whose connection closed while it still worked

    @property
    def complete(self) -> bool:
        return len(self.members) == self._own.nodes

    @property
    def missing(self) -> list[int]:
        return [node for node in range(self._own.nodes) if node not in self.members]

    def address_of(self, node: int) -> str:
        return self.members[node].link.peer_address or self.main_address

    async def open(self, port: int, receiver: Receiver) -> Link:
        """Returns the link by which the main node takes part like any other."""
        self._receiver = receiver
        ours, theirs = await self._network.link_to_self()
        self._enrol(ours, self._own)
        theirs.keep_alive(self._own.node_timeout_s, self._own.node_timeout_s)
        if self._own.nodes > 1:
            await self._listener.open(port)
        return theirs

    def broadcast(self, message: Message, generation: int, nodes: Iterable[int]) -> None:
        frame = encode(message, generation)
        for node in nodes:
            self.members[node].link.send_encoded(frame)

    def send(self, node: int, message: Message, generation: int) -> None:
        self.members[node].link.send(message, generation)

    def give_up_on(self, node: int) -> None:
        """For a node that keeps its link alive but does not obey. It loses its lease."""
        if self._grants_leases and node in self.connected and node != self._own.node:
            self._note_fence(node, silent=True)
            self.members[node].link.give_up()

    def forget(self, node: int) -> None:
        """The job goes on without it, so its silence says nothing about the main node."""
        self._forgotten.add(node)
        self._heard_until_lost.discard(node)

    async def close(self) -> None:
        self._listener.close()
        # Closing first could reset a connection and destroy the last message.
        await asyncio.wait(self._readers, timeout=_FAREWELL_S)
        for member in self.members.values():
            member.link.close()

    def _admit(self, link: Link, hello: Hello) -> None:
        if reason := why_a_stranger(hello, self._own):
            self._note_stranger(link, reason)
        elif hello.node in self.members:
            reason = (
                f"node {hello.node} is a duplicate: it joined from {self.address_of(hello.node)} "
                f"and again from {link.peer_address}"
            )
            self._note_disagreement(hello, reason)
        elif reason := disagreement(hello, self.typical):
            self._note_disagreement(hello, reason)
        else:
            self.main_address = link.local_address or self.main_address
            link.send(Welcome(self._own.node_timeout_s, self._own.attempt, self._grants_leases))
            self._enrol(link, hello)
            return
        link.send(Refused(reason))
        link.close()

    def _note_disagreement(self, hello: Hello, reason: str) -> None:
        if self.complete or self.is_formed:
            self._console.warn(f"refused a latecomer and went on: {reason}")
        else:
            self._receiver.on_event(
                self._own.node, Fault(now(), verdicts.nodes_disagree(hello.node, reason))
            )

    def _note_stranger(self, link: Link, reason: str) -> None:
        self._strangers += 1
        if self._strangers <= _MOST_STRANGER_WARNINGS:
            last = self._strangers == _MOST_STRANGER_WARNINGS
            self._console.warn(
                f"dropped a stranger from {link.peer_address}: {reason}"
                + ("; further ones are dropped in silence" if last else "")
            )

    def _enrol(self, link: Link, hello: Hello) -> None:
        self.members[hello.node] = Member(hello, link)
        self.connected.add(hello.node)
        self._renewed_at[hello.node] = now()
        if self.typical.gpu_fault and not hello.gpu_fault:
            self.typical = replace(self._own, gpus=hello.gpus, procs=hello.procs, gpu_fault="")
        link.keep_alive(self._own.node_timeout_s, hello.node_timeout_s)
        self._readers.append(in_background(self._read(hello.node, link)))
        self._receiver.on_join(hello)

    async def _read(self, node: int, link: Link) -> None:
        try:
            while True:
                envelope = await link.receive()
                if isinstance(envelope.message, Renewal):
                    self._renewed_at[node] = now()
                    link.send(envelope.message)
                else:
                    self._receiver.on_message(node, envelope)
        except LinkLostError as lost:
            self.connected.remove(node)
            if lost.own_pause_s:  # that node was right to leave
                verdict = verdicts.stood_still(
                    self._own.node, self._own.main_node, lost.own_pause_s
                )
                self._receiver.on_event(node, Fault(now() - lost.own_pause_s, verdict))
            at = lost.silent_since or now()
            silent = lost.silent_since is not None
            if not link.has_been_silent and node not in self._forgotten:
                self._heard_until_lost.add(node)
            self._note_fence(node, silent=silent)
            self._receiver.on_event(node, self.loss_of(node, at, str(lost), silent=silent))

    def loss_of(self, node: int, at: float, how: str, *, silent: bool) -> NodeLost:
        children = self.members.keys() - self._forgotten - {self._own.node}
        is_cut_off = len(children) > 1 and not (self._heard_until_lost or self.hears_any(children))
        return NodeLost(at, node, self.address_of(node), how, silent, is_cut_off)

    def hears_any(self, nodes: Iterable[int]) -> bool:
        return not all(self.members[node].link.has_been_silent for node in nodes)

    def _note_fence(self, node: int, *, silent: bool) -> None:
        if self._grants_leases and node not in self._forgotten:
            timeout_s = self._own.node_timeout_s
            # It has closed its end, or finds out about a reset when it next asks for its lease.
            ends_at = now() + renewal_interval_s(timeout_s) * self.members[node].link.was_reset
            if silent:
                ends_at = self._renewed_at[node] + lease_s(timeout_s)
            self.fenced_at = max(self.fenced_at, ends_at + KILL_MARGIN_S)
