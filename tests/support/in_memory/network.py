"""TCP in memory: bytes arrive in order after a random delay, unless a host is cut off."""

import asyncio
import contextlib
import errno
from collections import deque

from batchgang_runtime.system.network.link import Link

STORE_PORT = 20000  # the same at every start, as can happen by chance


class Host:
    """One node's `Network`."""

    def __init__(self, address, process, hosts, delay_s):
        self.address = address
        self.process = process
        self.is_cut_off = False
        self.ends = []
        self.accept = None
        self.delay_s = delay_s
        self._hosts = hosts

    async def connect(self, address, port):
        peer = self._hosts[address]
        await asyncio.sleep(self.delay_s())
        while self.is_cut_off or peer.is_cut_off:
            await asyncio.sleep(1)
        if peer.accept is None:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        ours, theirs = _connect(self, peer)  # the kernel does this, even for a paused process
        peer.process.run(lambda: peer.accept(theirs.link()) if peer.accept else theirs.close())
        return ours.link()

    async def listen(self, port, backlog, accept):
        self.accept = accept
        return lambda: setattr(self, "accept", None)

    async def link_to_self(self):
        return tuple(end.link() for end in _connect(self, self))

    def claim_port(self):
        return contextlib.nullcontext(STORE_PORT)

    def reconnect(self):
        self.is_cut_off = False
        for end in self.ends:
            end.flush()
            end.other.flush()

    def close_all(self):
        self.accept = None
        for end in self.ends:
            end.close()


def _connect(one, other):
    ends = _End(one), _End(other)
    ends[0].other, ends[1].other = reversed(ends)
    return ends


class _End:
    """What a Link needs of a StreamWriter."""

    def __init__(self, host):
        self.host = host
        self.other = None
        self.transport = self
        self._reader = asyncio.StreamReader()
        self._closed = self.has_heard = False
        self._unsent = deque()
        self._in_flight = deque()
        host.ends.append(self)

    def link(self):
        return Link(self._reader, self)

    def get_extra_info(self, name):
        if self.other.host is self.host:
            return ""
        return (self if name == "sockname" else self.other).host.address, 1

    def is_closing(self):
        return self._closed

    def get_write_buffer_size(self):
        return sum(map(len, self._unsent))

    def write(self, data):
        self._unsent.append(data)
        self.flush()

    def close(self):
        if not self._closed:
            self.write(b"")
            self._closed = True
            self._reader.feed_eof()

    abort = close

    def flush(self):
        peer = self.other.host
        if peer is self.host or not (self.host.is_cut_off or peer.is_cut_off):
            while self._unsent:
                self._in_flight.append(self._unsent.popleft())
                peer.process.run(self._arrive, after_s=self.host.delay_s())

    def _arrive(self):
        data, other = self._in_flight.popleft(), self.other  # the oldest, whichever timer this is
        if not other._closed:
            other.has_heard = True
            other._reader.feed_data(data) if data else other._reader.feed_eof()
