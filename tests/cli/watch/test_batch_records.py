"""What is made of Batch's records of a job and its nodes, in each shape that they may have."""

import pytest

from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.explain.startup import describe_startup, startup_seconds
from batchgang.watch.jobs.attempt_folders import match_folders
from batchgang.watch.jobs.record import NodeRun, read_job
from batchgang_runtime.diagnosis.verdicts import missing
from batchgang_runtime.model.job_file import JOB_URL
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, bad_node, render, succeeded
from support.watched_jobs import PLACE, a_job

EXITED = "Essential container in task exited"
FULL_DISK = "CannotPullContainerError: write /var/lib/docker/tmp/x: no space left on device"


def entry(start_s, stop_s, why=EXITED, **container):
    times = {"startedAt": start_s and start_s * 1000, "stoppedAt": stop_s and stop_s * 1000}
    return {**times, "statusReason": why, "container": {"logStreamName": "s", **container}}


def node(index, *entries, made_s=0):
    latest = {**entries[-1], "status": "FAILED", "createdAt": made_s * 1000}
    return {**latest, "nodeDetails": {"nodeIndex": index}, "attempts": list(entries)}


def job_of(attempts, *nodes, **more):
    container = {"environment": [{"name": JOB_URL, "value": PLACE.url}]}
    layout = {"numNodes": 1 + max(each["nodeDetails"]["nodeIndex"] for each in nodes)}
    layout["nodeRangeProperties"] = [{"container": container}]
    parent = {"jobId": "j", "jobName": "n", "jobQueue": "q", "status": "FAILED", "createdAt": 1000}
    return read_job({**parent, "nodeProperties": layout, "attempts": attempts, **more}, nodes)


@pytest.mark.parametrize(
    ("child", "said", "unsaid"),
    [
        (
            entry(None, 70, "Task failed to start", reason=FULL_DISK),
            ["Batch says of node 1: Task failed to start: CannotPull", "root_disk_gib"],
            ["--join-timeout", "security group", "logs"],
        ),
        (
            entry(None, 70, "Host EC2 (instance i-1) terminated."),
            ["Batch says of node 1: Host EC2", "run the job again"],
            ["--join-timeout", "logs"],
        ),
        (entry(None, 1900, "Stopped"), ["never started node 1", "--join-timeout"], ["Batch says"]),
        (entry(70, 1900, exitCode=75), ["logs", "--join-timeout"], ["Batch"]),
    ],
)
def test_a_node_that_did_not_join_is_explained_by_its_own_record(child, said, unsaid):
    job = job_of([entry(60, 1860, exitCode=75)], node(1, child))
    text = render(attempt_verdict(job, 1, missing([1], 2, 1800, 29400)))
    assert [words for words in said if words not in text] == []
    assert [words for words in unsaid if words in text] == []


@pytest.mark.parametrize("stop_s", [90, 130])
def test_a_lost_childs_reason_is_given_whenever_batch_learns_it(stop_s):
    child = entry(70, stop_s, exitCode=137, reason="OutOfMemoryError: Container killed")
    job = job_of([entry(60, 100, exitCode=75)], node(1, child))
    verdict = attempt_verdict(job, 1, bad_node(Cause.NODE_LOST, "node 1 was lost", [1], ""))
    assert verdict.evidence == "Batch says of node 1: OutOfMemoryError: Container killed"


def test_the_main_nodes_own_record_fills_gaps_in_the_jobs():
    bare = entry(None, 60, "Task failed to start")
    job = job_of([bare], node(0, entry(None, 61, "Task failed to start", reason=FULL_DISK)))
    verdict = attempt_verdict(job, 1, None)
    assert verdict.cause is Cause.IMAGE_UNUSABLE and FULL_DISK in verdict.evidence


def test_a_child_that_starts_after_its_main_node_has_stopped_stays_in_that_attempt():
    child = node(1, entry(101, 103, logStreamName="late"), entry(210, 300, logStreamName="real"))
    job = job_of([entry(60, 100), entry(200, 300)], child)
    assert [(run.attempt, run.log_stream) for run in job.runs if run.node] == [
        (1, "late"),
        (2, "real"),
    ]


def test_a_timeout_is_no_cancel_though_batch_calls_it_a_termination():
    why = "Job attempt duration exceeded timeout"
    job = job_of([entry(1, 9, why)], node(1, entry(2, 9, why)), isTerminated=True, statusReason=why)
    assert not job.cancelled and not job.lost_runs(1)
    assert attempt_verdict(job, 1, None).cause is Cause.TIME_LIMIT


@pytest.mark.parametrize(
    ("starts_s", "written_s", "folders"),
    [
        ((10, 50), {1: 20, 2: 60}, {1: 1, 2: 2}),
        ((10, 50), {1: 20}, {1: 1, 2: 2}),  # the first's report must not pass for the second's
        ((None, 50), {2: 60}, {1: 1, 2: 2}),
        ((None, 50), {1: 60}, {2: 1}),  # the node counts its own launches
        ((10, None, 50), {1: 20, 2: 60}, {1: 1, 2: None, 3: 2}),
        ((10, 50), {1: 60}, {2: 1}),  # its number is always 1
    ],
)
def test_attempts_find_their_folders_however_the_main_node_counts(starts_s, written_s, folders):
    runs = [NodeRun(0, n, at and at * 1000) for n, at in enumerate(starts_s, start=1)]
    written_ms = {n: at * 1000 for n, at in written_s.items()}
    found = match_folders(a_job("FAILED", attempts=tuple(runs)), written_ms)
    assert found == {attempt: folder for attempt, folder in folders.items() if folder}


def test_the_time_before_training_adds_up():
    main = entry(421, 2000, exitCode=0)
    job = job_of([main], node(0, main, made_s=241), node(1, entry(601, 2000), made_s=422))
    own = {"joining": 185.0, "preparing": 20.0, "checking": 31.0, "staging": 95.0}
    phases = startup_seconds(job, 1, Report(succeeded("yes"), startup=own))
    assert sum(phases.values()) == 420 + sum(own.values())
    assert [" ".join(line.split()) for line in describe_startup(phases)] == [
        "Time before training: 12 min 31 s",
        "queue and hosts' boot 4 min 0 s",
        "main node's pull and start 3 min 0 s",
        "other nodes' pull and start 3 min 0 s",
        "joining 5 s",
        "preparing 20 s",
        "checking 31 s",
        "staging 1 min 35 s",
    ]


@pytest.mark.parametrize("made_s", [0, 1])
def test_a_retry_counts_from_the_attempt_before_and_claims_no_split_that_batch_lacks(made_s):
    mains = [entry(100, 200), entry(500, 900)]
    job = job_of(mains, node(0, *mains, made_s=made_s), node(1, entry(None, 900)))
    assert startup_seconds(job, 2, None) == {"queue_and_main_node": 300}
