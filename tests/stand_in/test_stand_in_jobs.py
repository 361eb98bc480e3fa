"""The stand-in's Batch API keeps Batch's rules. The jobs here are simulated."""

import pytest
from botocore.exceptions import ClientError

from support.gang import wait_until

CAPACITY = "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"
QUEUE = "batchgang_fake_cpu"
ANYTHING = ["true"]


@pytest.fixture
def batch(aws):
    aws.plan(simulated=True)
    return aws.client("batch")


def exit_codes(record):
    return [attempt["container"].get("exitCode") for attempt in record["attempts"]]


def test_children_start_after_the_main_node_late_or_never(aws):
    aws.plan(simulated=True, hold="STARTING", late_nodes={1: 0.5}, missing_nodes=[2])
    job = aws.submit(ANYTHING, nodes=4)
    aws.wait(job, "STARTING", node=0)
    assert aws.describe(job, node=3) is None
    aws.release(job)
    main, late, prompt = (aws.wait(job, "RUNNING", node=node)["startedAt"] for node in (0, 1, 3))
    assert main < prompt
    assert late - main >= 500
    assert aws.describe(job, node=2)["status"] == "RUNNABLE"


def test_children_start_in_any_order(aws):
    aws.plan(simulated=True, lines=["{node}"], exit_codes=[0])
    aws.wait(aws.submit(ANYTHING, nodes=256, fleet="large"))
    found = aws.client("logs").filter_log_events(logGroupName=aws.cluster["log_group"])
    order = [int(event["message"]) for event in found["events"]]
    assert order[0] == 0
    assert order != sorted(order) == list(range(256))


def test_only_the_main_nodes_exit_counts_and_it_stops_the_rest(aws, batch):
    job = aws.submit(ANYTHING, nodes=3)
    aws.exit(job, 1, 9)
    assert aws.wait(job, node=1)["status"] == "FAILED"
    aws.wait(job, "RUNNING", node=2)
    aws.exit(job, 0, 0)
    assert aws.wait(job)["status"] == "SUCCEEDED"
    assert [exit_codes(aws.wait(job, node=node)) for node in range(3)] == [[0], [9], [143]]


def test_a_retry_has_new_streams_and_addresses_and_no_match_means_retry(aws):
    aws.plan(simulated=True, lines=["attempt {attempt}"], exit_codes=[5, 7, 0])
    rules = [{"action": "EXIT", "onExitCode": "7"}]
    job = aws.submit(ANYTHING, retryStrategy={"attempts": 3, "evaluateOnExit": rules})
    ended = aws.wait(job)
    assert (ended["status"], exit_codes(ended)) == ("FAILED", [5, 7])
    first, second = (attempt["container"] for attempt in ended["attempts"])
    assert first["logStreamName"] != second["logStreamName"]
    assert first["networkInterfaces"] != second["networkInterfaces"]
    assert [aws.lines(job, 1, attempt) for attempt in (1, 2)] == [["attempt 1"], ["attempt 2"]]


def test_a_node_can_count_only_the_attempts_in_which_it_started(aws):
    faults = {"failed_pulls": [1], "faulty_attempts": [1], "exit_codes": [75, 0]}
    aws.plan(simulated=True, lines=["{attempt}"], own_attempts=True, **faults)
    job = aws.submit(ANYTHING, nodes=3)
    aws.wait(job, "SUCCEEDED")
    assert [aws.lines(job, node, attempt=2) for node in range(3)] == [["2"], ["1"], ["2"]]


def test_the_fleets_definition_retries_a_lost_main_host_and_a_failed_pull(aws):
    aws.plan(simulated=True, failed_pulls=[0], faulty_attempts=[2])
    lost = aws.submit(ANYTHING)
    aws.lose_host(lost, 0)
    assert exit_codes(aws.wait(lost)) == [None, None]

    aws.plan(simulated=True, failed_pulls=[0])
    _, attempt = aws.wait(aws.submit(ANYTHING))["attempts"]
    assert attempt["container"]["reason"].startswith("CannotPullContainerError:")
    assert "logStreamName" not in attempt["container"]


def test_a_timeout_runs_from_the_main_nodes_start_and_is_not_retried(aws):
    aws.plan(simulated=True, state_s=0.2, time_scale=0.005)
    job = aws.submit(
        ANYTHING, timeout={"attemptDurationSeconds": 60}, retryStrategy={"attempts": 3}
    )
    ended = aws.wait(job)
    assert ended["statusReason"] == "Job attempt duration exceeded timeout"
    assert exit_codes(ended) == [143]
    assert ended["stoppedAt"] - ended["startedAt"] >= 300


