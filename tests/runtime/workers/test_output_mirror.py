"""The S3 worker's copy of an output folder in S3, while the job changes that folder."""

import mmap
import os
import random
import shutil
import sys
import uuid
from hashlib import md5

import pytest

from batchgang_runtime.model.output_keys import key_of
from batchgang_runtime.model.output_plan import OutputPlan, Source, WorkingFolder
from batchgang_runtime.workers.s3 import outputs
from batchgang_runtime.workers.s3.engine import part_bytes
from batchgang_runtime.workers.s3.ledger import IN_DOUBT, Ledger
from batchgang_runtime.workers.s3.snapshot import Snapshot

MIB = 1024 * 1024
both_engines = pytest.mark.parametrize("engine", ["awscrt", "boto3"], indirect=True)


class Mirror:
    def __init__(self, aws, folder):
        self.folder = (folder / "output").resolve()
        self.folder.mkdir()
        self.ledger = folder / "ledger"
        self.plan = OutputPlan((Source(str(self.folder), ""),))
        self.s3 = aws.client("s3")
        self.bucket, self.prefix = aws.cluster["bucket"], f"jobs/{uuid.uuid4()}/"
        self._aws = aws

    def write(self, **files):
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def attempt(self, last_round_s=0):
        where = self.bucket, self.prefix, str(self.ledger)
        return outputs.mirror(self.plan.to_json(), *where, str(last_round_s))

    def run(self, last_round_s=0):
        result = self.attempt(last_round_s)
        assert result["problem"] is None
        return result["files"]

    @property
    def sent(self):
        return [each["path"].rpartition("/")[2] for each in self._aws.requests("s3:PutObject")]

    @property
    def listed(self):
        listed = self.s3.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix)
        return {each["Key"][len(self.prefix) :]: each for each in listed.get("Contents", [])}

    @property
    def stored(self):
        return {
            name: self.s3.get_object(Bucket=self.bucket, Key=each["Key"])["Body"].read()
            for name, each in self.listed.items()
        }

    @property
    def unfinished(self):
        found = self.s3.list_multipart_uploads(Bucket=self.bucket, Prefix=self.prefix)
        return found.get("Uploads", [])


@pytest.fixture
def engine(request, monkeypatch):
    if request.param == "boto3":  # as in a user's own image
        monkeypatch.setitem(sys.modules, "batchgang_runtime.workers.s3.crt_engine", None)


