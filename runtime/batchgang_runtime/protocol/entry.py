"""How `batchgang shell` and `exec` get into a job: by `batchgang-node --enter`, run on its node.

ECS Exec splits a command as a shell would, gives it a terminal, and drops its exit code. So words
are encoded, and output comes back as lines of text that no terminal changes.
"""

import binascii
import os
import socket
import struct
import zlib
from collections.abc import Sequence
from urllib.parse import quote, unquote_to_bytes

FLAG = "--enter"
STDOUT, STDERR, ALIVE, EXIT, REFUSAL = "out", "err", "alive", "exit", "refusal"  # kinds of frame
ALIVE_EVERY_S = 10.0
_FRAME = b"batchgang-frame "
_WORD = "="  # starts each, as one may be empty


def address(job_id: str, node: int) -> str:
    """Of the socket at which a node offers its folder and variables. It is no file."""
    return f"\0batchgang-entry-{zlib.crc32(os.fsencode(job_id)):08x}-{node}"


def peer_user(connection: socket.socket) -> int:
    facts = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("iII", facts)[1])


def entry_arguments(job_id: str, node: int, command: Sequence[str]) -> list[str]:
    """With no command it is a shell."""
    return [FLAG, *(_WORD + quote(os.fsencode(each)) for each in (job_id, str(node), *command))]


def read_entry_arguments(words: Sequence[str]) -> tuple[str, int, list[str]]:
    """Those after the flag. Raises ValueError."""
    job_id, node, *command = (os.fsdecode(unquote_to_bytes(w.removeprefix(_WORD))) for w in words)
    return job_id, int(node), command


def frame(kind: str, data: bytes = b"") -> bytes:
    return _FRAME + kind.encode() + b" " + binascii.b2a_base64(data)


def read_frame(line: bytes) -> tuple[str, bytes] | None:
    """None for any other line, such as the plugin's own."""
    _, found, rest = line.partition(_FRAME)
    kind, _, data = rest.strip().partition(b" ")
    try:
        return (kind.decode(), binascii.a2b_base64(data)) if found else None
    except ValueError:
        return None
