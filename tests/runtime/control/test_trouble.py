"""What ends a job that has formed: ranks, nodes and signals."""

import signal

import pytest

from batchgang_runtime.diagnosis.exits.known_errors import SHAPES
from batchgang_runtime.protocol.groups import GroupWarning, Launching, Present, Refusal

ECHO = "RuntimeError: Connection closed by peer"


def test_a_failure_after_main_has_finished_fails_the_job(in_memory):
    job = in_memory(2, main=1, procs=2).start().until_training()
    for rank in range(3):
        job.exit(rank)
    job.exit(3, 7, after_s=2)
    assert job.wait() == [7, 7]
    assert (job.blame, job.cause) == (("failed", 7, [(0, 3)]), "rank_failed")


def test_main_waits_for_a_slow_child(in_memory):
    job = in_memory(2).start().until_training()
    job.exit(0)
    job.advance(600)
    assert job.main.code is None
    assert "rank 0 exited 0 a while ago; still waiting for rank 1" in job.main.output
    assert job.finish() == [0, 0]


@pytest.mark.parametrize("nodes", [2, 5, 40])
@pytest.mark.parametrize(
    ("code", "error", "exit_code", "said"),
    [
        (1, "ValueError: bad batch", 1, "ValueError: bad batch"),
        (-9, "", 137, "was killed by SIGKILL"),
        (7, "", 7, "exited with code 7"),
        (0, "", 1, "exited with code 0 while rank"),
    ],
)
def test_the_culprit_is_named_though_its_victims_exit_first(
    in_memory, nodes, code, error, exit_code, said
):
    job, culprit = in_memory(nodes).start().until_training(), min(3, nodes - 1)
    for rank in set(range(nodes)) - {culprit}:
        job.exit(rank, 1, ECHO, echo=True)
    job.exit(culprit, code, error, after_s=2)
    assert job.wait() == [exit_code] * nodes
    assert job.blame == ("failed", exit_code, [(culprit, culprit)])
    assert f"rank {culprit} (node {culprit})" in job.main.verdict
    assert said in job.main.verdict
    assert len(job.main.verdict.splitlines()) <= 15


@pytest.mark.parametrize(("known_error", "is_stopped"), [(SHAPES, False), ("", True)])
def test_the_peers_of_a_rank_that_got_an_odd_tensor_have_time_to_show_theirs(
    in_memory, known_error, is_stopped
):
    job = in_memory(3).start().until_training()
    job.exit(1, -signal.SIGABRT, known_error=known_error)
    job.advance(3)
    assert ("stopping every rank" in job.main.output) == is_stopped
    assert job.wait() == [134] * 3


def test_a_frozen_node_is_named(in_memory):
    job = in_memory(3).start().until_training()
    job.nodes[1].freeze()
    assert job.wait() == [75, None, 75]
    assert job.blame == ("bad_node", 75, [(1, None)])
    assert "silent for 30 s" in job.main.verdict
    job.nodes[1].thaw()
    assert job.wait() == [75, 75, 75]


def test_a_main_node_that_hears_no_one_blames_itself(in_memory):
    job = in_memory(3, most_delay_s=0).start().until_training()
    job.main.behaviour.sigterm_s = 5
    job.main.cut_off()
    assert job.wait() == [75, 75, 75]
    assert (job.blame, job.cause) == (("bad_node", 75, [(0, None)]), "main_node_lost")


@pytest.mark.parametrize("cut", [2, 0], ids=["a child", "the main node"])
def test_a_partitioned_node_is_named_and_stops_by_itself(in_memory, cut):
    job = in_memory(3, node_timeout=3).start().until_training()
    job.nodes[cut].cut_off()
    assert job.wait() == [75, 75, 75]
    assert job.blame == ("bad_node", 75, [(cut, None)])
    assert "the main node (node 0) was lost" in job.nodes[2].verdict


def test_children_stop_and_upload_by_themselves_when_main_is_killed(in_memory):
    job = in_memory(3, submitted=True).start().until_training()
    job.main.kill()
    assert job.wait() == [-9, 75, 75]
    for child in job.nodes[1:]:
        assert "the main node (node 0) was lost" in child.verdict
        assert child.ranks.is_gone and child.s3.uploaded_at >= child.ranks.exited_at


def test_what_happens_to_a_node_after_the_last_rank_cannot_undo_a_success(in_memory):
    job = in_memory(2, most_delay_s=0).start().until_training()
    job.exit(0)
    job.exit(1)
    job.nodes[1].process.run(job.nodes[1].freeze)  # before it hears the order to stop
    assert job.wait() == [0, None]


@pytest.mark.parametrize(
    ("targets", "number", "blame", "cause"),
    [
        ([0], signal.SIGTERM, ("stopped", 143, []), "signal"),
        ([0], signal.SIGINT, ("stopped", 130, []), "signal"),
        ([2], signal.SIGINT, ("stopped", 130, []), "signal"),
        ([2], signal.SIGTERM, ("bad_node", 75, [(2, None)]), "node_signalled"),
        ([2, 1, 0], signal.SIGTERM, ("stopped", 143, []), "signal"),
    ],
)
def test_a_signal_stops_every_rank_and_is_never_a_success(in_memory, targets, number, blame, cause):
    job = in_memory(3, procs=2).start().until_training()
    for node in job.nodes:
        node.behaviour.sigterm_s = 5
    for at, node in enumerate(targets):
        job.nodes[node].signal(number, after_s=0.3 * at)
    job.advance(2)
    assert job.finish() == [blame[1]] * 3  # they have saved, and exit 0
    assert (job.blame, job.cause) == (blame, cause)
    assert all(each.asked for node in job.nodes for each in node.ranks.exits.values())


