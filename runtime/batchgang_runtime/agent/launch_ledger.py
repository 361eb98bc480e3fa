"""Finds the failed or missing launches that a script's exit code of 0 would hide. No I/O."""

import re
from collections.abc import Iterable

from batchgang_runtime.protocol.groups import LaunchEnded, Launching

_KILLED, _NOT_FOUND = 137, 127
_CANNOT_RUN = re.compile(r"not found|No such file or directory|Permission denied")


class LaunchLedger:
    """Of one command. `due` is how many launchers and sruns its script is sure to reach."""

    def __init__(self) -> None:
        self.is_open = False  # a launch has begun, and has not reported its end
        self.reached = 0
        self._last_failure: LaunchEnded | None = None

    def begin(self, launch: Launching) -> None:
        """It counts as killed until it reports its own end."""
        self.is_open, self._last_failure = True, LaunchEnded(launch.what, _KILLED)

    def end(self, ended: LaunchEnded) -> None:
        """A helper that ends beside a launch says nothing of how that goes."""
        if ended.is_a_launch or not self.is_open:
            if ended.code or self.is_open:
                self._last_failure = ended if ended.code else None
            self.is_open = False

    @property
    def last_launch_failed(self) -> bool:
        """Or has not ended yet."""
        return bool(self._last_failure and self._last_failure.is_a_launch)

    def hidden_failure(self, due: int | None, errors: Iterable[str]) -> tuple[int, str] | None:
        """Returns an exit code and its reason, or None. `errors` are the script's last lines."""
        if due is not None and (failure := self._last_failure):
            kind = "launch" if failure.is_a_launch else "step"
            return failure.code, f"its last {kind}, of {failure.what}, had failed"
        if self.reached < (due or 0) and any(map(_CANNOT_RUN.search, errors)):
            return _NOT_FOUND, "one of its launches could not be started"
        return None

    def misses_a_launch(self, due: int | None) -> bool:
        return due is not None and self.reached < max(due, 1)
