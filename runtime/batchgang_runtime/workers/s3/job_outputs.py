"""Lists an earlier job's outputs for --data, as the one folder that `batchgang download` makes.

The node does this, and not `submit`, as that job may not even have started at the submit.
"""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.output_tree import Placed, Stored, names_under, plan_download
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.workers.s3.aws import client, explained
from batchgang_runtime.workers.s3.store import Listed, Store

_MOST_LINKS_IN_A_ROW = 8


def list_outputs(store: Store, place: JobPlace, path: str) -> dict[str, Listed]:
    """Returns the last attempt's files at `path`, by their names below it. Raises TransferError."""
    with explained(f"reading {place.url}", "Jobs can read only their own cluster's outputs."):
        s3 = client("s3")
        attempt = _last_attempt(s3, place)
        prefix = place.outputs_prefix(attempt)
        objects = (Stored(*each) for each in store.list(prefix))
        tree = {f.path: f for f in plan_download(objects, prefix, gang=_gang(s3, place, attempt))}
        targets = {
            name: os.fsdecode(_read(s3, place, file.source.key))
            for name, file in tree.items()
            if file.is_link
        }
    files = dict(_with_links_followed(tree, targets))
    if not (names := names_under(files, path)):
        held = ", ".join(sorted({name.partition("/")[0] for name in files})[:20]) or "nothing"
        advice = f"Its outputs hold {held}."
        raise TransferError(Problem(f"that job left no {path or 'outputs'}", advice))
    return {name: files[whole] for whole, name in names.items()}


def _with_links_followed(
    tree: Mapping[str, Placed], targets: Mapping[str, str]
) -> Iterator[tuple[str, Listed]]:
    """A link, such as `last.ckpt`, becomes a copy. One that leads out of the tree is left out."""

    def follow(name: str, at: str, passed: tuple[str, ...]) -> Iterator[tuple[str, Listed]]:
        if at not in targets:
            source = tree[at].source
            yield name, Listed(source.key, source.size, source.etag)
        elif at not in passed and len(passed) < _MOST_LINKS_IN_A_ROW:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(at), targets[at]))
            for each in tree:
                if f"{each}/".startswith(f"{target}/"):
                    yield from follow(name + each.removeprefix(target), each, (*passed, at))

    for name in tree:
        yield from follow(name, name, ())


def _last_attempt(s3: Any, place: JobPlace) -> int:
    found = s3.list_objects_v2(Bucket=place.bucket, Prefix=place.prefix, Delimiter="/")
    return place.last_attempt_among(each["Prefix"] for each in found.get("CommonPrefixes", ())) or 1


def _gang(s3: Any, place: JobPlace, attempt: int) -> list[int]:
    """The nodes that trained last, as rank 0's copy of a file keeps its name."""
    for key in (place.report_key(attempt), place.lineup_key(attempt)):
        try:
            if gang := json.loads(_read(s3, place, key)).get("gang"):
                return list(gang)
        except (s3.exceptions.NoSuchKey, ValueError):
            continue
    return []


def _read(s3: Any, place: JobPlace, key: str) -> bytes:
    return bytes(s3.get_object(Bucket=place.bucket, Key=key)["Body"].read())
