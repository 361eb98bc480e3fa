"""The agent's side of the check: it starts this node's check process and passes messages on."""

import asyncio
import contextlib
import os
import signal
import time

from batchgang_runtime.agent.check_logs import CheckLogs
from batchgang_runtime.diagnosis.exits.evidence import examine
from batchgang_runtime.diagnosis.exits.tracebacks import Tail
from batchgang_runtime.launchers.pythons import pythons_for
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import describe_exit
from batchgang_runtime.protocol import check, wire
from batchgang_runtime.protocol.check import (
    CheckNews,
    CheckOrder,
    CheckProcessFailed,
    backend_for,
)
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.output.console import STDERR
from batchgang_runtime.system.output.lines import tagged
from batchgang_runtime.system.output.relay import Relay
from batchgang_runtime.system.processes.stopping import StopLimits, stop_family
from batchgang_runtime.system.processes.table import send_signal
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.scripts import CHECK_WORKER


class CheckProcess:
    """Starts the process at once. It serves one check from each `begin` to the next `stop`.

    Between checks it is a helper, which the stops of the setup and the ranks leave alone.
    """

    def __init__(self, job: NodeJob, logs: CheckLogs, program: Program) -> None:
        self._logs = logs
        self._program = program
        self._send: Send | None = None  # during a check
        self._pid = 0
        self._failure: CheckProcessFailed | None = None
        self._stays_warm = self._is_busy = False
        self._errors = Tail()
        self._relays: list[Relay] = []
        self._unsent = bytearray()
        self._is_closed = False
        reading, self._orders = os.pipe()
        os.set_blocking(self._orders, False)
        try:
            self._start(job, reading)
        finally:
            os.close(reading)

    def _start(self, job: NodeJob, orders: int) -> None:
        chosen = job.options.check_python
        first, *others = [chosen] if chosen else pythons_for(job.command, job.environ)
        logs = str(self._logs.root)
        argv = [first, CHECK_WORKER, backend_for(job.hello), str(job.hello.nodes), logs, *others]
        environ = {**job.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(job.scratch)}
        try:
            child = self._program.children.spawn(
                argv, environ, self._ended, helper=True, stdin=orders
            )
        except OSError as error:
            self._tell(CheckProcessFailed(check.BAD_TORCH, f"cannot run {first}: {error.strerror}"))
            return
        self._pid = child.pid
        tag = f"[check {job.hello.node}] ".encode() if environ.get("NCCL_DEBUG") else None
        self._relays = [
            Relay(child.stdout, self._on_news, line_limit=wire.MAX_MESSAGE_BYTES),
            Relay(child.stderr, lambda lines: self._on_errors(lines, tag)),
        ]

    @property
    def is_usable(self) -> bool:
        return not self._is_closed and not self._failure

    def begin(self, send: Send, *, stays_warm: bool) -> None:
        self._send, self._stays_warm = send, stays_warm
        self._set_helper(False)
        self.pass_on(check.BeginCheck(self._logs.next_number()))
        if self._failure:
            send(self._failure)

    def pass_on(self, order: CheckOrder) -> None:
        if isinstance(order, check.DropLogs):
            self._logs.drop_latest()
            return
        self._is_busy = True
        self._unsent += wire.to_json(order) + b"\n"
        asyncio.get_running_loop().add_writer(self._orders, self._write)

    async def stop(self, limits: StopLimits) -> list[int]:
        """Returns the pids that SIGKILL has not ended."""
        self._send = None
        if self._stays_warm and self.is_usable and not self._is_busy:
            self._set_helper(True)
        else:  # a fork of a check that was cut short may hold a GPU
            self.close()
        limits.cut(grace_s=0)
        return await stop_family(self._program.children, limits)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self._pid:
                send_signal(-self._pid, signal.SIGKILL)
            asyncio.get_running_loop().remove_writer(self._orders)
            os.close(self._orders)
            for relay in self._relays:
                relay.close()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._orders, self._unsent)]
        except BlockingIOError:
            return
        except OSError:  # its exit says the rest
            self._unsent.clear()
        if not self._unsent:
            asyncio.get_running_loop().remove_writer(self._orders)

    def _on_news(self, lines: bytes) -> None:
        for line in lines.splitlines():
            with contextlib.suppress(wire.ProtocolError):  # a sitecustomize may print
                if isinstance(news := wire.parse(line), CheckNews):
                    self._tell(news)

    def _tell(self, news: CheckNews) -> None:
        if isinstance(news, CheckProcessFailed):
            self._failure = news
        elif isinstance(news, check.NodeFacts | check.PathsTried | check.TrialEnded):
            self._is_busy = False
        if self._send:
            self._send(news)

    def _set_helper(self, is_helper: bool) -> None:
        if self._pid:
            self._program.children.set_helper(self._pid, is_helper)

    def _on_errors(self, lines: bytes, tag: bytes | None) -> None:
        self._errors.add(lines, time.monotonic())
        if tag:
            self._program.console.write(STDERR, tagged(tag, lines))

    def _ended(self, code: int) -> None:
        """The process never exits by itself, so even code 0 is a failure."""
        self._pid = 0
        if not self._is_closed:
            for relay in self._relays:
                relay.catch_up()
            found = examine(code, Tail(), self._errors, "", time.monotonic())
            reason = describe_exit(code) + (f": {found.error}" if found.error else "")
            self._tell(CheckProcessFailed(check.CRASHED, reason, found.text))
