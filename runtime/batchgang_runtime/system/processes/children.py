"""Starts child processes, reaps them, and knows everything that descends from them."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from batchgang_runtime.system.processes.table import (
    Process,
    read_table,
    send_signal,
    with_descendants,
)
from batchgang_runtime.system.scripts import GUARD

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Child:
    """The caller owns both pipes."""

    pid: int
    stdout: int
    stderr: int


class Children:
    """One per process, as it reaps every child: PID 1 and a subreaper both inherit orphans.

    That rules out asyncio's own subprocesses, whose exit codes it would take.
    """

    def __init__(self) -> None:
        self._running: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], None]]] = {}
        self._groups: set[int] = set()
        self._helpers: set[int] = set()
        # Finds the processes that left their group, where there is no subreaper to adopt them.
        self._marker = f"BATCHGANG_OWNER_{os.urandom(8).hex().upper()}"
        self._adopts_orphans = _become_subreaper()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", GUARD, self._marker],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._guard.stdin
        self._guard_input = self._guard.stdin
        os.set_blocking(self._guard_input.fileno(), False)
        # The guard, and what a shell started before it exec'd us, such as a `tee` of our output.
        self._not_ours = {each.pid for each in read_table() if each.parent == os.getpid()}

    @property
    def running(self) -> set[int]:
        """The direct children that have not been reaped, helpers aside."""
        return self._running.keys() - self._helpers

    def spawn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_exit: Callable[[int], None],
        *,
        helper: bool = False,
        stdin: int = subprocess.DEVNULL,
        cwd: os.PathLike[str] | None = None,
    ) -> Child:
        """`on_exit` gets the exit code, or minus the signal. Raises OSError.

        A `helper` is no part of the family: it goes on while that is stopped.
        """
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
            pipes = []
            for _ in range(2):
                pipes.append(pipe := os.pipe())
                on_error.callback(os.close, pipe[0])
                always.callback(os.close, pipe[1])
            # In its own session, a terminal's Ctrl-C reaches it only through us.
            process = subprocess.Popen(
                argv,
                env={**environ, self._marker: "1"},
                cwd=cwd,
                stdin=stdin,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                start_new_session=True,
            )
            on_error.pop_all()
        self._running[process.pid] = (process, on_exit)
        self._set_groups(self._groups | {process.pid})
        if helper:
            self._helpers.add(process.pid)
        return Child(process.pid, pipes[0][0], pipes[1][0])

    def set_helper(self, pid: int, is_helper: bool) -> None:
        (self._helpers.add if is_helper else self._helpers.discard)(pid)

    def kill_all_at(self, deadline: float) -> None:
        """Has the guard do so unless this is called again, even if this process is frozen."""
        self._tell_guard(f"deadline {deadline}")

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            if pid == self._guard.pid:
                self._guard.returncode = os.waitstatus_to_exitcode(status)
            elif pid in self._running:
                process, on_exit = self._running.pop(pid)
                self._helpers.discard(pid)
                process.returncode = os.waitstatus_to_exitcode(status)
                on_exit(process.returncode)
        # An empty group's number may be given to a stranger.
        self._set_groups({group for group in self._groups if send_signal(-group, 0)})

    def family(self) -> list[Process]:
        """Every live process that we started, directly or not."""
        table = read_table("" if self._adopts_orphans else self._marker)
        if not table:
            return [Process(-group, 0, group) for group in self._groups - self._helpers]
        adopter = os.getpid() if self._adopts_orphans else None
        not_ours = self._not_ours - self._running.keys()
        return with_descendants(
            (
                each
                for each in table
                if each.pid not in not_ours and each.group not in self._helpers
            ),
            lambda each: each.marked or each.group in self._groups or each.parent == adopter,
        )

    def close(self) -> None:
        """Has the guard kill whatever is left, and waits for it."""
        self._guard_input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(5)

    def _set_groups(self, groups: set[int]) -> None:
        if groups != self._groups:
            self._groups = groups
            self._tell_guard(" ".join(map(str, groups)))

    def _tell_guard(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a dead guard does not end the job
            self._guard_input.write(f"{line}\n".encode())


def _become_subreaper() -> bool:
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
