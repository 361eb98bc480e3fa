"""The decisions of `batchgang shared`, and what its job does to a real folder."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from batchgang.aws.cluster import FleetInfo
from batchgang.shared import on_node
from batchgang.shared.cost import cheapest, describe_cost
from batchgang.shared.job import SharedJob
from batchgang.shared.on_node import RefusalError, Tasks
from batchgang.shared.paths import under_shared
from batchgang.shared.put import read_source
from batchgang.shared.remove import checkpoint_folders
from batchgang_runtime.model.errors import ConfigError

SMALL = FleetInfo("small", "q", "d", "e", "i", "c6i.large", 1, 2, 0, 0, 10, "z", "s")
LARGE = replace(SMALL, name="large", vcpus=8)
GPU = replace(SMALL, name="gpu", gpus=1)


@pytest.mark.parametrize(
    ("prices", "fleet"),
    [
        ((2, 1, 3), LARGE),
        ((None, None, None), SMALL),
        ((None, None, 3), SMALL),
        ((2, None, None), SMALL),
    ],
)
def test_the_cheapest_fleet_is_chosen_by_price_or_else_by_size(prices, fleet):
    assert cheapest(dict(zip((SMALL, LARGE, GPU), prices, strict=True))) is fleet


def test_the_cost_names_the_rate_the_start_and_the_warm_time():
    text = describe_cost(SMALL, 0.17, 900, 30)
    assert all(each in text for each in ("$0.17 an hour", "15 min", "to start", "the 30 min"))
    assert "did not tell" in describe_cost(SMALL, None, 900, None)


def test_a_cluster_without_shared_is_refused():
    with pytest.raises(ConfigError, match="has no /shared"):
        SharedJob(None, SimpleNamespace(name="c", shared="none"), None, 60)


def test_paths_are_relative_to_shared_or_start_with_it():
    given = ("a/b", "/shared/a//b/", "./a/b", "/shared/", ".", "shared")
    assert list(map(under_shared, given)) == ["a/b", "a/b", "a/b", ".", ".", "shared"]
    for path in ("", "..", "a/../..", "/shared/../etc", "/sharedx", "/", "/etc"):
        with pytest.raises(ConfigError):
            under_shared(path)


@pytest.mark.parametrize(
    ("variables", "file", "folders"),
    [
        ({}, {}, ["checkpoints/id"]),
        ({}, {"checkpoint_id": "old"}, ["checkpoints/old"]),
        ({}, {"copy_checkpoints": "/shared/x"}, ["checkpoints/id", "x"]),
        ({}, {"env": {"BATCHGANG_CHECKPOINT_DIR": "/shared/a/../runs/"}}, ["runs"]),
        ({"BATCHGANG_CHECKPOINT_DIR": "/scratch/a"}, {}, []),
        (
            {"BATCHGANG_CHECKPOINTS": "l/a"},
            {"links": {"l": "/shared/r"}},
            ["checkpoints/id", "r/a"],
        ),
    ],
)
def test_a_jobs_checkpoint_folders_are_known(variables, file, folders):
    assert list(checkpoint_folders("id", variables, file)) == folders


class Bucket:
    """Holds b"new" under every number, and breaks off in the middle if told to."""

    breaks = False

    def fetch(self, number, path):
        path.write_bytes(b"n" if self.breaks else b"new")
        if self.breaks:
            raise OSError("no space")

    def delete(self, numbers):
        self.deleted = numbers


@pytest.fixture
def node(tmp_path):
    for folder in ("shared/run/step-1", "outside", "output", "source"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("shared/run/step-1/w", "outside/w", "source/w"):
        (tmp_path / file).write_bytes(b"old")
    root, bucket = tmp_path / "shared", Bucket()
    for name, target in {"out": tmp_path / "outside", "alias": "run", "self": "."}.items():
        (root / name).symlink_to(target)
    tasks = Tasks(root, tmp_path / "output", bucket)

    def put(path, overwrite=False, source=tmp_path / "source"):
        return tasks.put(path, source.name, list(on_node.walk(source)), overwrite)

    return SimpleNamespace(root=root, tasks=tasks, bucket=bucket, put=put)


def refusal(task, *arguments):
    with pytest.raises(RefusalError) as caught:
        task(*arguments)
    return caught.value.answer


def test_no_link_leads_a_task_out_of_shared(node, tmp_path):
    for task, *arguments in [
        (node.tasks.ls, "out/w", False),
        (node.tasks.get, "out"),
        (node.tasks.rm, ["out/w"], True, {}),
        (node.put, "out", True),
        (node.put, "out/new/deep", True),
    ]:
        assert "leads out of /shared" in refusal(task, *arguments)["error"]
    assert [each["kind"] for each in node.tasks.ls("out", False)["entries"]] == ["link"]
    node.tasks.rm(["out"], True, {})
    assert [each.read_bytes() for each in (tmp_path / "outside").iterdir()] == [b"old"]


def test_ls_adds_up_folders_as_long_as_there_is_time(node, monkeypatch):
    sizes = {each["path"]: each["size"] for each in node.tasks.ls("alias", True)["entries"]}
    assert sizes == {"step-1": 3, "step-1/w": 3}
    monkeypatch.setattr(on_node, "_MEASURING_S", -1)
    assert not node.tasks.ls("run", False)["entries"][0]["size_is_whole"]
    assert refusal(node.tasks.ls, "run/step-2/w", False)["names"] == ["step-1/"]


def test_put_replaces_only_when_told_and_only_with_a_whole_file(node, tmp_path):
    folder = node.root / "run/step-1"
    assert refusal(node.put, "run/step-1")["names"] == ["/shared/run/step-1/w"]
    assert node.bucket.deleted == [1]
    node.bucket.breaks = True
    with pytest.raises(OSError, match="no space"):
        node.put("run/step-1", True)
    assert [each.read_bytes() for each in folder.iterdir()] == [b"old"]
    node.bucket.breaks = False
    assert node.put("run/step-1", True, tmp_path / "source/w") == {"path": "run/step-1/w"}
    assert [each.read_bytes() for each in folder.iterdir()] == [b"new"]


def test_put_writes_through_no_link_in_the_folder(node, tmp_path):
    (tmp_path / "source/out").mkdir()
    assert refusal(node.put, ".", True)["names"] == ["/shared/out"]


def test_put_leaves_nothing_out_in_silence(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="no file, folder or link"):
        read_source(str(tmp_path), tmp_path)
    with pytest.raises(ConfigError, match="No such file"):
        read_source(str(tmp_path / "nope"), tmp_path / "nope")


def test_rm_removes_all_or_nothing(node):
    assert "-r" in refusal(node.tasks.rm, ["alias", "run"], False, {})["advice"]
    assert "does not exist" in refusal(node.tasks.rm, ["alias", "nope"], False, {})["error"]
    assert "itself" in refusal(node.tasks.rm, ["."], True, {})["error"]
    assert (node.root / "alias").exists()
    node.tasks.rm(["run", "run/step-1/w", "self"], True, {})
    assert sorted(each.name for each in node.root.iterdir()) == ["alias", "out"]


@pytest.mark.parametrize("path", ["run", "alias", "self/run/step-1", "run/step-1/w"])
def test_rm_knows_a_checkpoint_folder_under_any_name(node, path):
    assert "job j" in refusal(node.tasks.rm, [path], True, {"alias/step-1": "j"})["error"]


def test_get_makes_links_work_in_the_copy_or_brings_their_file(node, tmp_path):
    folder = node.root / "run"
    (node.root / "blob").write_bytes(b"blob")
    targets = {"a": folder / "step-1", "b": "../blob", "c": "../out/w"}
    for name, target in targets.items():
        (folder / name).symlink_to(target)
    entries = node.tasks.get("run")["entries"]
    sent = [(entries[n]["kind"], (tmp_path / f"output/files/{n}").read_bytes()) for n in (1, 2, 3)]
    assert sent == [("link", b"step-1"), ("file", b"blob"), ("link", b"../out/w")]
