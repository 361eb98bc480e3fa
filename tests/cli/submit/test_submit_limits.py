"""A job's time limit, its cost cap, and its Capacity Block's end."""

import json
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from batchgang.aws.cluster import FleetInfo
from batchgang.submit.limits import with_limits
from batchgang.submit.spec import JobSpec
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.limits import CAPACITY_BLOCK
from batchgang_runtime.model.options import JobOptions
from support.gang import wait_until
from support.in_process import command_in

HOUR = 3600
FLEET = FleetInfo("gpu", "q", "d", "e", "image", "p4d.24xlarge", 8, 96, 8, 4, 400, "zone", "subnet")
LIMITED = replace(FLEET, timeout_s=24 * HOUR, max_timeout_s=48 * HOUR)
SAVES_WHEN_STOPPED = "trap 'echo saved > model-$RANK; exit 0' TERM; echo up; sleep 600 & wait"


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


def limit_s(fleet, price=20.0, **asked):
    spec = JobSpec(["true"], **{"nodes": 2, "submission": Submission({}), **asked})
    return with_limits(spec, fleet, JobOptions(), price)[0].timeout_s


def test_batchs_timeout_is_the_jobs_or_the_fleets_and_never_outlasts_the_cap():
    assert limit_s(FLEET) is None
    assert limit_s(LIMITED) == 24 * HOUR
    assert limit_s(LIMITED, timeout_s=48 * HOUR) == 48 * HOUR
    assert limit_s(LIMITED, max_cost=120) == 3 * HOUR
    assert limit_s(LIMITED, max_cost=120, variables={"BATCHGANG_SPARES": "1"}) == 2 * HOUR
    assert limit_s(LIMITED, max_cost=9000) == 24 * HOUR
    assert limit_s(LIMITED, timeout_s=99 * HOUR, submission=None) == 48 * HOUR


def test_a_cap_promises_time_to_save_only_if_it_comes_before_the_time_limit():
    def notice(usd):
        return with_limits(JobSpec(["true"], max_cost=usd), LIMITED, JobOptions(), 20.0)[1][-1]

    assert notice(200).endswith("stopped after 9 h 29 min, in time to save and upload")
    assert notice(2000).endswith("but the time limit ends the job first, after 1 d")


@pytest.mark.parametrize(
    ("fleet", "asked", "said"),
    [
        (LIMITED, {"timeout_s": 49 * HOUR}, "fleet gpu allows 2 d"),
        (FLEET, {"max_cost": 100, "price": None}, "needs a price"),
        (replace(FLEET, reservation="cr-1"), {"max_cost": 100, "price": None}, "reserved capacity"),
        (FLEET, {"max_cost": 0.5}, "pays for only 45 s of 2 nodes"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(fleet, asked, said):
    with pytest.raises(ConfigError, match=said):
        limit_s(fleet, **asked)


def test_a_cap_counts_a_lost_attempt_and_leaves_time_to_save(aws, batchgang):
    # It pays for 200 s, and stopping takes 62. A first note counts 10 s and --node-timeout.
    options = [
        "--nodes",
        "2",
        "--check",
        "off",
        "--grace",
        "2",
        "--node-timeout",
        "108",
        "--max-cost",
        "0.0189",
    ]
    done = batchgang(
        "submit", "--fleet", "cpu", "--detach", *options, "--", "bash", "-c", SAVES_WHEN_STOPPED
    )
    job = done.stdout.strip()
    assert aws.describe(job)["timeout"] == {"attemptDurationSeconds": 200}, done.stderr
    wait_for_ranks = ("[rank 0] up", 0), ("[rank 1] up", 1)
    wait_until(lambda: all(line in aws.lines(job, n) for line, n in wait_for_ranks), "ranks are up")
    wait_until(lambda: any("/spent/" in e["path"] for e in aws.requests("s3:Put*", True)), "a note")
    aws.lose_host(job, 0)

    record = aws.wait(job)
    assert [each["container"].get("exitCode") for each in record["attempts"]] == [None, 143]
    assert "earlier attempts used $0.01" in batchgang("status").stdout
    assert "STOPPED (cost cap)" in batchgang("ls").stdout
    assert 0 < json.loads(batchgang("ls", "--json").stdout)[0]["cost_usd"] < 0.0189
    assert batchgang("download", "--to", "got").returncode == 0
    assert [each.read_text() for each in (aws.folder / "got").glob("model-*")] == ["saved\n"] * 2


def test_batch_stops_a_job_whose_main_node_does_not_keep_the_cap(aws, batchgang):
    aws.plan(simulated=True, time_scale=0.001)
    done = batchgang("submit", "--fleet", "cpu", "--max-cost", "0.05", "--", "true")
    assert done.returncode == 143 and "its --max-cost was used up" in done.stderr


def test_a_node_asks_ec2_when_its_block_ends(aws, iam, batchgang):
    end = datetime.now(timezone.utc) + timedelta(minutes=40)
    blocks = {"CapacityReservations": [{"EndDate": end, "ReservationType": "capacity-block"}]}
    aws.reply("ec2:DescribeCapacityReservations", blocks, nodes=True)
    iam.allow("ec2:DescribeCapacityReservations", nodes=True)
    aws.plan(node_env={CAPACITY_BLOCK: "cr-0123456789abcdef0"})
    done = batchgang("submit", "--fleet", "cpu", "--check", "off", "--", "sleep", "600")
    assert done.returncode == 143 and "before Capacity Block cr-0123" in done.stderr
