"""What is said of a job, from plain records."""

from dataclasses import replace
from itertools import product

import pytest

from batchgang.aws.cluster import FleetInfo
from batchgang.aws.identity import Caller
from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.explain.waiting import explain_unfinished
from batchgang.watch.jobs.fetch import parse_report
from batchgang.watch.jobs.find import choose_by_name
from batchgang.watch.jobs.record import NodeRun, read_job
from batchgang.watch.jobs.surroundings import Health, Surroundings
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import duration
from batchgang_runtime.model.verdict import Outcome, Verdict, render
from support.watched_jobs import a_job

FLEET = FleetInfo("a100", "q", "d", "e", "i", "p4d.24xlarge", 8, 96, 8, 4, 400, "us-east-1a", "s")
ME = Caller("me", "my role")
SUCCESS = Verdict(Outcome.SUCCEEDED, 0, "all ranks exited 0")
FAILURE = Verdict(Outcome.FAILED, 7, "rank 5 exited with code 7")
LOST_CHILD = Verdict(Outcome.BAD_NODE, 75, "node 2 was lost")
STOP = Verdict(Outcome.STOPPED, 143, "SIGTERM")
TIMEOUT = "Job attempt duration exceeded timeout"


def ended(status="FAILED", code=None, reason="", **changes):
    main = NodeRun(0, 1, 2000, 3000, code, reason)
    return a_job(status, **{"attempts": (main,), "reason": reason, **changes})


@pytest.mark.parametrize(
    ("job", "reported", "code", "words"),
    [
        (ended("SUCCEEDED", 0), SUCCESS, 0, "SUCCEEDED: all ranks exited 0"),
        (ended("SUCCEEDED", 0, place=None), None, 0, "by its main node alone"),
        (ended("SUCCEEDED", 0), FAILURE, 7, "rank 5"),
        (ended(code=7), FAILURE, 7, "rank 5"),
        (ended(code=75), LOST_CHILD, 75, "node 2 was lost"),
        (ended(code=1), SUCCESS, 1, "every rank succeeded, but then the main node exited"),
        (ended(reason="Host EC2 (instance i-1) terminated."), SUCCESS, 75, "may be incomplete"),
        (ended(reason="Host EC2 (instance i-1) terminated."), None, 75, "host was lost"),
        (ended(reason="Host EC2 (instance i-1) terminated."), STOP, 75, "host was lost"),
        (ended(reason="CannotPullContainerError: not found"), None, 78, "could not pull"),
        (
            ended(reason="CannotPullContainerError: no space left on device"),
            None,
            78,
            "root_disk_gib",
        ),
        (
            ended(reason="CannotStartContainerError: no logging driver"),
            None,
            75,
            "not at the script",
        ),
        (ended(reason="CannotInspectContainerError: timed out"), SUCCESS, 75, "not the script's"),
        (ended(reason="CannotStartContainerError: exec format error"), None, 78, "kind of CPU"),
        (ended(reason='exec: "x": executable file not found'), None, 78, "batchgang-node on"),
        (ended(code=137, reason="OutOfMemoryError: killed"), None, 137, "out of memory"),
        (ended(code=143, reason=TIMEOUT, timeout_s=7200), STOP, 143, "time limit of 2 h"),
        (ended(code=143, reason=TIMEOUT, cancelled=True), STOP, 143, "timed out"),
        (ended(code=0, reason=TIMEOUT), SUCCESS, 143, "timed out"),
        (
            ended(code=75, reason="by user/other", cancelled=True),
            LOST_CHILD,
            143,
            "cancelled\n  by user/other",
        ),
        (
            replace(
                ended(reason="Host EC2 gone", most_attempts=2),
                cancelled=True,
                reason="by user/other",
            ),
            None,
            143,
            "waiting for a retry, as the main node's host was lost",
        ),
        (ended(code=7, cancelled=True), FAILURE, 7, "rank 5"),
        (ended(attempts=(), cancelled=True), None, 143, "cancelled before it started"),
        (ended(attempts=(), reason="Dependent Job failed"), None, 1, "never started\n  Dependent"),
        (ended(attempts=(), reason="Container Overrides length must be"), None, 78, "too long"),
        (
            ended(
                attempts=(),
                cancelled=True,
                reason="Canceled by JobStateTimeLimit action due to reason: "
                "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY",
            ),
            None,
            143,
            "waited too long: EC2 has too few instances",
        ),
    ],
)
def test_the_verdict_weighs_the_report_against_batch(job, reported, code, words):
    verdict = attempt_verdict(job, 1, reported)
    assert verdict.exit_code == code
    assert words in render(verdict)


def test_a_job_that_batch_failed_never_passes():
    reports = [None, SUCCESS, STOP, replace(FAILURE, exit_code=0), replace(STOP, exit_code=0)]
    reasons = ["", TIMEOUT, "OutOfMemory", "Host EC2"]
    for code, reason, cancelled, reported in product([None, 0, 1], reasons, [False, True], reports):
        verdict = attempt_verdict(ended("FAILED", code, reason, cancelled=cancelled), 1, reported)
        assert verdict.exit_code != 0
        assert verdict.outcome is not Outcome.SUCCEEDED


def test_a_later_success_does_not_rub_off_on_an_earlier_attempt():
    attempts = (NodeRun(0, 1, 1, 2, None, "Host EC2 terminated"), NodeRun(0, 2, 3, 4, 0))
    job = a_job("SUCCEEDED", attempts=attempts)
    assert [attempt_verdict(job, n, None).exit_code for n in (1, 2)] == [75, 0]


