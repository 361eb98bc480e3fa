"""The worker's tasks that tell the main node how long it may go on. Both raise TransferError."""

import time

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.workers.s3.aws import client, explained

_ADVICE = "Run `cdk deploy --all`, which gives the job role that right."


def time_spent(url: str, own_key: str) -> float:
    """Returns the seconds that the job's earlier attempts have noted."""
    place = JobPlace.from_url(url)
    with explained(f"reading {place.url}", _ADVICE):
        s3 = client("s3", patient=False)
        found = s3.list_objects_v2(Bucket=place.bucket, Prefix=place.spent_prefix)
        keys = {each["Key"] for each in found.get("Contents", ())} - {own_key}
        notes = (s3.get_object(Bucket=place.bucket, Key=key)["Body"].read() for key in keys)
        return sum(map(float, notes))


def block_time_left(block: str) -> float:
    """Returns the seconds until that Capacity Block ends."""
    with explained("asking EC2", _ADVICE):
        ec2 = client("ec2", patient=False)
        from botocore.utils import parse_timestamp

        found = ec2.describe_capacity_reservations(CapacityReservationIds=[block])
        end = parse_timestamp(found["CapacityReservations"][0]["EndDate"])
        return end.timestamp() - time.time()
