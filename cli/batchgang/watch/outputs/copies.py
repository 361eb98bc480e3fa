"""Finds nodes' copies of a file that are equal though their ETags differ, as under SSE-KMS."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial

from batchgang.aws.errors import BOTO_ERRORS
from batchgang.aws.session import Aws
from batchgang_runtime.model.output_tree import Placed, Stored

_NAMES_AT_ONCE = 16
_FIRST_BYTES, _MOST_BYTES = 64 * 1024, 8 * 1024 * 1024


def without_copies(aws: Aws, bucket: str, files: Sequence[Placed]) -> list[Placed]:
    """Of equal files that asked for one name, only the first stays."""
    rivals = defaultdict(list)
    for file in files:
        rivals[file.instead_of or file.parts, file.source.size, file.is_link].append(file.source)
    with ThreadPoolExecutor(_NAMES_AT_ONCE) as pool:
        contested = (each for each in rivals.values() if len(each) > 1)
        found = pool.map(partial(_copies_among, aws, bucket), contested)
        copies = {each for some in found for each in some}
    return [file for file in files if file.source not in copies]


def _copies_among(aws: Aws, bucket: str, objects: list[Stored]) -> list[Stored]:
    @cache
    def checksums(stored: Stored) -> dict[str, object]:
        facts = aws.s3.head_object(Bucket=bucket, Key=stored.key, ChecksumMode="ENABLED")
        return {name: value for name, value in facts.items() if name.startswith("Checksum")}

    def are_equal(one: Stored, other: Stored) -> bool:
        try:
            ours, theirs = checksums(one), checksums(other)
            if ours.keys() - {"ChecksumType"} and _kind(ours) == _kind(theirs):
                return ours == theirs
            return _have_equal_bytes(aws, bucket, one, other)
        except BOTO_ERRORS:  # both are then fetched, which loses nothing and tells of the fault
            return False

    distinct: list[Stored] = []
    for each in objects:
        if not any(are_equal(each, kept) for kept in distinct):
            distinct.append(each)
    return [each for each in objects if each not in distinct]


def _kind(checksums: dict[str, object]) -> object:
    """Only those of one algorithm, over the same number of parts, can be compared."""
    parts = {name: str(value).partition("-")[2] for name, value in checksums.items()}
    return checksums.get("ChecksumType"), parts


def _have_equal_bytes(aws: Aws, bucket: str, one: Stored, other: Stored) -> bool:
    """In growing ranges, as files that differ mostly do so early."""

    def read(stored: Stored, span: str) -> bytes:
        answer = aws.s3.get_object(Bucket=bucket, Key=stored.key, Range=span, IfMatch=stored.etag)
        with closing(answer["Body"]) as body:
            return body.read()

    start, length = 0, _FIRST_BYTES
    while start < one.size:
        span = f"bytes={start}-{start + length - 1}"
        if read(one, span) != read(other, span):
            return False
        start, length = start + length, min(length * 8, _MOST_BYTES)
    return True
