"""Whose a job is, and jobs that Batch does not show: not yet, not now, or no longer."""

import json
import uuid
from datetime import timedelta

import pytest

from batchgang.aws.identity import USER_TAG
from batchgang.client import Client
from batchgang.watch.jobs import fetch, receipts
from batchgang.watch.jobs.receipts import number_attempts
from batchgang.watch.jobs.record import NodeRun
from batchgang_infra.names import CLUSTER_TAG
from support.gang import NO_CHECK, python
from support.in_process import command_in

SUBMIT = ("submit", "--fleet", "cpu", "--nodes", 2)


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    (aws.folder / "train.py").touch()
    return command_in(aws.folder, monkeypatch, capsys)


def detach(batchgang, *words):
    done = batchgang(*SUBMIT, "--detach", *words, "--", "true")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def sign_in_to_a_role(aws):
    role = f"Research-{uuid.uuid4().hex}"
    aws.sign_in(role, "botocore-session-1766650000")
    return f"assumed-role/{role}"


def test_two_people_in_one_role_do_not_cancel_each_other(aws, batchgang, monkeypatch):
    aws.plan(simulated=True, hold="RUNNABLE")
    sign_in_to_a_role(aws)
    jobs = {}
    for login in ("first", "second"):
        monkeypatch.setenv("LOGNAME", login)
        jobs[login] = detach(batchgang, "--name", "sweep")
    monkeypatch.setenv("LOGNAME", "first")
    assert [job["id"] for job in json.loads(batchgang("ls", "--mine", "--json").stdout)] == [
        jobs["first"]
    ]
    assert jobs["first"] in batchgang("cancel").stdout
    aws.wait(jobs["first"])
    assert "already ended" in batchgang("cancel", "sweep").stdout
    assert aws.describe(jobs["second"])["status"] != "FAILED"


def test_a_job_tagged_with_only_the_role_is_read_but_cancelled_only_by_id(aws, batchgang):
    aws.plan(simulated=True, hold="RUNNABLE")
    tags = {USER_TAG: sign_in_to_a_role(aws), CLUSTER_TAG: aws.cluster["name"]}
    own = detach(batchgang, "--name", "old")
    batchgang("cancel", own)
    aws.wait(own)
    job = aws.submit(["true"], jobName="old", tags=tags)
    assert job in batchgang("status").stdout
    for words in ((), ("old",)):
        refused = batchgang("cancel", *words)
        assert (refused.returncode, job in refused.stderr) == (78, True)
    assert "Cancelled" in batchgang("cancel", job).stdout


def test_the_latest_job_is_found_before_a_filtered_list_has_it(aws, batchgang):
    aws.plan(simulated=True, exit_codes=[0])
    aws.wait(detach(batchgang, "--name", "twin"))
    aws.plan(simulated=True, hold="RUNNABLE", unfiltered_s=600)
    job = detach(batchgang, "--name", "twin")
    assert job in batchgang("status").stdout and job in batchgang("status", "twin").stdout


def test_a_new_job_is_waited_for_by_submit_and_by_the_next_command(aws, batchgang):
    aws.plan(simulated=True, exit_codes=[0], unseen_s=3)
    done = batchgang(*SUBMIT, "--", "true")
    assert done.returncode == 0, done.stderr
    assert f"files: s3://{aws.cluster['bucket']}/jobs/" in done.stderr
    assert batchgang("status", detach(batchgang)).returncode == 0


def test_the_job_before_never_passes_for_one_that_batch_does_not_show_yet(aws, batchgang):
    aws.plan(simulated=True, exit_codes=[0])
    aws.wait(detach(batchgang, "--name", "ci"))
    aws.plan(simulated=True, exit_codes=[3], unseen_s=2)
    for words in ((), ("ci",)):
        job = detach(batchgang, "--name", "ci")
        assert job in batchgang("status", *words).stdout
        aws.wait(job)
    aws.plan(simulated=True)
    running = detach(batchgang)
    aws.plan(simulated=True, unseen_s=2)
    detach(batchgang)
    assert "several unfinished jobs" in batchgang("cancel").stderr
    assert aws.describe(running)["status"] == "RUNNING"


