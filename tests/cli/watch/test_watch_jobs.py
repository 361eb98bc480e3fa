"""`batchgang ls`, `status`, `report` and `cancel`, and the functions under them."""

import json

import pytest

from batchgang.aws.cluster import open_cluster
from batchgang.aws.identity import USER_TAG
from batchgang.watch import api
from batchgang.watch.jobs.find import find_job
from batchgang_runtime.diagnosis.verdicts import missing
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.verdict import Outcome, Verdict
from support.in_process import command_in
from support.watched_jobs import store_report, submit_with_place

SUCCESS = Verdict(Outcome.SUCCEEDED, 0, "all 2 ranks on 2 nodes exited 0")


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


def test_a_job_is_found_by_id_prefix_or_name_and_defaults_to_ones_latest(aws):
    aws.plan(simulated=True, hold="RUNNABLE")
    client, cluster = open_cluster()
    with pytest.raises(ConfigError, match="have no job"):
        find_job(client, cluster, None)
    older, _ = submit_with_place(aws, jobName="sweep")
    latest, _ = submit_with_place(aws, fleet="large", jobName="other")
    theirs = aws.submit(["true"], jobName="sweep", tags={USER_TAG: "user/other"})
    many = [aws.submit(["true"], jobName="Sweep") for _ in range(17)]

    wanted = {None: latest, theirs: theirs, theirs[:8]: theirs, "sweep": older, "Sweep": many[-1]}
    assert {word: find_job(client, cluster, word).id for word in wanted} == wanted
    starts = [job[0] for job in many]  # 17 ids, 16 digits
    with pytest.raises(ConfigError, match="several jobs' ids start with"):
        find_job(client, cluster, max(starts, key=starts.count))
    for unknown in ("nothing", "", "sw*", f"{older}#0", "00000000-0000-0000-0000-000000000000"):
        with pytest.raises(ConfigError, match="no job"):
            find_job(client, cluster, unknown)


def test_ls_shows_every_unfinished_job_and_the_latest_ended_ones(aws, batchgang):
    aws.plan(simulated=True, reason="UNDETERMINED")
    waiting, _ = submit_with_place(aws, fleet="gpu", jobName="waits")
    aws.plan(simulated=True, exit_codes=[3])
    ended = [aws.submit(["true"], jobName=f"foreign-{n}") for n in range(2)]
    aws.wait(waiting, "RUNNABLE")
    for job in ended:
        aws.wait(job)

    rows = [" ".join(row.split()) for row in batchgang("ls", "--limit", "1").stdout.splitlines()]
    assert len(rows) == 3
    assert rows[1].startswith(f"{ended[1][:8]} foreign-1 FAILED (exit 3) cpu 2 ")
    assert rows[2].startswith(f"{waiting[:8]} waits RUNNABLE (blocked) gpu 2 ")
    mine = json.loads(batchgang("ls", "--mine", "--json").stdout)
    assert [(job["id"], job["fleet"], job["status"]) for job in mine] == [
        (waiting, "gpu", "RUNNABLE")
    ]


def test_status_explains_a_wait_and_what_is_billing(aws, batchgang):
    aws.plan(simulated=True, reason="CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY")
    first, _ = submit_with_place(aws, nodes=4, fleet="gpu", jobName="first")
    second, _ = submit_with_place(aws, fleet="gpu")
    for job in (first, second):
        aws.wait(job, "RUNNABLE")
    aws.change_environment("gpu", desiredvCpus=4 * 96)
    instances = [{"InstanceId": f"i-{n}"} for n in range(3)]
    aws.reply("ec2:DescribeInstances", {"Reservations": [{"Instances": instances}]})

    text = batchgang("status", "first").stdout
    assert "Waiting for 4 p4d.24xlarge instances" in text
    assert "EC2 has too few instances" in text
    assert "Batch cancels the job once" in text
    assert "3 instances of the fleet are up and billing at $60.00 an hour" in text

    aws.heal()
    aws.fail("ec2:*", "deny")
    aws.change_environment("gpu", status="INVALID", statusReason="CLIENT_ERROR - no subnet")
    facts = json.loads(batchgang("status", "--json").stdout)
    text = "\n".join(facts["explanation"])
    assert (facts["id"], facts["outcome"], facts["exit_code"]) == (second, None, None)
    assert f"Ahead in the queue: 1 job: first {first[:8]} (4 nodes)" in text
    assert "INVALID, so no job can start: CLIENT_ERROR - no subnet" in text
    assert "asked EC2 for 4 instances" in text


def test_status_gives_each_attempt_even_without_an_exit_code_or_a_report(aws, batchgang):
    aws.plan(simulated=True, failed_pulls=[0], faulty_attempts=[2])
    job, place = submit_with_place(aws)
    aws.wait(job, "RUNNING")
    store_report(aws, place, Verdict(Outcome.STOPPED, 143, "by SIGTERM on the main node"))
    aws.lose_host(job, 0, orderly=True)
    aws.wait(job)
    text = batchgang("status").stdout
    assert "BAD NODE: the main node's host was lost" in text.partition("Attempt 2")[0]
    assert "could not pull the image" in text.partition("Attempt 2")[2]
    facts = json.loads(batchgang("status", "--json").stdout)
    assert (facts["outcome"], facts["exit_code"]) == ("misconfigured", 78)
    assert [(each["batch_exit_code"], each["exit_code"]) for each in facts["attempts"]] == [
        (None, 75),
        (None, 78),
    ]
    assert facts["cost_usd"] == pytest.approx(facts["node_hours"] * 0.17, abs=1e-6)
    refused = batchgang("report", "--json")
    assert (refused.returncode, refused.stdout) == (78, "")
    assert "left no report" in refused.stderr


