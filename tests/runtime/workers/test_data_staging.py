"""The S3 worker's side of --data, on a real disk and a bucket in memory."""

import hashlib
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchgang_runtime.model.data_sets import StageOrder
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.use_locks import UseLock
from batchgang_runtime.workers.s3 import data, data_cache
from batchgang_runtime.workers.s3.store import Listed

SLOW_DOWN = TransferError(Problem("slow down", may_pass=True))


class Bucket:
    def __init__(self):
        self.objects = {"set/a": b"one", "set/sub/b": b"two"}
        self.fetched = []
        self.before_download = lambda key: None

    def list(self, prefix):
        for key, body in sorted(self.objects.items()):
            if key.startswith(prefix):
                yield Listed(key, len(body), hashlib.sha256(body).hexdigest())

    def download(self, files, progress):
        for listed, path in files:
            Path(path).write_bytes(bytes(listed.size))  # the right size proves nothing
            error = self.before_download(listed.key)
            if not error and listed not in self.list(listed.key):
                error = TransferError(Problem("it has changed"))
            if not error:
                Path(path).write_bytes(self.objects[listed.key])
                self.fetched.append(listed.key)
            yield listed, error


@pytest.fixture(autouse=True)
def bucket(monkeypatch, tmp_path):
    bucket, clock = Bucket(), [0.0]
    time = SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append)
    monkeypatch.setattr(data, "Store", lambda name: bucket)
    monkeypatch.setattr(data, "time", time)
    monkeypatch.chdir(tmp_path)
    Path("cache").mkdir()
    return bucket


def stage(folder="d", path="set", *, users=False, **more):
    """By default as in a submitted job; `users` is for a user's own working folder."""
    fields = {
        "option": f"{folder}=s3://bucket/{path}",
        "job": "job",
        "cache": str(Path("cache", path.replace("/", "_")).absolute()),
        "cache_is_shared": False,
        "is_a_copy": not users,
        "record": "record" if users else "",
        "folder_is_shared": False,
        "timeout_s": 600,
    }
    data.stage_data(json.dumps(asdict(StageOrder(**fields | more))))
    return held(folder)


def refusal(*arguments, **keywords):
    with pytest.raises(TransferError) as failed:
        stage(*arguments, **keywords)
    return failed.value.problem


