"""Moves files between one bucket and this node's disk."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.workers.s3.aws import client, explained

_ADVICE = "Check that the bucket is among [access] read_buckets in batchgang.toml."


class Listed(NamedTuple):
    key: str
    size: int
    etag: str


class Store:
    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._s3 = client("s3")

    def list(self, prefix: str) -> Iterator[Listed]:
        """Every object whose key starts with `prefix`, in order of key. Raises TransferError."""
        with explained(f"listing s3://{self._bucket}/{prefix}", _ADVICE):
            pages = self._s3.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix):
                for each in page.get("Contents", ()):
                    yield Listed(each["Key"], each["Size"], each["ETag"].strip('"'))

    def download(
        self, files: Iterable[tuple[Listed, str]], progress: Callable[[int], None]
    ) -> Iterator[tuple[Listed, TransferError | None]]:
        """Writes each object to its path, whose folder must exist, and yields it when it is done.

        An object that has changed since it was listed is an error. After an error, the file may be
        partly written, and the other files go on. `progress` gets numbers of bytes.
        """
        for listed, path in files:
            try:
                with explained(f"downloading s3://{self._bucket}/{listed.key}", _ADVICE):
                    where = {
                        "Bucket": self._bucket,
                        "Key": listed.key,
                        "IfMatch": f'"{listed.etag}"',
                    }
                    with Path(path).open("wb") as file:
                        shutil.copyfileobj(self._s3.get_object(**where)["Body"], file)
            except TransferError as error:
                yield listed, error
            else:
                progress(listed.size)
                yield listed, None
