import io
import json
import random
import uuid

import pytest

from batchgang.aws.session import Aws
from batchgang.watch.outputs.transfer import Result, Transfer, stored_under
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.output_keys import key_of
from batchgang_runtime.model.output_tree import plan_download
from batchgang_runtime.model.verdict import Outcome, Verdict
from support.in_process import command_in
from support.watched_jobs import store_report, submit_with_place


def ended_job(aws, *exit_codes):
    aws.plan(simulated=True, exit_codes=list(exit_codes))
    job, place = submit_with_place(aws)
    aws.wait(job)
    # Without its report, only the time would tell whose folder is whose, and tests store late.
    for attempt, code in enumerate(exit_codes, 1):
        outcome = Outcome.FAILED if code else Outcome.SUCCEEDED
        store_report(aws, place, Verdict(outcome, code, f"exit code {code}"), attempt)
    return job, place


def store(aws, place, attempt, node, files):
    for name, content in files.items():
        key = place.node_outputs_prefix(attempt, node) + name
        aws.client("s3").upload_fileobj(io.BytesIO(content), place.bucket, key)


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_the_last_attempts_outputs_become_one_folder(aws):
    job, place = ended_job(aws, 75, 0)
    model = random.Random(0).randbytes(9 * 1024 * 1024)  # stored in two parts
    store(aws, place, 1, 0, {"old.txt": b"old"})
    store(aws, place, 2, 0, {"model.pt": model, "same": b"s", "log.txt": b"zero", "empty": b""})
    store(aws, place, 2, 1, {"deep/é 1.bin": b"one", "same": b"s", "log.txt": b"one"})

    done = aws.run("download")
    assert done.returncode == 0, done.stderr
    assert tree(aws.folder / "batchgang-runs" / job / "output") == {
        "model.pt": model,
        "same": b"s",
        "empty": b"",
        "log.txt": b"zero",
        "log.node-1.txt": b"one",
        "deep/é 1.bin": b"one",
    }
    assert "log.node-1.txt" in done.stderr

    def outputs_fetched():
        return sum(place.outputs_prefix(2) in get["path"] for get in aws.requests("s3:GetObject"))

    fetched = outputs_fetched()
    assert "6 already there" in aws.run("download").stdout
    assert outputs_fetched() == fetched >= 6

    assert aws.run("download", place.url, "--attempt", "1", "--to", "first").returncode == 0
    assert tree(aws.folder / "first") == {"old.txt": b"old"}


def test_nothing_outside_the_folder_and_nothing_of_the_users_is_harmed(aws):
    _, place = ended_job(aws, 0)
    theirs = {"mine": b"job", "longer": b"the job's", "pointer": b"job"}
    store(aws, place, 1, 0, {**theirs, "link/x": b"x", "..\\up": b"up"})
    target, outside = aws.folder / "out", aws.folder / "outside"
    for folder in (target, outside):
        folder.mkdir()
    (target / "mine").write_bytes(b"own")
    (target / "longer").write_bytes(b"own")
    (target / "link").symlink_to(outside)
    (target / "pointer").symlink_to(outside / "pointed-at")

    done = aws.run("download", "--to", target)
    assert done.returncode == 1
    assert "--overwrite" in done.stderr
    assert "link/x: a link on its path leads out of the folder" in done.stderr
    assert tree(target) == {"mine": b"own", "longer": b"own", "..%5Cup": b"up"}

    assert aws.run("download", "--to", target, "--overwrite").returncode == 1
    assert tree(target) == {**theirs, "..%5Cup": b"up"}
    assert tree(outside) == {}


def test_a_download_that_breaks_leaves_no_part_of_a_file(aws):
    _, place = ended_job(aws, 0)
    store(aws, place, 1, 0, {"a": b"a", "b": b"b"})
    aws.fail("s3:GetObject", "deny")
    done = aws.run("download", "--to", "out")
    assert done.returncode == 78
    assert "denied" in done.stderr and "Traceback" not in done.stderr
    assert tree(aws.folder) == {}


def test_no_outputs_is_an_error_that_says_where_there_are_some(aws):
    _, place = ended_job(aws, 75, 1)
    store(aws, place, 1, 1, {"a": b"a"})
    done = aws.run("download")
    assert done.returncode == 78
    assert "pass --attempt 1" in done.stderr
    assert list(aws.folder.iterdir()) == []
    assert "not submitted by batchgang" in aws.run("download", aws.submit(["true"])).stderr


