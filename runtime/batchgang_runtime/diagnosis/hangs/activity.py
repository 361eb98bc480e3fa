"""When a rank last showed a sign of progress. No I/O; in doubt, it is progress."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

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


class Activity:
    def __init__(self, now: float) -> None:
        self.changed_at = self.active_at = self.flowed_at = now
        self._operations: Hashable = None
        self._mark = ""
        self._stacks: set[int] = set()
        self._recent: deque[tuple[float, Usage]] = deque()
        self._tcp: tuple[float, int] | None = None

    def note_operations(self, now: float, operations: Hashable, mark: str) -> bool:
        """Returns whether any has begun or ended. An empty `mark` was not read."""
        changed = operations != self._operations or bool(mark and self._mark not in ("", mark))
        self._operations, self._mark = operations, mark or ("" if changed else self._mark)
        if changed:
            self.note_progress(now)
        return changed

    def note_progress(self, now: float) -> None:
        self.changed_at = self.active_at = self.flowed_at = now
        self._stacks.clear()
        self._recent.clear()
        self._tcp = None

    def note_stack(self, now: float, stack: str) -> None:
        """A line that is new is progress; a loop that polls keeps coming back to the same few."""
        if hash(stack) not in self._stacks:
            if len(self._stacks) >= _MOST_STACKS:
                self._stacks.clear()
            self._stacks.add(hash(stack))
            self.active_at = self.flowed_at = now

    def note_usage(self, now: float, usage: Usage | None, tcp_bytes: Callable[[], int]) -> None:
        """`tcp_bytes` is costly, so it is asked only of a rank that seems idle."""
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
            if self._has_worked(now, usage):
                self.active_at, self._tcp = now, None
                recent.clear()
            elif self._has_talked(now, tcp_bytes()):
                self.active_at = now
        recent.append((now, usage))
        while len(recent) > 1 and now - recent[1][0] >= _WINDOW_S:
            recent.popleft()

    def _has_worked(self, now: float, usage: Usage) -> bool:
        (since, first), (_, last) = self._recent[0], self._recent[-1]
        return (
            usage.on_disk
            or usage.pids != last.pids
            or usage.least_bytes > last.most_bytes
            or usage.cpu_s - first.cpu_s >= max(_LEAST_CPU_S, _LEAST_CPU_SHARE * (now - since))
        )

    def _has_talked(self, now: float, tcp_bytes: int) -> bool:
        last, self._tcp = self._tcp, (now, tcp_bytes)
        if last is None:
            return False
        # The count falls when a connection closes, and takes its bytes with it.
        return abs(tcp_bytes - last[1]) > _LEAST_TCP_BYTES_S * (now - last[0])
