"""Restarts, and the line between one start of the ranks and the next."""

import signal

import pytest

from batchgang_runtime.protocol.control import Exited, Start, Stopped
from batchgang_runtime.protocol.files import Uploaded


def fail(job, generation, *how):
    job.until_training(generation).exit(1, *how)


def test_every_rank_restarts_until_the_restarts_run_out(in_memory):
    job = in_memory(2, restarts=2).start()
    for generation, error in enumerate(["KeyError", "ValueError", "OSError"]):
        fail(job, generation, 7, error)
    assert job.wait() == [7, 7]
    counts = [(each.order.restart_count, each.order.max_restarts) for each in job.started]
    assert counts == [(0, 2), (0, 2), (1, 2), (1, 2), (2, 2), (2, 2)]
    assert job.blame == ("failed", 7, [(1, 1)])
    first, *others = job.report.verdict.notes
    assert (first.kind, first.text) == ("restarted", "This came after 2 restarts.")
    assert [each.text for each in others] == [
        f"Every rank was restarted, at a cost of 0.9 s: rank 1 (node 1) exited with code 7: {error}"
        for error in ("KeyError", "ValueError")
    ]
    assert [(each.kind, each.cause, each.left, each.came) for each in job.report.recoveries] == [
        ("restart", "rank_failed", (), ())
    ] * 2


def test_the_same_failure_twice_with_no_progress_ends_the_job(in_memory):
    job = in_memory(2, restarts=9).start().until_training()
    job.exit(0, 1, "KeyError: 4071")
    fail(job, 1, 1, "KeyError: 12")
    assert job.wait() == [1, 1]
    assert job.report.restarts == 1
    assert "the same way twice with no progress" in job.main.verdict


def test_the_same_hang_twice_ends_the_job_too(in_memory):
    job = in_memory(2, restarts=9, hang_timeout=20).start()
    for generation in range(2):
        job.until_training(generation).wait_in_collective(generation)
    assert job.wait() == [124, 124]
    assert job.report.restarts == 1
    assert "hang-after-restart-1/" in job.main.verdict


def test_a_hang_whose_culprit_is_somewhere_else_is_restarted_again(in_memory):
    job = in_memory(2, restarts=9, hang_timeout=20).start()
    for generation, place in enumerate(["loader.py:7", "train.py:30"]):
        job.until_training(generation).wait_in_collective(0)
        job.nodes[1].ranks.place = place
    assert job.until_training(2).finish() == [0, 0]


@pytest.mark.parametrize("stuck", [0, 1])
def test_a_signal_leaves_time_to_save_even_if_a_restart_was_planned(in_memory, stuck):
    job = in_memory(2, restarts=1, submitted=True).start().until_training()
    job.nodes[stuck].behaviour.sigterm_s = job.nodes[stuck].behaviour.sigkill_s = 999
    job.exit(1 - stuck, 7)
    job.advance(2)
    job.main.signal(signal.SIGTERM)
    job.advance(2)
    assert job.stored_report.verdict.exit_code == 7
    job.advance(28)  # until Batch's SIGKILL
    assert [node.code for node in job.nodes] == [7, 7]
    assert all(node.s3.uploaded_at for node in job.nodes)


@pytest.mark.parametrize("progress", ["a checkpoint", "more collectives"])
def test_the_same_failure_after_progress_is_restarted_again(in_memory, progress):
    job = in_memory(2, restarts=9).start()
    fail(job, 0, 7)
    job.until_training(1)
    if progress == "a checkpoint":
        (job.folder / "batchgang-runs/job-1/checkpoints/step-10").touch()
    else:
        job.main.ranks.collectives = 100
    fail(job, 1, 7)
    assert job.until_training(2).finish() == [0, 0]
    assert "exited 0, after 2 restarts" in job.main.verdict


def test_the_network_is_checked_again_and_a_fault_there_ends_the_job(in_memory):
    job = in_memory(2, restarts=3, check="strict").start()
    fail(job, 0, 7)
    job.nodes[1].behaviour.check_crashes = True
    assert job.wait() == [75, 75]
    assert job.main.output.count("checking with a timed all_reduce") == 2
    assert job.main.ranks.generation == 0