def test_files_are_listed_and_picked_and_another_attempts_are_mentioned(aws):
    _, place = ended_job(aws, 75, 0)
    odd = "out/\x1b[2Jcaf\udce9\n"
    store(aws, place, 1, 0, {"out/best.pt": b"best", "log": b"first"})
    store(aws, place, 2, 0, {"log": b"second", key_of(odd): b"odd", **links(latest="out")})

    listed = aws.run("download", "--list")
    assert listed.stdout.splitlines() == [
        "     link  latest",
        "  6 bytes  log",
        r"  3 bytes  out/\x1b[2Jcaf\udce9\n",
    ]
    assert "attempt 1 has 1 file (4 bytes) that attempt 2 lacks" in listed.stderr
    as_json = aws.run("download", "--list", "--json", "--only", "out")
    assert json.loads(as_json.stdout) == [{"path": odd, "size": 3, "link": False}]

    missed = aws.run("download", "--only", "log", "--only", "*.pt")
    assert missed.returncode == 78
    assert "matches '*.pt'" in missed.stderr and "out/ (1 file)" in missed.stderr
    assert "such as out/best.pt: pass --attempt 1" in missed.stderr
    assert list(aws.folder.iterdir()) == []

    assert aws.run("download", "--only", "out", "--to", ".").returncode == 0
    assert tree(aws.folder) == {odd: b"odd"}


def links(**targets):
    return {key_of(name, is_link=True): target.encode() for name, target in targets.items()}


def new_place(aws):
    return JobPlace(aws.cluster["bucket"], f"jobs/{uuid.uuid4()}/")


def transfer(aws, place, attempt=1, overwrite=False):
    client, prefix = Aws("us-east-1"), place.outputs_prefix(attempt)
    files = plan_download(stored_under(client, place.bucket, prefix), prefix)
    done = Transfer(client, place.bucket, aws.folder.resolve(), overwrite, bool).run(files)
    return {each.file.path: each.result for each in done}


def test_links_stay_inside_and_are_never_written_through(aws, tmp_path):
    place = new_place(aws)
    (aws.folder / "own").symlink_to(tmp_path)
    bad = links(up="..", root="/", chain="here/..", through="own/x", long="x" * 5000)
    store(aws, place, 1, 0, {"step-1/w": b"1", **links(latest="step-1", here=".", w="latest/w")})
    store(aws, place, 1, 0, bad)
    first = transfer(aws, place)
    failed = {path for path, result in first.items() if result is Result.FAILED}
    assert failed == {"up", "root", "chain", "through", "long"}
    assert {p.name for p in aws.folder.iterdir()} == {"own", "step-1", "latest", "here", "w"}
    assert str((aws.folder / "latest").readlink()) == "step-1"
    assert transfer(aws, place)["latest"] is Result.ALREADY_THERE

    store(aws, place, 2, 0, {"latest/w": b"2", "w": b"3", **links(here="step-1")})
    assert set(transfer(aws, place, 2).values()) == {Result.DIFFERS}
    assert set(transfer(aws, place, 2, overwrite=True).values()) == {Result.DOWNLOADED}
    contents = [(aws.folder / path).read_bytes() for path in ("here/w", "latest/w", "w")]
    assert contents == [b"1", b"2", b"3"]


def test_a_file_is_known_again_whatever_its_parts_were(aws):
    place, s3 = new_place(aws), aws.client("s3")
    for name, sizes_mib in {"alike": (5, 5, 1), "unlike": (5, 6, 1), "one": (1,)}.items():
        where = {"Bucket": place.bucket, "Key": place.node_outputs_prefix(1, 0) + name}
        where["UploadId"] = s3.create_multipart_upload(**where)["UploadId"]
        bodies = [bytes([n]) * size * 2**20 for n, size in enumerate(sizes_mib)]
        parts = [
            {"PartNumber": n, "ETag": s3.upload_part(**where, PartNumber=n, Body=body)["ETag"]}
            for n, body in enumerate(bodies, start=1)
        ]
        s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
        (aws.folder / name).write_bytes(b"".join(bodies))
    assert list(transfer(aws, place).values()) == [Result.ALREADY_THERE] * 3
    assert not aws.calls("s3:GetObject")


def test_a_job_without_outputs_is_told_what_comes_back(aws):
    ended_job(aws, 0)
    advice = aws.run("download").stderr
    for each in ("working folder", "--output", "--checkpoints", "BATCHGANG_OUTPUT_DIR"):
        assert each in advice


@pytest.mark.parametrize("checksums", ["when_supported", "when_required"])
def test_equal_copies_are_fetched_once_though_kms_hides_their_digests(
    aws, monkeypatch, capsys, checksums
):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", checksums)
    _, place = ended_job(aws, 0)
    s3, same = Aws("us-east-1").s3, bytes(100_000)
    for node, last in enumerate((b"a", b"b", b"b")):
        for name, body in {"model.pt": same, "log": same + last}.items():
            key = place.node_outputs_prefix(1, node) + name
            s3.put_object(Bucket=place.bucket, Key=key, Body=body)
    aws.encrypt(place.bucket, place.prefix)
    assert command_in(aws.folder, monkeypatch, capsys)("download", "--to", ".").returncode == 0
    assert tree(aws.folder) == {"model.pt": same, "log": same + b"a", "log.node-1": same + b"b"}
