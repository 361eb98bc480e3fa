"""Finds what is wrong with `--data` before a node is paid to find it."""

import math
import re
import stat
import time
from collections.abc import Sequence
from dataclasses import replace

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster, FleetInfo, readable_locations
from batchgang.aws.data_sets import Contents, bucket_region, measure
from batchgang.aws.errors import error_code, is_denied
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.folder import Listing
from batchgang.submit.ignore import OWN_FILE
from batchgang_infra.model.schema import S3_PREFIX
from batchgang_runtime.model.data_sets import DataSet, folders_of
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count, size

_LISTING_S = 15.0  # for all of a job's sets; each gets its first page in any case
_NAT_USD_PER_GB = 0.045
_NEARLY_FULL = 0.85


def make_room(listing: Listing, sets: Sequence[DataSet]) -> Listing:
    """Refuses a file or link where a --data folder must be. Files inside it stay beside the data.

    Drops the empty folders there, as ignore rules leave them.
    """
    files = [entry.name for entry in listing.entries if not stat.S_ISDIR(entry.mode)]
    files += listing.links
    for each in sets:
        for name in files:
            if _is_within(each.folder, name):
                raise ConfigError(
                    f"--data would fill {each.folder}, but the upload already holds {name!r}",
                    f"Name another folder, or add the line /{name} to {OWN_FILE}.",
                )
    needed = folders_of(files).union(files)
    kept = [
        entry
        for entry in listing.entries
        if entry.name in needed or not any(_is_within(entry.name, each.folder) for each in sets)
    ]
    return replace(listing, entries=kept)


def check_data(
    aws: Aws,
    cluster: Cluster,
    fleet: FleetInfo,
    nodes: int,
    sets: Sequence[DataSet],
    notices: Notices,
) -> None:
    """Says how large each set is. Raises ConfigError."""
    readable, deadline = readable_locations(aws, cluster), time.monotonic() + _LISTING_S
    sizes: dict[str, int] = {}
    for each in sets:
        contents = _look_at(aws, each, deadline, fleet.disk_bytes or math.inf)
        if readable is not None:
            refuse_unreadable(each, contents, readable)
        if contents is None:
            notices.warn(
                f"you may not list {each.url}, so only the nodes will find out whether it is "
                "empty or too large. The cluster's SubmitterPolicy allows s3:ListBucket"
            )
        elif contents.is_whole and not contents.objects:
            raise ConfigError(
                f"--data {each.folder}: there is nothing at {each.url}",
                "It must be a whole folder's or object's name, with no wildcard. "
                f"`aws s3 ls s3://{each.bucket}/` shows what the bucket holds.",
            )
        else:
            sizes[each.url.rstrip("/")] = contents.size
            refuse_too_large(sum(sizes.values()), fleet)
            notices.say(describe_set(each, contents))
        region = bucket_region(aws, each.bucket)
        if region and region != cluster.region:
            notices.warn(other_region_warning(each, contents, region, cluster.region, nodes))
    if fleet.disk_bytes and (total := sum(sizes.values())) > _NEARLY_FULL * fleet.disk_bytes:
        notices.warn(
            f"the data takes {size(total)} of a node's {size(fleet.disk_bytes)} disk, which must "
            "also hold what the job writes and, without NVMe, the image"
        )


def refuse_unreadable(data: DataSet, contents: Contents | None, readable: Sequence[str]) -> None:
    """A location in [access] covers what is under it, and not an object of its own name."""
    folder = f"{data.bucket}/{data.path}"
    if contents and contents.is_one_object:
        folder = folder.rpartition("/")[0]
    if any(_is_within(folder, location) for location in readable):
        return
    entry = folder.rstrip("/")
    while "/" in entry and not re.fullmatch(S3_PREFIX, entry, re.ASCII):
        entry = entry.rpartition("/")[0]  # the config takes only plain characters
    if_an_object = "" if contents else " For a single object, add its folder."
    raise ConfigError(
        f"--data {data.folder}: the cluster's jobs may not read {data.url}",
        f'Add "{entry}" to read_buckets under [access] in batchgang.toml, and run '
        f"`cdk deploy --all`.{if_an_object}",
    )


def refuse_too_large(total: int, fleet: FleetInfo) -> None:
    if fleet.disk_bytes and total > fleet.disk_bytes:
        larger = "Use a fleet with larger NVMe disks"
        if not fleet.has_nvme:
            larger = "Raise its root_disk_gib in batchgang.toml and run `cdk deploy --all`"
        raise ConfigError(
            f"--data is at least {size(total)}, but a node of fleet {fleet.name} has a disk of "
            f"{size(fleet.disk_bytes)}",
            f"{larger}, name a smaller prefix, or have the script stream from S3.",
        )


def describe_set(data: DataSet, contents: Contents) -> str:
    amount = f"{count(contents.objects, 'object')}, {size(contents.size)}"
    if not contents.is_whole:
        amount = f"more than {amount}; too many to list now, so it may not fit the disk"
    return f"{data.folder} comes from {data.url} ({amount})"


def other_region_warning(
    data: DataSet, contents: Contents | None, region: str, own_region: str, nodes: int
) -> str:
    cost = ""
    if contents:
        usd = contents.size / 2**30 * _NAT_USD_PER_GB * nodes
        cost = (
            f" ({'about' if contents.is_whole else 'over'} ${usd:,.2f} for {count(nodes, 'node')})"
        )
    return (
        f"bucket {data.bucket} is in {region}, so each node fetches it through the NAT at "
        f"${_NAT_USD_PER_GB} per GB{cost}, and S3 bills the transfer too. "
        f"Copy it to a bucket in {own_region}"
    )


def _look_at(aws: Aws, data: DataSet, deadline: float, most_bytes: float) -> Contents | None:
    """None if the caller may not list it."""
    try:
        return measure(aws, data.bucket, data.path, deadline, most_bytes)
    except ClientError as error:
        if error_code(error) == "NoSuchBucket":
            raise ConfigError(
                f"--data {data.folder}: there is no bucket {data.bucket}", "Check its spelling."
            ) from None
        if is_denied(error):
            return None
        raise


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
