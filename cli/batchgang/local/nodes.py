"""Real `batchgang-node` processes, with the lifecycle that Batch gives them."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from batchgang.local import node_entry
from batchgang.local.plan import MAIN_NODE
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.tags import split_off_own_lines, without_routine_lines
from batchgang_runtime.system.output.console import STDERR, STDOUT
from batchgang_runtime.system.output.lines import MAX_LINE_BYTES
from batchgang_runtime.system.output.relay import Relay
from batchgang_runtime.system.processes.limits import allow_open_files
from batchgang_runtime.system.processes.signals import signals_held
from batchgang_runtime.system.processes.table import send_signal
from batchgang_runtime.system.program import Program

# A node's longest line: every byte escaped, and a tag.
_LINE_LIMIT = 4 * MAX_LINE_BYTES + 100
_REPORT_LIMIT = 2**30
_MOST_PIDS_SHOWN = 16
_STOP_MARGIN_S = 20.0  # what a healthy node may need beyond the grace period


class LocalNodes:
    def __init__(self, program: Program, grace_s: float, size: GangSize) -> None:
        self.exit_codes: dict[int, int] = {}  # in order of exit
        self.gave_up = False  # on waiting for the main node
        self.report: Report | None = None  # the main node's latest
        self._program = program
        self._size = size
        self._stop_s = grace_s + _STOP_MARGIN_S
        self._pids: dict[int, int] = {}
        self._relays: list[Relay] = []
        self._give_up_at: float | None = None
        self._changed = asyncio.Event()

    async def run(
        self,
        arguments: Sequence[str],
        environments: Sequence[Mapping[str, str]],
        folders: Sequence[Path | None],
    ) -> None:
        """Returns when every node has ended or has overstayed."""
        allow_open_files(2 * len(environments) + 256)
        # A path is safer than -m, which lets a user's random.py or queue.py shadow Python's.
        argv = [sys.executable, node_entry.__file__, *arguments]
        reports, main_nodes_end = os.pipe()
        self._relays.append(Relay(reports, self._take_reports, line_limit=_REPORT_LIMIT))
        try:
            for node, environ in enumerate(environments):  # the main node first, as on Batch
                stdin = main_nodes_end if node == MAIN_NODE else subprocess.DEVNULL
                self._start(node, argv, environ, folders[node], stdin)
        finally:
            os.close(main_nodes_end)
        if self._size.is_flexible and len(self._pids) <= _MOST_PIDS_SHOWN:
            pids = ", ".join(f"node {node} is {pid}" for node, pid in self._pids.items() if node)
            self._program.console.say(f"to rehearse a loss, kill a node by its pid: {pids}")
        self._program.signals.on_stacks_wanted = partial(self._signal, MAIN_NODE, signal.SIGUSR1)
        self._program.signals.listen(self._forward)
        await self._wait(lambda: MAIN_NODE in self.exit_codes)
        self.gave_up = MAIN_NODE not in self.exit_codes

        # Batch stops the children when the main node exits. After a success they are leaving
        # anyway, and a signal would only cut their output short.
        succeeded = self.exit_codes.get(MAIN_NODE) == 0
        self._give_up_at = None
        self._allow(self._stop_s)
        if not succeeded:
            self._program.console.hurry()
            for node in self._pids:
                self._signal(node, signal.SIGTERM)
        await self._wait(lambda: len(self.exit_codes) == len(self._pids))
        for relay in self._relays:
            relay.close()

    def _start(
        self,
        node: int,
        argv: Sequence[str],
        environ: Mapping[str, str],
        folder: Path | None,
        stdin: int,
    ) -> None:
        ended = partial(self._ended, node)
        try:
            with signals_held():
                child = self._program.children.spawn(argv, environ, ended, stdin=stdin, cwd=folder)
        except OSError as error:
            raise ConfigError(f"node {node} cannot be started: {error.strerror}") from None
        self._pids[node] = child.pid
        for pipe, fd in ((child.stdout, STDOUT), (child.stderr, STDERR)):
            congested = partial(self._program.console.congested, fd)
            self._relays.append(Relay(pipe, partial(self._deliver, fd), congested, _LINE_LIMIT))

    def _take_reports(self, lines: bytes) -> None:
        for line in lines.splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # it was killed as it wrote
                self.report = Report.from_json(json.loads(line))

    def _deliver(self, fd: int, lines: bytes) -> None:
        shown = without_routine_lines(lines) if fd == STDERR else lines
        for part, is_ours in split_off_own_lines(shown):
            self._program.console.write(fd, part, essential=is_ours)

    def _ended(self, node: int, code: int) -> None:
        self.exit_codes[node] = code
        # The main node cannot see the death of a child that had not joined yet.
        if node == MAIN_NODE or self._size.total - len(self.exit_codes) < self._size.least:
            self._allow(self._stop_s)
        self._changed.set()

    def _forward(self, number: int) -> None:
        self._signal(MAIN_NODE, number)  # it stops the rest
        self._allow(self._stop_s)

    def _signal(self, node: int, number: int) -> None:
        if node not in self.exit_codes:
            send_signal(self._pids[node], number)
            send_signal(self._pids[node], signal.SIGCONT)

    def _allow(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._give_up_at = min(deadline, self._give_up_at or deadline)
        self._changed.set()

    async def _wait(self, done: Callable[[], bool]) -> None:
        while not done():
            if self._give_up_at and any(map(self._program.console.congested, (STDOUT, STDERR))):
                self._give_up_at = time.monotonic() + self._stop_s  # they wait for our reader
            if self._give_up_at and time.monotonic() > self._give_up_at:
                return
            self._changed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 0.5 if self._give_up_at else None)
