"""The agent's side of the check: it starts this node's check process and passes messages on."""

import asyncio
import contextlib
import os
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
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.scripts import CHECK_WORKER


class CheckProcess:
    """Starts the process at once, and owns it until `stop`."""

    def __init__(self, job: NodeJob, logs: CheckLogs, program: Program, send: Send) -> None:
        self._logs = logs
        self._program = program
        self._send = send
        self._errors = Tail()
        self._relays: list[Relay] = []
        self._unsent = bytearray()
        self._stopping = False
        reading, self._orders = os.pipe()
        os.set_blocking(self._orders, False)
        try:
            self._start(job, reading)
        finally:
            os.close(reading)

    def _start(self, job: NodeJob, orders: int) -> None:
        chosen = job.options.check_python
        first, *others = [chosen] if chosen else pythons_for(job.command, job.environ)
        logs = str(self._logs.new_folder())
        argv = [first, CHECK_WORKER, backend_for(job.hello), str(job.hello.nodes), logs, *others]
        environ = {**job.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(job.scratch)}
        try:
            child = self._program.children.spawn(argv, environ, self._ended, stdin=orders)
        except OSError as error:
            self._send(CheckProcessFailed(check.BAD_TORCH, f"cannot run {first}: {error.strerror}"))
            return
        tag = f"[check {job.hello.node}] ".encode() if environ.get("NCCL_DEBUG") else None
        self._relays = [
            Relay(child.stdout, self._on_news, line_limit=wire.MAX_MESSAGE_BYTES),
            Relay(child.stderr, lambda lines: self._on_errors(lines, tag)),
        ]

    def pass_on(self, order: CheckOrder) -> None:
        if isinstance(order, check.DropLogs):
            self._logs.drop_latest()
            return
        self._unsent += wire.to_json(order) + b"\n"
        asyncio.get_running_loop().add_writer(self._orders, self._write)

    async def stop(self, limits: StopLimits) -> list[int]:
        """Returns the pids that SIGKILL has not ended."""
        self._stopping = True
        asyncio.get_running_loop().remove_writer(self._orders)
        limits.cut(grace_s=0)
        survivors = await stop_family(self._program.children, limits)
        os.close(self._orders)
        for relay in self._relays:
            relay.close()
        return survivors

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
                    self._send(news)

    def _on_errors(self, lines: bytes, tag: bytes | None) -> None:
        self._errors.add(lines, time.monotonic())
        if tag:
            self._program.console.write(STDERR, tagged(tag, lines))

    def _ended(self, code: int) -> None:
        """The process never exits by itself, so even code 0 is a failure."""
        if not self._stopping:
            for relay in self._relays:
                relay.catch_up()
            found = examine(code, Tail(), self._errors, "", time.monotonic())
            reason = describe_exit(code) + (f": {found.error}" if found.error else "")
            self._send(CheckProcessFailed(check.CRASHED, reason, found.text))
