"""Counts a rank's finished connections. One that opens and closes between two looks of its node
leaves no trace in /proc, and may be all the work that the rank does.
"""

import contextlib
import socket
from typing import Any


class Connections:
    def __init__(self) -> None:
        self.finished = 0

    def install(self) -> None:
        sockets: Any = socket.socket
        original = sockets._real_close

        def real_close(connection: socket.socket, *arguments: object) -> None:
            with contextlib.suppress(Exception):
                if isinstance(connection.getpeername(), tuple):  # raises if it never connected
                    self.finished += 1
            original(connection, *arguments)

        sockets._real_close = real_close
