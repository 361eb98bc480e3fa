"""The machine's process table: from /proc on Linux, from `ps` elsewhere."""

import contextlib
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    marked: bool = False  # its environment holds the marker that was asked for


class Traits(NamedTuple):
    """What decides how a process is stopped. Only Linux tells more than the command."""

    command: str
    name: str = ""
    handles_sigterm: bool = False
    input_pipe: str | None = None
    output_pipes: tuple[str, ...] = ()


def read_table(marker: str = "") -> list[Process]:
    """The live processes; empty where they cannot be listed."""
    return table_from_proc(marker) if sys.platform == "linux" else table_from_ps(marker)


def table_from_proc(marker: str) -> list[Process]:
    table = []
    with contextlib.suppress(OSError):
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return []  # this /proc numbers another PID namespace's processes
        for entry in os.scandir("/proc"):
            if entry.name.isdigit() and (stat := _read(entry.name, "stat")):
                state, parent, group = stat.rpartition(b")")[2].split()[:3]
                if state != b"Z":
                    marked = bool(marker) and marker.encode() in _read(entry.name, "environ")
                    table.append(Process(int(entry.name), int(parent), int(group), marked))
    return table


def table_from_ps(marker: str) -> list[Process]:
    rows = (line.split(None, 4) for line in _ps("axeww", "-o", "pid,ppid,pgid,stat,command"))
    return [
        Process(int(row[0]), int(row[1]), int(row[2]), bool(marker) and marker in row[4])
        for row in rows
        if len(row) == 5 and all(map(str.isdigit, row[:3])) and not row[3].startswith("Z")
    ]


def read_traits(pid: int) -> Traits:
    if sys.platform != "linux":
        return Traits(" ".join(_ps("-ww", "-o", "command=", "-p", str(pid))))
    status = _read(str(pid), "status").decode(errors="replace")
    facts = dict(line.split(":\t", 1) for line in status.splitlines() if ":\t" in line)
    return Traits(
        command=_read(str(pid), "cmdline").replace(b"\0", b" ").decode(errors="replace"),
        name=facts.get("Name", ""),
        handles_sigterm=bool(int(facts.get("SigCgt", "0"), 16) >> (signal.SIGTERM - 1) & 1),
        input_pipe=_pipe(pid, 0),
        output_pipes=tuple(pipe for fd in (1, 2) if (pipe := _pipe(pid, fd))),
    )


def with_descendants(table: Iterable[Process], is_root: Callable[[Process], bool]) -> list[Process]:
    """Parents come before their children, unless both are roots."""
    found: list[Process] = []
    by_parent: dict[int, list[Process]] = defaultdict(list)
    for process in table:
        (found if is_root(process) else by_parent[process.parent]).append(process)
    for process in found:  # grows as it is walked
        found.extend(by_parent.pop(process.pid, ()))
    return found


def send_signal(pid: int, number: int) -> bool:
    """A negative `pid` means a process group. Returns whether anything was there."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _read(pid: str, name: str) -> bytes:
    try:
        return Path("/proc", pid, name).read_bytes()
    except OSError:
        return b""


def _pipe(pid: int, fd: int) -> str | None:
    with contextlib.suppress(OSError):
        if (target := Path(f"/proc/{pid}/fd/{fd}").readlink().name).startswith("pipe:"):
            return target
    return None


def _ps(*arguments: str) -> list[str]:
    import subprocess  # Linux never needs it, and the guard should stay small

    try:
        done = subprocess.run(["ps", *arguments], capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return done.stdout.decode(errors="replace").splitlines()
