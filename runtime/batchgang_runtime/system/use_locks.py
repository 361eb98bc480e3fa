"""Lets the processes on one host take turns at changing a thing, and know if others use it."""

import contextlib
import fcntl
import os
from pathlib import Path

_NOTE_BYTES = 4096


class UseLock:
    """Two lock files beside `path`. The kernel frees them however their holder dies.

    No method waits. All may raise OSError.
    """

    def __init__(self, path: Path) -> None:
        self._turn_file = path.with_name(f"{path.name}.turn")
        self._use_file = path.with_name(f"{path.name}.use")
        self._turn: int | None = None
        self._use: int | None = None

    def take_turn(self) -> bool:
        """Returns False if another process has the turn."""
        with contextlib.suppress(FileNotFoundError):  # the last user has just removed it all
            self._turn_file.parent.mkdir(parents=True, exist_ok=True)
            self._turn = _lock(self._turn_file, fcntl.LOCK_EX)
        self.leave_note("")
        return self._turn is not None

    def end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            os.close(turn)

    def leave_note(self, text: str) -> None:
        """Tells those who wait for the turn how far its holder has come."""
        if self._turn is not None:
            with contextlib.suppress(OSError):  # a full disk gets a better error elsewhere
                os.pwrite(self._turn, text.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES), 0)

    def read_note(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._turn_file.read_text("utf-8", "replace").strip()
        return ""

    def others_use_it(self) -> bool:
        """Only for the holder of the turn, before `begin_use` or after `end_use`."""
        probe = _lock(self._use_file, fcntl.LOCK_EX)
        if probe is not None:
            os.close(probe)
        return probe is None

    def begin_use(self) -> None:
        """Only for the holder of the turn."""
        self._use = _lock(self._use_file, fcntl.LOCK_SH)

    def end_use(self) -> None:
        use, self._use = self._use, None
        if use is not None:
            os.close(use)

    def remove(self) -> None:
        """Only for the holder of the turn, when nobody uses the thing."""
        self._use_file.unlink(missing_ok=True)
        self._turn_file.unlink(missing_ok=True)


def _lock(file: Path, kind: int) -> int | None:
    """Returns the descriptor that holds the lock, or None if it is taken."""
    with contextlib.ExitStack() as unless_locked:
        fd = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        unless_locked.callback(os.close, fd)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), file.stat()):  # or it was removed meanwhile
                unless_locked.pop_all()
                return fd
    return None
