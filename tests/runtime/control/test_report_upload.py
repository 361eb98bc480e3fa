"""The report's way to S3, while S3 is away."""

import asyncio

import pytest

from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.tasks import now


def fail_puts(job, seconds, may_pass=True):
    """From the first put on. Returns the times of the tries."""
    real, tries = job.main.s3.put, []

    async def put(text, bucket, key):
        tries.append(now())
        if now() < tries[0] + seconds:
            await asyncio.sleep(1)
            raise TransferError(Problem("S3 is away", may_pass=may_pass))
        await real(text, bucket, key)

    job.main.s3.put = put
    return tries


def finished(job):
    job.start().until_training()
    job.exit(0, 0)
    job.exit(1, 0)
    return job


@pytest.mark.parametrize("outage_s", [15, 550])
def test_an_outage_does_not_fail_a_finished_job(in_memory, outage_s):
    job = in_memory(2, submitted=True, transfer_timeout=600)
    fail_puts(job, outage_s)
    finished(job).advance(14)
    assert all(node.s3.uploaded_at for node in job.nodes)
    assert job.wait() == [0, 0]
    assert job.stored_report == job.report


def test_an_endless_outage_is_waited_out_once(in_memory):
    job = in_memory(2, submitted=True, transfer_timeout=600)
    job.main.behaviour.upload_s = 590
    tries = fail_puts(job, 10**6)
    assert finished(job).wait() == [1, 1]
    assert job.cause == "not_saved" and 600 <= tries[-1] - tries[0] < 750


def test_a_refusal_is_not_waited_out(in_memory):
    job = in_memory(2, submitted=True)
    tries = fail_puts(job, 10**6, may_pass=False)
    assert finished(job).wait() == [1, 1]
    assert len(tries) == 3  # the early one, the final one, and the one that tells of the failure


def test_an_early_report_that_is_stuck_gives_way_to_the_final_one(in_memory):
    job = in_memory(2, submitted=True)
    job.main.behaviour.report_s = 50
    job.main.behaviour.upload_problem = Problem("AccessDenied")
    finished(job).advance(2)
    job.main.behaviour.report_s = 0.5
    job.advance(20)
    assert len(job.stored_reports) == 1 and job.stored_report == job.report
    assert job.wait() == [1, 1] and job.cause == "not_saved"