def test_an_old_job_that_one_answer_leaves_out_has_not_ended(aws, batchgang, monkeypatch):
    aws.plan(simulated=True)
    job = detach(batchgang)
    aws.wait(job, "RUNNING")
    monkeypatch.setattr(receipts, "BATCH_REMEMBERS_MS", -1)
    monkeypatch.setattr(receipts, "_NEW_MS", -1)
    monkeypatch.setattr(fetch, "_KNOWN_JOB_S", 0)
    aws.reply("batch:DescribeJobs", {"jobs": []})
    for words in ((job,), ()):
        done = batchgang("cancel", *words)
        assert (done.returncode, "may still run and bill" in done.stderr) == (78, True)


def test_a_job_that_never_shows_is_said_to_bill(aws, batchgang, monkeypatch):
    monkeypatch.setattr(fetch, "_KNOWN_JOB_S", 1)
    aws.plan(simulated=True, hold="RUNNABLE", unseen_s=600)
    done = batchgang(*SUBMIT, "--", "true")
    assert done.returncode == 78
    assert "may still run and bill" in done.stderr and "batchgang cancel" in done.stderr
    client = Client()
    with pytest.raises(TimeoutError):
        client.wait(client.submit(["true"], fleet="cpu"), timedelta(seconds=0.1))


def test_an_id_leads_to_all_that_a_forgotten_job_left(aws, batchgang):
    code = "print('up'); open('out/last.pt', 'w'); open('model.pt', 'w').write('weights')"
    words = (*NO_CHECK, "--checkpoints", "out", "--", *python(code))
    job = batchgang(*SUBMIT, "--detach", *words).stdout.strip()
    assert aws.wait(job)["status"] == "SUCCEEDED"
    aws.forget(job)

    status = batchgang("status", job[:8]).stdout
    assert "Batch has forgotten it" in status and "node-hours" not in status
    assert f"/shared/checkpoints/{job} (--checkpoints out)" in status
    assert "nothing confirms that its last upload ended" in batchgang("report", job).stdout
    followed = batchgang("logs", "-f", job)
    assert followed.returncode == 0
    assert "[rank 0] up" in followed.stdout and "[rank 1] up" in followed.stdout
    assert batchgang("download", job, "--to", "../got").returncode == 0
    assert (aws.folder / "../got/model.pt").read_text() == "weights"
    assert "already ended" in batchgang("cancel", job).stdout
    planned = json.loads(batchgang(*SUBMIT, "--resume", job, "--dry-run", "--", "true").stdout)
    assert planned["job_file"]["checkpoint_id"] == job
    assert "checkpoints" in planned["job_file"]["needs"]
    client = Client()
    assert client.wait(job).verdict.exit_code == 0 and not client.cancel(job)
    assert {line.node for line in client.logs(job)} == {0, 1}


def test_a_forgotten_job_without_a_report_did_not_succeed(aws, batchgang):
    aws.plan(simulated=True, exit_codes=[3])
    job = detach(batchgang)
    aws.forget(job)
    facts = json.loads(batchgang("status", job, "--json").stdout)
    assert (facts["status"], facts["exit_code"], facts["forgotten"]) == ("FAILED", 1, True)
    assert aws.cluster["log_group"] in batchgang("logs", job).stderr


@pytest.mark.parametrize(
    ("starts", "last_folder", "expected"),
    [
        ([1, 0, 0, 1], 2, [(1, 1), (0, 1), (0, 2), (1, 2)]),
        ([0, 0, 1], 1, [(0, 1), (0, 2), (1, 2)]),  # the child missed an attempt
        ([0, 1], 2, [(0, 1), (0, 2), (1, 2)]),  # the main node never started in the first
        ([], 2, [(0, 1), (0, 2)]),  # an image that names no logs
    ],
)
def test_starts_are_sorted_into_attempts(starts, last_folder, expected):
    runs = [NodeRun(node, 0, time_ms) for time_ms, node in enumerate(starts, start=1)]
    assert [(run.node, run.attempt) for run in number_attempts(runs, last_folder)] == expected
