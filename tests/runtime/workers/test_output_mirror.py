"""The S3 worker's copy of an output folder in S3, while the job changes that folder."""

import os
import random
import shutil
import time
import uuid
from types import SimpleNamespace

import pytest

from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.workers.s3 import outputs
from batchgang_runtime.workers.s3.aws import client

MIB = 1024 * 1024


class Mirror:
    def __init__(self, aws, folder):
        self.folder = (folder / "output").resolve()
        self.folder.mkdir()
        self.ledger = folder / "ledger"
        self.s3 = aws.client("s3")
        self._bucket, self._prefix = aws.cluster["bucket"], f"jobs/{uuid.uuid4()}/"

    def write(self, **files):
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def run(self):
        return outputs.mirror(str(self.folder), self._bucket, self._prefix, str(self.ledger))

    def on(self, event, action):
        """Once, in the middle of the next run."""
        pending = [action]

        def once(**_):
            if pending:
                pending.pop()()

        self.s3.meta.events.register(event, once)

    @property
    def stored(self):
        listed = self.s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix)
        keys = [each["Key"] for each in listed.get("Contents", [])]
        answers = {key: self.s3.get_object(Bucket=self._bucket, Key=key) for key in keys}
        return {key[len(self._prefix) :]: each["Body"].read() for key, each in answers.items()}


@pytest.fixture
def mirror(aws, tmp_path, monkeypatch):
    mirror = Mirror(aws, tmp_path)
    monkeypatch.setattr(outputs, "client", lambda *_, **__: mirror.s3)
    return mirror


def refuse():
    raise RuntimeError("S3 is away")


def test_only_changes_are_sent_and_what_the_job_removed_goes(mirror):
    mirror.write(old=b"1", same=b"2", log=b"a", empty=b"")
    assert mirror.run() == 4
    (mirror.folder / "old").unlink()
    mirror.write(new=b"3", log=b"ab")
    sent = []
    mirror.s3.meta.events.register(
        "provide-client-params.s3.PutObject", lambda params, **_: sent.append(params["Key"])
    )
    assert mirror.run() == mirror.run() == 4
    assert sorted(key.rpartition("/")[2] for key in sent) == ["log", "new"]
    assert mirror.stored == {"same": b"2", "log": b"ab", "new": b"3", "empty": b""}


def test_an_old_checkpoint_outlives_the_failed_upload_of_the_next(mirror):
    mirror.write(step1=b"1")
    mirror.run()
    (mirror.folder / "step1").rename(mirror.folder / "step2")
    mirror.on("before-call.s3.PutObject", refuse)
    with pytest.raises(TransferError, match="S3 is away"):
        mirror.run()
    assert mirror.stored == {"step1": b"1"}
    mirror.run()
    assert mirror.stored == {"step2": b"1"}


def test_odd_names_links_and_special_files(mirror, capsys):
    names = ["a b+%41#?.txt", "é数据", "a\ttab", "-", "x" * 255]
    mirror.write(**dict.fromkeys([*names, "\udcff"], b"1"))
    os.mkfifo(mirror.folder / "pipe")
    links = {"latest": "-", "dangling": "nothing", "loop": "loop", "under": "-/x", "away": ".."}
    for name, target in links.items():
        (mirror.folder / name).symlink_to(target)
    mirror.run()
    mirror.run()
    assert mirror.stored == dict.fromkeys([*names, "\\xff", "latest"], b"1")
    assert capsys.readouterr().err.count(f"warning: not uploading {mirror.folder}/away:") == 1


def test_a_file_that_cannot_be_sent_fails_the_upload_but_holds_back_no_other(mirror):
    deep = mirror.folder.joinpath(*["d" * 250] * 5)
    deep.mkdir(parents=True)
    (deep / "far").write_bytes(b"")
    (mirror.folder / "unreadable").symlink_to("/proc/sys/vm/drop_caches")  # even to root
    good = {f"file{n}": b"1" for n in range(20)}
    mirror.write(**good)
    with pytest.raises(TransferError, match=r"2 of .*/far.: .*1,024"):
        mirror.run()
    assert mirror.stored == good


def test_a_file_that_is_replaced_during_its_upload_arrives_whole(mirror):
    old, new = (random.Random(seed).randbytes(9 * MIB) for seed in (1, 2))
    mirror.write(model=old)
    draft = mirror.folder.with_name("draft")
    draft.write_bytes(new[:-5])
    mirror.on(
        "before-call.s3.CreateMultipartUpload", lambda: draft.replace(mirror.folder / "model")
    )
    mirror.run()
    assert mirror.stored == {"model": old}
    mirror.run()
    assert mirror.stored == {"model": new[:-5]}


def test_a_vanished_folder_takes_nothing_from_s3(mirror):
    mirror.write(model=b"1")
    mirror.run()
    shutil.rmtree(mirror.folder)
    assert mirror.run() == 1
    assert mirror.stored == {"model": b"1"}


def test_a_killed_round_is_neither_repeated_nor_forgotten(mirror):
    """The last round begins by killing the one that is under way."""
    mirror.write(done=b"1", draft=b"2")
    mirror.run()
    mirror.write(late=b"3")
    kept = mirror.ledger.with_name("as-the-kill-left-it")
    mirror.on("after-call.s3.PutObject", lambda: shutil.copy(mirror.ledger, kept))
    mirror.run()
    mirror.ledger.write_bytes(kept.read_bytes() + b'\n["torn')
    (mirror.folder / "draft").unlink()
    (mirror.folder / "late").unlink()
    mirror.on("before-call.s3.PutObject", refuse)
    mirror.run()
    assert mirror.stored == {"done": b"1"}


def test_a_ledger_that_cannot_be_written_loses_no_output(mirror):
    mirror.ledger = mirror.ledger / "no-such-folder" / "ledger"
    mirror.write(model=b"1")
    assert mirror.run() == 1
    assert mirror.stored == {"model": b"1"}


def test_an_upload_outlasts_a_burst_of_throttling(aws, mirror, monkeypatch):
    monkeypatch.setattr(outputs, "client", client)
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=bool, time=time.time))
    aws.fail("s3:PutObject", "throttle", times=8)
    mirror.write(model=b"1")
    mirror.run()
    assert mirror.stored == {"model": b"1"} and aws.calls()["s3:PutObject"] == 9
