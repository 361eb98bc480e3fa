"""A small process that outlives a supervisor that is killed, to kill what it had started.

The supervisor writes its children's process groups to the guard's standard input, one list a
line. The end of that input means that the supervisor has died.
"""

import signal
import sys


def watch(marker: str) -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        groups = set(map(int, line.split()))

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
