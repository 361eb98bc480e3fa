"""Reads what `submit` has stored of a job."""

from contextlib import suppress

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.model.job_file import JobFile


def stored_job_file(aws: Aws, job: Job) -> JobFile:
    """Raises ValueError with why it cannot be read."""
    if job.place is None:
        return JobFile([], env=dict(job.variables))
    return JobFile.from_json(_read(aws, job.place.bucket, job.place.job_file_key))


def stored_submission(aws: Aws, job: Job) -> Submission | None:
    """None for the job of an older batchgang, and if the file is gone or unreadable."""
    with suppress(ValueError, KeyError, TypeError):
        if job.place:
            return Submission.from_json(_read(aws, job.place.bucket, job.place.submission_key))
    return None


def _read(aws: Aws, bucket: str, key: str) -> bytes:
    try:
        return aws.s3.get_object(Bucket=bucket, Key=key)["Body"].read()
    except ClientError as error:
        if error_code(error) in ("NoSuchKey", "NoSuchBucket", "InvalidObjectState"):
            raise ValueError("it is gone") from None
        raise
