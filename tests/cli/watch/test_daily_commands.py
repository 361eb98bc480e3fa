"""The filters and costs of `ls`, cancelling several jobs, and parts of a log."""

import json
import time
from datetime import datetime, timezone

import pytest

from batchgang.aws.identity import USER_TAG
from batchgang_infra.names import CLUSTER_TAG
from batchgang_runtime.model.verdict import Cause, failed
from support.in_process import command_in
from support.watched_jobs import store_report, submit_with_place


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


@pytest.fixture
def submit(batchgang):
    def submit(name, *flags):
        words = "submit", "--fleet", "gpu", "--no-upload", "--detach", "--name", name, *flags
        return batchgang(*words, "--", "true").stdout.strip()

    return submit


def colleagues(aws, **tags):
    tags |= {USER_TAG: "assumed-role/Research/colleague", CLUSTER_TAG: "fake"}
    return aws.submit(["true"], jobName="theirs", tags=tags)


def test_ls_filters_and_adds_up_what_status_gives_for_each(aws, batchgang, submit):
    aws.plan(simulated=True, exit_codes=[75, 3])
    aws.wait(submit("failed", "--nodes", 3, "--tag", "sweep=a"))
    aws.plan(simulated=True, time_scale=0.01)
    aws.wait(submit("slow", "--timeout", "60", "--tag", "sweep=b"))
    between = datetime.now(timezone.utc).isoformat()
    aws.plan(simulated=True, hold="RUNNABLE")
    batchgang("cancel", unwanted := submit("unwanted"))
    aws.wait(unwanted)
    colleagues(aws, sweep="a")

    def names(*flags):
        return [job["name"] for job in json.loads(batchgang("ls", "--json", *flags).stdout)]

    assert names("--status", "failed") == ["failed"]
    assert names("--status", "TIMED_OUT,cancelled") == ["unwanted", "slow"]
    assert names("--status", "queued") == names("--user", "colleague") == ["theirs"]
    assert names("--tag", "sweep=a") == ["theirs", "failed"]
    assert names("--tag", "sweep", "--mine") == ["slow", "failed"]
    assert names("--since", between) == ["theirs", "unwanted"]
    for flags, said in ((("--status", "done"), "one of queued"), (("--since", "x"), "an age like")):
        assert said in batchgang("ls", *flags).stderr

    shown = batchgang("ls", "--since", "7d")
    assert "CANCELLED" in shown.stdout and "TIMED OUT" in shown.stdout
    assert ") was cancelled\n" in batchgang("status", "unwanted").stdout
    assert ") timed out\n" in batchgang("status", "slow").stdout
    costs = [
        json.loads(batchgang("status", n, "--json").stdout)["cost_usd"] for n in ("slow", "failed")
    ]
    assert [job["cost_usd"] for job in json.loads(batchgang("ls", "--json").stdout)][2:] == costs
    assert min(costs) > 0 and "Total: 4 jobs" in shown.stderr and "missing" not in shown.stderr
    assert sum(costs) < 0.005 or f"${sum(costs):.2f} on demand" in shown.stderr
    assert "not listed or counted" in batchgang("ls", "--limit", 1).stderr
    assert "may be missing" in batchgang("ls", "--since", "30d").stderr


@pytest.mark.parametrize("is_held", [False, True], ids=["exit 143", "a cancelled hold"])
def test_a_failure_that_batch_takes_for_a_stop_is_listed_as_failed(aws, batchgang, is_held):
    aws.plan(simulated=True)
    job, place = submit_with_place(aws)
    aws.wait(job, "RUNNING")
    store_report(aws, place, failed(Cause.RANK_FAILED, "rank 0 failed", "", code=143))
    batchgang("cancel", job) if is_held else aws.exit(job, 0, 143)
    aws.wait(job)
    assert "FAILED (exit 143)" in batchgang("ls", "--status", "failed").stdout
    assert batchgang("ls", "--status", "stopped,cancelled", "--json").stdout == "[]\n"
    assert json.loads(batchgang("status", job, "--json").stdout)["state"] == "failed"


