"""One piece of the check's work, in a fork of the check's process."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

from batchgang_runtime.diagnosis.exits.evidence import Evidence, examine
from batchgang_runtime.diagnosis.exits.tracebacks import Tail
from batchgang_runtime.model.phrases import describe_exit, shorten
from batchgang_runtime.protocol import wire
from batchgang_runtime.protocol.check import CheckNews

Tell = Callable[[CheckNews], None]


def tell_through(fd: int) -> Tell:
    def tell(news: CheckNews) -> None:
        with open(fd, "wb", closefd=False) as pipe:
            pipe.write(b"\n" + wire.to_json(news) + b"\n")

    return tell


class Fork:
    def __init__(self, work: Callable[[Tell], None], output: Path) -> None:
        self.reaped = False
        self.output = ""  # once it is reaped
        self._unread = b""
        self._file = output.open("w+b")
        self.news, writing = os.pipe()
        with warnings.catch_warnings():  # of threads: torch's are idle, and made to be forked
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if self.pid == 0:
            self._live(work, writing)
        os.close(writing)

    def read_lines(self) -> bytes | None:
        """None once it has ended."""
        if not (data := os.read(self.news, 1 << 16)):
            return None
        whole, newline, self._unread = (self._unread + data).rpartition(b"\n")
        return whole + newline

    def reap(self) -> tuple[int, str, Evidence]:
        """Its exit code, that and its error in words, and the evidence."""
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.reaped = True
        os.close(self.news)
        with self._file as file:
            file.seek(0)
            output = file.read(1 << 22)
        self.output = output.decode(errors="replace")
        tail = Tail()
        tail.add(output, 0)
        evidence = examine(code, Tail(), tail, "", 0)
        error = f": {shorten(evidence.error, 300)}" if evidence.error else ""
        return code, describe_exit(code) + error, evidence

    def _live(self, work: Callable[[Tell], None], news: int) -> None:
        code = 1
        try:
            for fd in (1, 2):
                os.dup2(self._file.fileno(), fd)
            work(tell_through(news))
            code = 0
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(code)
