"""`batchgang-node --enter`: a shell or a command where this node's ranks run, as they see it."""

import contextlib
import json
import os
import select
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from batchgang_runtime.model.verdict import EXIT_MISCONFIGURED, as_shell
from batchgang_runtime.protocol import entry

_OFFER_S = 10.0
_RECEIPT_S = 10.0
_LOOK_S = 0.1
_PIPE_BYTES = 2**20  # the most that one can be made to hold
_CHUNK_BYTES = 3000
_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # as a shell says


def enter(arguments: Sequence[str]) -> NoReturn:
    try:
        job_id, node, command = entry.read_entry_arguments(arguments)
    except ValueError:
        sys.exit(f"{entry.FLAG} is for `batchgang shell` and `batchgang exec` to call")
    try:
        folder, variables = _ask_node(job_id, node)
        os.chdir(folder)
    except (OSError, ValueError) as error:
        why = f"node {node} has not joined the job yet, or has left it ({error})"
        _tell(entry.REFUSAL, why.encode()) if command else print(why, flush=True)
        _await_receipt(_RECEIPT_S if command else 1)
        sys.exit(EXIT_MISCONFIGURED)
    variables |= {"PWD": folder, "TERM": os.environ.get("TERM", "dumb")}
    if not command:
        shell = shutil.which("bash") or "/bin/sh"
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execve(shell, [shell], variables)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, OSError):  # the session has gone
        _tell(entry.EXIT, str(_run(command, variables)).encode())
        _await_receipt(_RECEIPT_S)
    sys.exit(0)


def _ask_node(job_id: str, node: int) -> tuple[str, dict[str, str]]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_OFFER_S)
        connection.connect(entry.address(job_id, node))
        if os.getuid() not in (0, entry.peer_user(connection)):
            raise PermissionError("it is another user's")
        folder, variables = json.load(connection.makefile("rb"))
    return folder, variables


def _run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the exit code as a shell would. If this process is stopped, so is the command."""
    _tell(entry.ALIVE)
    try:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        _tell(entry.STDERR, os.fsencode(f"cannot run {command[0]}: {error.strerror}\n"))
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
    try:
        _pass_output_on(process)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    return as_shell(process.returncode)


def _pass_output_on(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdout and process.stderr
    pipes = selectors.DefaultSelector()
    pipes.register(process.stdout, selectors.EVENT_READ, entry.STDOUT)
    pipes.register(process.stderr, selectors.EVENT_READ, entry.STDERR)
    told_at = time.monotonic()
    while process.poll() is None:
        for pipe, _ in pipes.select(_LOOK_S):
            if not _pass_on(pipe, _CHUNK_BYTES):
                pipes.unregister(pipe.fileobj)
        if time.monotonic() - told_at >= entry.ALIVE_EVERY_S:
            _tell(entry.ALIVE)
            told_at = time.monotonic()
    for pipe, _ in pipes.select(0):  # one read empties a pipe; what it left behind may write on
        _pass_on(pipe, _PIPE_BYTES)


def _pass_on(pipe: selectors.SelectorKey, most_bytes: int) -> bool:
    data = os.read(pipe.fd, most_bytes)
    for at in range(0, len(data), _CHUNK_BYTES):
        _tell(pipe.data, data[at : at + _CHUNK_BYTES])
    return bool(data)


def _tell(kind: str, data: bytes = b"") -> None:
    sys.stdout.buffer.write(entry.frame(kind, data))
    sys.stdout.buffer.flush()


def _await_receipt(timeout_s: float) -> None:
    """ECS Exec closes the session when this process ends, and may drop its last output."""
    select.select([sys.stdin], [], [], timeout_s)
