"""`batchgang shared rm`."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.shared.job import SharedJob
from batchgang.shared.paths import in_full, overlap, under_shared
from batchgang.watch.jobs.checkpoints import through_links
from batchgang.watch.jobs.fetch import describe, unfinished
from batchgang.watch.jobs.record import SHARED_JOB, Job, read_job
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import VARIABLES
from batchgang_runtime.model.variables import CHECKPOINT_DIR, SHARED_PATH


def remove_files(job: SharedJob, named: list[str], recursive: bool, yes: bool) -> int:
    """Returns the exit code."""
    paths = list(map(under_shared, named))
    if "." in paths:
        raise ConfigError(f"{SHARED_PATH} itself cannot be removed", "Name what is in it.")
    _folders_in_use(job, paths)
    job.plan("rm")
    names, terminal = ", ".join(map(in_full, paths)), Terminal()
    if not yes and not _user_agrees(f"Remove {names}{', with all in it' * recursive}, for good?"):
        terminal.error("Nothing was removed.")
        return 1

    def go_ahead() -> None:
        # Only now: while the host started, someone may have resumed from one of these.
        in_use = _folders_in_use(job, paths)
        job.send_request({"paths": paths, "recursive": recursive, "in_use": in_use})

    job.run(go_ahead)
    terminal.out(f"Removed {names}")
    return 0


def checkpoint_folders(
    job_id: str, variables: Mapping[str, str], job_file: Mapping[str, Any]
) -> Iterator[str]:
    """Yields the folders, relative to /shared, that a job saves checkpoints to or copies."""
    variables = {**variables, **job_file.get("env", {})}
    usual = PurePosixPath(SHARED_PATH, "checkpoints")
    folders = [variables.get(CHECKPOINT_DIR) or usual / (job_file.get("checkpoint_id") or job_id)]
    if earlier := job_file.get("copy_checkpoints"):
        folders.append(usual / earlier)
    if own := variables.get(VARIABLES["checkpoints"]):
        folders.append(own)
    for each in folders:
        folder = PurePosixPath(through_links(str(each), job_file.get("links", {})))
        if folder.is_relative_to(SHARED_PATH):
            yield str(folder.relative_to(SHARED_PATH))


def _folders_in_use(job: SharedJob, paths: list[str]) -> dict[str, str]:
    """Maps checkpoint folders to their unfinished jobs. Raises ConfigError if a path overlaps."""
    queues = job.cluster.queues
    ids = (
        e["jobId"] for e in unfinished(job.aws, queues) if not e["jobName"].startswith(SHARED_JOB)
    )
    in_use = {}
    for record in describe(job.aws, ids):
        other = read_job(record)
        for folder in checkpoint_folders(other.id, other.variables, _job_file(job.aws, other)):
            in_use[folder] = other.short_id
            if any(overlap(path, folder) for path in paths):
                raise ConfigError(
                    f"{in_full(folder)} holds the checkpoints of job {other.short_id}, "
                    f"which is {other.status}",
                    f"Wait for it to end, or run `batchgang cancel {other.short_id}`.",
                )
    return in_use


def _job_file(aws: Aws, job: Job) -> dict[str, Any]:
    """Returns job.json as plain data, since a newer batchgang may have written it."""
    if job.place is None:
        return {}
    try:
        stored = aws.s3.get_object(Bucket=job.place.bucket, Key=job.place.job_file_key)
        return dict(json.load(stored["Body"]))
    except ClientError as error:
        if error_code(error) != "NoSuchKey":
            raise
        return {}
    except (ValueError, TypeError):
        raise ConfigError(
            f"the job.json of job {job.short_id} is damaged, so its checkpoint folder is unknown",
            f"Wait for it to end, or run `batchgang cancel {job.short_id}`.",
        ) from None


def _user_agrees(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("rm asks first, and there is no terminal to ask on", "Pass --yes.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
