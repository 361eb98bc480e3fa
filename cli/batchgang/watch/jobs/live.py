"""A running job's latest snapshot, from its folder in S3."""

from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from botocore.exceptions import ClientError

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import Job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.live import Snapshot

_STALE_INTERVALS = 4


@dataclass(frozen=True)
class Reading:
    snapshot: Snapshot
    age_s: float

    @property
    def is_stale(self) -> bool:
        return self.age_s > _STALE_INTERVALS * self.snapshot.interval_s


def read_live(aws: Aws, job: Job) -> Reading | None:
    """One call. None if the attempt that runs has published nothing yet."""
    if job.status != "RUNNING" or not job.place:
        return None
    try:
        answer = aws.s3.get_object(Bucket=job.place.bucket, Key=job.place.live_key)
    except ClientError as error:
        if error_code(error) == "NoSuchKey":
            return None
        raise
    written = answer["LastModified"]
    if job.attempts and written.timestamp() * 1000 <= (job.attempts[-1].stopped_ms or 0):
        return None  # it is of the attempt before
    # Both times are S3's, so this machine's clock need not be right.
    asked = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
    return Reading(parse_snapshot(answer["Body"].read()), max((asked - written).total_seconds(), 0))


def is_held(aws: Aws, job: Job) -> bool:
    """Whether it has failed, and runs only because --hold-on-failure keeps its nodes."""
    with suppress(ClientError, ConfigError):
        reading = read_live(aws, job) if job.holds_on_failure else None
        return reading is not None and reading.snapshot.hold_s is not None
    return False


def parse_snapshot(data: bytes) -> Snapshot:
    try:
        return Snapshot.from_json(data)
    except ValueError:
        advice = "Use the version of batchgang that built its image."
        raise ConfigError("the job's live figures cannot be read", advice) from None
