"""Finds the failed or missing launches that a script's exit code of 0 would hide. No I/O."""

import re
from collections.abc import Iterable

from batchgang_runtime.protocol.groups import LaunchEnded, Launching

_KILLED, _NOT_FOUND = 137, 127
_CANNOT_RUN = re.compile(r"not found|No such file or directory|Permission denied")


class LaunchLedger:
    """Counts the launches of one command. `due` is how many its script is sure to make."""

    def __init__(self) -> None:
        self._ended = 0
        self._is_open = False
        self._last_failure: LaunchEnded | None = None

    def note(self, news: Launching | LaunchEnded) -> None:
        if isinstance(news, Launching):  # it counts as killed until it reports its own end
            self._is_open, self._last_failure = True, LaunchEnded(news.what, _KILLED)
            return
        if news.code or self._is_open:
            self._last_failure = news if news.code else None
        self._is_open, self._ended = False, self._ended + 1

    def hidden_failure(self, due: int | None, errors: Iterable[str]) -> tuple[int, str] | None:
        """Returns an exit code and its reason, or None. `errors` are the script's last lines."""
        if due is not None and (failure := self._last_failure):
            return failure.code, f"its last launch, of {failure.what}, had failed"
        if self._ended < (due or 0) and any(map(_CANNOT_RUN.search, errors)):
            return _NOT_FOUND, "one of its launches could not be started"
        return None

    def misses_a_launch(self, due: int | None) -> bool:
        return due is not None and self._ended < max(due, 1)
