"""Saves the report to a file."""

import os
from pathlib import Path

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report


def prepare_report(name: str) -> str:
    """Returns the absolute path. Fails now, not after hours of training, if it cannot be written.

    An earlier report is removed: if this node is killed, it would pass for this job's.
    """
    try:
        path = Path(os.path.realpath(name))
        if name.endswith("/") or (path.exists() and not path.is_file()):
            raise ConfigError(f"--report is {name!r}, which is not a regular file", "Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = _draft_of(path)
        draft.touch()
        draft.unlink()
        path.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot write --report {name}: {error.strerror}", "Name a file in a writable folder."
        ) from None
    return str(path)


def write_report(name: str, report: Report) -> None:
    """Atomic: a reader sees all of it or no file. Raises OSError."""
    path = Path(os.path.realpath(name))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(report.to_json())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".batchgang-report-{os.urandom(6).hex()}")
