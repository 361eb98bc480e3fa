"""Saves the report: to the file that --report names, and for a submitted job to S3."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.diagnosis.conclusion import with_save_failure
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.blocking import FILE_SYSTEM_TIMEOUT_S, run_with_timeout
from batchgang_runtime.system.s3 import S3Worker
from batchgang_runtime.system.tasks import in_background

_STILL_STUCK_S = 2.0


class ReportStore:
    """A report may be saved several times as a job ends. The last one always stays."""

    def __init__(self, s3: S3Worker) -> None:
        self._s3 = s3
        self._copies: list[_Copy] = []
        self._final: Report | None = None

    async def add_file(self, name: str | None) -> None:
        """Raises ConfigError if it cannot be written."""
        if not name:
            return
        try:
            path = await run_with_timeout(partial(prepare_report, name))
        except OSError as error:
            raise _unwritable(name, error) from None
        self._copies.append(_Copy(_File(path).write, f"the report {path} could not be written"))

    def add_object(self, bucket: str, key: str) -> None:
        def upload(report: Report) -> Awaitable[None]:
            return self._s3.put(report.to_json(), bucket, key)

        self._copies.append(_Copy(upload, "the report could not be uploaded"))

    def save_early(self, report: Report) -> "asyncio.Task[str | None]":
        """For when the node may be killed before its final report."""
        return in_background(self._save(report))

    async def save_final(self, report: Report) -> Report:
        """Returns the report as it stands afterwards: one that was not saved is no success."""
        if report is not self._final and (failure := await self._save(report)):
            report = replace(report, verdict=with_save_failure(report.verdict, failure))
            await self._save(report)  # to wherever still takes it
        self._final = report
        return report

    async def _save(self, report: Report) -> str | None:
        """Returns the error text, or None if every copy was saved."""
        failures = await asyncio.gather(*(copy.save(report) for copy in self._copies))
        return next(filter(None, reversed(failures)), None)


class _Copy:
    """One place for the report. Its writes take turns, and wait for no other place."""

    def __init__(self, write: Callable[[Report], Awaitable[None]], if_it_fails: str) -> None:
        self._write = write
        self._if_it_fails = if_it_fails
        self._saved: Report | None = None
        self._turn = asyncio.Lock()

    async def save(self, report: Report) -> str | None:
        async with self._turn:
            if report != self._saved:
                self._saved = None
                try:
                    await self._write(report)
                except (OSError, TransferError) as error:
                    return f"{self._if_it_fails}: {getattr(error, 'strerror', None) or error}"
                self._saved = report
        return None


class _File:
    def __init__(self, path: str) -> None:
        self._path = path
        self._latest: Report
        self._writing = threading.Lock()

    async def write(self, report: Report) -> None:
        self._latest = report
        still_stuck = self._writing.locked()
        await run_with_timeout(
            self._write, _STILL_STUCK_S if still_stuck else FILE_SYSTEM_TIMEOUT_S
        )

    def _write(self) -> None:
        # A write that timed out may yet go through, and must not replace a later one.
        with self._writing:
            write_report(self._path, self._latest)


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
        raise _unwritable(name, error) from None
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


def _unwritable(name: str, error: OSError) -> ConfigError:
    reason = error.strerror or error
    return ConfigError(
        f"cannot write --report {name}: {reason}", "Name a file in a writable folder."
    )


def _draft_of(path: Path) -> Path:
    return path.with_name(f".batchgang-report-{os.urandom(6).hex()}")
