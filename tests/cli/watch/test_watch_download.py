import io
import random

from support.watched_jobs import submit_with_place


def ended_job(aws, *exit_codes):
    aws.plan(simulated=True, exit_codes=list(exit_codes))
    job, place = submit_with_place(aws)
    aws.wait(job)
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

    fetched = aws.calls("s3:GetObject")
    assert "6 already there" in aws.run("download").stdout
    assert aws.calls("s3:GetObject") == fetched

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
