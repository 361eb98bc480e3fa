"""The agent's end of the probes under one rank's command."""

import asyncio
import contextlib
import math
import os
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from batchgang_runtime.agent.launch_ledger import LaunchLedger
from batchgang_runtime.model.variables import PROBE_JOINED, PROBE_SOCKET, PROBE_SPAWNS_RANKS
from batchgang_runtime.protocol import probe, wire
from batchgang_runtime.protocol.groups import LaunchEnded, Launching, Reached
from batchgang_runtime.protocol.probe import Attached, Finalizing, Look, RankSample, Wait
from batchgang_runtime.protocol.samples import Measure, RankUse
from batchgang_runtime.protocol.wire import Send
from batchgang_runtime.system.scripts import RANK_STARTUP

OFF_SWITCH = "BATCHGANG_NO_PROBE"
_LONGEST_SOCKET_PATH = 100
_MOST_CONNECTED = 256
_MOST_KEPT = 512
_MOST_DUMP_LINES = 2000


class ProbedProcess:
    """One Python process, and the latest that it has said."""

    def __init__(
        self, connection: socket.socket, tell: Callable[["ProbedProcess", wire.Message], None]
    ) -> None:
        self.attached = Attached(0, 0, 0, 0, 0)
        self.sample = RankSample(0, 0, probe.STARTED)
        self.error = ""  # its uncaught exception
        self.raised_at = math.inf
        self.left_at = math.inf  # when its Python began to shut down
        self.gone_at = math.inf
        self.is_finalizing = False
        self.last_waits: tuple[Wait, ...] = ()  # seen since its last new operation
        self.started_at = time.monotonic()
        self.unanswered = 0
        self.deep_unanswered = False
        self.dump: list[str] = []  # what faulthandler wrote
        self.use: RankUse | None = None
        self._owes_a_use = False
        self._connection = connection
        self._tell = tell
        self._rest = b""
        connection.setblocking(False)
        asyncio.get_running_loop().add_reader(connection, self.read)

    @property
    def alive(self) -> bool:
        return self.gone_at == math.inf

    @property
    def ended_at(self) -> float:
        return min(self.raised_at, self.left_at, self.gone_at)

    def ask(self, look: Look) -> None:
        if self.alive:
            if look.depth == probe.DEEP or not self.unanswered:
                with contextlib.suppress(OSError):
                    self._connection.send(wire.to_json(look) + b"\n")
            self.unanswered += 1
            self.deep_unanswered |= look.depth == probe.DEEP

    def measure(self) -> None:
        """The answer becomes `use`. One that comes late serves the next time."""
        if self.alive and not self._owes_a_use:
            with contextlib.suppress(OSError):
                self._connection.send(wire.to_json(Measure()) + b"\n")
                self._owes_a_use = True

    def take_use(self) -> RankUse | None:
        use, self.use = self.use, None
        return use

    def read(self) -> bool:
        """Returns whether there may be more."""
        try:
            data = self._connection.recv(wire.MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
            return False
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[: wire.MAX_MESSAGE_BYTES]
        for line in filter(None, lines):
            if not line.startswith(b"{"):
                if len(self.dump) < _MOST_DUMP_LINES:
                    self.dump.append(line.decode(errors="replace"))
            elif len(line) < wire.MAX_MESSAGE_BYTES:
                with contextlib.suppress(wire.ProtocolError):
                    self._hear(wire.parse(line))
        return True

    def close(self) -> None:
        if self.alive:
            self.gone_at = time.monotonic()
            asyncio.get_running_loop().remove_reader(self._connection)
            self._connection.close()

    def _hear(self, message: wire.Message) -> None:
        if isinstance(message, Attached):
            self.attached = message
            self.sample = RankSample(message.rank, message.world_size, probe.STARTED)
        elif isinstance(message, RankSample):
            if message.issued != self.sample.issued or not (message.error or message.leaving):
                self.last_waits = () if message.error else message.waits
            if message.leaving:
                self.left_at = min(self.left_at, time.monotonic())
            if message.error and not self.error:
                self.error, self.raised_at = message.error, time.monotonic()
            self.sample, self.unanswered, self.dump = message, 0, []
            self.deep_unanswered &= not message.deep
        elif isinstance(message, RankUse):
            self.use, self._owes_a_use = message, False
        elif isinstance(message, Finalizing):
            self.is_finalizing = True
        else:
            self._tell(self, message)


class Probes:
    """`tell` gets what code in the ranks has to say to the main node.

    `on_failed_launch` returns whether that failure ends the command.
    """

    def __init__(self, tell: Send, on_failed_launch: Callable[[LaunchEnded], bool]) -> None:
        self._on_failed_launch = on_failed_launch
        self._launched_at = -math.inf
        self.launches = LaunchLedger()
        self.processes: list[ProbedProcess] = []  # in order of their start
        self._tell = tell
        self._listener: socket.socket | None = None
        self._stack = contextlib.ExitStack()

    def open(self, environ: Mapping[str, str], scratch: Path, per_node: bool) -> dict[str, str]:
        """Returns `environ` with what starts the probe. Raises OSError."""
        roomy = len(os.fsencode(scratch)) + 30 < _LONGEST_SOCKET_PATH
        folder = tempfile.TemporaryDirectory(prefix="probe-", dir=scratch if roomy else "/tmp")
        path = f"{self._stack.enter_context(folder)}/socket"
        listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        listener.listen(_MOST_CONNECTED)
        listener.setblocking(False)
        self._listener = listener
        asyncio.get_running_loop().add_reader(listener, self.catch_up)
        stale = (PROBE_JOINED, PROBE_SPAWNS_RANKS)
        return {
            **{name: value for name, value in environ.items() if name not in stale},
            **({PROBE_SPAWNS_RANKS: "1"} if per_node else {}),
            PROBE_SOCKET: path,
            "PYTHONPATH": os.pathsep.join(filter(None, [RANK_STARTUP, environ.get("PYTHONPATH")])),
        }

    def attached(self) -> list[ProbedProcess]:
        """Returns the processes that have a probe. Others connect only to pass a message on."""
        return [each for each in self.processes if each.attached.pid]

    def trainer(self) -> ProbedProcess | None:
        """Returns the Python process under this command that trains, or that did."""
        return max(self.attached(), key=_precedence, default=None)

    def workers(self) -> list[ProbedProcess]:
        """Under a launcher, the process that stands for each rank in the latest launch."""
        known = [each for each in self.attached() if each.started_at > self._launched_at]
        if not known:
            return []
        world_size = max(known, key=_precedence).sample.world_size
        peers = [each for each in known if each.sample.world_size == world_size]
        by_rank = {each.sample.rank: each for each in sorted(peers, key=_precedence)}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def unanswered_crash(self, per_node: bool) -> ProbedProcess | None:
        """A torch script that died of an exception, which no Python caught or tried again."""
        ranks = self.workers() if per_node else list(filter(None, [self.trainer()]))
        others = [each for each in self.attached() if each not in ranks and not each.error]

        def answers(other: ProbedProcess, crashed: ProbedProcess) -> bool:
            if other.started_at > crashed.raised_at:
                return other.sample.standing >= probe.HAS_TORCH
            return other.started_at < crashed.started_at and other.ended_at > crashed.raised_at

        crashes = (
            each
            for each in ranks
            if each.error and each.sample.standing >= probe.HAS_TORCH
            if not any(answers(other, each) for other in others)
        )
        return min(crashes, key=lambda each: each.raised_at, default=None)

    def catch_up(self) -> None:
        """Hears all that has been said so far, in the order of the connections."""
        self._accept()
        for each in self.processes:
            for _ in range(16):
                if not each.alive or not each.read():
                    break

    def close(self) -> None:
        self.catch_up()
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener = None
        for each in self.processes:
            each.close()
        with contextlib.suppress(OSError):
            self._stack.close()

    def _hear(self, process: ProbedProcess, message: wire.Message) -> None:
        if isinstance(message, Launching):
            self._launched_at = process.started_at
            self.launches.begin(message)
        if isinstance(message, Reached):
            self.launches.reached += 1
        elif isinstance(message, LaunchEnded):
            self.launches.end(message)
            if not (message.code and self._on_failed_launch(message)):
                process.close()  # or it would wait to be stopped
        else:
            self._tell(message)

    def _accept(self) -> None:
        while self._listener:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            if len(self.processes) >= _MOST_KEPT:  # a script that keeps starting helpers
                gone = [each for each in self.processes if not each.alive]
                self.processes.remove(min(gone, key=lambda each: each.sample.standing))
            if sum(each.alive for each in self.processes) < _MOST_CONNECTED:
                self.processes.append(ProbedProcess(connection, self._hear))
            else:
                connection.close()


def _precedence(process: ProbedProcess) -> tuple[bool, int, float, float]:
    # A helper ends before the rank that started it, and a live wrapper is older than its script.
    return process.alive, process.sample.standing, process.gone_at, process.started_at
