"""`batchgang shared put`: the files go to the job's folder in S3, and the job moves them on."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from rich.filesize import decimal

from batchgang.notices import Notices
from batchgang.shared.job import SharedJob
from batchgang.shared.on_node import FILE, FILES, FOLDER, LINK, OTHER, walk
from batchgang.shared.paths import in_full, names_a_folder, under_shared
from batchgang.watch.outputs.summary import some_of, visible
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import SHARED_PATH

_FILES_PER_ROUND = 1000

Entries = list[dict[str, Any]]


def put_files(job: SharedJob, source: str, to: str, overwrite: bool) -> None:
    path, terminal = under_shared(to), Terminal()
    top, name = Path(os.path.realpath(source)), Path(os.path.abspath(source)).name  # noqa: PTH100
    if names_a_folder(to) or path == ".":
        path = str(PurePosixPath(path, name))
    entries = read_source(source, top)
    if outer := [each["path"] for each in entries if _leads_out(each, top)]:
        terminal.warn(f"these links are copied, but not what they lead to:\n{some_of(outer)}")
    size = sum(each["size"] for each in entries)
    what = f"{count(sum(each['kind'] != FOLDER for each in entries), 'file')} ({decimal(size)})"
    job.plan("put")
    terminal.say(f"uploading {what}")
    try:
        _upload(job, top, entries, size)
        job.send_request({"path": path, "name": name, "entries": entries, "overwrite": overwrite})
        answer = job.run()
    except BaseException:
        if not job.has_answered:  # a job that answers has deleted the uploads
            url = job.place.url + FILES
            terminal.say(f"what was uploaded may stay in {url}, billed until it is deleted")
        raise
    terminal.out(f"Copied {what} to {in_full(answer['path'])}")


def read_source(source: str, top: Path) -> Entries:
    """Lists what is to be copied. Raises ConfigError rather than leave anything out."""
    if not source:
        raise ConfigError("'' is not a path", "Name a file or folder.")
    try:
        Path(source).stat()
        entries = list(walk(top))
    except OSError as error:
        raise _unreadable(error) from None
    if special := [each["path"] for each in entries if each["kind"] == OTHER]:
        raise ConfigError(
            f"{visible(source)} holds what is no file, folder or link:",
            f"{some_of(special)}\nMove them away first.",
        )
    for entry in entries:
        path = top / entry["path"]
        if entry["kind"] == FILE and not os.access(path, os.R_OK):
            raise ConfigError(f"cannot read {visible(str(path))}: Permission denied")
        if entry["kind"] == LINK and Path(entry["target"]).is_absolute():
            real = Path(os.path.realpath(path))
            if real.is_relative_to(top):  # this machine's path would lead nowhere on a node
                entry["target"] = os.path.relpath(real, path.parent)
    return entries


def _leads_out(entry: dict[str, Any], top: Path) -> bool:
    if entry["kind"] != LINK or PurePosixPath(entry["target"]).is_relative_to(SHARED_PATH):
        return False
    return not Path(os.path.realpath(top / entry["path"])).is_relative_to(top)


def _upload(job: SharedJob, top: Path, entries: Entries, size: int) -> None:
    files = [(n, str(top / each["path"])) for n, each in enumerate(entries) if each["kind"] == FILE]
    config = TransferConfig(preferred_transfer_client="classic", max_concurrency=16)
    bucket, prefix = job.place.bucket, job.place.prefix + FILES
    try:
        with (
            Notices().progress("uploading", size) as advance,
            create_transfer_manager(job.aws.s3, config) as manager,
        ):
            progress = [ProgressCallbackInvoker(advance)]
            for start in range(0, len(files), _FILES_PER_ROUND):
                uploads = [
                    manager.upload(path, bucket, f"{prefix}{number}", subscribers=progress)
                    for number, path in files[start : start + _FILES_PER_ROUND]
                ]
                for upload in uploads:
                    upload.result()
    except OSError as error:
        if not error.filename:  # some of botocore's errors are OSErrors too
            raise
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> ConfigError:
    return ConfigError(f"cannot read {visible(str(error.filename)[:300])}: {error.strerror}")
