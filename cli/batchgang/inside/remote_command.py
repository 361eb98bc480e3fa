"""Runs one command through a session, and gets its exact output and its exit code back."""

import contextlib
import os
import pty
import select
import subprocess
import threading
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator

from batchgang.inside.sessions import Session
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol import entry

SILENCE_S = 6 * entry.ALIVE_EVERY_S
_LOOK_S, _CLOSE_S = 0.2, 3.0
_RECEIPT, _CTRL_C = b"\n", b"\x03"
_ROUTINE = ("Starting session", "Exiting session", "This session is encrypted")

OnOutput = Callable[[str, bytes], None]  # gets entry.STDOUT or entry.STDERR, and some bytes


def run_remotely(
    session: Session, node: int, on_output: OnOutput, stop: threading.Event | None = None
) -> int:
    """Raises ConfigError if no exit code comes back. Whatever ends this early ends the command."""
    other_lines: deque[str] = deque(maxlen=3)
    why = "ended"
    with _started(session) as terminal:
        try:
            for line in _lines(terminal, stop or threading.Event()):
                match entry.read_frame(line):
                    case (entry.STDOUT | entry.STDERR as kind, data):
                        on_output(kind, data)
                    case (entry.EXIT, code) if code.isdigit():
                        with contextlib.suppress(OSError):  # the session may have ended by now
                            os.write(terminal, _RECEIPT)
                        return int(code)
                    case (entry.REFUSAL, reason):
                        raise ConfigError(reason.decode(errors="replace"))
                    case None if text := line.decode(errors="replace").strip():
                        if not text.startswith(_ROUTINE):
                            other_lines.append(text)
        except TimeoutError:
            why = f"was silent for {SILENCE_S:g} s"
    said = shorten(" ".join(other_lines), 400)
    if entry.FLAG in said:
        raise ConfigError(f"the image of node {node} has an older batchgang, with no `exec`")
    raise ConfigError(
        f"the session on node {node} {why}, and no exit code came" + f": {said}" * bool(said)
    )


@contextlib.contextmanager
def _started(session: Session) -> Iterator[int]:
    """Yields the other end of a terminal: the plugin gives up without one."""
    ours, theirs = pty.openpty()
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(os.close, ours)
        try:
            tty.setraw(theirs)
            process = subprocess.Popen(
                session.argv,
                env=session.environ,
                cwd="/",
                stdin=theirs,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(f"cannot run {session.argv[0]}: {error.strerror}") from None
        finally:
            os.close(theirs)
        afterwards.callback(_close, process, ours, session.is_remote)
        yield ours


def _close(process: "subprocess.Popen[bytes]", terminal: int, is_remote: bool) -> None:
    """A plugin that is only killed leaves its command running until the session times out."""
    with contextlib.suppress(OSError):
        if is_remote:
            os.write(terminal, _CTRL_C)
        else:
            process.terminate()
        deadline = time.monotonic() + _CLOSE_S
        while time.monotonic() < deadline:
            if select.select([terminal], [], [], _LOOK_S)[0] and not os.read(terminal, 65536):
                break
    process.kill()
    process.wait()


def _lines(terminal: int, stop: threading.Event) -> Iterator[bytes]:
    rest, heard_at = b"", time.monotonic()
    while not stop.is_set():
        if select.select([terminal], [], [], _LOOK_S)[0]:
            data = b""
            with contextlib.suppress(OSError):  # how Linux says that the other end has gone
                data = os.read(terminal, 65536)
            if not data:
                break
            *lines, rest = (rest + data).split(b"\n")
            yield from lines
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > SILENCE_S:
            raise TimeoutError
    yield rest