def held(folder):
    files = (each for each in Path(folder).rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def write(name, body=b"mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(body)


WHOLE = {"a": b"one", "sub/b": b"two"}


@pytest.mark.parametrize("path", ["set", "set/"])
def test_a_prefix_is_a_folder_whose_markers_do_no_harm(bucket, path):
    bucket.objects |= {"set": b"x", "set/": b"", "set/sub": b"", "set/sub/": b"", "set2/c": b"x"}
    assert stage(path=path) == WHOLE


def test_one_object_lands_under_its_name(bucket):
    bucket.objects["set/sub/b2"] = b"x"
    assert stage(path="set/sub/b") == {"b": b"two"}


@pytest.mark.parametrize("path", ["se", "set/a/", "empty"])
def test_an_empty_prefix_is_an_error(bucket, path):
    bucket.objects["empty/"] = b""
    problem = refusal(path=path)
    assert "no objects" in problem.summary and not problem.may_pass


@pytest.mark.parametrize("name", ["../x", "/x", "p//x", "./x", "sub", "p/", "é" * 128, "x\0"])
def test_a_key_that_cannot_be_a_file_inside_is_refused_by_name(bucket, name):
    bucket.objects[f"set/{name}"] = b"x"
    assert repr(f"set/{name}") in refusal().summary
    assert not held(".")


def test_a_warm_host_fetches_only_what_changed(bucket):
    bucket.objects["set/gone"] = b"x"
    stage("first")
    before = Path("first/a").stat().st_mtime
    bucket.objects["set/a"] = b"ONE"
    del bucket.objects["set/gone"], bucket.fetched[:]
    assert stage() == {"a": b"ONE", "sub/b": b"two"}
    assert bucket.fetched == ["set/a"] and Path("d/a").stat().st_mtime != before
    assert sorted(held("cache").values()) == [b"ONE", b"two"]


def test_what_a_job_did_to_its_folder_does_not_reach_the_next(bucket):
    stage("first")
    Path("first/a").write_bytes(b"ONE")
    Path("first/sub/b").unlink()
    write("first/tokens")
    assert stage() == WHOLE and bucket.fetched[2:] == ["set/a"]
    assert held("first") == {"a": b"ONE", "tokens": b"mine"}


def test_a_file_that_a_job_moved_and_kept_is_out_of_the_next_jobs_reach():
    stage("first")
    Path("first/a").rename("best.pt")
    assert stage() == WHOLE
    Path("d/a").write_bytes(b"ONE")
    assert Path("best.pt").read_bytes() == b"one"


def test_jobs_that_run_at_once_do_not_see_each_others_changes(bucket):
    stage("first")
    bucket.objects["set/sub/b"] = b"TWO"
    stage(cache_is_shared=True)
    Path("d/a").write_bytes(b"ONE")
    assert held("first") == WHOLE and held("d") == {"a": b"ONE", "sub/b": b"TWO"}


def test_a_fetch_that_was_killed_is_finished_and_never_used(bucket):
    def kill(key):
        if key == "set/sub/b":
            raise KeyboardInterrupt

    bucket.before_download = kill
    with pytest.raises(KeyboardInterrupt):
        stage()
    assert not Path("d").exists()
    bucket.before_download = lambda key: None
    assert stage() == WHOLE and bucket.fetched == ["set/a", "set/sub/b"]


def test_it_outlasts_throttling(bucket):
    faults = [SLOW_DOWN] * 15
    bucket.before_download = lambda key: faults.pop() if faults else None
    assert stage() == WHOLE


@pytest.mark.parametrize("error", [SLOW_DOWN, TransferError(Problem("denied"))])
def test_a_lasting_fault_is_reported_as_it_is(bucket, error):
    bucket.before_download = lambda key: error if key == "set/a" else None
    assert refusal() == error.problem and not Path("d").exists()


def test_an_object_that_is_replaced_meanwhile_is_fetched_anew(bucket):
    bucket.before_download = lambda key: bucket.objects.update({"set/a": b"newer"})
    assert stage()["a"] == b"newer"


@pytest.fixture
def small_disk(monkeypatch, bucket):
    """It holds three and a half sets of one block. Links to a file keep its room taken."""

    def usage(_):
        files = (each for each in Path().rglob("*") if each.is_file() and not each.suffix)
        blocks = {each.stat().st_ino: -(-each.stat().st_size // 4096) for each in files}
        return SimpleNamespace(total=14336, free=14336 - 4096 * sum(blocks.values()))

    monkeypatch.setattr(data_cache.shutil, "disk_usage", usage)
    for age, name in enumerate(["busy", "old", "recent"]):
        bucket.objects[f"{name}/x"] = bytes(4096)
        stage(f"left-by-{name}", name)
        os.utime(f"cache/{name}", (age, age))
    (lock := UseLock(Path("cache/busy"))).begin_use()
    yield
    lock.end_use()


def cached_sets():
    return {each.name for each in Path("cache").iterdir() if each.is_dir()}


def test_the_oldest_idle_set_makes_room(bucket, small_disk):
    bucket.objects["new/x"] = b"x"
    assert stage(path="new") == {"x": b"x"}
    assert cached_sets() == {"busy", "recent", "new"} and held("left-by-busy")


def test_a_set_that_cannot_fit_costs_no_other(bucket, small_disk):
    bucket.objects["new/x"] = bytes(3 * 4096)
    summary = refusal(path="new").summary
    assert "needs 12 KiB" in summary and "1 set in use" in summary
    assert cached_sets() >= {"busy", "old", "recent"}


def test_in_a_copy_the_data_joins_the_code_and_follows_no_link():
    write("d/prepare.py")
    write("d/a/old")
    write("elsewhere/b")
    Path("d/sub").symlink_to("../elsewhere")
    assert stage() == {**WHOLE, "prepare.py": b"mine"}
    assert held("elsewhere") == {"b": b"mine"}


@pytest.mark.parametrize("mine", ["p/d/other", "p/d/a", "p/d", "p"])
def test_a_users_own_files_are_never_touched(mine):
    write(mine)
    assert "Nothing of yours" in refusal("p/d", users=True).advice
    assert held(".") == {mine: b"mine"}


def test_a_users_folder_is_left_as_it_was_found():
    stage("p/d", users=True)
    assert stage("p/d", users=True) == WHOLE  # the first was killed
    data.unstage_data("p/d", "record", "changed")
    assert [each.name for each in Path().iterdir()] == ["cache"]


def test_what_a_job_wrote_in_a_users_folder_is_kept():
    stage(users=True)
    write("d/a")
    write("d/tokens")
    data.unstage_data("d", "record", "changed")
    assert held("d") == {"tokens": b"mine"} and held("changed") == {"a": b"mine"}
    assert stage(users=True) == {**WHOLE, "tokens": b"mine"}


def test_after_a_kill_a_file_that_may_be_the_users_stays():
    stage(users=True)
    shutil.rmtree("d")
    write("d/a")
    assert "d/a is in the way" in refusal(users=True).summary
    assert held("d") == {"a": b"mine"}


def test_another_job_shares_a_folder_only_for_the_same_data(bucket):
    stage(users=True)
    assert stage(users=True, folder_is_shared=True, job="second") == WHOLE
    bucket.objects["set/a"] = b"ONE"
    assert "still running" in refusal(users=True, folder_is_shared=True, job="third").summary
    assert stage(users=True, folder_is_shared=True) == WHOLE  # a node of the first job
