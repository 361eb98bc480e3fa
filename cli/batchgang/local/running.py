"""The jobs that `local` is running for this user, so that another terminal can look into them."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from batchgang.local.run_folder import locked

_PREFIX = "batchgang-live-"
_FILE = "live.json"


@contextlib.contextmanager
def announced(job_id: str) -> Iterator[Path | None]:
    """Yields the file for the job's snapshot, or None if there is no room for it."""
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):
            folder = tempfile.TemporaryDirectory(
                prefix=f"{_PREFIX}{job_id}.", ignore_cleanup_errors=True
            )
            file = Path(stack.enter_context(folder), _FILE)
            stack.enter_context(locked(file.parent))
        yield file


def running_jobs() -> dict[str, Path]:
    """Each one's snapshot file by its id, the oldest first. A killed job's folder is not locked."""
    found = {}
    for folder in sorted(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == os.getuid() and _is_held(folder):
                found[folder.name.removeprefix(_PREFIX).partition(".")[0]] = folder / _FILE
    return found


def _is_held(folder: Path) -> bool:
    with locked(folder, shared=True) as is_ours:
        return not is_ours
