"""Counts a rank's steps, or its collectives, and says how fast they come."""

import sys
import time
from collections import deque
from types import ModuleType

_MOST_TIMES = 4096


class Pace:
    """One thread may `note` while another `take`s."""

    def __init__(self) -> None:
        self.count = 0
        self._notes: deque[tuple[float, int]] = deque(maxlen=_MOST_TIMES)
        self._last: tuple[float, int] | None = None  # that has been taken
        self._per_s: float | None = None

    def note(self, at: float, more: int = 1) -> None:
        self.count += more
        self._notes.append((at, self.count))

    def take(self, now: float) -> tuple[list[float], float | None]:
        """Returns the new times, led by the one before them, and the pace a second."""
        new = [self._notes.popleft() for _ in range(len(self._notes))]
        notes = [self._last, *new] if self._last and len(new) < _MOST_TIMES else new
        if not notes:
            return [], None
        (first_at, first), (last_at, last) = notes[0], notes[-1]
        self._last = notes[-1]
        if last_at > first_at:
            self._per_s = (last - first) / (last_at - first_at)
        elif self._per_s and now > last_at:  # the step that is under way has taken this long
            self._per_s = min(self._per_s, 1 / (now - last_at))
        return [at for at, _ in notes], self._per_s


def count_steps(steps: Pace, torch: ModuleType) -> None:
    """Optimizers that step with no forward pass between them take one step together."""
    is_compiling, forward_passes = torch.compiler.is_compiling, torch._C._autograd._get_sequence_nr
    seen = -1

    def before_step(*_: object) -> None:
        nonlocal seen
        if not is_compiling() and (number := forward_passes()) != seen:
            seen = number
            steps.note(time.monotonic())

    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(before_step)
