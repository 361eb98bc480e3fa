"""Carries out a plan: the code, the job's file, definition and claim, and last the job."""

from __future__ import annotations

import random
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from botocore import exceptions as boto

from batchgang.aws.errors import (
    BOTO_ERRORS,
    AwsError,
    BotoError,
    explain,
    is_throttled,
    is_transient,
)
from batchgang.aws.identity import URL_TAG
from batchgang.aws.limits import IDS_PER_CALL
from batchgang.aws.queues import newest_definition
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.claims import SharedFolder
from batchgang.submit.plan import Plan
from batchgang.submit.upload import upload_folder
from batchgang.watch.jobs.receipts import note_as_latest, store_receipt
from batchgang.watch.jobs.record import SHARED_JOB
from batchgang_runtime.model.errors import ConfigError

if TYPE_CHECKING:
    from mypy_boto3_batch.type_defs import SubmitJobRequestTypeDef

_RESEND_PAUSES_S = (0.5, 1, 2, 4, 8)
_SEARCH_PAUSES_S = (0.5, 1, 2, 4, 8)
_SEARCH_BACK_S = 3600  # far enough for a clock that is off
_NEVER_LEFT = (boto.EndpointConnectionError, boto.ConnectTimeoutError, boto.ProxyConnectionError)
_LOOK_FIRST = "Look at `batchgang ls` before you submit it again."


class SubmitInDoubtError(AwsError):
    """Batch may or may not have the job."""


def send_job(aws: Aws, plan: Plan, notices: Notices) -> str:
    """Returns the job's id."""
    folder = plan.folder_to_claim
    try:
        _prepare(aws, plan, notices)
        etag = folder.claim(aws) if folder else ""  # after the upload, which may outlast a lease
    except KeyboardInterrupt:
        notices.say("interrupted: no job was submitted")
        raise
    try:
        job_id = _submit_once(aws, plan.request, notices)
        aws.known_jobs.add(job_id)
        if folder:
            _confirm(aws, folder, etag, job_id)
        _leave_receipt(aws, plan, job_id, notices)
    except KeyboardInterrupt:
        notices.warn(f"Batch may already have job {plan.request['jobName']}. {_LOOK_FIRST}")
        raise
    except (*BOTO_ERRORS, AwsError) as error:
        if folder and not isinstance(error, SubmitInDoubtError):
            folder.release(aws, etag)
        raise
    return job_id


def _leave_receipt(aws: Aws, plan: Plan, job_id: str, notices: Notices) -> None:
    try:
        store_receipt(aws, plan.place.bucket, job_id, plan.receipt)
        if not plan.receipt.name.startswith(SHARED_JOB):
            note_as_latest(aws, plan.place.bucket, job_id, plan.receipt)
    except BOTO_ERRORS as error:
        notices.warn(
            f"once Batch forgets job {job_id}, only {plan.place.url} will lead to its files: "
            f"{explain(error)}"
        )


def _confirm(aws: Aws, folder: SharedFolder, etag: str, job_id: str) -> None:
    try:
        if folder.confirm(aws, etag, job_id):
            return
    except BOTO_ERRORS:  # Batch lists the job before the lease ends, and that holds the folder too
        return
    taken = f"another job took the checkpoint folder {folder.path} while this submit stalled"
    try:
        aws.batch.terminate_job(jobId=job_id, reason="Another job took its checkpoint folder")
    except BOTO_ERRORS as error:
        raise SubmitInDoubtError(
            f"{taken}, and job {job_id} could not be cancelled: {explain(error)}",
            f"Run `batchgang cancel {job_id}`.",
        ) from error
    raise ConfigError(f"{taken}, so job {job_id} was cancelled", "`batchgang ls` shows both.")


def _prepare(aws: Aws, plan: Plan, notices: Notices) -> None:
    job_file, bucket = plan.job_file, plan.place.bucket
    if plan.listing:
        job_file = replace(job_file, code_key=upload_folder(aws, bucket, plan.listing, notices))
    aws.s3.put_object(Bucket=bucket, Key=plan.place.job_file_key, Body=job_file.to_json().encode())
    if plan.submission:
        record = plan.submission.to_json().encode()
        aws.s3.put_object(Bucket=bucket, Key=plan.place.submission_key, Body=record)
    own = plan.own_definition
    if own and not newest_definition(aws, own["jobDefinitionName"]):
        aws.batch.register_job_definition(**own)


def _submit_once(aws: Aws, request: SubmitJobRequestTypeDef, notices: Notices) -> str:
    """SubmitJob has no idempotency token, so it is sent again only if it surely did nothing."""
    pauses = iter(_RESEND_PAUSES_S)
    while True:
        try:
            return aws.batch_without_retries.submit_job(**request)["jobId"]
        except BOTO_ERRORS as error:
            if not is_transient(error):
                raise
            if not is_throttled(error) and not isinstance(error, _NEVER_LEFT):
                return _find_accepted(aws, request, error, notices)
            if (pause := next(pauses, None)) is None:
                raise AwsError(f"the job was not submitted: {explain(error)}") from error
            time.sleep(pause * random.uniform(0.5, 1))


def _find_accepted(
    aws: Aws, request: SubmitJobRequestTypeDef, fault: BotoError, notices: Notices
) -> str:
    notices.say("the answer to SubmitJob was lost; asking whether Batch has the job")
    for pause in _SEARCH_PAUSES_S:
        time.sleep(pause)
        with suppress(*BOTO_ERRORS):
            if job_id := find_submitted(aws, request):
                return job_id
    raise SubmitInDoubtError(
        f"Batch did not confirm job {request['jobName']}, and does not list it ({explain(fault)})",
        f"It was not sent twice, and may yet appear. {_LOOK_FIRST}",
    ) from fault


def find_submitted(aws: Aws, request: SubmitJobRequestTypeDef) -> str | None:
    """The id of the job that this request made, if Batch lists one."""
    since_ms = int((time.time() - _SEARCH_BACK_S) * 1000)
    pages = aws.batch.get_paginator("list_jobs").paginate(
        jobQueue=request["jobQueue"],
        filters=[{"name": "AFTER_CREATED_AT", "values": [str(since_ms)]}],
        PaginationConfig={"PageSize": IDS_PER_CALL},
    )
    for page in pages:
        ids = [
            job["jobId"] for job in page["jobSummaryList"] if job["jobName"] == request["jobName"]
        ]
        for job in aws.batch.describe_jobs(jobs=ids)["jobs"] if ids else []:
            if job.get("tags", {}).get(URL_TAG) == request["tags"][URL_TAG]:
                return job["jobId"]
    return None