@pytest.mark.parametrize("after_s", [0.5, 3, *(5.75 + step / 50 for step in range(12))])
def test_a_signal_around_the_stop_before_a_restart_is_obeyed(in_memory, after_s):
    job = in_memory(2, restarts=3).start().until_training()
    job.main.behaviour.sigterm_s = 5
    began = job.now
    fail(job, 0, 7)
    job.main.signal(signal.SIGTERM, after_s)
    assert job.wait() in ([7, 7], [143, 143])
    assert job.main.ended_at < began + after_s + 7
    assert all(each.is_gone for each in job.started)
    assert after_s > 5.5 or len(job.started) == 2


def test_a_lost_node_is_left_to_batch(in_memory):
    job = in_memory(2, restarts=3).start().until_training()
    job.nodes[1].kill()
    assert job.wait() == [75, -9]
    assert "restarting" not in job.main.output


def test_a_restart_waits_for_a_killed_rank_to_give_up_its_gpu(in_memory):
    job = in_memory(2, restarts=1).start().until_training()
    first = job.main.ranks
    job.main.behaviour.sigterm_s, job.main.behaviour.sigkill_s = 999, 15
    fail(job, 0, 7)
    job.until(lambda: len(job.started) > 2)
    assert first.is_gone
    assert job.until_training(1).finish() == [0, 0]


@pytest.mark.parametrize(
    ("restarts", "blame", "cause"),
    [
        (1, ("bad_node", 75, [(0, None)]), "process_survived"),
        (0, ("failed", 7, [(1, 1)]), "rank_failed"),
    ],
)
def test_no_restart_begins_beside_a_rank_that_outlives_sigkill(in_memory, restarts, blame, cause):
    job = in_memory(2, restarts=restarts).start()
    job.main.behaviour.sigterm_s = job.main.behaviour.sigkill_s = 999
    fail(job, 0, 7, "ValueError: bad batch")
    assert job.wait() == [blame[1]] * 2
    assert (job.blame, job.cause, len(job.started)) == (blame, cause, 2)
    assert "rank 1 (node 1) exited with code 7: ValueError: bad batch" in job.main.verdict
    assert "SIGKILL has not ended pid 4242" in job.main.output


def test_an_exit_from_an_earlier_start_is_not_taken_for_a_restarted_ranks(in_memory):
    job = in_memory(2, restarts=1).start().until_training()
    child, earlier = job.nodes[1], job.nodes[1].ranks
    job.exit(0, 7)
    job.until_training(1)
    child.process.run(earlier.send, Exited(0, 0, False, False, "", "", False, False, 0))
    job.exit(0)
    job.advance(60)
    assert job.main.code is None  # that would have been a false success
    assert "message Exited from node 1: it belongs to another start" in job.main.output
    assert job.finish() == [0, 0]


@pytest.mark.parametrize("message", [Stopped(), Uploaded(), Start((0, 1), "10.0.0.1", 1)])
def test_a_message_that_fits_no_state_is_named_once_and_changes_nothing(in_memory, message):
    job = in_memory(2).start().until_training()
    for _ in range(3):
        job.nodes[1].process.run(job.nodes[1].ranks.send, message)
    assert job.finish() == [0, 0]
    warning = f"message {type(message).__name__} from node 1: it came while the job was training"
    assert job.main.output.count(warning) == 1


def test_an_order_that_fits_no_state_ends_the_job_and_is_named(in_memory):
    job = in_memory(2, submitted=True).start().until_training()
    child = job.nodes[1]
    [to_child] = [end for end in job.main.host.ends if end.other.host is child.host]
    job.main.process.run(lambda: to_child.link().send(child.ranks.order))
    assert job.wait() == [75, 1]
    assert "got Start for generation 0 while training" in child.output
    assert len(job.started) == 2
    assert child.ranks.exits[1].code == -signal.SIGTERM
    assert child.s3.uploaded_at >= child.ranks.exited_at