@pytest.fixture
def mirror(aws, iam, tmp_path, monkeypatch):
    iam.act_as("job")
    monkeypatch.setattr(outputs, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    return Mirror(aws, tmp_path)


def after_the_first_read(monkeypatch, action):
    pending, real = [action], Snapshot.readinto

    def readinto(self, buffer):
        got = real(self, buffer)
        if pending:
            pending.pop()()
        return got

    monkeypatch.setattr(Snapshot, "readinto", readinto)


@both_engines
def test_only_changes_are_sent_and_what_the_job_removed_goes(mirror, engine):
    mirror.write(old=b"1", same=b"2", log=b"a", empty=b"")
    assert mirror.run() == 4
    (mirror.folder / "old").unlink()
    mirror.write(new=b"3", log=b"ab")
    assert mirror.run() == mirror.run() == mirror.run(60) == 4
    assert sorted(mirror.sent[4:]) == ["log", "new"]
    assert mirror.stored == {"same": b"2", "log": b"ab", "new": b"3", "empty": b""}


def test_an_old_checkpoint_outlives_the_failed_upload_of_the_next(aws, mirror):
    mirror.write(step1=b"1")
    mirror.run()
    (mirror.folder / "step1").rename(mirror.folder / "step2")
    aws.fail("s3:PutObject", "deny")
    assert "AccessDenied" in mirror.attempt()["problem"]["summary"]
    assert mirror.stored == {"step1": b"1"}
    aws.heal()
    mirror.run()
    assert mirror.stored == {"step2": b"1"}


@both_engines
def test_odd_names_links_and_special_files(mirror, engine):
    plain = ["a b+%41#?.txt", "é数据", "-", "x" * 255, "~*&=;'"]
    odd = ["a\ttab", "a\nline", "\udcff", "\\xff"]
    mirror.write(**{name: os.fsencode(name) for name in plain + odd})
    os.mkfifo(mirror.folder / "pipe")
    links = {"dangling": "nothing", "loop": "loop", "under": "-/x", "here": ".", "odd": "\udcfe"}
    for name, target in {**links, "latest": "-", "away": ".."}.items():
        (mirror.folder / name).symlink_to(target)
    mirror.run()
    sent = mirror.sent
    (left,) = mirror.attempt(60)["left_behind"]
    assert (left["reason"], left["largest"]) == ("outer-link", ("away",))
    assert mirror.sent == sent
    assert mirror.stored == {
        **{name: name.encode() for name in plain},
        **{key_of(name): os.fsencode(name) for name in odd},
        **{key_of(name, is_link=True): os.fsencode(target) for name, target in links.items()},
        "latest": b"-",
    }


def test_a_link_follows_its_target_and_gives_way_to_a_file(mirror):
    latest = mirror.folder / "latest"
    for target in ("step-1", "step-2"):
        latest.unlink(missing_ok=True)
        latest.symlink_to(target)
        mirror.run()
        assert mirror.stored == {key_of("latest", is_link=True): target.encode()}
    latest.unlink()
    mirror.write(latest=b"1")
    mirror.run()
    assert mirror.stored == {"latest": b"1"}


def test_a_file_that_cannot_be_sent_fails_the_upload_but_holds_back_no_other(mirror):
    deep = mirror.folder.joinpath(*["d" * 250] * 5)
    deep.mkdir(parents=True)
    (deep / "far").write_bytes(b"")
    (mirror.folder / "unreadable").symlink_to("/proc/sys/vm/drop_caches")  # even to root
    good = {f"file{n}": b"1" for n in range(20)}
    mirror.write(**good)
    summary = mirror.attempt(60)["problem"]["summary"]
    assert summary.startswith("2 of ") and "/far': " in summary and "1,024" in summary
    assert mirror.stored == good


def test_a_file_that_nobody_asked_for_fails_no_job(mirror):
    mirror.plan = OutputPlan((), WorkingFolder(str(mirror.folder), "no-baseline", MIB))
    deep = mirror.folder.joinpath(*["d" * 250] * 5)
    deep.mkdir(parents=True)
    (deep / "far").write_bytes(b"")
    mirror.write(model=b"1")
    result = mirror.attempt(60)
    assert result["problem"] is None and mirror.stored == {"model": b"1"}
    assert [(each["reason"], each["files"]) for each in result["left_behind"]] == [
        ("unreadable", 1)
    ]


@both_engines
def test_a_file_that_is_replaced_during_its_upload_arrives_whole(mirror, engine, monkeypatch):
    old, new = (random.Random(seed).randbytes(9 * MIB) for seed in (1, 2))
    mirror.write(model=old)
    draft = mirror.folder.with_name("draft")
    draft.write_bytes(new[:-5])
    after_the_first_read(monkeypatch, lambda: draft.replace(mirror.folder / "model"))
    mirror.run()
    assert mirror.stored == {"model": old}
    mirror.run()
    assert mirror.stored == {"model": new[:-5]}


@both_engines
def test_a_file_that_is_rewritten_in_place_never_arrives_torn(mirror, engine, monkeypatch, capfd):
    mirror.write(model=b"old")
    mirror.run()
    mirror.write(model=b"1" * 9 * MIB)
    os.utime(mirror.folder / "model", (0, 0))
    after_the_first_read(monkeypatch, lambda: mirror.write(model=b"2" * 9 * MIB))
    assert "rewritten" in mirror.attempt()["problem"]["summary"]
    assert mirror.stored == {"model": b"old"}
    assert capfd.readouterr().err == ""


@both_engines
def test_an_etag_depends_on_the_content_alone(mirror, engine):
    part = b"1" * 8 * MIB
    mirror.write(one=part, two=part + b"2")
    mirror.run()
    of_parts = md5(md5(part).digest() + md5(b"2").digest()).hexdigest()
    etags = {name: each["ETag"].strip('"') for name, each in mirror.listed.items()}
    assert etags == {"one": md5(part).hexdigest(), "two": f"{of_parts}-2"}


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 140 * 10**9, 5 * 2**40])
def test_both_engines_cut_a_huge_file_alike(size):
    from s3transfer.utils import ChunksizeAdjuster

    assert part_bytes(size) == ChunksizeAdjuster().adjust_chunksize(8 * MIB, size)


def test_a_write_through_a_memory_map_arrives_at_the_end(mirror):
    mirror.write(losses=b"00", same=b"1")
    with (mirror.folder / "losses").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0:1] = b"1"
        mirror.run()
        mapped[1:2] = b"2"  # the page is dirty already, so no time moves
    mirror.run()  # by now nothing has it mapped
    mirror.run(60)
    assert mirror.stored == {"losses": b"12", "same": b"1"}
    assert mirror.sent.count("same") == 1


def test_a_vanished_folder_takes_nothing_from_s3(mirror):
    mirror.write(model=b"1")
    mirror.run()
    shutil.rmtree(mirror.folder)
    assert mirror.run() == 1
    assert mirror.stored == {"model": b"1"}


