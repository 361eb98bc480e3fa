"""The main node's view of its nodes: who has joined, and what they say."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from batchgang_runtime.coordinator.listener import Listener
from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.diagnosis.admission import disagreement, why_a_stranger
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost
from batchgang_runtime.protocol.control import Hello, Refused, Welcome
from batchgang_runtime.protocol.wire import Envelope, Message, encode
from batchgang_runtime.system.network.interfaces import LOOPBACK
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.network.tcp import Network
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.tasks import in_background, now

_MOST_STRANGER_WARNINGS = 5
_FAREWELL_S = 2.0


@dataclass(frozen=True)
class Member:
    hello: Hello
    link: Link


class Roster:
    """Owns the links to the nodes, for the whole job. `on_message` also gets the node's index."""

    def __init__(
        self,
        own: Hello,
        network: Network,
        console: Console,
        on_join: Callable[[Hello], None],
        on_message: Callable[[int, Envelope], None],
        on_event: Callable[[Event], None],
    ) -> None:
        self.members: dict[int, Member] = {}
        self.connected: set[int] = set()
        self.main_address = LOOPBACK  # until a child shows which address it was given
        self._own = own
        self._network = network
        self._console = console
        self._on_join = on_join
        self._on_message = on_message
        self._on_event = on_event
        self._listener = Listener(network, own.nodes, self._admit, self._note_stranger)
        self._readers: list[asyncio.Task[None]] = []
        self._strangers = 0
        self._heard_until_lost = False  # a node's connection closed while it still worked

    @property
    def complete(self) -> bool:
        return len(self.members) == self._own.nodes

    @property
    def missing(self) -> list[int]:
        return [node for node in range(self._own.nodes) if node not in self.members]

    def address_of(self, node: int) -> str:
        return self.members[node].link.peer_address or self.main_address

    async def open(self, port: int) -> Link:
        """Returns the link by which the main node takes part like any other."""
        ours, theirs = await self._network.link_to_self()
        self._enrol(ours, self._own)
        theirs.keep_alive(self._own.node_timeout_s, self._own.node_timeout_s)
        if self._own.nodes > 1:
            await self._listener.open(port)
        return theirs

    def broadcast(self, message: Message, generation: int) -> None:
        frame = encode(message, generation)
        for node in self.connected:
            self.members[node].link.send_encoded(frame)

    def send(self, node: int, message: Message, generation: int) -> None:
        self.members[node].link.send(message, generation)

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
        elif reason := disagreement(hello, self._own):
            self._note_disagreement(hello, reason)
        else:
            self.main_address = link.local_address or self.main_address
            link.send(Welcome(self._own.node_timeout_s, self._own.attempt))
            self._enrol(link, hello)
            return
        link.send(Refused(reason))
        link.close()

    def _note_disagreement(self, hello: Hello, reason: str) -> None:
        if self.complete:  # a gang that is whole has no need of it
            self._console.warn(f"refused a latecomer and went on: {reason}")
        else:
            self._on_event(Fault(now(), verdicts.nodes_disagree(hello.node, reason)))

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
        link.keep_alive(self._own.node_timeout_s, hello.node_timeout_s)
        self._readers.append(in_background(self._read(hello.node, link)))
        self._on_join(hello)

    async def _read(self, node: int, link: Link) -> None:
        try:
            while True:
                self._on_message(node, await link.receive())
        except LinkLostError as lost:
            self.connected.remove(node)
            if lost.own_pause_s:  # that node was right to leave
                verdict = verdicts.stood_still(
                    self._own.node, self._own.main_node, lost.own_pause_s
                )
                self._on_event(Fault(now() - lost.own_pause_s, verdict))
            at = lost.silent_since or now()
            silent = lost.silent_since is not None
            self._heard_until_lost |= not link.has_been_silent
            address = self.address_of(node)
            self._on_event(NodeLost(at, node, address, str(lost), silent, self.hears_no_one()))

    def hears_no_one(self) -> bool:
        links = [each.link for node, each in self.members.items() if node != self._own.node]
        is_silent = len(links) > 1 and all(link.has_been_silent for link in links)
        return is_silent and not self._heard_until_lost
