"""What this node uses, from /proc, /sys and its file systems. What cannot be read is None."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from batchgang_runtime.protocol.samples import Room
from batchgang_runtime.system import efa_devices
from batchgang_runtime.system.memory import memory_limit
from batchgang_runtime.system.processes.tcp_usage import read_backlogs

_UNREADABLE = (OSError, ValueError, LookupError)
_BOUNDLESS_BYTES = 2**53  # EFS claims 8 EiB
_IDLE_AND_IO_WAIT = slice(3, 5)


@dataclass(frozen=True)
class Counters:
    """They only rise, so two of them give rates."""

    cpu_ticks: tuple[int, int] | None  # busy, and all
    network_bytes: tuple[int, int] | None  # sent and received, EFA's included
    efa_faults: int | None
    starved_s: dict[int, float]  # by pid: how long its main thread has waited for a core
    backlog_s: dict[int, float]  # by TCP connection


def read_counters(pids: Collection[int], sys_folder: Path, proc: Path = Path("/proc")) -> Counters:
    efas = efa_devices.read_counters(sys_folder).values()
    network = _network_bytes(proc)
    if network:
        sent, received = (sum(each.get(name, 0) for each in efas) for name in efa_devices.BYTES)
        network = network[0] + sent, network[1] + received
    faults = [each[name] for each in efas for name in efa_devices.FAULTS if name in each]
    starved_s = dict(_starved_s(pids, proc))
    return Counters(
        _cpu_ticks(proc), network, sum(faults) if faults else None, starved_s, read_backlogs(pids)
    )


def read_memory(proc: Path = Path("/proc"), groups: Path = Path("/sys/fs/cgroup")) -> Room | None:
    """The machine's or the container's, whichever has less left. A cache of files is free."""
    found = [memory_limit(proc / "self/cgroup", groups)]
    with contextlib.suppress(*_UNREADABLE):
        kib = dict(re.findall(r"^(Mem\w+): +(\d+)", (proc / "meminfo").read_text(), re.MULTILINE))
        total, free = (int(kib[name]) * 1024 for name in ("MemTotal", "MemAvailable"))
        found.append(Room(total - free, total))
    return min(filter(None, found), key=lambda each: each.total - each.used, default=None)


def read_room(folder: str) -> Room | None:
    try:
        facts = os.statvfs(folder)
    except OSError:
        return None
    used = (facts.f_blocks - facts.f_bfree) * facts.f_frsize
    total = used + facts.f_bavail * facts.f_frsize  # as `df` counts, without root's reserve
    return Room(used, total) if 0 < total < _BOUNDLESS_BYTES else None


def _cpu_ticks(proc: Path) -> tuple[int, int] | None:
    with contextlib.suppress(*_UNREADABLE), (proc / "stat").open() as file:
        ticks = list(map(int, file.readline().split()[1:9]))
        return sum(ticks) - sum(ticks[_IDLE_AND_IO_WAIT]), sum(ticks)
    return None


def _network_bytes(proc: Path) -> tuple[int, int] | None:
    with contextlib.suppress(*_UNREADABLE):
        rows = (line.partition(":") for line in (proc / "net/dev").read_text().splitlines()[2:])
        outward = [fields.split() for name, _, fields in rows if name.strip() != "lo"]
        return sum(int(each[8]) for each in outward), sum(int(each[0]) for each in outward)
    return None


def _starved_s(pids: Collection[int], proc: Path) -> Iterator[tuple[int, float]]:
    for pid in pids:
        with contextlib.suppress(*_UNREADABLE):
            ran_ns, waited_ns = map(int, (proc / f"{pid}/schedstat").read_text().split()[:2])
            if ran_ns:  # a kernel that keeps no such figures shows zeros
                yield pid, waited_ns / 1e9
