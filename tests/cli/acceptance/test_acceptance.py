"""`batchgang accept`: one real run, and then what it refuses, cleans up, fails and withholds."""

import json
import os
import re
import signal
import sys
from dataclasses import replace
from datetime import date

import pytest

from batchgang.acceptance import trial
from batchgang.acceptance.result import build_result, judge
from batchgang.acceptance.steps import BAD_HOST, STEPS, Evidence, Gang, RankOutput, steps_for
from batchgang.aws.cluster import FleetInfo
from batchgang.watch.jobs.record import NodeRun
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.check_summary import CheckSummary, Finding, NodeName
from batchgang_runtime.model.lineup import Recovery
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, Culprit, Outcome, Verdict
from batchgang_runtime.protocol.check import Row
from support.in_process import command_in
from support.watched_jobs import a_job

ACCEPT = ("accept", "--fleet", "cpu", "--out", "result.json")


@pytest.fixture
def batchgang(aws, monkeypatch, capsys):
    return command_in(aws.folder, monkeypatch, capsys)


def statuses(aws):
    result = json.loads((aws.folder / "result.json").read_text())
    assert result["passed"] is all(step["status"] == "passed" for step in result["steps"])
    return [step["status"] for step in result["steps"]]


@pytest.mark.timeout(900)
def test_a_healthy_fleet_passes_and_the_result_names_no_account(aws, batchgang):
    aws.plan(time_scale=0.1, events=True)  # the timeout step then waits 6 s
    done = batchgang(*ACCEPT, "--yes", "--retire-host")
    assert done.returncode == 0 and done.stdout.endswith("PASSED\n"), done.stdout + done.stderr
    assert statuses(aws) == ["passed"] * 11
    text = (aws.folder / "result.json").read_text()
    result = json.loads(text)
    assert not result["on_aws"] and result["steps"][0]["check"]["network_gb_s"] > 0
    jobs = [aws.describe(job) for job in aws.jobs()]
    limits = [(*job["timeout"].values(), job["retryStrategy"]["attempts"]) for job in jobs]
    assert limits == [
        *[(1800, 1)] * 4,
        (1800, 2),
        (1800, 1),
        (60, 1),
        (60, 2),
        (60, 1),
        (1800, 1),
        (1800, 2),
    ]
    timed_out, no_image = (step["observed"] for step in result["steps"][-5:-3])
    assert result["steps"][-3]["claims"]["a message about its end was sent"]
    assert timed_out["called_terminated"] is no_image["retried"] is True
    assert len(result["steps"][-2]["claims"]) == 6  # with exec and forward
    caller, cluster = aws.client("sts").get_caller_identity(), aws.cluster
    private = [caller["Account"], jobs[0]["tags"]["batchgang:user"], "arn:", '"cpu"']
    private += [cluster[key] for key in ("name", "bucket", "vpc", "log_group")]
    assert not [each for each in [*private, *(job[:8] for job in aws.jobs())] if each in text]
    assert not re.search(r"\d+\.\d+\.\d+\.\d+", text)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), r"\$0.34 per hour.*at most \$3.76 .*Pass --yes"),
        (("--yes", "--nodes", 1), "at least 2"),
        (("--yes", "--nodes", 5), "allows 4"),
        (("--yes", "--fleet", "large", "--retire-host"), "keeps its bad hosts"),
        (("--yes", "--out", "no/such.json"), "cannot write no/such.json"),
    ],
)
def test_nothing_is_spent_without_consent_or_on_bad_input(aws, batchgang, caplog, words, said):
    done = batchgang(*ACCEPT, *words)
    assert done.returncode == 78 and re.search(said, done.stderr, re.DOTALL), done.stderr
    assert not aws.jobs() and not aws.calls("s3:*") and not list(aws.folder.iterdir())
    assert not caplog.records


@pytest.mark.parametrize(("typed", "jobs"), [("", 0), ("y", 1)])
def test_a_terminal_is_asked_and_exit_0_alone_is_no_pass(aws, batchgang, monkeypatch, typed, jobs):
    aws.plan(simulated=True, exit_codes=[0], reports=False)
    aws.fail("pricing:*", "deny")
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        keys.write(f"{typed}\n".encode())
        monkeypatch.setattr(sys, "stdin", stdin)
        done = batchgang(*ACCEPT)
    assert "at most 22.1 node-hours" in done.stderr and "$" not in done.stderr
    assert (done.returncode, len(aws.jobs())) == (1, jobs)
    assert not jobs or statuses(aws) == ["failed", *["not run"] * 9]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_cancels_the_job(aws, number):
    aws.plan(simulated=True)
    run = aws.start(*ACCEPT, "--yes")
    run.wait_for("bandwidth: RUNNING")
    run.signal(number)
    assert run.wait() == 130, run.output
    assert aws.wait(*aws.jobs())["isTerminated"] and statuses(aws) == ["not run"] * 10


def test_a_job_whose_id_was_never_heard_is_cancelled_too(aws, batchgang, monkeypatch):
    def interrupted(*arguments, send_job=trial.send_job):
        send_job(*arguments)
        raise KeyboardInterrupt

    aws.plan(simulated=True)
    monkeypatch.setattr(trial, "send_job", interrupted)
    assert batchgang(*ACCEPT, "--yes").returncode == 130
    assert aws.wait(*aws.jobs())["isTerminated"]