def test_status_says_why_a_child_never_started_and_where_the_time_went(aws, batchgang):
    aws.plan(simulated=True, failed_pulls=[1], lost_while_starting=[2])
    job, place = submit_with_place(aws, nodes=3, retryStrategy={"attempts": 1})
    for node in (1, 2):
        aws.wait(job, "FAILED", node=node)
    store_report(aws, place, missing([1, 2], 3, 1800, 29400))
    aws.exit(job, 0, 75)
    aws.wait(job)
    text = batchgang("status").stdout
    assert "Batch says of node 1: Task failed to start: CannotPullContainerError" in text
    assert "Batch says of node 2: Host EC2" in text
    assert "Time before training" in text and "--join-timeout" not in text
    facts = json.loads(batchgang("status", "--json").stdout)
    assert [each["node"] for each in facts["lost_nodes"]] == [1, 2]
    assert list(facts["startup"]) == ["queue", "main_node"]


def test_a_retry_is_read_though_the_main_node_calls_it_attempt_1(aws, batchgang):
    aws.plan(simulated=True, lost_while_starting=[0], faulty_attempts=[1])
    job, place = submit_with_place(aws)
    aws.wait(job, "RUNNING", attempt=2)
    key = place.node_outputs_prefix(1, 0) + "model.pt"
    aws.client("s3").put_object(Bucket=place.bucket, Key=key, Body=b"weights")
    aws.exit(job, 0, 0)
    aws.wait(job)
    attempts = json.loads(batchgang("status", "--json").stdout)["attempts"]
    assert [(each["exit_code"], each["has_report"]) for each in attempts] == [
        (75, False),
        (0, True),
    ]
    assert batchgang("download", "--to", "out").returncode == 0
    assert (aws.folder / "out/model.pt").read_bytes() == b"weights"


def test_a_child_that_starts_too_late_does_not_hide_its_retrys_log(aws, batchgang):
    late = {"starts_after_main": [1], "faulty_attempts": [1]}
    aws.plan(simulated=True, lines=["try {attempt}"], exit_codes=[75, 0], **late)
    job = aws.submit(["true"])
    aws.wait(job)
    lines = map(json.loads, batchgang("logs", job, "--node", "1", "--json").stdout.splitlines())
    assert [(each["attempt"], each["text"]) for each in lines] == [(1, "try 1"), (2, "try 2")]


@pytest.mark.parametrize(
    ("plan", "request_", "words"),
    [
        ({"time_scale": 0.01}, {"timeout": {"attemptDurationSeconds": 60}}, "limit of 1 min"),
        (
            {"time_scale": 0.001, "reason": "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT"},
            {},
            "waited too long: a node asks for more memory",
        ),
    ],
)
def test_a_job_that_batch_gave_up_on_is_explained(aws, plan, request_, words):
    aws.plan(simulated=True, **plan)
    job, _ = submit_with_place(aws, **request_)
    verdict = api.wait(open_cluster()[0], job).verdict
    assert verdict.exit_code != 0
    assert words in verdict.summary


def test_report_prints_the_verdict_or_the_stored_file(aws, batchgang):
    aws.plan(simulated=True)
    job, place = submit_with_place(aws)
    stored = store_report(aws, place, SUCCESS)
    with pytest.raises(api.StillRunningError):  # the outputs are still to be uploaded
        api.report(open_cluster()[0], job)
    aws.exit(job, 0, 0)
    aws.wait(job)
    assert batchgang("report").stdout == f"SUCCEEDED: {SUCCESS.summary}\n"
    done = batchgang("report", "--json")
    assert (done.returncode, done.stdout) == (0, stored)


def test_a_report_of_success_does_not_pass_a_job_that_batch_failed(aws, batchgang):
    aws.plan(simulated=True, exit_codes=[1])
    job, place = submit_with_place(aws)
    stored = store_report(aws, place, SUCCESS)
    followed = batchgang("logs", "-f")
    assert followed.returncode == 1
    assert "SUCCEEDED" not in followed.stderr
    assert api.wait(open_cluster()[0], job).verdict.outcome is Outcome.FAILED
    done = batchgang("report", "--json")
    assert (done.returncode, done.stdout) == (78, stored)
    assert "out of date" in done.stderr


def test_cancel_works_in_every_state(aws):
    client, _ = open_cluster()
    for state in ("SUBMITTED", "PENDING", "RUNNABLE", "STARTING", "RUNNING"):
        aws.plan(simulated=True, **({} if state == "RUNNING" else {"hold": state}))
        job, _ = submit_with_place(aws)
        aws.wait(job, state)
        with pytest.raises(TimeoutError, match=state):
            api.wait(client, job, timeout_s=0)
        assert api.cancel(client, job)
        verdict = api.wait(client, job).verdict
        assert (verdict.outcome, verdict.exit_code) == (Outcome.STOPPED, 143), state
        assert not api.cancel(client, job)


def test_cancel_by_name_takes_no_guess(aws, batchgang):
    aws.plan(simulated=True, hold="RUNNABLE")
    first, second = (submit_with_place(aws, jobName="twin")[0] for _ in range(2))
    refused = batchgang("cancel", "twin")
    assert refused.returncode == 78
    assert first in refused.stderr and second in refused.stderr
    assert not aws.calls("batch:TerminateJob")
    assert "you have several unfinished jobs" in batchgang("cancel").stderr
    assert f"Cancelled twin ({second})" in batchgang("cancel", second[:8]).stdout
    assert aws.wait(second)["status"] == "FAILED"
    assert "already ended" in (bare := batchgang("cancel")).stdout and first in bare.stderr
    assert aws.describe(first)["status"] != "FAILED"
