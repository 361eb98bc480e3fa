"""The S3 worker, with a task that only lists a prefix and downloads it into a flat folder."""

import sys

from batchgang_runtime.workers import s3_worker
from batchgang_runtime.workers.s3 import data
from batchgang_runtime.workers.s3.aws import Progress
from batchgang_runtime.workers.s3.store import Store


def fetch(bucket: str, prefix: str, folder: str) -> None:
    store = Store(bucket)
    found = list(store.list(prefix))
    files = ((each, f"{folder}/{each.key.removeprefix(prefix)}") for each in found)
    for _, error in store.download(files, Progress("fetching", sum(each.size for each in found))):
        if error:
            raise error


if __name__ == "__main__":
    vars(data)["stage_data"] = fetch
    s3_worker.main("stage", *sys.argv[1:])
