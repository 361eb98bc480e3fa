"""Asks S3 what a `--data` address holds."""

import time
from dataclasses import dataclass

from botocore.exceptions import ClientError

from batchgang.aws.session import Aws


@dataclass(frozen=True)
class Contents:
    objects: int = 0
    size: int = 0  # bytes
    is_whole: bool = True  # else the listing was cut short, and there is more
    is_one_object: bool = False


def measure(aws: Aws, bucket: str, path: str, deadline: float, most_bytes: float) -> Contents:
    """The objects under `path/`, else the one object `path`. It needs only the right to list.

    It stops at the monotonic `deadline`, or once it has seen more than `most_bytes`.
    """
    prefix = path if not path or path.endswith("/") else f"{path}/"
    objects = size = 0
    for page in aws.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        # The S3 console makes an empty object for each folder.
        sizes = [each["Size"] for each in page.get("Contents", []) if not each["Key"].endswith("/")]
        objects, size = objects + len(sizes), size + sum(sizes)
        if page.get("IsTruncated") and (size > most_bytes or time.monotonic() > deadline):
            return Contents(objects, size, is_whole=False)
    if not objects and prefix != path:
        for each in aws.s3.list_objects_v2(Bucket=bucket, Prefix=path, MaxKeys=1).get(
            "Contents", []
        ):
            if each["Key"] == path:
                return Contents(1, each["Size"], is_one_object=True)
    return Contents(objects, size)


def bucket_region(aws: Aws, bucket: str) -> str | None:
    """S3 names it even when it refuses the call."""
    try:
        headers = aws.s3.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
    except ClientError as error:
        headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return headers.get("x-amz-bucket-region")
