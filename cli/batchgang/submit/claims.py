"""Keeps two unfinished jobs out of one checkpoint folder.

Batch's list of unfinished jobs says who uses a folder, whichever batchgang submitted them. A claim,
one small object for each folder, covers the time before a job is on that list. It changes only by
conditional writes, so of two submits one wins. It is never deleted, which submitters may not do,
and nothing is lost if a lifecycle rule removes an old one.
"""

import hashlib
import json
import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import BOTO_ERRORS, error_code, is_denied
from batchgang.aws.session import Aws
from batchgang.watch.jobs.checkpoints import checkpoint_folder, folder_by_id
from batchgang.watch.jobs.fetch import describe, unfinished
from batchgang.watch.jobs.find import jobs_of
from batchgang.watch.jobs.live import is_held
from batchgang.watch.jobs.record import Job, read_job
from batchgang_infra.names import JOBS_PREFIX
from batchgang_runtime.model.errors import ConfigError

LEASE_S = 120  # how long a claim holds with no job to show for it
_CLAIMS_PREFIX = f"{JOBS_PREFIX}claims/"
_LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_MOST_RACES = 4
_READERS = 16


@dataclass(frozen=True)
class Claim:
    """As it was read. One with no `owner` is free."""

    etag: str | None = None  # None if there is no object
    owner: str | None = None  # the job's folder in S3, which is known before its id
    job_id: str | None = None
    age_s: float = math.inf  # by S3's clock, as the submitters' may differ


@dataclass(frozen=True)
class SharedFolder:
    """A checkpoint folder on /shared, as the submit of one job sees it."""

    cluster: Cluster
    path: str
    owner: str
    before: Collection[str] = ()  # the ids of jobs that will have ended when this one starts

    def require_free(self, aws: Aws) -> Claim:
        """Raises ConfigError if a job uses the folder or is about to. It changes nothing."""
        claim = self._read(aws)
        if claim.owner == self.owner:  # a write whose answer was lost
            return claim
        # By its id too, as Batch's lists may lag.
        claimant = next(map(read_job, describe(aws, filter(None, [claim.job_id]))), None)
        if user := (claimant if claimant and self._is_rival(claimant) else self._user(aws)):
            raise in_use(aws, user, self.path)
        if claim.owner and not claimant and claim.age_s < LEASE_S:
            raise ConfigError(
                f"another job is being submitted with the checkpoint folder {self.path}, "
                "and two jobs must not share one",
                "`batchgang ls` will show it. If that submit died, the folder is free again in "
                f"{math.ceil(LEASE_S - claim.age_s)} s.",
            )
        return claim

    def claim(self, aws: Aws) -> str:
        """Returns the claim's ETag. Raises ConfigError."""
        for _ in range(_MOST_RACES):
            if etag := self._write(aws, self.require_free(aws).etag, owner=self.owner):
                return etag
        raise ConfigError(
            f"other submits keep claiming the checkpoint folder {self.path}", "Try again."
        )

    def confirm(self, aws: Aws, etag: str, job_id: str) -> bool:
        """False if this submit stalled past its lease, and another took the folder."""
        if self._write(aws, etag, owner=self.owner, job_id=job_id):
            return True
        return self._read(aws).owner in (self.owner, None)

    def release(self, aws: Aws, etag: str) -> None:
        with suppress(*BOTO_ERRORS):  # the lease ends it too
            self._write(aws, etag, released_by=self.owner)

    @property
    def _where(self) -> Any:
        digest = hashlib.sha256(self.path.encode(errors="backslashreplace")).hexdigest()
        return {"Bucket": self.cluster.bucket, "Key": f"{_CLAIMS_PREFIX}{digest}.json"}

    def _read(self, aws: Aws) -> Claim:
        try:
            answer = aws.s3.get_object(**self._where)
        except ClientError as error:
            if error_code(error) == "NoSuchKey":
                return Claim()
            if error_code(error) == "InvalidObjectState":  # archived, so long past its lease
                return Claim(aws.s3.head_object(**self._where)["ETag"])
            raise
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        age_s = (now - answer["LastModified"]).total_seconds()
        try:
            facts = dict(json.loads(answer["Body"].read()))
        except (ValueError, TypeError):  # jobs may write here too
            facts = {}
        return Claim(answer["ETag"], facts.get("owner"), facts.get("job_id"), age_s)

    def _write(self, aws: Aws, etag: str | None, **facts: str) -> str | None:
        """Returns the new ETag, or None if the claim is no longer the one that was read."""
        condition: Any = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        body = json.dumps({"folder": self.path, **facts}).encode()
        try:
            return aws.s3.put_object(**self._where, Body=body, **condition)["ETag"]
        except ClientError as error:
            if error_code(error) in _LOST_THE_RACE:
                return None
            raise

    def _is_rival(self, job: Job) -> bool:
        will_never_run = job.cancelled and job.status == "PENDING"
        return not job.has_ended and job.id not in self.before and not will_never_run

    def _user(self, aws: Aws) -> Job | None:
        queues = self.cluster.queues
        jobs = [job for job in jobs_of(aws, unfinished(aws, queues)) if self._is_rival(job)]
        with ThreadPoolExecutor(_READERS) as pool:
            folders = list(pool.map(partial(_folder_of, aws), jobs))
        return next((job for job, at in zip(jobs, folders, strict=True) if at == self.path), None)


def in_use(aws: Aws, job: Job, folder: str) -> ConfigError:
    cancel = f"`batchgang cancel {job.short_id}`"
    return ConfigError(
        f"job {job.short_id} ({job.name}) is {job.status} and may still write to {folder}: "
        "two jobs must not share a checkpoint folder",
        f"It has failed, and is only being held: end that with {cancel}."
        if is_held(aws, job)
        else f"Wait for it with --after {job.short_id}, or run {cancel}.",
    )


def _folder_of(aws: Aws, job: Job) -> str:
    """A job whose file cannot be read is taken to use its own folder."""
    try:
        return checkpoint_folder(aws, job) or folder_by_id(job.id)
    except ClientError as error:
        if is_denied(error):  # such as in the bucket that the cluster had before
            return folder_by_id(job.id)
        raise
