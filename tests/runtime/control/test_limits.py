"""A job is stopped before its cost cap or its Capacity Block's end, in time to save and upload."""

from itertools import pairwise

import pytest

from batchgang_runtime.model.limits import CAPACITY_BLOCK, COST_CAP, NODE_PRICE
from batchgang_runtime.protocol.files import Problem

HOUR = 3600
TO_SAVE_S = 20 + 360  # the grace, and a tenth of an hour
BEFORE_THE_BLOCK_ENDS_S = 45 * 60 + 20
DENIED = Problem("AWS said no")


def capped(in_memory, nodes=2, **options):
    """Its cap pays all its nodes for an hour."""
    variables = {COST_CAP: str(50 * nodes), NODE_PRICE: "50"}
    return in_memory(nodes, submitted=True, env=variables, **options)


def on_a_block(in_memory, ends_in_s):
    job = in_memory(2, submitted=True, env={CAPACITY_BLOCK: "cr-1"})
    job.main.behaviour.block_ends_at = job.now + ends_in_s
    return job


def stopped_after_s(job):
    began = job.now
    job.start().until(lambda: job.main.ranks)
    while not job.main.ranks.is_stopping:
        job.advance(1)
    return job.now - began


@pytest.mark.parametrize("options", [{}, {"spares": 1}, {"restarts": 3}, {"min_nodes": 1}])
def test_the_ranks_get_time_to_save_and_upload_and_nothing_starts_them_again(in_memory, options):
    job = capped(in_memory, 3, **options)
    for node in job.nodes:
        node.behaviour.sigterm_s, node.behaviour.upload_s = 15, 300
    began = job.now
    assert stopped_after_s(job) == pytest.approx(HOUR - TO_SAVE_S, abs=2)
    saved_at = job.now + 14
    assert job.wait() == [143] * 3
    assert job.main.s3.uploaded_at > saved_at and job.main.ended_at - began < HOUR
    assert job.stored_report.verdict.cause.value == "cost_cap" and not job.report.recoveries
    assert "--max-cost of $150" in job.main.summary and "--resume job-1" in job.main.verdict


def test_a_job_that_ends_under_its_cap_succeeds(in_memory):
    job = capped(in_memory).start().until_training()
    job.advance(HOUR - TO_SAVE_S - 30)
    job.main.behaviour.upload_s = 100  # the time to stop passes meanwhile
    assert job.finish() == [0, 0]
    assert "--max-cost" not in job.main.output


def test_earlier_attempts_count(in_memory):
    job = capped(in_memory)
    job.main.behaviour.earlier_attempts_s = HOUR / 2
    assert stopped_after_s(job) == pytest.approx(HOUR / 2 - TO_SAVE_S, abs=2)
    job.wait()
    assert "earlier attempts used $50.00" in job.main.summary


def test_an_attempt_with_nothing_left_starts_no_rank_and_is_not_retried(in_memory):
    job = capped(in_memory)
    job.main.behaviour.earlier_attempts_s = HOUR
    assert job.start().wait() == [143, 143]
    assert job.cause == "cost_cap" and not job.main.ranks


def test_whenever_the_host_is_lost_its_last_note_covers_the_time_that_it_ran(in_memory):
    job = capped(in_memory)
    began = job.now
    job.start().until_training().advance(1000)
    notes = job.main.s3.time_notes
    assert len(notes) > 20
    for (at, seconds), (next_at, _) in pairwise(notes):
        assert next_at - began <= seconds < at - began + 0.02 * HOUR


def test_the_cap_holds_while_earlier_attempts_cannot_be_read(in_memory):
    job = capped(in_memory)
    job.main.behaviour.limits_problem = DENIED
    assert stopped_after_s(job) == pytest.approx(HOUR - TO_SAVE_S, abs=2)
    assert job.main.output.count("cannot count earlier attempts") == 1


def test_a_hold_ends_at_the_cap_and_keeps_its_verdict(in_memory):
    job = capped(in_memory, hold_on_failure=10 * HOUR)
    began = job.now
    job.start().until_training().exit(1, 7)
    assert job.wait()[0] == 7
    assert HOUR - TO_SAVE_S - 5 < job.main.ended_at - began < HOUR


def test_a_job_stops_before_ec2_takes_its_block_back(in_memory):
    job = on_a_block(in_memory, 2 * HOUR)
    assert stopped_after_s(job) == pytest.approx(2 * HOUR - BEFORE_THE_BLOCK_ENDS_S, abs=2)
    assert job.wait() == [143, 143] and job.cause == "block_ends"


def test_a_block_that_is_extended_keeps_its_job(in_memory):
    job = on_a_block(in_memory, HOUR).start().until_training()
    job.advance(600)
    job.main.behaviour.block_ends_at += 24 * HOUR
    job.advance(HOUR)
    assert job.finish() == [0, 0]


def test_the_last_known_end_holds_if_ec2_stops_answering(in_memory):
    job = on_a_block(in_memory, HOUR).start().until_training()
    job.main.behaviour.limits_problem = DENIED
    assert job.wait() == [143, 143] and job.cause == "block_ends"


def test_a_block_whose_end_is_unknown_stops_nothing(in_memory):
    job = on_a_block(in_memory, 0)
    job.main.behaviour.limits_problem = DENIED
    job.start().until_training().advance(HOUR)
    assert job.finish() == [0, 0]
    assert "cannot be looked up" in job.report.warnings[0]