def test_an_error_cancels_the_job_or_says_how_to(aws, batchgang):
    aws.plan(simulated=True)
    aws.fail("batch:DescribeJobs", "deny")
    assert batchgang(*ACCEPT, "--yes").returncode == 78
    assert aws.wait(*aws.jobs())["isTerminated"]
    aws.fail("batch:TerminateJob", "deny")
    said = batchgang(*ACCEPT, "--yes").stderr
    assert "billing" in said and f"batchgang cancel {aws.jobs()[1]}" in said


def test_a_job_that_does_not_start_is_given_up(aws, batchgang, monkeypatch):
    aws.plan(simulated=True, reason="CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY")
    monkeypatch.setattr(trial, "START_LIMIT_S", 0)
    done = batchgang(*ACCEPT, "--yes")
    assert done.returncode == 1 and "NO   the job started in time" in done.stdout
    assert aws.wait(*aws.jobs())["status"] == "FAILED"


def test_a_child_that_never_starts_is_named_while_the_job_waits(aws):
    aws.plan(simulated=True, failed_pulls=[1])
    run = aws.start(*ACCEPT, "--yes")
    run.wait_for("lost node 1: Task failed to start: CannotPullContainerError")
    run.signal(signal.SIGINT)
    assert run.wait() == 130


HIDDEN = "private-detail"
GANG = Gang(FleetInfo(*[HIDDEN] * 5, "p4d.24xlarge", 8, 96, 8, 4, 400, *[HIDDEN] * 3), 2)
CHECK = CheckSummary(
    True,
    "passed",
    "nccl",
    "efa",
    16,
    9.0,
    network_gb_s=40.0,
    expected_source=HIDDEN,
    findings=(Finding(HIDDEN, "warning", HIDDEN),),
    nodes=(NodeName(0, HIDDEN, HIDDEN),),
    efa_counters_read=True,
    efa_sent_bytes=10**9,
    gpudirect=True,
)
ROW = Row("gang", "all_reduce", 1024, 5.0, 1.0, 1.0, 0)
TRAINED = RankOutput("trained", 9.0, 0.1, HIDDEN)


def evidence(outcome, code, output, *culprits, **changes):
    verdict = Verdict(outcome, code, HIDDEN, culprits, HIDDEN, HIDDEN)
    runs = tuple(NodeRun(node, 1, 2000, 3000, code, HIDDEN, HIDDEN) for node in (0, 1))
    texts = dict.fromkeys(("id", "name", "queue", "user", "reason"), HIDDEN)
    job = a_job("FAILED" if code else "SUCCEEDED", attempts=runs[:1], runs=runs, **texts, **changes)
    reported = Report(verdict, CHECK, HIDDEN, bench=BenchResult(2, 8, 1, 1, (ROW,), (HIDDEN,)))
    outputs = dict.fromkeys(range(16), output)
    return Evidence(job, verdict, reported, outputs, frozenset(range(16)), True)


def altered(record, path, value):
    name, _, rest = path.partition(".")
    return replace(record, **{name: altered(getattr(record, name), rest, value) if rest else value})


def retried():
    second = altered(evidence(Outcome.SUCCEEDED, 0, RankOutput("retried")), "reported.attempt", 2)
    return replace(
        altered(second, "job.attempts", (NodeRun(0, 1, 1, 2, 75), NodeRun(0, 2, 3, 4, 0))),
        first_report=Report(Verdict(Outcome.BAD_NODE, 75, HIDDEN), attempt=1),
        logged_runs=frozenset({(1, 0), (1, 1), (2, 0), (2, 1)}),
    )


def went_on():
    shrunk = Recovery("shrink", "node_lost", HIDDEN, (1,), (), 1, 9.0)
    found = replace(
        evidence(Outcome.SUCCEEDED, 0, TRAINED), outputs=dict.fromkeys(range(8), TRAINED)
    )
    return altered(found, "reported.recoveries", (shrunk,))


def on_other_hosts():
    first = Report(Verdict(Outcome.BAD_NODE, 75, "ECC error (boot 1f-2e)"), retired=(1,))
    return replace(
        evidence(Outcome.SUCCEEDED, 0, RankOutput("retried", boot="3d")), first_report=first
    )


def caused_by(cause):
    return altered(evidence(Outcome.FAILED, 1, TRAINED), "verdict.cause", cause)


GOOD = {
    "bandwidth": evidence(Outcome.SUCCEEDED, 0, TRAINED),
    "training": evidence(Outcome.SUCCEEDED, 0, TRAINED),
    "failure": evidence(Outcome.FAILED, 7, RankOutput("started"), Culprit(1, 15)),
    "cancel": evidence(Outcome.STOPPED, 143, RankOutput("saved"), cancelled=True),
    "retry": retried(),
    "lost-node": went_on(),
    "bad-host": on_other_hosts(),
    "timeout": caused_by(Cause.TIME_LIMIT),
    "no-image": caused_by(Cause.IMAGE_UNUSABLE),
    "after": altered(caused_by(Cause.EARLIER_JOB_FAILED), "job.attempts", ()),
}