@pytest.mark.parametrize(("interrupts", "took_s"), [(1, 20), (2, 1)])
def test_sigkill_follows_the_grace_period_or_a_second_ctrl_c(in_memory, interrupts, took_s):
    job = in_memory(2).start().until_training()
    began = job.now
    for node in job.nodes:
        node.behaviour.sigterm_s = 999
    for after_s in range(interrupts):
        job.main.signal(signal.SIGINT, after_s)
    assert job.wait() == [130, 130]
    assert [node.ranks.exited_at - began for node in job.nodes] == pytest.approx(
        [took_s] * 2, abs=0.2
    )


def test_a_hang_gets_a_notice_and_then_ends_the_job(in_memory):
    job = in_memory(3).start().until_training()
    job.wait_in_collective(0, 1)
    job.advance(70)
    assert "ranks have waited 62 s: rank 2 (node 2) is idle" in job.main.output
    assert job.wait() == [124] * 3
    assert 600 < job.main.ended_at < 610
    assert (job.blame, job.cause) == (("hung", 124, [(2, 2)]), "hang")
    assert [each.kind for each in job.report.verdict.notes] == ["stacks_saved"]
    assert "raise --hang-timeout" in job.main.verdict
    assert "ranks 0, 1: in all_reduce #1" in job.report.stacks


def test_a_deadlock_does_not_get_the_whole_grace(in_memory):
    job = in_memory(2, hang_timeout=10, grace=600).start().until_training()
    for node in job.nodes:
        node.behaviour.sigterm_s = 999
    job.wait_in_collective(0, 1)
    assert job.wait() == [124, 124]
    assert job.main.ended_at < 15


def test_when_torchs_timeout_fires_first_the_advice_names_that_timeout(in_memory):
    job = in_memory(2).start().until_training()
    job.wait_in_collective(0)
    job.exit(0, 1, "Timed out waiting 30000ms for recv operation", echo=True, after_s=30)
    assert job.wait() == [1, 1]
    assert (job.blame, job.cause) == (("failed", 1, [(1, 1)]), "collective_timeout")
    assert "raise the timeout of init_process_group" in job.main.verdict
    assert "--hang-timeout" not in job.main.verdict


def test_a_crash_on_shapes_stays_the_ranks_own_if_no_odd_tensor_is_seen(in_memory):
    job = in_memory(2).start().until_training()
    job.exit(1, -6, known_error=SHAPES)
    assert job.wait() == [134, 134]
    assert (job.blame, job.cause) == (("failed", 134, [(1, 1)]), "rank_failed")


def test_a_signal_to_any_node_asks_for_the_stacks(in_memory):
    job = in_memory(2).start().until_training()
    job.nodes[1].signal(signal.SIGUSR1)
    job.advance(1)
    assert "innermost call last:\nranks 0, 1: idle" in job.main.output
    assert job.finish() == [0, 0]


def test_a_refused_launch_outranks_the_failure_that_came_just_before(in_memory):
    job = in_memory(2, restarts=3).start().until_training()
    job.exit(0, 1, "DistNetworkError")
    child = job.nodes[1]
    child.process.run(child.ranks.send, Refusal("it starts torchrun twice", "Stop."), after_s=0.3)
    assert job.wait() == [78, 78]
    assert (job.cause, job.report.restarts) == ("wrong_launch", 0)


def launch_differently(in_memory):
    job = in_memory(2, restarts=3).start().until_training()
    job.tell(0, Launching(1, "b.py"))
    job.advance(0.1)
    job.tell(1, Launching(1, "a.py"))
    return job


@pytest.mark.parametrize("after_s", [0, 0.02, 2.5])
@pytest.mark.parametrize("node", [0, 1])
def test_launches_side_by_side_outrank_the_mismatch_that_they_cause(in_memory, node, after_s):
    job = launch_differently(in_memory)
    job.advance(after_s)
    job.tell(node, Refusal("two launches side by side", "One at a time."))
    told_at = job.now
    assert job.wait() == [78, 78]
    assert job.main.summary == "two launches side by side" and "b.py" not in job.main.output
    assert job.main.ended_at - told_at < 1.5


@pytest.mark.parametrize("code", [None, 0, 1])
def test_a_mismatch_that_nothing_explains_ends_the_job_whatever_the_launches_do(in_memory, code):
    job = launch_differently(in_memory)
    began = job.now
    for rank in () if code is None else (0, 1):
        job.exit(rank, code, after_s=0.5)
    assert job.wait() == [78, 78] and job.main.ended_at - began < 4
    assert job.main.summary == "node 0 launches b.py, but node 1 a.py"


@pytest.mark.parametrize(("code", "kind"), [(0, "unrelated_copies"), (1, "earlier_warning")])
def test_ranks_that_never_form_a_group_get_a_note(in_memory, code, kind):
    job = in_memory(2).start().until_training()
    for news in (Present(), GroupWarning("RANK", "train.py:3 sets RANK=0")):
        job.main.process.run(job.main.ranks.send, news)
    job.exit(1, code, after_s=0.0005)
    assert job.finish() == [code, code]
    [note] = job.report.verdict.notes
    assert note.kind == kind
    assert job.report.verdict.advice.endswith(note.text)


def test_an_error_that_a_checkpoint_raises_on_every_rank_is_put_down_to_its_source(in_memory):
    job = in_memory(3).start().until_training()
    quote = "Traceback (most recent call last): (RANK 2)\nOSError: No space left on device"
    for rank in range(3):
        job.exit(rank, 1, "OSError: No space left on device", evidence=quote, after_s=rank / 10)
    assert job.wait() == [1] * 3 and job.blame == ("failed", 1, [(2, 2)])