def test_the_time_that_a_job_ran_counts_every_attempt(aws, batchgang):
    job = aws.submit(["true"], tags={CLUSTER_TAG: "fake"})
    attempts = [{"startedAt": at, "stoppedAt": at + 600_000} for at in (1_000_000, 9_000_000)]
    record = {**aws.describe(job), **attempts[1], "status": "FAILED", "attempts": attempts}
    aws.reply("batch:DescribeJobs", {"jobs": [record]})
    assert "  20 min  " in batchgang("ls").stdout


def test_a_job_without_a_price_is_not_counted_as_free(aws, batchgang, submit):
    aws.plan(simulated=True, exit_codes=[0])
    aws.fail("pricing:*", "deny")
    aws.wait(submit("one"))
    shown = batchgang("ls")
    assert "unknown" in shown.stdout and "no price is known for 1 job" in shown.stderr
    assert "needs a price" in batchgang("submit", "--like", "one", "--max-cost", 50).stderr


def test_cancel_takes_several_or_a_tag_and_only_ones_own(aws, batchgang, submit):
    aws.plan(simulated=True, hold="RUNNABLE")
    jobs = [submit(name, "--tag", f"sweep={name[0]}") for name in ("a1", "a2", "b1", "b2", "c1")]
    theirs = colleagues(aws, sweep="a")
    assert batchgang("cancel", "b1", "typo").returncode == 78
    assert not aws.calls("batch:TerminateJob")

    tagged = batchgang("cancel", "--tag", "sweep=a").stdout
    assert tagged.count("Cancelled a") == 2 and theirs in tagged
    aws.fail("batch:TerminateJob", "deny", times=1)
    partly = batchgang("cancel", "b1", "b2")
    assert partly.returncode == 78 and f"b1 ({jobs[2]}) was NOT cancelled" in partly.stderr
    states = [bool(aws.describe(job).get("isTerminated")) for job in (*jobs, theirs)]
    assert states == [True, True, False, True, False, False]


def test_cancel_never_says_that_there_is_nothing_while_a_job_runs(aws, batchgang, submit):
    aws.plan(simulated=True)
    running = submit("long")
    aws.plan(simulated=True, exit_codes=[0])
    aws.wait(submit("short"))
    for words in ((), ("short",), ("--tag", "none")):
        done = batchgang("cancel", *words)
        assert running in done.stdout + done.stderr and "nothing to" not in done.stdout
    assert not aws.calls("batch:TerminateJob")
    batchgang("cancel", "long")
    aws.wait(running)
    assert "nothing to cancel" in batchgang("cancel").stdout


def test_tail_and_since_give_just_those_lines(aws, batchgang):
    aws.plan(simulated=True, reports=False)
    job, now_ms = aws.submit(["true"]), int(time.time() * 1000)
    aws.write(job, 0, ["[rank 0] old"], now_ms - 200_000)
    aws.write(job, 0, [f"[rank 0] same {n}" for n in range(3)], now_ms - 100_000)
    aws.write(job, 1, ["[rank 1] new"], now_ms - 10_000)

    def words(*flags):
        lines = batchgang("logs", job, *flags).stdout.splitlines()
        return [line.partition("] ")[2] for line in lines]

    everything = ["old", "same 0", "same 1", "same 2", "new"]
    for count in (0, 1, 3, 9):
        assert words("--tail", count) == everything[max(5 - count, 0) :]
    assert words("--tail", 1, "--rank", 0) == ["same 2"]
    assert words("--since", "190s") == words("--since", "190s", "--tail", 9) == everything[1:]
    stamp, _, text = batchgang("logs", job, "--tail", 1, "-t").stdout.partition(" ")
    assert round(datetime.fromisoformat(stamp).timestamp() * 1000) == now_ms - 10_000
    assert text == "[rank 1] new\n"

    following = aws.start("logs", job, "-f", "--tail", 2)
    following.wait_for("new")
    aws.write(job, 0, ["[rank 0] later"])
    aws.exit(job, 0, 0)
    assert following.wait() == 0
    lines = [line for line in following.output.splitlines() if line.startswith("[rank")]
    assert lines == ["[rank 0] same 2", "[rank 1] new", "[rank 0] later"]
