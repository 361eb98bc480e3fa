"""The agent's side of the process that watches the GPUs while the ranks run."""

import asyncio
import contextlib
import os
import signal
from collections import deque
from dataclasses import replace

from batchgang_runtime.launchers.pythons import pythons_for
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import describe_exit
from batchgang_runtime.protocol import wire
from batchgang_runtime.protocol.samples import GpusInUse, GpuUse
from batchgang_runtime.protocol.training import GpusRead, Xid
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.output.relay import Relay
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.table import send_signal
from batchgang_runtime.system.scripts import GPU_WORKER

_ANSWER_S = 5.0  # the main node waits 6 s for even the shortest stop
_MOST_USES = 30


class GpuWatch:
    """Starts the process at once, and owns it until `close`."""

    def __init__(self, job: NodeJob, children: Children, send: Send) -> None:
        self._send = send
        self._reading: asyncio.Future[GpusRead] = asyncio.get_running_loop().create_future()
        self._relays: list[Relay] = []
        self._uses: deque[GpusInUse] = deque(maxlen=_MOST_USES)
        self._unknown = tuple(map(GpuUse, range(job.hello.gpus)))
        self._pid = 0
        python = job.options.check_python or pythons_for(job.command, job.environ)[0]
        questions, self._questions = os.pipe()
        try:
            child = children.spawn(
                [python, GPU_WORKER], job.environ, self._ended, helper=True, stdin=questions
            )
        except OSError as error:
            self._answer(GpusRead(error=f"cannot run {python}: {error.strerror}"))
        else:
            self._pid = child.pid
            self._relays = [Relay(child.stdout, self._on_news), Relay(child.stderr, lambda _: None)]
        finally:
            os.close(questions)

    async def report(self) -> None:
        """Tells the main node what has become of the GPUs."""
        with contextlib.suppress(OSError):
            os.write(self._questions, b"\n")
        await asyncio.wait([self._reading], timeout=_ANSWER_S)
        self._answer(GpusRead(error=f"NVML gave no answer in {_ANSWER_S:g} s"))
        self._send(self._reading.result())

    def take_uses(self) -> tuple[GpuUse, ...]:
        """The latest figures, with how busy each GPU has been since the last call."""
        readings = [each for reading in self._uses for each in reading.gpus]
        latest = self._uses[-1].gpus if self._uses else self._unknown
        self._uses.clear()

        def averaged(use: GpuUse) -> GpuUse:
            busy = [each.busy for each in readings if each.gpu == use.gpu and each.busy is not None]
            return replace(use, busy=round(sum(busy) / len(busy), 3) if busy else None)

        return tuple(map(averaged, latest))

    def close(self) -> None:
        os.close(self._questions)
        if self._pid:
            send_signal(self._pid, signal.SIGKILL)
        for relay in self._relays:
            relay.close()

    def _on_news(self, lines: bytes) -> None:
        for line in lines.splitlines():
            with contextlib.suppress(wire.ProtocolError):  # a sitecustomize may print
                match wire.parse(line):
                    case Xid() as xid:
                        self._send(xid)
                    case GpusInUse() as uses:
                        self._uses.append(uses)
                    case GpusRead() as reading:
                        self._answer(reading)

    def _ended(self, code: int) -> None:
        self._pid = 0
        for relay in self._relays:
            relay.catch_up()
        self._answer(GpusRead(error=f"the process that asks NVML {describe_exit(code)}"))

    def _answer(self, reading: GpusRead) -> None:
        if not self._reading.done():
            self._reading.set_result(reading)