def explained(job=None, now_ms=2000, **around):
    job = job or a_job("RUNNABLE")
    return "\n".join(explain_unfinished(job, Surroundings(FLEET, **around), now_ms))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY", "too few instances"),
        ("MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE", "max_nodes"),
        ("MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT", "more memory"),
        ("MISCONFIGURATION:EC2_INSTANCE_CONFIGURATION_UNSUPPORTED", "zone lacks the type"),
        ("MISCONFIGURATION:SERVICE_ROLE_PERMISSIONS", "AWSServiceRoleForBatch"),
        ("ACTION_REQUIRED", "is invalid"),
        ("UNDETERMINED", "cannot tell why"),
        ("CAPACITY:SOMETHING_NEW", "Batch says: CAPACITY:SOMETHING_NEW - details"),
    ],
)
def test_every_reason_code_is_put_in_words_with_the_waits_end(code, words):
    job = a_job("RUNNABLE", reason=f"{code} - details")
    assert words in explained(job)
    assert "will not give up by itself" in explained(job)
    assert "blocked like this for 10 min" in explained(job, cancel_after_s={code: 600})


@pytest.mark.parametrize(
    ("around", "words"),
    [
        ({"environment": Health(status="INVALID", reason="no subnet")}, "can start: no subnet"),
        ({"environment": Health(state="DISABLED")}, "environment is DISABLED"),
        ({"queue": Health(status="UPDATING")}, "queue is UPDATING"),
        ({"is_spot": True}, "Spot"),
        ({"ahead": (a_job(nodes=6),)}, "6 of the fleet's 8 nodes are in use by 1 job: train"),
        ({"ahead": (a_job("RUNNABLE", reason="UNDETERMINED"),)}, "first of them is blocked"),
    ],
)
def test_what_is_in_the_way_is_named(around, words):
    assert words in explained(**around)
    assert "Nothing is known" not in explained(**around)


def test_instances_that_bill_are_counted_and_never_guessed():
    text = explained(instances_wanted=4, instances_up=3, hourly_price=20.0)
    assert "3 instances of the fleet are up and billing at $60.00 an hour: 3 free" in text
    unknown = explained(instances_wanted=4, hourly_price=20.0)
    assert "asked EC2 for 4 instances; those that are up are billing" in unknown
    assert "$" not in unknown


def test_a_long_wait_without_a_reason_points_at_the_usual_causes():
    assert "quota" not in explained()
    assert "quota" in explained(now_ms=3_600_000)


def test_a_running_job_names_the_nodes_that_are_late_or_lost():
    runs = (NodeRun(0, 1, 5), NodeRun(2, 1, None, 9, None, "CannotPullContainerError"))
    assert explained(a_job(runs=runs)).splitlines() == [
        "1 of 4 nodes started; waiting for nodes 1, 3.",
        "Lost node 2: CannotPullContainerError",
        "The others wait for it, and bill, until --join-timeout. "
        "`batchgang cancel 0a1b2c3d` ends the wait.",
    ]


def test_a_childs_runs_belong_to_attempts_by_time_wherever_batch_keeps_the_stream():
    def entry(start, stop, stream):
        containers = [{"logStreamName": stream, "exitCode": 75}]
        return {
            "startedAt": start,
            "stoppedAt": stop,
            "taskProperties": [{"containers": containers}],
        }

    hour = 3_600_000
    parent = {"jobId": "j", "jobName": "n", "jobQueue": "arn:x/q", "status": "RUNNING"}
    parent["nodeProperties"] = {"numNodes": 2, "mainNode": 1}
    parent["attempts"] = [entry(hour, 2 * hour, "main-1"), entry(3 * hour, 5 * hour, "main-2")]
    child = {"nodeDetails": {"nodeIndex": 0}, "attempts": [entry(4 * hour, 6 * hour, "child-2")]}
    child |= {"startedAt": 7 * hour, "container": {"logStreamName": "child-3"}}
    job = read_job(parent, [child])
    assert [(run.attempt, run.node, run.log_stream) for run in job.runs] == [
        (1, 1, "main-1"),
        (2, 0, "child-2"),
        (2, 1, "main-2"),
        (3, 0, "child-3"),
    ]
    assert (job.attempt, job.place, job.log_group) == (3, None, "/aws/batch/job")
    assert replace(job, runs=job.runs[:3]).node_hours() == 5


def test_a_name_means_ones_own_latest_job_and_cancelling_takes_no_guess():
    theirs, mine = a_job(id="theirs", user="user/other"), a_job(id="mine", user="me")
    my_ended = a_job("FAILED", id="ended", user="me")
    assert choose_by_name([theirs, my_ended, mine], ME, to_cancel=False) == my_ended
    assert choose_by_name([theirs, my_ended, mine], ME, to_cancel=True) == mine
    assert choose_by_name([theirs], ME, to_cancel=False) == theirs
    with pytest.raises(ConfigError, match="no job named train is surely yours"):
        choose_by_name([theirs], ME, to_cancel=True)
    with pytest.raises(ConfigError, match="several unfinished jobs"):
        choose_by_name([mine, replace(mine, id="other")], ME, to_cancel=True)


def test_a_report_of_another_version_still_gives_its_verdict():
    later = b'{"outcome": "failed", "exit_code": 7, "summary": "rank 5", "check": {"new": 1}}'
    assert parse_report(later).verdict == Verdict(Outcome.FAILED, 7, "rank 5")
    assert [parse_report(each) for each in (None, b"", b"[]", b"\xff", b"{}")] == [None] * 5


def test_durations_are_short():
    seconds = (-1, 59.6, 3600, 11_100, 187_200)
    assert list(map(duration, seconds)) == ["0 s", "1 min", "1 h", "3 h 5 min", "2 d 4 h"]
