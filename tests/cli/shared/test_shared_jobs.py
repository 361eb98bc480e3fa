import os
import signal

from support.watched_jobs import submit_with_place


def tree(folder):
    def content(path):
        return path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}


def test_a_folder_goes_to_shared_and_comes_back_and_is_removed(aws):
    name, source = "my $(data); *", aws.folder / "data"
    for folder in ("empty", ".git", "step-1"):
        (source / folder).mkdir(parents=True)
    for file in (".env", ".gitignore", ".git/HEAD", "step-1/w", "caf\udce9\n", "a.batchgang-link"):
        (source / file).write_bytes(b"*\n" + os.fsencode(file))
    (source / "latest").symlink_to("step-1")

    put = aws.run("shared", "put", "data", name)
    assert put.returncode == 0, put.stderr
    assert "fleet large" in put.stderr and "an hour" in put.stderr
    assert tree(aws.shared / name) == tree(source)

    got = aws.run("shared", "get", f"/shared/{name}", "copy")
    assert got.returncode == 0, got.stderr
    assert tree(aws.folder / "copy") == tree(source)

    removed = aws.run("shared", "rm", "-r", "--yes", name)
    assert removed.returncode == 0, removed.stderr
    assert tree(aws.shared) == {"checkpoints": True}


def test_rm_spends_nothing_on_what_it_refuses(aws):
    aws.plan(simulated=True)
    job, _ = submit_with_place(aws)
    for words, why in [(["-y", "checkpoints"], f"job {job[:8]}"), (["other"], "--yes")]:
        done = aws.run("shared", "rm", "-r", *words)
        assert done.returncode == 78 and why in done.stderr
    assert aws.jobs() == [job]


def test_ctrl_c_cancels_the_job_which_is_not_the_latest_one(aws):
    aws.plan(simulated=True, hold="RUNNABLE")
    own, _ = submit_with_place(aws)
    run = aws.start("shared", "ls", "--fleet", "cpu")
    run.wait_for("RUNNABLE")
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    job = aws.wait(aws.jobs()[-1])
    assert f"cancelled job {job['jobId']}" in run.output
    assert job["timeout"] == {"attemptDurationSeconds": 900}
    assert own in aws.run("cancel").stdout


def test_rm_spares_a_folder_that_a_job_took_while_its_host_started(aws):
    aws.plan(simulated=True, hold="RUNNABLE")
    run = aws.start("shared", "rm", "-r", "--yes", "runs")
    remover = aws.wait_for_job()
    aws.submit(["true"], env={"BATCHGANG_CHECKPOINT_DIR": "/shared/runs/a"})
    aws.release(remover)
    assert run.wait() == 78
    assert "/shared/runs/a holds the checkpoints" in run.output
    assert aws.wait(remover)["status"] == "FAILED"
    assert not [each for each in aws.requests("s3:PutObject") if "request.json" in each["path"]]
