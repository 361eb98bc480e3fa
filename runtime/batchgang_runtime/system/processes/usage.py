"""What a rank's processes have used so far, from /proc, apart from their housekeeping threads."""

import os
from collections.abc import Collection
from pathlib import Path

from batchgang_runtime.diagnosis.hangs.activity import Usage

# Threads that tick in a rank that does nothing, by the names that their libraries give them.
_STORE = b"pt_tcpstore"
_HOUSEKEEPING = (_STORE, b"gloo_tcp_loop", b"pt_gloo", b"pt_nccl", b"NCCL", b"cuda")
_COUNTERS = (b"rchar:", b"wchar:", b"read_bytes:", b"write_bytes:")


def read_usage(pids: Collection[int], probe_threads: Collection[int], trainer: int) -> Usage | None:
    """None where the system does not tell."""
    ticks = own_ticks = least = most = bulk = main = 0
    on_disk = False
    try:
        for pid in pids:
            process = Path(f"/proc/{pid}")
            threads = {each: _stat(each) for each in (process / "task").iterdir()}
            housekeeping = [
                each
                for each, (name, _) in threads.items()
                if int(each.name) in probe_threads
                or (name.startswith(_HOUSEKEEPING) and each.name != process.name)
            ]
            # Those threads go on while we read, so their share is known only between two bounds.
            before, total, after = _bytes(*housekeeping), _bytes(process), _bytes(*housekeeping)
            least, most = least + total - after, most + total - before
            bulk += total - _bytes(
                *(each for each in housekeeping if threads[each][0].startswith(_STORE))
            )
            user, system, *of_ended_children = map(int, _stat(process)[1][11:15])
            own = user + system
            own -= sum(int(tick) for each in housekeeping for tick in threads[each][1][11:13])
            ticks += own + sum(of_ended_children)
            if pid == trainer:
                own_ticks, main = own, _bytes(process / "task" / process.name)
            on_disk |= any(fields[0] == b"D" for _, fields in threads.values())
    except (OSError, ValueError, IndexError):  # also when a thread has just ended: it is alive
        return None
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    cpu_s, own_cpu_s = ticks * tick_s, own_ticks * tick_s
    return Usage(frozenset(pids), cpu_s, least, most, bulk, on_disk, own_cpu_s, main)


def is_suspended(pid: int) -> bool:
    try:
        return _stat(Path(f"/proc/{pid}"))[1][0] in (b"T", b"t")
    except (OSError, IndexError):
        return False


def _stat(folder: Path) -> tuple[bytes, list[bytes]]:
    """The name, and the fields from the state on."""
    head, _, fields = (folder / "stat").read_bytes().rpartition(b")")
    return head.partition(b"(")[2], fields.split()


def _bytes(*folders: Path) -> int:
    lines = (line for each in folders for line in (each / "io").read_bytes().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(_COUNTERS))
