"""Reads the small objects in a job's folder."""

from contextlib import suppress

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.model.job_file import JobFile, JobPlace


def stored_job_file(aws: Aws, job: Job) -> JobFile:
    """Raises ValueError with why it cannot be read."""
    if job.place is None:
        return JobFile([], env=dict(job.variables))
    if (stored := read_object(aws, job.place, job.place.job_file_key)) is None:
        raise ValueError("it is gone")
    return JobFile.from_json(stored)


def stored_submission(aws: Aws, job: Job) -> Submission | None:
    """None for the job of an older batchgang, and if the file is gone or unreadable."""
    with suppress(ValueError, KeyError, TypeError):
        if job.place and (stored := read_object(aws, job.place, job.place.submission_key)):
            return Submission.from_json(stored)
    return None


def read_object(aws: Aws, place: JobPlace, key: str) -> bytes | None:
    """None only if it is not there or archived. A refusal or an outage is raised."""
    try:
        return aws.s3.get_object(Bucket=place.bucket, Key=key)["Body"].read()
    except ClientError as error:
        if error_code(error) in ("NoSuchKey", "NoSuchBucket", "InvalidObjectState"):
            return None
        raise