def test_a_named_output_that_is_being_replaced_keeps_its_copy(mirror, tmp_path):
    (out := tmp_path.resolve() / "out").mkdir()
    (out / "model").write_bytes(b"1")
    mirror.plan = OutputPlan((*mirror.plan.sources, Source(str(out), "out")))
    mirror.write(outline=b"2")
    mirror.run()
    shutil.rmtree(out)
    (mirror.folder / "outline").unlink()
    mirror.run()
    assert mirror.stored == {"out/model": b"1"}
    out.mkdir()
    (out / "newer").write_bytes(b"3")
    mirror.run()
    assert mirror.stored == {"out/newer": b"3"}


def test_a_killed_round_is_neither_repeated_nor_forgotten(mirror):
    """The last round begins by killing the one that is under way."""
    mirror.write(done=b"1", draft=b"2")
    mirror.run()
    mirror.write(late=b"3")
    mirror.run()
    as_the_kill_left_it = mirror.ledger.read_bytes().rpartition(b"\n")[0]
    mirror.ledger.write_bytes(as_the_kill_left_it + b'\n["torn')
    assert Ledger(mirror.ledger).stamps[mirror.prefix + "late"] == IN_DOUBT
    mirror.s3.create_multipart_upload(Bucket=mirror.bucket, Key=mirror.prefix + "late")
    (mirror.folder / "draft").unlink()
    (mirror.folder / "late").unlink()
    mirror.run(60)
    assert len(mirror.sent) == 3
    assert mirror.stored == {"done": b"1"} and not mirror.unfinished


@pytest.mark.parametrize("ledger", ["no-such-folder/ledger", "full"])
def test_a_ledger_that_cannot_be_written_loses_no_output(mirror, ledger, monkeypatch):
    mirror.ledger = mirror.ledger.parent / ledger
    if ledger == "full":
        real = outputs.Ledger.__init__

        def on_a_full_disk(self, file):
            real(self, file)
            with open("/dev/full", "wb") as full:  # noqa: PTH123
                os.dup2(full.fileno(), self._file.fileno())

        monkeypatch.setattr(outputs.Ledger, "__init__", on_a_full_disk)
    mirror.write(model=b"1")
    assert mirror.run() == mirror.run(60) == 1
    assert mirror.stored == {"model": b"1"}


@both_engines
def test_an_upload_outlasts_a_burst_of_throttling(aws, mirror, engine, monkeypatch):
    aws.fail("s3:PutObject", "throttle", times=4)
    mirror.write(model=b"1")
    mirror.run()
    assert mirror.stored == {"model": b"1"} and aws.calls()["s3:PutObject"] == 5


@both_engines
@pytest.mark.parametrize(
    ("action", "how"), [("s3:PutObject", "throttle"), ("s3:*", "drop_before"), ("s3:*", "error")]
)
def test_the_last_round_outlasts_an_outage(aws, mirror, engine, action, how, capfd):
    aws.fail(action, how, times=12)
    mirror.write(model=b"1", log=b"2")
    assert mirror.run(120) == 2
    assert mirror.stored == {"model": b"1", "log": b"2"}
    assert capfd.readouterr().err.count("trying again") == 1


@both_engines
def test_throttling_to_the_end_gets_its_own_advice_and_costs_no_other_file(
    aws, mirror, engine, monkeypatch
):
    def try_until_time_is_up(self, changes, real=outputs._Round._try):
        left = real(self, changes)
        self._deadline = 0  # however slow this machine is, there was time for one whole try
        return left

    monkeypatch.setattr(outputs._Round, "_try", try_until_time_is_up)
    aws.fail("s3:CreateMultipartUpload", "throttle")
    mirror.write(model=b"1" * 9 * MIB, log=b"2")
    problem = mirror.attempt(120)["problem"]
    assert "SlowDown" in problem["summary"] and "throttling" in problem["advice"]
    assert mirror.stored == {"log": b"2"}


@both_engines
def test_a_refusal_is_not_waited_out(aws, mirror, engine):
    aws.fail("s3:PutObject", "deny")
    mirror.write(model=b"1")
    problem = mirror.attempt(1800)["problem"]
    assert "AccessDenied" in problem["summary"] and "role" in problem["advice"]
    assert aws.calls()["s3:PutObject"] == 3


def test_small_files_go_first(mirror, monkeypatch):
    monkeypatch.setattr("batchgang_runtime.workers.s3.crt_engine.CrtEngine.at_once", 1)
    mirror.write(a=b"333", b=b"1", c=b"22")
    mirror.run()
    assert mirror.sent == ["b", "c", "a"]