@pytest.mark.parametrize(
    ("hold", "cancels"),
    [
        ("SUBMITTED", True),
        ("PENDING", True),
        ("RUNNABLE", True),
        ("STARTING", False),
        (None, False),
    ],
)
def test_cancel_works_only_before_starting_and_terminate_always(aws, batch, hold, cancels):
    aws.plan(simulated=True, hold=hold)
    job = aws.submit(ANYTHING, retryStrategy={"attempts": 3})
    aws.wait(job, hold or "RUNNING")
    batch.cancel_job(jobId=job, reason="cancelled")
    batch.terminate_job(jobId=job, reason="terminated")
    ended = aws.wait(job, "FAILED")
    assert ended["statusReason"] == ("cancelled" if cancels else "terminated")
    assert ended["isCancelled" if cancels else "isTerminated"]
    assert len(ended["attempts"]) == (not cancels)


def test_what_submit_refuses(aws, batch):
    (fleets,) = batch.describe_job_definitions(jobDefinitionName=QUEUE)["jobDefinitions"]
    fleets["nodeProperties"]["nodeRangeProperties"][0]["targetNodes"] = "0:1"
    batch.register_job_definition(
        jobDefinitionName="closed", type="multinode", nodeProperties=fleets["nodeProperties"]
    )
    refusals = {
        "valid pattern": {"jobName": "a.b"},
        "Command cannot be empty": {"command": ["echo", ""]},
        "AWS_BATCH": {"env": {"AWS_BATCH_MINE": "1"}},
        "no upper bound": {"jobDefinition": "closed"},
        "targets should match": {
            "nodeOverrides": {"nodePropertyOverrides": [{"targetNodes": "1"}]}
        },
        "30 KiB": {"command": ["x" * 31_000]},
        "at least 60": {"timeout": {"attemptDurationSeconds": 59}},
        "1 to 10 attempts": {"retryStrategy": {"attempts": 11}},
    }
    for message, request in refusals.items():
        with pytest.raises(batch.exceptions.ClientException, match=message):
            aws.submit(**{"command": ANYTHING, **request})
    aws.change_queue("cpu", state="DISABLED")
    with pytest.raises(ClientError, match="not in ENABLED state"):
        aws.submit(ANYTHING)
    assert not aws.jobs()


def test_oversized_overrides_are_accepted_and_then_fail(aws, batch):
    ended = aws.wait(aws.submit(["x" * 9000]))
    assert ended["statusReason"] == "Container Overrides length must be at most 8192"
    assert (ended["status"], ended["attempts"]) == ("FAILED", [])


def test_records_and_lists(aws, batch):
    running = aws.submit(ANYTHING, nodes=101, fleet="large", jobName="Running")
    aws.plan(hold="RUNNABLE")
    waiting = aws.submit(ANYTHING, fleet="large", jobName="waiting")
    last = aws.wait(running, "RUNNING", node=100)
    assert last["nodeDetails"] == {"nodeIndex": 100, "isMainNode": False}
    assert last["container"]["logStreamName"].startswith("batchgang_fake_large/default/")
    assert aws.describe(running)["nodeProperties"]["numNodes"] == 101
    assert "container" not in aws.describe(running)
    nodes = [f"{running}#{node}" for node in range(101)]
    assert len(batch.describe_jobs(jobs=[*nodes[:99], "unknown"])["jobs"]) == 99
    with pytest.raises(ClientError, match="100"):
        batch.describe_jobs(jobs=nodes)

    def listed(**request):
        return [each["jobId"] for each in batch.list_jobs(**request)["jobSummaryList"]]

    queue, by_name = aws.fleet("large")["queue"], {"name": "JOB_NAME", "values": ["*"]}
    assert listed(jobQueue=queue) == [running]
    assert listed(jobQueue=queue, filters=[by_name]) == [waiting, running]
    wait_until(lambda: listed(multiNodeJobId=running) == nodes, "every node is listed")


def test_attempts_can_take_the_form_of_task_properties(aws):
    aws.plan(simulated=True, exit_codes=[3], task_properties=True)
    (attempt,) = aws.wait(aws.submit(ANYTHING))["attempts"]
    (container,) = attempt["taskProperties"][0]["containers"]
    assert "container" not in attempt
    assert container["exitCode"] == 3
    assert container["logStreamName"]


def test_a_blocked_job_shows_its_code_and_is_cancelled_if_the_queue_says_so(aws):
    aws.plan(reason="UNDETERMINED", time_scale=1e-6)
    stuck = aws.submit(ANYTHING)
    aws.plan(reason=CAPACITY, time_scale=1e-5)
    reason = aws.wait(aws.submit(ANYTHING))["statusReason"]
    assert reason == f"Canceled by JobStateTimeLimit action due to reason: {CAPACITY}"
    assert aws.wait(stuck, "RUNNABLE")["statusReason"].startswith("UNDETERMINED - ")


def test_a_job_that_cannot_be_placed_waits(aws):
    aws.change_environment("large", status="INVALID")
    codes = {
        aws.submit(ANYTHING, nodes=5): "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE",
        aws.submit(ANYTHING, fleet="gpu"): CAPACITY,
        aws.submit(ANYTHING, fleet="large"): "ACTION_REQUIRED",
    }
    for job, code in codes.items():
        assert aws.wait(job, "RUNNABLE")["statusReason"].startswith(f"{code} - ")
