"""Jobs that cannot finish, with the default timeouts and a fake clock."""

import pytest

from batchgang_runtime.protocol.training import Leftovers, NanLoss


@pytest.mark.parametrize(("works", "takes_s"), [(False, 60), (True, 600)])
@pytest.mark.parametrize("ranks", [(1,), (0, 1)], ids=["one", "all"])
def test_a_rank_that_raised_and_cannot_exit_fails_the_job(in_memory, ranks, works, takes_s):
    job = in_memory(2).start().until_training()
    job.begin(0, works=True)
    job.advance(0.1)
    for rank in reversed(ranks):
        job.begin(rank, error="KeyError: 'label'", is_leaving=True, works=works)
        job.advance(0.5)
    began = job.now
    assert job.wait() == [1, 1]
    assert takes_s - 2 < job.main.ended_at - began < takes_s + 5
    assert (job.blame, job.cause) == (("failed", 1, [(1, 1)]), "rank_failed")
    assert "KeyError: 'label'" in job.report.verdict.summary
    assert "held by thread loader at train.py:3" in job.main.verdict


@pytest.mark.parametrize("stuck", [(1,), (0, 1)], ids=["one", "all"])
def test_a_rank_that_is_stuck_on_its_way_out_is_stopped_and_not_restarted(in_memory, stuck):
    job = in_memory(2, restarts=2, submitted=True).start().until_training()
    job.begin(*stuck, is_leaving=True)
    for rank in {0, 1} - set(stuck):
        job.exit(rank)
    assert job.wait() == [124, 124]
    assert 600 < job.nodes[1].ranks.exited_at < 610
    assert job.blame == ("hung", 124, [(rank, rank) for rank in stuck])
    assert (job.cause, job.report.restarts) == ("stuck_at_exit", 0)
    assert all(node.s3.uploaded_at >= node.ranks.exited_at for node in job.nodes)


@pytest.mark.parametrize(
    ("other", "leaver"), [({"works": True}, {}), ({"is_leaving": True}, {"works": True})]
)
def test_a_way_out_may_take_long_while_anyone_works(in_memory, other, leaver):
    job = in_memory(2, idle_timeout=900).start().until_training()
    job.begin(0, **other)
    job.begin(1, is_leaving=True, **leaver)
    job.advance(3000)
    assert job.finish() == [0, 0]


def test_a_hang_timeout_of_0_stops_none_of_these(in_memory):
    job = in_memory(2, hang_timeout=0).start().until_training()
    job.begin(0, is_leaving=True)
    job.begin(1, is_leaving=True, error="KeyError: 1")
    job.advance(3000)
    assert job.main.code is None
    assert "the job is left running, as --hang-timeout is 0" in job.main.output


def test_an_idle_gang_is_warned_of_once_and_left_running(in_memory):
    job = in_memory(2, procs=2).start().until_training()
    for _ in range(3):
        job.advance(1000)
        job.begin(3, works=True)
        job.advance(10)
        job.begin(3)
    assert job.finish() == [0, 0]
    [warning] = job.report.warnings
    assert "no rank does anything; ranks 0-3 (nodes 0, 1): idle at train.py:2" in warning
    assert "    train.py:2 in <module>\nthe job is left running, as no --idle" in job.main.output


def test_one_rank_at_work_is_no_idle_gang(in_memory):
    job = in_memory(3, idle_timeout=100).start().until_training()
    job.begin(2, works=True)
    job.advance(1000)
    assert (job.finish(), job.report.warnings) == ([0, 0, 0], ())


@pytest.mark.parametrize("hang_timeout", [0, 600])
@pytest.mark.parametrize(
    ("waiters", "cause", "culprits"), [((), "idle", []), ((0,), "hang", [(1, 1)])]
)
def test_the_idle_timeout_stops_it_with_or_without_a_collective(
    in_memory, hang_timeout, waiters, cause, culprits
):
    job = in_memory(2, idle_timeout=300, hang_timeout=hang_timeout).start().until_training()
    job.wait_in_collective(*waiters)
    assert job.wait() == [124, 124]
    assert 300 < job.main.ended_at < 310
    assert (job.blame, job.cause) == (("hung", 124, culprits), cause)
    assert "raise --idle-timeout" in job.main.verdict
    assert "train.py:2 in <module>" in job.report.stacks


def test_an_idle_gang_is_restarted(in_memory):
    job = in_memory(2, idle_timeout=100, restarts=1).start()
    assert job.until_training(1).finish() == [0, 0]


@pytest.mark.parametrize(
    ("torchs_s", "culprit_works_s", "ends_at_s"),
    [(600, 0, 588), (600, 200, 588), (1800, 0, 600), (1800, 1500, 1788)],
)
def test_the_verdict_comes_before_torchs_abort(in_memory, torchs_s, culprit_works_s, ends_at_s):
    job = in_memory(2).start().until_training()
    began = job.now
    job.begin(0, waits=True, torch_timeout_s=torchs_s)
    job.begin(1, works=True)
    job.advance(culprit_works_s + 0.01)
    job.begin(1)
    assert job.wait() == [124, 124]
    assert job.main.ended_at - began == pytest.approx(ends_at_s + 1, abs=2)
    assert job.blame == ("hung", 124, [(1, 1)])
    assert ("torch's own timeout" in job.main.verdict) == (ends_at_s != 600)


def test_a_rank_at_work_is_not_stopped_for_torchs_timeout(in_memory):
    job = in_memory(2).start().until_training()
    job.begin(0, waits=True, torch_timeout_s=600)
    job.begin(1, works=True)
    job.advance(599)
    assert job.finish() == [0, 0]


def test_an_abandoned_trainer_fails_the_job_and_is_not_restarted(in_memory):
    job = in_memory(2, restarts=1).start().until_training()
    job.nodes[1].ranks.last_words.append(Leftovers(1, ("python train.py",), (1,)))
    assert job.finish() == [1, 1]
    assert (job.blame, job.cause) == (("failed", 1, [(1, 1)]), "left_in_background")
    assert job.report.warnings == ("killed 1 process left running on node 1: python train.py",)


@pytest.mark.parametrize("recovers", [False, True])
def test_a_loss_of_nan_stops_nothing(in_memory, recovers):
    job = in_memory(2).start().until_training()
    for rank in (1, 0):
        job.tell(rank, NanLoss(rank, 3, "step 9 loss nan"))
        job.advance(1)
        if recovers:
            job.tell(rank, NanLoss(rank, 0))
    assert job.finish() == [0, 0]
    assert job.report.warnings == (
        "rank 1 prints its loss as NaN, and the job goes on: step 9 loss nan",
    )
    assert ("but the loss was NaN" in job.report.verdict.summary) != recovers
    assert [each.kind for each in job.report.verdict.notes] == ["nan_loss"] * (not recovers)
