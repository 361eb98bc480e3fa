"""Ends a family of processes: SIGTERM, a grace period, then SIGKILL."""

import asyncio
import math
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from batchgang_runtime.protocol.control import KILL_WAIT_S
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.table import Process, Traits, read_traits, send_signal
from batchgang_runtime.system.scripts import SCRIPT_TOOLS

LEFTOVER_GRACE_S = 2.0  # for processes that have no checkpoint to save


@dataclass
class StopLimits:
    """How long a stop may take. They can be cut while it is under way."""

    grace_s: float  # from SIGTERM to SIGKILL
    kill_wait_s: float = KILL_WAIT_S  # from then on, for the processes to go

    def cut(self, grace_s: float | None = None, kill_wait_s: float = math.inf) -> None:
        self.grace_s = self.grace_s if grace_s is None else min(self.grace_s, grace_s)
        self.kill_wait_s = min(self.kill_wait_s, kill_wait_s)


async def stop_family(children: Children, limits: StopLimits) -> list[int]:
    """Returns the processes that even SIGKILL did not end in time."""
    family = children.family()
    traits = {each.pid: read_traits(each.pid) for each in family} if limits.grace_s else {}
    signalled: set[int] = set()
    began = time.monotonic()
    pause_s = 0.005
    while (family or children.running) and time.monotonic() < began + limits.grace_s:
        for pid in due_for_sigterm(family, traits):
            if pid not in signalled:
                signalled.add(pid)
                send_signal(pid, signal.SIGTERM)
                send_signal(pid, signal.SIGCONT)  # a suspended process cannot act on it
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.1)
        family = children.family()

    began = time.monotonic()
    while (family or children.running) and time.monotonic() < began + limits.kill_wait_s:
        for each in family:
            send_signal(each.pid, signal.SIGKILL)
        await asyncio.sleep(0.01)
        family = children.family()
    children.reap()
    # A child whose main thread has exited looks dead, while another thread may hold its GPU.
    return sorted({each.pid for each in family} | children.running)


def due_for_sigterm(family: Sequence[Process], traits: Mapping[int, Traits]) -> list[int]:
    """`traits` describes the processes that were there when the stop began.

    Signalling whole process groups would be simpler, but it kills a rank's DataLoader workers,
    and torch answers that with an exception in the middle of the rank's last checkpoint. So a
    process's own workers, and whatever it starts in order to save, are left to it while it lives.
    A script behind a shell is signalled directly, as shells do not pass signals on.
    """
    alive = {each.pid for each in family}
    known = {each.pid: traits[each.pid] for each in family if each.pid in traits}
    written_pipes = {pipe for each in known.values() for pipe in each.output_pipes}
    trainers = [each for each in family if each.pid in known and _is_trainer(known[each.pid])]
    their_parents = {each.parent for each in trainers}
    parents = {each.parent for each in family}

    def must_wait(process: Process) -> bool:
        own = known.get(process.pid)
        if own is None:
            return process.parent in alive
        if SCRIPT_TOOLS in own.command:  # our srun would pass it on, as a task's second signal
            return process.pid in parents
        # The death of a `tee`, or of the parent in mp.spawn, would kill those who are saving.
        if not own.handles_sigterm and (
            own.input_pipe in written_pipes or process.pid in their_parents
        ):
            return True
        parent = known.get(process.parent)
        is_worker = (
            (parent is not None and own.command == parent.command)
            or "from multiprocessing." in own.command
            or "torch_shm_manager" in own.command
        )
        return process.parent in alive and is_worker and not _is_trainer(own)

    return [each.pid for each in family if not must_wait(each)]


def _is_trainer(traits: Traits) -> bool:
    """A worker of mp.spawn that expects the signal itself."""
    spawned = "from multiprocessing.spawn" in traits.command
    return spawned and traits.handles_sigterm and traits.name != "pt_data_worker"
