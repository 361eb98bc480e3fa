"""A probe's connection to its agent. Nothing here raises, or blocks a sender for long."""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchgang_runtime.model.variables import PROBE_SOCKET
from batchgang_runtime.protocol import wire
from batchgang_runtime.protocol.groups import LaunchEnded

_SEND_TIMEOUT_S = 5
_STOPPED_WITHIN_S = 120.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_Socket, _poll = socket.socket, select.poll  # before gevent or the like replaces them


class Channel:
    def __init__(self, path: str) -> None:
        """Raises OSError."""
        with _Socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SEND_TIMEOUT_S)
            connection.connect(path)
            connection.settimeout(None)
            timeout = struct.pack("ll", _SEND_TIMEOUT_S, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
            self.fd = connection.detach()
        self._inode = os.fstat(self.fd).st_ino
        self._sending = threading.RLock()

    def send(self, message: wire.Message) -> None:
        with contextlib.suppress(Exception), self._sending, self._borrowed() as connection:
            # The first newline ends whatever a failed send or a stack dump left unfinished.
            connection.sendall(b"\n" + wire.to_json(message) + b"\n", _NO_SIGPIPE)

    def receive(self, meanwhile: Callable[[], float | None]) -> Iterator[wire.Message]:
        """Ends when the agent or the descriptor is gone.

        `meanwhile` returns the seconds after which it wants to be called again.
        """
        rest, poll = b"", _poll()
        poll.register(self.fd, select.POLLIN)
        with contextlib.suppress(OSError):
            while True:
                if (pause_s := meanwhile()) is not None and not poll.poll(pause_s * 1000):
                    continue
                with self._borrowed() as connection:
                    data = connection.recv(4096)
                if not data:
                    return
                *lines, rest = (rest + data).split(b"\n")
                yield from map(wire.parse, lines)

    def stop_receiving(self) -> None:
        with contextlib.suppress(OSError), self._borrowed() as connection:
            connection.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._borrowed():
            os.close(self.fd)

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[socket.socket]:
        # A script may close every descriptor, and then ours would be one of its files.
        if os.fstat(self.fd).st_ino != self._inode:
            raise OSError("the script closed the probe's connection")
        connection = _Socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, self.fd)
        try:
            connection.settimeout(None)  # whatever the script has made the default
            yield connection
        finally:
            connection.detach()


def tell(path: str, message: wire.Message) -> None:
    """Has the agent pass a message on to the main node. It works in any thread or forked child."""
    with contextlib.suppress(OSError):
        channel = Channel(path)
        channel.send(message)
        channel.close()


def report_end(ended: LaunchEnded) -> None:
    """After a fatal failure this waits to be stopped, so the script never gets to its next line."""
    path, ended = os.environ.get(PROBE_SOCKET, ""), replace(ended, what=ended.what[:200])
    if not ended.ends_the_command:
        tell(path, ended)
        return
    with contextlib.suppress(OSError, ValueError):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout.flush()
        sys.stderr.flush()
        channel = Channel(path)
        channel.send(ended)
        select.select([channel.fd], [], [], _STOPPED_WITHIN_S)