def but_rank_9(step, output):
    return {**GOOD[step].outputs, 9: output}


@pytest.mark.parametrize(
    ("step", "path", "value", "claim"),
    [
        ("bandwidth", "reported.check.transport", "unproved", "EFA"),
        ("bandwidth", "reported.check.transport", "tcp", "EFA"),
        ("bandwidth", "reported.check.status", "unproved", "check passed"),
        ("bandwidth", "reported.check.backend", "gloo", "NCCL"),
        ("bandwidth", "reported.check.ranks", 14, "check passed"),
        ("bandwidth", "reported.bench.rows", (), "measured"),
        ("bandwidth", "reported.bench.rows", (replace(ROW, wrong=1),), "right sums"),
        ("bandwidth", "job.status", "FAILED", "succeeded"),
        ("training", "reported.check.transport", "unproved", "EFA"),
        ("training", "outputs", but_rank_9("training", replace(TRAINED, last_loss=8)), "loss"),
        ("training", "outputs", but_rank_9("training", replace(TRAINED, weights="x")), "weights"),
        ("training", "logged_ranks", frozenset(range(8)), "log"),
        ("failure", "verdict.culprits", (Culprit(0, 0),), "names that rank"),
        ("failure", "verdict.culprits", (Culprit(1, 15), Culprit(0, 0)), "names that rank"),
        ("failure", "verdict.exit_code", 1, "exit code"),
        ("failure", "job.attempts", (NodeRun(0, 1, 2000, 3000, 137),), "exit code"),
        ("failure", "outputs", {0: RankOutput("started")}, "came back"),
        ("cancel", "job.cancelled", False, "ended the job"),
        ("cancel", "job.runs", (NodeRun(0, 1, 1, 2), NodeRun(1, 1, 1)), "every node stopped"),
        ("cancel", "outputs", but_rank_9("cancel", RankOutput("started")), "saved on SIGTERM"),
        ("cancel", "cancelled_when_up", False, "while it ran"),
        ("cancel", "reported", None, "report"),
        ("bandwidth", "reported.check.efa_sent_bytes", None, "counters"),
        ("bandwidth", "reported.check.gpudirect", None, "GPUDirect"),
        ("retry", "job.attempts", (NodeRun(0, 1, 1, 2, 0),), "Batch retried"),
        ("retry", "first_report", None, "own report"),
        ("retry", "outputs", but_rank_9("retry", RankOutput("saved")), "attempt 2"),
        ("retry", "logged_runs", frozenset({(1, 0), (2, 0), (2, 1)}), "both attempts"),
        ("lost-node", "reported.recoveries", (), "went on alone"),
        ("lost-node", "job.attempts", (NodeRun(0, 1, 1, 2, 75),) * 2, "first attempt"),
        ("lost-node", "outputs", {0: TRAINED}, "new gang"),
        ("bad-host", "first_report.retired", (), "agreed"),
        (
            "bad-host",
            "outputs",
            but_rank_9("bad-host", RankOutput("retried", boot="1f-2e")),
            "host",
        ),
        ("timeout", "verdict.cause", Cause.CANCELLED, "timed out"),
        ("timeout", "job.runs", (NodeRun(1, 1, 1),), "every node stopped"),
        ("no-image", "verdict.cause", Cause.UNKNOWN, "pulled"),
        ("after", "job.attempts", (NodeRun(0, 1, 1, 2, 143),), "never started"),
        ("after", "verdict.cause", Cause.UNKNOWN, "says why"),
        ("after", "was_notified", False, "message"),
    ],
)
def test_each_fault_breaks_its_own_claim(step, path, value, claim):
    [found] = [each for each in (*STEPS, BAD_HOST) if each.name == step]
    claims = judge(found, altered(GOOD[step], path, value), GANG)
    [broken] = [text for text, held in claims.items() if not held]
    assert claim in broken


def test_no_text_of_the_account_or_of_a_job_reaches_the_result():
    def result_of(found):
        about = {"region": "us-east-1", "day": date(2030, 1, 2), "batchgang_version": "1"}
        return build_result(GANG, found, on_aws=True, **about)

    assert result_of(GOOD)["passed"]
    odd = GOOD["training"]
    for path in ("status", "backend", "transport", "seconds"):
        odd = altered(odd, f"reported.check.{path}", HIDDEN)
    odd = altered(odd, "reported.bench.rows", (replace(ROW, scope=HIDDEN, busbw_gb_s=HIDDEN),))
    odd = altered(odd, "outputs", {0: RankOutput("trained", HIDDEN, float("nan"))})
    assert HIDDEN not in json.dumps(result_of({**GOOD, "training": odd}), allow_nan=False)


@pytest.mark.parametrize(("features", "steps"), [((), 8), ("unknown", 8), (["spares"], 9)])
def test_only_an_image_that_knows_spares_is_asked_to_lose_a_node(features, steps):
    assert len(steps_for(replace(GANG.fleet, features=features), retire_host=False)) == steps
