"""Two unfinished jobs never share a checkpoint folder. The jobs here are simulated."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, Lock

import pytest

from batchgang.client import AwsError, Client, ConfigError, JobOptions, SubmitInDoubtError
from batchgang.submit import claims, send
from batchgang.submit.claims import SharedFolder
from batchgang.watch.jobs.checkpoints import chosen_folder
from batchgang_runtime.model.job_file import JobFile, JobPlace
from support.in_process import command_in

VARIABLE = "BATCHGANG_CHECKPOINT_DIR"


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


@pytest.fixture
def client(aws, batchgang, monkeypatch):
    aws.plan(simulated=True, hold="SUBMITTED")
    monkeypatch.setattr(send, "_SEARCH_PAUSES_S", (0,))
    return Client()


@pytest.fixture
def submit(client):
    return lambda **more: client.submit(["true"], fleet="cpu", folder=None, **more)


@pytest.fixture
def env():
    return {VARIABLE: f"/shared/{uuid.uuid4()}"}


def run_to_its_end(aws, job):
    aws.release(job)
    aws.exit(job, 0, 1)
    aws.wait(job)
    return job


def job_file(aws, job):
    place = JobPlace.from_url(aws.describe(job)["tags"]["batchgang:url"])
    return json.load(
        aws.client("s3").get_object(Bucket=place.bucket, Key=place.job_file_key)["Body"]
    )


@pytest.mark.parametrize(
    ("file", "own", "folder"),
    [
        ({}, "out", None),
        ({"checkpoint_id": "a"}, "out", "/shared/checkpoints/a"),
        ({"env": {VARIABLE: "//shared/./a//"}, "checkpoint_id": "b"}, None, "/shared/a"),
        ({"env": {VARIABLE: "./runs/a"}, "links": {"runs": "/shared/r"}}, None, "/shared/r/a"),
        ({"links": {"runs": "/shared/r"}}, "runs/a", "/shared/r/a"),
        ({"links": {"runs": "/shared/r"}}, "runs", None),
        ({"links": {"runs": "/scratch/r"}}, "runs/a", None),
    ],
)
def test_a_folder_has_one_name_however_it_is_chosen(file, own, folder):
    assert chosen_folder(JobFile([], **file), own) == folder


def test_a_job_is_resumed_by_one_job_at_a_time(aws, submit):
    first = run_to_its_end(aws, submit())
    second = submit(resume=first)
    by_name = {VARIABLE: f"/shared/checkpoints/{first}/"}
    for again in ({"resume": first}, {"from_job": first}, {"env": by_name}):
        with pytest.raises(ConfigError, match=f"job {second[:8]} .* two jobs must not share"):
            submit(**again)
    run_to_its_end(aws, second)
    assert job_file(aws, submit(resume=first))["checkpoint_id"] == first


def test_a_running_jobs_own_folder_is_taken_but_a_nodes_disk_is_not(aws, submit):
    with pytest.raises(ConfigError, match="must not share"):
        submit(env={VARIABLE: f"/shared/checkpoints/{submit()}"})
    assert submit(env={VARIABLE: "/scratch/a"}) != submit(env={VARIABLE: "/scratch/a"})


@pytest.mark.parametrize("claimed_before", [False, True])
def test_of_submits_that_all_found_the_folder_free_one_wins(
    aws, submit, env, monkeypatch, claimed_before
):
    if claimed_before:
        run_to_its_end(aws, submit(env=env))
    really_write, all_have_read, waited = SharedFolder._write, Barrier(3), set()

    def write(self, *arguments, **facts):
        if self.owner not in waited:
            waited.add(self.owner)
            all_have_read.wait(60)
        with one_at_a_time:  # moto checks a condition and writes in two steps; S3 in one
            return really_write(self, *arguments, **facts)

    one_at_a_time = Lock()
    monkeypatch.setattr(SharedFolder, "_write", write)
    with ThreadPoolExecutor(3) as pool:
        tries = [pool.submit(submit, env=env) for _ in range(3)]
    refusals = [str(each.exception()) for each in tries if each.exception()]
    assert len(refusals) == 2 and all("must not share" in each for each in refusals)
    assert len(aws.jobs()) == 1 + claimed_before


def test_a_job_of_the_first_release_holds_its_folder_with_no_claim(aws, submit, env):
    place = JobPlace(aws.cluster["bucket"], f"jobs/{uuid.uuid4()}/")
    stored = json.dumps({"version": 1, "command": ["true"], "env": env})
    aws.client("s3").put_object(Bucket=place.bucket, Key=place.job_file_key, Body=stored)
    old = aws.submit(["batchgang-node"], fleet="large", tags={"batchgang:url": place.url})
    with pytest.raises(ConfigError, match=old[:8]):
        submit(env=env)


def test_a_job_holds_its_folder_after_the_bucket_has_expired_its_objects(aws, submit, env):
    job = submit(env=env)
    for each in aws.requests("s3:PutObject"):
        bucket, _, key = each["path"].lstrip("/").partition("/")
        aws.client("s3").delete_object(Bucket=bucket, Key=key)
    with pytest.raises(ConfigError, match=job[:8]):
        submit(env=env)


def test_a_refused_submit_frees_the_folder_at_once_and_a_dead_one_after_its_lease(
    aws, submit, env, monkeypatch
):
    aws.fail("batch:SubmitJob", "deny")
    with pytest.raises(AwsError, match="denied"):
        submit(env=env)
    aws.heal()
    aws.fail("batch:SubmitJob", "drop_before", times=1)
    with pytest.raises(SubmitInDoubtError):
        submit(env=env)
    with pytest.raises(ConfigError, match="another job is being submitted") as refusal:
        submit(env=env)
    assert "free again in" in refusal.value.advice
    monkeypatch.setattr(claims, "LEASE_S", -5)
    assert [submit(env=env)] == aws.jobs()
    assert not aws.calls("s3:Delete*")


def test_a_submit_that_stalls_past_its_lease_cancels_its_job(aws, submit, env, monkeypatch):
    really_submit = send._submit_once

    def stall(*arguments):
        monkeypatch.setattr(send, "_submit_once", really_submit)
        monkeypatch.setattr(claims, "LEASE_S", -5)
        submit(env=env)
        return really_submit(*arguments)

    monkeypatch.setattr(send, "_submit_once", stall)
    with pytest.raises(ConfigError, match="was cancelled"):
        submit(env=env)
    winner, late = aws.jobs()
    assert (aws.wait(late)["status"], aws.describe(winner)["status"]) == ("FAILED", "SUBMITTED")


def test_a_claim_whose_answer_was_lost_is_still_ours(aws, submit, env):
    aws.fail("s3:PutObject", "drop_after", skip=1, times=1)
    assert [submit(env=env)] == aws.jobs()


def test_a_dry_run_claims_nothing(aws, batchgang, env):
    flag = f"--env={VARIABLE}={env[VARIABLE]}"
    assert batchgang("submit", "--fleet", "cpu", "--dry-run", flag, "--", "true").returncode == 0
    assert not aws.calls("s3:PutObject")


def test_from_copies_and_both_flags_carry_the_scripts_folder_over(aws, batchgang, submit):
    first = run_to_its_end(aws, submit(options=JobOptions(checkpoints="out")))
    for flag, needs in [("--from", ["from"]), ("--from", ["from"]), ("--resume", [])]:
        done = batchgang("submit", "--fleet", "cpu", "--detach", flag, first, "--", "true")
        assert "had --checkpoints out, so this one has it too" in done.stderr
        job = done.stdout.strip()
        file, is_copy = job_file(aws, job), flag == "--from"
        assert (file["version"], file["needs"]) == (2, ["checkpoints", *needs])
        assert file["copy_checkpoints" if is_copy else "checkpoint_id"] == first
        facts = json.loads(batchgang("status", job, "--json").stdout)
        folder = f"/shared/checkpoints/{job if is_copy else first}"
        assert (facts["checkpoint_folder"], facts["checkpoints"]) == (folder, "out")
    assert f"checkpoint folder: {folder} (--checkpoints out)" in batchgang("status", job).stdout


def test_from_takes_a_chosen_folder_by_its_path_and_refuses_what_it_cannot_copy(
    aws, batchgang, client, submit, env
):
    chose = run_to_its_end(aws, submit(env=env))
    assert f"{env[VARIABLE]} (for a script that reads $" in batchgang("status", chose).stdout
    never_started = submit(from_job=chose)
    assert job_file(aws, never_started)["copy_checkpoints"] == env[VARIABLE]
    client.cancel(never_started)
    aws.wait(never_started)
    on_a_node = run_to_its_end(aws, submit(env={VARIABLE: "ckpt"}))
    for more, message in [
        ({"from_job": chose, "resume": chose}, "--resume and --from both"),
        ({"from_job": chose, "env": env}, "onto itself"),
        ({"from_job": on_a_node}, "went with its nodes"),
        ({"resume": never_started}, "never started"),
    ]:
        with pytest.raises(ConfigError, match=message):
            submit(**more)


def test_without_shared_from_is_refused_and_checkpoints_is_warned_of(client, submit, caplog):
    client.cluster = replace(client.cluster, shared="none")
    with pytest.raises(ConfigError, match="--from needs /shared"):
        submit(from_job="any")
    submit(options=JobOptions(checkpoints="out"))
    assert "has no /shared, so each node has its own out" in caplog.text
