"""A small process that kills what a supervisor had started, if that is killed or frozen.

The supervisor writes its children's process groups to the guard's standard input, one list a
line. The end of that input means that the supervisor has died. A line `deadline TIME` gives a
moment on the monotonic clock by which another such line must have come.
"""

import os
import select
import signal
import sys
import time

_NEVER = float("inf")


def watch(marker: str) -> None:
    groups: set[int] = set()
    deadline, unread = _NEVER, b""
    while True:
        left_s = None if deadline == _NEVER else max(deadline - time.monotonic(), 0)
        if not select.select([0], [], [], left_s)[0]:
            deadline = _NEVER
            kill_all(marker, groups)
            continue
        if not (data := os.read(0, 1 << 16)):
            break
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            if line.startswith(b"deadline "):
                deadline = float(line.split()[1])
            else:
                groups = set(map(int, line.split()))
    kill_all(marker, groups)


def kill_all(marker: str, groups: set[int]) -> None:
    from pathlib import Path  # only now, to stay small while it waits

    sys.path.append(str(Path(__file__).parents[2]))
    from batchgang_runtime.system.processes.table import read_table, send_signal, with_descendants

    for _ in range(20):  # again, for whatever forked meanwhile
        found = with_descendants(read_table(marker), lambda p: p.marked or p.group in groups)
        for pid in [process.pid for process in found] + [-group for group in groups]:
            send_signal(pid, signal.SIGKILL)
        if not found:
            return


if __name__ == "__main__":
    watch(sys.argv[1])
