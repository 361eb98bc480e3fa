"""Passes on the output of srun's tasks in whole lines. Unbuffered, Python writes word by word."""

import contextlib
import io
import select
import signal
import subprocess
import sys
import threading
from typing import IO

_LONGEST_LINE_BYTES = 2**16
_LOOK_S = 0.1
_turn = threading.Lock()


class LineRelay:
    """Owns a thread for each pipe of one task. It runs in srun's process."""

    def __init__(self, task: "subprocess.Popen[bytes]") -> None:
        self._has_ended = False
        self._threads = [
            threading.Thread(target=self._relay, args=(pipe, stream.buffer))
            for pipe, stream in ((task.stdout, sys.stdout), (task.stderr, sys.stderr))
            if pipe
        ]
        for each in self._threads:
            each.start()

    def finish(self) -> None:
        """Passes on what the task wrote, and does not wait for a daemon that holds its pipes."""
        self._has_ended = True
        for each in self._threads:
            each.join()

    def _relay(self, pipe: io.BufferedReader, stream: IO[bytes]) -> None:
        rest, last_reads = b"", 2  # for what is left, and for its end
        with pipe, contextlib.suppress(OSError):  # the task then finds its own pipe broken
            while last_reads:
                last_reads -= (is_last := self._has_ended)
                if not select.select([pipe], [], [], 0 if is_last else _LOOK_S)[0]:
                    continue
                if not (data := pipe.read1(2**20)):  # which is all that a pipe can hold
                    _write(stream, rest)
                    return
                rest += data
                end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
                end = len(rest) if len(rest) - end > _LONGEST_LINE_BYTES else end
                _write(stream, rest[:end])
                rest = rest[end:]
            _write(stream, rest)
            _hand_over(pipe, stream)


def _hand_over(pipe: IO[bytes], stream: IO[bytes]) -> None:
    """A rank that outlives its shell is saving, and a broken pipe would end that."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so it ends only with the pipe
    subprocess.Popen(["cat"], stdin=pipe, stdout=stream)


def say(line: str) -> None:
    _write(sys.stderr.buffer, f"{line}\n".encode())


def _write(stream: IO[bytes], data: bytes) -> None:
    with _turn:
        stream.write(data)
        stream.flush()
