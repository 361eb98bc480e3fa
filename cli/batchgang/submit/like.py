"""`submit --like`: an earlier job's settings and code, from its folder in S3."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from botocore.exceptions import ClientError
from s3transfer.exceptions import RetriesExceededError

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import error_code
from batchgang.aws.identity import caller
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.settings import Settings, merged
from batchgang.submit.upload import TRANSFER
from batchgang.watch.explain.request import describe_commit
from batchgang.watch.explain.secrets import secrets_in
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.stored import stored_job_file, stored_submission
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.variables import CHECKPOINT_DIR
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.unpack import unpack

_NEW_CODE = "Add --new-code to send the working folder instead."


@dataclass(frozen=True)
class StoredCode:
    folder: Path  # where it has been unpacked, so that it is checked as any upload is
    links: Mapping[str, str]
    origin: Submission


def like(
    aws: Aws, cluster: Cluster, changes: Settings, notices: Notices, cleanup: ExitStack
) -> tuple[Settings, StoredCode | None]:
    """Returns that job's settings with the changes, and its code unless they ask for other."""
    job = find_job(aws, cluster, changes["like"])
    submission, file = _recall(aws, job)
    settings = merged(_inherited(job, submission, file, changes, notices), changes)
    _refuse_anothers_secrets(aws, job, settings, changes)

    code, uses = None, "no upload"
    if settings.get("new_code"):
        uses = "the code in this folder"
    elif file.code_key and not settings.get("no_upload"):
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="batchgang-")))
        _fetch_code(aws, job, file.code_key, folder)
        _require_requirements(job, folder, changes.get("requirements"))
        code = StoredCode(folder, file.links, submission)
        uses = f"the code that it had ({submission.folder}{describe_commit(submission.git)})"
    notices.say(f"like job {job.short_id} ({job.name}), with {uses}")
    if "from" in settings and "from" not in changes:
        notices.say(f"that job had --from {settings['from'][:8]}, so this one has it too")
    fleet = cluster.fleets.get(settings.get("fleet", ""))
    is_same_fleet = settings.get("fleet") == submission.options.get("fleet")
    if fleet and is_same_fleet and not settings.get("image") and fleet.image != submission.image:
        notices.warn(
            f"the fleet's image has changed since. That job had --image {submission.image}"
        )
    return settings, code


def _recall(aws: Aws, job: Job) -> tuple[Submission, JobFile]:
    advice = f"`batchgang status {job.short_id}` shows what is known of it."
    try:
        file = stored_job_file(aws, job)
    except ValueError as why:
        raise ConfigError(
            f"cannot read the job.json of job {job.short_id}: {why}", advice
        ) from None
    if not (submission := stored_submission(aws, job)):
        raise ConfigError(
            f"job {job.short_id} has no record of its options, as it was not submitted with "
            "`submit` or by this version of batchgang",
            advice,
        )
    return submission, file


def _inherited(
    job: Job, submission: Submission, file: JobFile, changes: Settings, notices: Notices
) -> Settings:
    """Never that job's checkpoint folder, in which a new experiment would overwrite its work."""
    env = {name: file.env[name] for name in submission.variables if name in file.env}
    settings = {**submission.options, "command": file.command, "env": env, "secret": file.secrets}
    had_a_folder = [settings.pop("resume", None), env.pop(CHECKPOINT_DIR, None)]
    chooses_one = {"resume", "from"} & changes.keys() or CHECKPOINT_DIR in changes.get("env", {})
    if any(had_a_folder) and not chooses_one:
        notices.say(
            "this job starts with an empty checkpoint folder. To go on in the one that job "
            f"{job.short_id} used, add --resume {job.short_id}"
        )
    for name in changes.get("without", []):
        key = name.lstrip("-").replace("-", "_")
        if not settings.get(key):
            had = ", ".join(each for each, value in settings.items() if value)
            raise ConfigError(f"--without {name[:80]!r}: job {job.short_id} has only {had}")
        del settings[key]
    return settings


def _refuse_anothers_secrets(aws: Aws, job: Job, settings: Settings, changes: Settings) -> None:
    fixes = {
        name: f"--env {name} or --secret {name}=ID"
        for name, value in settings.get("env", {}).items()
        if name not in changes.get("env", {}) and secrets_in([], {name: value})
    }
    if "command" not in changes and secrets_in(settings.get("command", []), {}):
        fixes["command"] = "the whole command, after --"
    if "setup" not in changes and secrets_in([settings.get("setup", "")], {}):
        fixes["--setup"] = "--setup"
    if fixes and job.user != caller(aws).name:
        what, fix = next(iter(fixes.items()))
        raise ConfigError(
            f"job {job.short_id} is not yours, and its {what} seems to hold a secret",
            f"Give your own, with {fix}.",
        )


def _require_requirements(job: Job, code: Path, file: str | None) -> None:
    if file and not os.path.isfile(code / file):  # noqa: PTH113 (Path's raises for a long name)
        raise ConfigError(
            f"--requirements is {file[:200]!r}, which is not in the code of job {job.short_id}",
            _NEW_CODE,
        )


def _fetch_code(aws: Aws, job: Job, key: str, folder: Path) -> None:
    assert job.place
    try:
        with tempfile.TemporaryFile(prefix="batchgang-") as archive:
            aws.s3.download_fileobj(job.place.bucket, key, archive, Config=TRANSFER)
            archive.seek(0)
            unpack(archive, folder)
    except ClientError as error:
        if error_code(error) not in ("404", "NoSuchKey", "InvalidObjectState"):
            raise
        raise ConfigError(f"the code of job {job.short_id} is no longer in S3", _NEW_CODE) from None
    except RetriesExceededError:
        advice = "Check your network, and try again."
        raise ConfigError(f"the download of job {job.short_id}'s code broke off", advice) from None
    except TransferError as error:
        raise ConfigError(f"job {job.short_id}: {error}", _NEW_CODE) from None
