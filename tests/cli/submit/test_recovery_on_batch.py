"""Checkpoints across Batch's attempts and across jobs, and asking a job for its stacks."""

import json
import re
import shutil

import pytest

from batchgang.client import Client, ConfigError
from batchgang.watch.jobs.fetch import load_job
from batchgang.watch.jobs.stacks import fetch_stacks
from support.gang import NO_CHECK, SCRIPTS, python, wait_until
from support.in_process import command_in


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


def submitted(batchgang, *words):
    done = batchgang("submit", "--fleet", "cpu", "--detach", *NO_CHECK, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_node_killed_mid_save_is_retried_from_the_last_whole_checkpoint(aws, batchgang):
    shutil.copy(SCRIPTS / "recovery_killed_mid_save.py", aws.folder / "kill.py")
    shutil.copy(SCRIPTS.parents[1] / "examples/resume/train.py", aws.folder)
    command = ["python", "kill.py", "node", "train.py", "--steps=30", "--save-every=10"]
    job = submitted(batchgang, "--nodes", 2, "--", *command)
    assert aws.wait(job)["status"] == "SUCCEEDED", aws.lines(job, 0)
    first, second = ("\n".join(aws.lines(job, 0, attempt)) for attempt in (1, 2))
    assert "BAD NODE: node 1" in first and "saved step 20" not in first
    assert re.findall(r"(?:resumed after|saved) step (\d+)", second) == ["10", "20", "30"]
    kept = aws.shared / "checkpoints" / job
    assert sorted(str(each.relative_to(kept)) for each in kept.glob("*/*")) == [
        f"step-000000030/{name}" for name in (".metadata", "__0_0.distcp", "__1_0.distcp")
    ]


def test_resuming_a_resumed_job_keeps_the_first_ones_folder(aws, batchgang):
    append = ["sh", "-c", 'echo $AWS_BATCH_JOB_ID >> "$BATCHGANG_CHECKPOINT_DIR/log"']
    aws.plan(simulated=True, exit_codes=[1])
    first = submitted(batchgang, "--name", "first", "--", "true")
    aws.wait(first)
    second = submitted(batchgang, "--resume", "first", "--", "true")
    aws.wait(second)
    aws.plan()
    third = submitted(batchgang, "--resume", second[:8], "--", *append)
    assert aws.wait(third)["status"] == "SUCCEEDED"
    assert (aws.shared / "checkpoints" / first / "log").read_text().startswith(third)
    assert any("the job to resume left no checkpoint" in line for line in aws.lines(third, 0))


def test_resume_keeps_a_folder_that_the_old_job_chose_and_refuses_a_live_job(aws, batchgang):
    aws.plan(simulated=True)
    old = submitted(batchgang, "--env", "BATCHGANG_CHECKPOINT_DIR=/shared/mine", "--", "true")
    aws.wait(old, "RUNNING")
    again = ("submit", "--fleet", "cpu", "--dry-run", "--resume")
    for job, said in [(old, "two jobs must not share"), ("nobody", "name its folder instead")]:
        refused = batchgang(*again, job, "--", "true")
        assert refused.returncode == 78 and said in refused.stderr
    aws.exit(old, 0, 1)
    aws.wait(old)
    planned = json.loads(batchgang(*again, old, "--", "true").stdout)["job_file"]
    assert planned["env"] == {"BATCHGANG_CHECKPOINT_DIR": "/shared/mine"}


def test_a_running_job_gives_its_stacks(aws, batchgang):
    job = submitted(
        batchgang, "--nodes", 2, "--", *python("def odd(): print('up'); time.sleep(600)\nodd()")
    )
    aws.wait(job, "RUNNING")
    wait_until(lambda: "[rank 0] up" in aws.lines(job, 0), "the ranks' start")
    done = batchgang("stacks", job)
    assert done.returncode == 0, done.stderr
    assert "<string>:2 in odd" in done.stdout


def test_a_job_that_cannot_give_its_stacks_says_why(aws, batchgang):
    aws.plan(simulated=True, hold="RUNNABLE")
    job, client = submitted(batchgang, "--", "true"), Client()
    aws.wait(job, "RUNNABLE")
    with pytest.raises(ConfigError, match="RUNNABLE, so it has no stacks yet"):
        client.stacks(job)
    aws.release(job)
    aws.wait(job, "RUNNING")
    with pytest.raises(ConfigError, match="did not answer"):
        fetch_stacks(client.aws, load_job(client.aws, job), wait_s=0)
    aws.exit(job, 0, 0)
    aws.wait(job)
    assert "has ended" in batchgang("stacks", job).stderr
