"""When a rank last showed a sign of progress. No I/O; in doubt, it is progress."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

_WINDOW_S = 10.0
_LEAST_CPU_S, _LEAST_CPU_SHARE = 0.035, 0.01  # a loop that only sleeps stays under both
_LEAST_TCP_BYTES_S = 1024  # above keep-alives, which NCCL sends too
_LEAST_BULK_BYTES_S = 16 * 1024
_MOST_STACKS = 1000


@dataclass(frozen=True)
class Usage:
    pids: frozenset[int]
    cpu_s: float
    least_bytes: int  # read and written
    most_bytes: int
    bulk_bytes: int  # the same, with what gloo's own threads have sent
    on_disk: bool  # a thread waits for storage, as in a long fsync
    own_cpu_s: float = 0.0  # the part of `cpu_s` that is the trainer's, and not its children's
    main_bytes: int = 0  # that the trainer's main thread has read and written


class Traffic(NamedTuple):
    """On the TCP connections that are open."""

    total_bytes: int = 0
    connections: frozenset[int] = frozenset()


class Activity:
    def __init__(self, now: float) -> None:
        self.changed_at = self.active_at = self.flowed_at = self.moved_at = now
        self._operations: Hashable = None
        self._mark = ""
        self._stacks: set[int] = set()
        self._recent: deque[tuple[float, Usage]] = deque()
        self._tcp: tuple[float, Traffic] | None = None
        self._last_stack: str | None = None
        self._connections = 0

    def note_operations(self, now: float, operations: Hashable, mark: str) -> bool:
        """Returns whether any has begun or ended. An empty `mark` was not read."""
        changed = operations != self._operations or bool(mark and self._mark not in ("", mark))
        self._operations, self._mark = operations, mark or ("" if changed else self._mark)
        if changed:
            self.note_progress(now)
        return changed

    def note_progress(self, now: float) -> None:
        self.changed_at = self.active_at = self.flowed_at = self.moved_at = now
        self._stacks.clear()
        self._recent.clear()
        self._tcp = None

    def note_stack(self, now: float, stack: str, *, polls: bool = False) -> None:
        """A line that is new is progress; a loop that polls keeps coming back to the same few."""
        if stack != self._last_stack and not polls:
            self.moved_at = now
        self._last_stack = stack
        if hash(stack) not in self._stacks:
            if len(self._stacks) >= _MOST_STACKS:
                self._stacks.clear()
            self._stacks.add(hash(stack))
            self.active_at = self.flowed_at = now

    def note_connections(self, now: float, finished: int) -> None:
        if finished != self._connections:
            self.active_at, self._connections = now, finished

    def note_usage(
        self,
        now: float,
        usage: Usage | None,
        traffic: Callable[[], Traffic],
        *,
        spins: bool = False,
    ) -> None:
        """`traffic` is costly, so it is asked only of a rank that seems idle.

        The trainer's own CPU time proves nothing if it is where a wait `spins`.
        """
        recent = self._recent
        if usage is None:  # an unfinished collective needs no more proof, but idleness does
            self.active_at = now
            return
        if not recent:
            self.active_at = self.flowed_at = now
        else:
            then, last = recent[-1]
            if usage.bulk_bytes - last.bulk_bytes > _LEAST_BULK_BYTES_S * max(now - then, 1):
                self.flowed_at = now
            if usage.main_bytes != last.main_bytes:
                self.moved_at = now
            if self._has_worked(now, usage, spins):
                self.active_at, self._tcp = now, None
                recent.clear()
            elif self._has_talked(now, traffic()):
                self.active_at = now
        recent.append((now, usage))
        while len(recent) > 1 and now - recent[1][0] >= _WINDOW_S:
            recent.popleft()

    def _has_worked(self, now: float, usage: Usage, spins: bool) -> bool:
        (since, first), (_, last) = self._recent[0], self._recent[-1]
        cpu_s = usage.cpu_s - first.cpu_s - spins * (usage.own_cpu_s - first.own_cpu_s)
        return (
            usage.on_disk
            or usage.pids != last.pids
            or usage.least_bytes > last.most_bytes
            or cpu_s >= max(_LEAST_CPU_S, _LEAST_CPU_SHARE * (now - since))
        )

    def _has_talked(self, now: float, traffic: Traffic) -> bool:
        before, self._tcp = self._tcp, (now, traffic)
        if before is None:
            return False
        then, last = before
        # The count falls when a connection closes, and takes its bytes with it.
        moved = abs(traffic.total_bytes - last.total_bytes)
        is_new = not traffic.connections <= last.connections
        return is_new or moved > _LEAST_TCP_BYTES_S * (now - then)
