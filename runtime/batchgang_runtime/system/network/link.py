"""One control connection: framed messages, and heartbeats in both directions."""

import asyncio
import math

from batchgang_runtime.protocol import wire
from batchgang_runtime.protocol.control import Heartbeat
from batchgang_runtime.protocol.samples import NodeSample
from batchgang_runtime.protocol.spares import Renewal
from batchgang_runtime.protocol.wire import Envelope, Message, ProtocolError
from batchgang_runtime.system.tasks import now

_BEATS_PER_TIMEOUT = 5
_WAKING_S = 5.0  # in which a process that has stood still finds that its peers have gone
_BEAT_RANGE_S = (0.02, 3.0)
_HEARTBEAT = wire.encode(Heartbeat())  # a main node has a thousand to send and read


class LinkLostError(Exception):
    def __init__(
        self, how: str, silent_since: float | None = None, own_pause_s: float = 0.0
    ) -> None:
        super().__init__(how)
        self.silent_since = silent_since  # when the first heartbeat was missed
        self.own_pause_s = own_pause_s  # if this end had just stood still for too long


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._beat: asyncio.TimerHandle | None = None
        self._missed_beats = 0
        self._heard_at = self._beat_at = now()
        self._timeout_s = self._peer_timeout_s = math.inf
        self._silence_ended_at = self._renewed_at = -math.inf
        # When this process last woke from a long pause, and that pause's length.
        self._pause = -math.inf, 0.0
        self._silence: LinkLostError | None = None
        self.was_reset = False  # which a firewall can do without the other end's knowing
        # None on the main node's link to itself, which is no TCP connection.
        self.local_address = _host(writer.get_extra_info("sockname"))
        self.peer_address = _host(writer.get_extra_info("peername"))

    def send(self, message: Message, generation: int = 0) -> None:
        """Never waits: messages are few, and a peer that stops reading soon times out.

        A sample is dropped unless the way is clear, so that none stands before a heartbeat.
        """
        if isinstance(message, Renewal):
            self._renewed_at = now()
        if not (isinstance(message, NodeSample) and self._has_backlog()):
            self.send_encoded(wire.encode(message, generation))

    def send_encoded(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)

    async def receive(self, limit: int = wire.MAX_MESSAGE_BYTES) -> Envelope:
        """The next message that is not a heartbeat. Raises LinkLostError."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(wire.HEADER_BYTES), "big")
                if size > limit:
                    raise ProtocolError("oversized")
                body = await self._reader.readexactly(size)
                if now() - self._heard_at >= self._timeout_s / 2:
                    self._silence_ended_at = now()
                self._missed_beats, self._heard_at = 0, now()
                if body != _HEARTBEAT[wire.HEADER_BYTES :]:
                    return wire.open_envelope(body)
        except ProtocolError as error:
            self.close()
            raise LinkLostError(f"it sent a bad message ({error})") from None
        except (asyncio.IncompleteReadError, OSError) as error:
            self.was_reset = isinstance(error, OSError)
            self.close()
            raise self._silence or self._why_closed() from None

    def keep_alive(self, timeout_s: float, peer_timeout_s: float) -> None:
        self._timeout_s, self._peer_timeout_s, self._beat_at = timeout_s, peer_timeout_s, now()
        shortest, longest = _BEAT_RANGE_S
        interval_s = min(timeout_s, peer_timeout_s) / _BEATS_PER_TIMEOUT
        interval_s = max(shortest, min(interval_s, longest))

        # Counting our own beats, not seconds, keeps a suspended or starved process from
        # blaming its peers for the time that it was away.
        def beat() -> None:
            self._note_own_pause()
            if self._missed_beats * interval_s >= timeout_s:
                how = f"it was silent for {timeout_s:g} s"
                self._silence = LinkLostError(how, self._heard_at + interval_s)
                self._writer.transport.abort()
                return
            self._missed_beats += 1
            if now() - self._renewed_at >= interval_s:  # renewals come more often, and do as well
                self.send_encoded(_HEARTBEAT)
            self._beat = asyncio.get_running_loop().call_later(interval_s, beat)

        self._beat = asyncio.get_running_loop().call_later(interval_s, beat)

    @property
    def has_been_silent(self) -> bool:
        """For half its timeout: until now, or until a moment ago."""
        has_just_spoken = now() - self._silence_ended_at < _WAKING_S
        return has_just_spoken or now() - self._heard_at >= self._timeout_s / 2

    def give_up(self) -> LinkLostError:
        """Ends the connection as silence does. Returns what `receive` raises from now on."""
        pause_s = self._why_closed().own_pause_s
        how = f"it was silent for {self._timeout_s:g} s"
        self._silence = self._silence or LinkLostError(how, self._heard_at, pause_s)
        self._writer.transport.abort()
        return self._silence

    def close(self) -> None:
        if self._beat:
            self._beat.cancel()
        self._writer.close()

    def _has_backlog(self) -> bool:
        return self.has_been_silent or self._writer.transport.get_write_buffer_size() > 0

    def _note_own_pause(self) -> None:
        if now() - self._beat_at >= self._peer_timeout_s:
            self._pause = now(), now() - self._beat_at
        self._beat_at = now()

    def _why_closed(self) -> LinkLostError:
        self._note_own_pause()
        woke_at, pause_s = self._pause
        own_pause_s = pause_s if now() - woke_at < _WAKING_S else 0.0
        return LinkLostError("its connection closed", own_pause_s=own_pause_s)


def _host(name: object) -> str | None:
    return str(name[0]) if isinstance(name, tuple) else None
