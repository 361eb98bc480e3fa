"""Saves the report: to the file that --report names, and for a submitted job to S3."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchgang_runtime.diagnosis.secret_values import without_secrets
from batchgang_runtime.diagnosis.verdicts import with_save_failure
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.blocking import FILE_SYSTEM_TIMEOUT_S, run_with_timeout
from batchgang_runtime.system.s3 import S3Worker
from batchgang_runtime.system.tasks import in_background, now

_STILL_STUCK_S = 2.0
_ROOM_FOR_A_REPORT = 4096
_LEAST_PATIENCE_S = 60.0  # for the final report, however long S3 has been away by then
_LONGEST_PAUSE_S = 15.0


class ReportStore:
    """A report may be saved several times as a job ends. The last one always stays."""

    def __init__(self, s3: S3Worker, on_report: Callable[[Report], None] | None = None) -> None:
        self._s3 = s3
        self._on_report = on_report
        self._copies: list[_File | _Object] = []
        self._final: Report | None = None
        self._secrets: Mapping[str, str] = {}

    def keep_out(self, secrets: Mapping[str, str]) -> None:
        """A rank's error may quote one of these variables, and a report's summary gets mailed."""
        self._secrets = secrets

    def without_secrets(self, text: str) -> str:
        """Also for whatever else the main node stores."""
        return without_secrets(text, self._secrets, {})

    async def add_file(self, name: str | None) -> None:
        """Raises ConfigError if it cannot be written."""
        if not name:
            return
        try:
            path = await run_with_timeout(partial(prepare_report, name))
        except OSError as error:
            raise _unwritable(name, error) from None
        self._copies.append(_File(path))

    def add_object(
        self, bucket: str, key: str, patience_s: float, warn: Callable[[str], None]
    ) -> None:
        """Its upload outlasts an outage of `patience_s`."""
        upload = partial(self._s3.put, bucket=bucket, key=key)
        self._copies.append(_Object(upload, patience_s, warn))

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
        """Returns the error text, or None if every copy was saved. No copy waits for another."""
        if self._secrets:
            report = report.reworded(self.without_secrets)
        if self._on_report:
            self._on_report(report)
        failures = await asyncio.gather(*(copy.save(report) for copy in self._copies))
        return next(filter(None, reversed(failures)), None)


class _Object:
    """The report in S3. A newer report takes the place of one that is still being uploaded."""

    def __init__(
        self, put: Callable[[str], Awaitable[None]], patience_s: float, warn: Callable[[str], None]
    ) -> None:
        self._put, self._patience_s, self._warn = put, patience_s, warn
        self._report: Report | None = None
        self._uploading: asyncio.Task[str | None] | None = None
        self._asked_at = 0.0
        self._failing_since: float | None = None

    async def save(self, report: Report) -> str | None:
        self._asked_at, task = now(), self._uploading
        if not task or report != self._report or (task.done() and task.result()):
            if task:
                task.cancel()
            task = self._uploading = in_background(self._upload(report, task))
            self._report = report
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def _upload(
        self, report: Report, earlier: "asyncio.Task[str | None] | None"
    ) -> str | None:
        if earlier:
            await asyncio.wait([earlier])  # until its process has been killed
        pause_s = 1.0
        while True:
            began_at = now()
            try:
                await self._put(report.to_json())
            except TransferError as error:
                if error.problem.may_pass and self._failing_since is None:
                    self._failing_since = began_at
                    self._warn(f"the report will be uploaded again, as {error}")
                if not error.problem.may_pass or now() >= self._deadline:
                    return f"the report could not be uploaded: {error}"
            else:
                self._failing_since = None
                return None
            await asyncio.sleep(min(pause_s, self._deadline - now()))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    @property
    def _deadline(self) -> float:
        """One outage is waited out once, not again for each report."""
        assert self._failing_since is not None
        least_s = min(self._patience_s, _LEAST_PATIENCE_S)
        return max(self._failing_since + self._patience_s, self._asked_at + least_s)


class _File:
    """The report on a file system that may be stuck. Its writes take turns."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._latest: Report
        self._saved: Report | None = None
        self._turn = asyncio.Lock()
        self._writing = threading.Lock()

    async def save(self, report: Report) -> str | None:
        async with self._turn:
            if report != self._saved:
                self._saved, self._latest = None, report
                timeout_s = _STILL_STUCK_S if self._writing.locked() else FILE_SYSTEM_TIMEOUT_S
                try:
                    await run_with_timeout(self._write, timeout_s)
                except OSError as error:
                    why = error.strerror or error
                    return f"the report {self._path} could not be written: {why}"
                self._saved = report
        return None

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
        try:
            draft.write_bytes(bytes(_ROOM_FOR_A_REPORT))  # an empty file fits on a full disk
        finally:
            draft.unlink(missing_ok=True)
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
