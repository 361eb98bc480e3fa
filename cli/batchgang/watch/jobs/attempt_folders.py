"""Which `attempt-N/` folder in S3 holds an attempt's report and outputs.

The main node names the folder by its own AWS_BATCH_JOB_ATTEMPT. AWS does not promise that this
is the job's count: it may leave out attempts in which the node never started, or always be 1.
So a folder may be that of a later attempt than its name says, but never of an earlier one.
"""

from collections.abc import Mapping

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import Job
from batchgang_runtime.model.job_file import JobPlace

_S3_ROUNDS_DOWN_MS = 1000


def match_folders(job: Job, written_ms: Mapping[int, int]) -> dict[int, int]:
    """Maps attempts to folders, given when each folder that exists was last written to.

    An attempt is absent if its folder is a later attempt's.
    """
    starts_ms = {
        n: main.started_ms
        for n in range(1, job.attempt + 1)
        if (main := job.main_run(n)) and main.started_ms
    }

    def wrote(attempt: int, folder: int) -> bool:
        if folder == attempt or attempt not in starts_ms:
            return folder == attempt
        # Within one second the times cannot tell. The report of an earlier attempt must not win.
        has_rival = any(earlier in starts_ms for earlier in range(folder, attempt))
        return written_ms[folder] + (0 if has_rival else _S3_ROUNDS_DOWN_MS) > starts_ms[attempt]

    folders: dict[int, int] = {}
    for attempt in range(job.attempt, 0, -1):
        free = [n for n in range(attempt, 0, -1) if n not in folders.values()]
        if written := [n for n in free if n in written_ms and wrote(attempt, n)]:
            folders[attempt] = written[0]
        elif attempt in free:
            folders[attempt] = attempt
    return folders


def stored_report(aws: Aws, job: Job, attempt: int) -> bytes | None:
    if job.place is None:
        return None
    found = {n: each for n in range(1, job.attempt + 1) if (each := _report(aws, job.place, n))}
    folder = match_folders(job, {n: time_ms for n, (time_ms, _) in found.items()}).get(attempt)
    return found[folder][1] if folder in found else None


def output_folders(aws: Aws, job: Job) -> dict[int, int]:
    """As `match_folders`. An attempt that runs or was killed has outputs and no report."""
    if job.place is None or job.attempt == 1:
        return {1: 1}
    place, written_ms = job.place, {}
    for n in range(1, job.attempt + 1):
        # The main node's first, as a child may still upload while the next attempt runs.
        prefixes = place.node_outputs_prefix(n, job.main_node), place.outputs_prefix(n)
        times = (_newest_ms(aws, place, each) for each in (place.report_key(n), *prefixes))
        if time_ms := next(filter(None, times), None):
            written_ms[n] = time_ms
    return match_folders(job, written_ms)


def last_output_folder(aws: Aws, job: Job) -> int:
    return output_folders(aws, job).get(job.attempt, job.attempt)


def _report(aws: Aws, place: JobPlace, folder: int) -> tuple[int, bytes] | None:
    try:
        answer = aws.s3.get_object(Bucket=place.bucket, Key=place.report_key(folder))
    except ClientError as error:
        if error_code(error) in ("NoSuchKey", "NoSuchBucket"):
            return None
        raise
    return int(answer["LastModified"].timestamp() * 1000), answer["Body"].read()


def _newest_ms(aws: Aws, place: JobPlace, prefix: str) -> int:
    pages = aws.s3.get_paginator("list_objects_v2").paginate(Bucket=place.bucket, Prefix=prefix)
    times = (each["LastModified"] for page in pages for each in page.get("Contents", []))
    return max((int(each.timestamp() * 1000) for each in times), default=0)
