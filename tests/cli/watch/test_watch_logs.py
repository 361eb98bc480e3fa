"""`batchgang logs`, and following a job."""

import json
import signal
import time

from batchgang_runtime.model.verdict import Outcome, Verdict
from support.watched_jobs import store_report, submit_with_place


def test_nodes_are_merged_in_time_order_and_can_be_picked(aws):
    aws.plan(simulated=True, page_size=7, empty_pages=1, main_node=1)
    job = aws.submit(["true"], nodes=3)
    start_ms, expected = int(time.time() * 1000), []
    for step in range(9):
        node = (2, 0, 1)[step % 3]
        expected.append(f"[rank {node}] step {step}")
        aws.write(job, node, expected[-1:], timestamp=start_ms + step)
    for node in range(3):
        aws.write(job, node, [f"[rank {node}] UserWarning: slow"], timestamp=start_ms + 10)
    aws.write(job, 2, ["[red]\x1b[2Jno\rtag"], timestamp=start_ms + 11)

    last = r"[node 2] [red]no\rtag"
    folded = [*expected, "[ranks 0-2] UserWarning: slow (x3)", last]
    assert aws.run("logs", job).stdout.splitlines() == folded
    of_node = [*expected[::3], "[rank 2] UserWarning: slow", last]
    assert aws.run("logs", job, "--node", "2", "--raw").stdout.splitlines() == of_node
    of_rank = map(json.loads, aws.run("logs", job, "--rank", "1", "--json").stdout.splitlines())
    assert [(line["node"], line["time_ms"] - start_ms) for line in of_rank] == [
        (1, 2),
        (1, 5),
        (1, 8),
        (1, 10),
    ]
    refused = aws.run("logs", job, "--node", "3")
    assert refused.returncode == 78
    assert "has no node 3, only nodes 0-2" in refused.stderr


def test_following_loses_and_repeats_nothing_through_a_retry_and_faults(aws):
    lines = ["[rank {node}] attempt {attempt}", "[batchgang node {node}] joined", "[verdict] X"]
    aws.plan(simulated=True, lines=lines, page_size=4, empty_pages=1, log_delay_s=1)
    aws.fail("logs:FilterLogEvents", "throttle", skip=3, times=1)
    aws.fail("batch:DescribeJobs", "drop_before", every=5)
    job, place = submit_with_place(aws, nodes=3)
    run = aws.start("logs", "-f")
    run.wait_for("[rank 2] attempt 1")
    aws.lose_host(job, 0)
    aws.wait(job, "RUNNING", attempt=2)
    for node in range(3):
        aws.write(job, node, [f"[rank {node}] last"] * 2)
    store_report(aws, place, Verdict(Outcome.FAILED, 7, "rank 1 exited with code 7"), attempt=2)
    aws.exit(job, 0, 7)

    assert run.wait() == 7
    shown = [line for line in run.output.splitlines() if line.startswith("[rank")]
    words = ("attempt 1", "attempt 2", "last", "last")
    assert sorted(shown) == [f"[rank {node}] {word}" for node in range(3) for word in words]
    assert "attempt 1 ended with BAD NODE: the main node's host was lost" in run.output
    assert run.output.index("retrying: attempt 2 of 2") < run.output.index("] attempt 2\n")
    assert "joined" not in run.output
    assert "node-hours" in run.output
    assert run.verdict.splitlines() == [
        "[verdict] FAILED: rank 1 exited with code 7",
        "[verdict] The job's exit code is 7.",
    ]
    first = aws.run("logs", "--attempt", "1").stdout
    assert "attempt 1" in first and "attempt 2" not in first


def test_a_stream_and_lines_that_appear_only_after_the_job_has_ended_are_read(aws):
    lines = ["[rank {node}] hello", "[verdict] MISCONFIGURED: no such secret"]
    aws.plan(simulated=True, lines=lines, exit_codes=[78], log_delay_s=4, event_delay_s=8)
    job, _ = submit_with_place(aws)
    done = aws.run("logs", "-f", job)
    assert done.returncode == 78
    assert sorted(done.stdout.splitlines()) == ["[rank 0] hello", "[rank 1] hello"]
    assert "node 0 said: MISCONFIGURED: no such secret" in done.stderr  # there is no report


def test_ctrl_c_leaves_the_job_and_says_how_to_return(aws):
    aws.plan(simulated=True, reason="CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY")
    job = aws.submit(["true"])
    run = aws.start("logs", "-f", job)
    run.wait_for("EC2 has too few instances")
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    assert f"batchgang logs -f {job}" in run.output
    assert f"batchgang cancel {job}" in run.output
    assert aws.describe(job)["status"] == "RUNNABLE"


def test_credentials_that_expire_while_following_are_no_success(aws):
    aws.plan(simulated=True)
    job = aws.submit(["true"])
    run = aws.start("logs", "-f", job)
    run.wait_for("RUNNING")
    aws.fail("*", "expire")
    assert run.wait() == 78
    assert "credentials have expired" in run.output
    assert f"batchgang logs -f {job}" in run.output


def test_a_user_who_may_not_read_logs_still_gets_the_verdict(aws):
    aws.plan(simulated=True, exit_codes=[3])
    aws.fail("logs:*", "deny")
    done = aws.run("logs", "-f", aws.submit(["true"]))
    assert done.returncode == 3
    assert "denied logs:FilterLogEvents" in done.stderr


def test_256_nodes_are_read_in_a_few_calls(aws):
    lines = ["[rank {node}] hello", "[rank {node}] UserWarning: slow"]
    aws.plan(simulated=True, lines=lines)
    job = aws.submit(["true"], nodes=256, fleet="large")
    for node in range(256):
        aws.wait(job, "RUNNING", node=node)
    assert len(aws.run("logs", job, "--raw").stdout.splitlines()) == 512
    assert aws.calls("logs:*") == {"logs:FilterLogEvents": 3}
    assert aws.calls("batch:*") == {"batch:DescribeJobs": 4}

    run = aws.start("logs", "-f", job)
    run.wait_for("hello", times=256)
    aws.exit(job, 0, 0)
    assert run.wait() == 0
    assert run.output.count("hello") == 256
    assert run.output.count("UserWarning") < 20
    # A slow machine only spreads calls out, so these bounds on their rate hold on any.
    for action, per_second in (("logs:*", 4), ("batch:*", 4)):
        times = [each["time"] for each in aws.requests(action)]
        assert len(times) <= 12 + per_second * (times[-1] - times[0])
