"""What `submit` finds out about --data before it spends."""

import logging
import uuid
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from batchgang.aws.cluster import readable_locations
from batchgang.aws.data_sets import Contents, measure
from batchgang.client import Client, ConfigError, JobOptions
from batchgang.submit import data
from batchgang.submit.data import describe_set, make_room, refuse_unreadable
from batchgang.submit.folder import list_folder
from batchgang_runtime.model.data_sets import DataSet
from support.in_process import command_in

A_FOLDER, AN_OBJECT = Contents(2, 10), Contents(1, 10, is_one_object=True)


@pytest.fixture
def client(aws, monkeypatch, capsys, caplog):
    command_in(aws.folder, monkeypatch, capsys)
    aws.plan(simulated=True, hold="SUBMITTED")
    caplog.set_level(logging.INFO, "batchgang")
    return Client()


@pytest.fixture
def url(aws):
    """Under the cluster's own jobs/, which every job may read."""
    bucket, prefix = aws.cluster["bucket"], f"jobs/{uuid.uuid4()}"
    sizes = {"set/a": 600, "set/in/b": 424, "set": 1, "set-2/a": 9, "one.tar": 7, "empty/": 0}
    for key, size in sizes.items():
        aws.client("s3").put_object(Bucket=bucket, Key=f"{prefix}/{key}", Body=b"x" * size)
    return f"s3://{bucket}/{prefix}"


def submit(client, *sets):
    options = JobOptions(data=sets)
    return client.submit(["python", "d/t.py"], fleet="cpu", nodes=2, options=options)


def test_the_size_of_a_prefix_or_else_one_object_is_said(client, url, caplog):
    submit(client, f"d={url}/set", f"e={url}/one.tar")
    assert f"d comes from {url}/set (2 objects, 1 KiB)" in caplog.text
    assert f"e comes from {url}/one.tar (1 object, 7 B)" in caplog.text
    assert "WARNING" not in caplog.text


def test_what_a_node_could_not_stage_is_refused_with_nothing_sent(aws, client, url):
    small = replace(client.cluster.fleets["cpu"], disk_bytes=1030)
    client.cluster = replace(client.cluster, fleets={"cpu": small})
    outside = f"s3://{aws.cluster['bucket']}/datasets/a"
    for sets, said in [
        ([f"d={url}/se"], "there is nothing at"),
        ([f"d={url}/empty"], "there is nothing at"),
        ([f"d={url}/one.tar/"], "there is nothing at"),
        ([f"d=s3://{uuid.uuid4()}/a"], "there is no bucket"),
        ([f"d={url}/set", f"e={url}/one.tar"], "Raise its root_disk_gib"),
        ([f"d={outside}"], f'Add "{outside[5:]}" to read_buckets'),
    ]:
        with pytest.raises(ConfigError) as refusal:
            submit(client, *sets)
        assert said in refusal.value.full_text
    assert not aws.calls("s3:PutObject") and not aws.jobs()


def test_a_user_who_may_not_list_is_warned_and_goes_on(aws, client, url, caplog):
    aws.fail("s3:ListObjects*", "deny")
    assert [submit(client, f"d={url}/set")] == aws.jobs()
    assert f"you may not list {url}/set" in caplog.text


def test_a_bucket_in_another_region_is_warned_of(aws, client, caplog):
    bucket, s3 = "fake-datasets", aws.client("s3")  # among the cluster's read_buckets
    with suppress(s3.exceptions.BucketAlreadyOwnedByYou):
        place = {"LocationConstraint": "eu-west-1"}
        s3.create_bucket(Bucket=bucket, CreateBucketConfiguration=place)
    s3.put_object(Bucket=bucket, Key="a", Body=b"x")
    submit(client, f"d=s3://{bucket}")
    assert "is in eu-west-1, so each node fetches it through the NAT at $0.045" in caplog.text
    large = Contents(1, 100 * 2**30)
    assert "$18.00 for 4" in data.other_region_warning(DataSet("d", "b", ""), large, "a", "b", 4)


def test_access_is_read_from_every_page(aws, client):
    pages = [
        {"Name": f"page-{n}", "Value": f'{{"version": 1, "readable": ["b{n}/x"]}}'} for n in (0, 1)
    ]
    aws.reply("ssm:GetParameters", {"Parameters": pages})
    found = readable_locations(client.aws, replace(client.cluster, bucket="own", access_pages=2))
    assert found == ["own/code", "own/jobs", "b0/x", "b1/x"]
    assert readable_locations(client.aws, replace(client.cluster, access_pages=None)) is None


@pytest.mark.parametrize(
    ("place", "contents", "to_add"),
    [
        ("all", A_FOLDER, None),
        ("all/a.tar", AN_OBJECT, None),
        ("b/set", A_FOLDER, None),
        ("b/set/", None, None),
        ("b/set/a.tar", AN_OBJECT, None),
        ("b/set", AN_OBJECT, "b"),
        ("b/set-2/", A_FOLDER, "b/set-2"),
        ("b", A_FOLDER, "b"),
        ("all-2/x/a.tar", AN_OBJECT, "all-2/x"),
        ("b/x/données/y", None, "b/x"),
    ],
)
def test_a_place_outside_access_is_refused_with_the_entry_to_add(place, contents, to_add):
    advice = None
    try:
        refuse_unreadable(DataSet.parse(f"d=s3://{place}"), contents, ["all", "b/set"])
    except ConfigError as error:
        advice = error.advice.split('"')[1]
    assert advice == to_add


@pytest.mark.parametrize(("deadline", "most_bytes", "seen"), [(0, 99, 1), (float("inf"), 25, 3)])
def test_an_endless_listing_ends_at_the_deadline_or_the_disks_size(deadline, most_bytes, seen):
    pages = iter(lambda: {"IsTruncated": True, "Contents": [{"Key": "a/b", "Size": 10}]}, None)
    s3 = SimpleNamespace(get_paginator=lambda _: SimpleNamespace(paginate=lambda **_: pages))
    found = measure(SimpleNamespace(s3=s3), "b", "a", deadline, most_bytes)
    assert found == Contents(seen, seen * 10, is_whole=False)
    assert "more than" in describe_set(DataSet("d", "b", "a"), found)


def test_the_uploads_files_stay_beside_the_data_unless_one_is_where_its_folder_goes(tmp_path):
    for name in ("empty/inner", "full"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "full/a").touch()
    (tmp_path / "link").symlink_to("/shared/a")
    listing = list_folder(tmp_path)

    def names_beside(folder):
        return [each.name for each in make_room(listing, [DataSet(folder, "b", "")]).entries]

    assert names_beside("empty") == ["full", "full/a"]
    assert names_beside("full/new") == names_beside("ful") == [e.name for e in listing.entries]
    assert names_beside("full") == names_beside("ful")
    for folder, line in [("link", "link"), ("full/a/b", "full/a"), ("link/a", "link")]:
        with pytest.raises(ConfigError, match="already holds") as refusal:
            names_beside(folder)
        assert f"add the line /{line} to" in refusal.value.advice
