"""Asks a running job for its ranks' stacks, through its folder in S3."""

import json
import secrets
import time

from batchgang.aws.session import Aws
from batchgang.watch.jobs.fetch import load_job
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.stored import read_object
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.protocol.hangs import ANSWER_KEY, REQUEST_KEY

WAIT_S = 90.0
_POLL_S = 1.0
_POLLS_A_STATUS = 10


def fetch_stacks(aws: Aws, job: Job, wait_s: float = WAIT_S) -> str:
    place = _place_of_running(job)
    answer_key = place.prefix + ANSWER_KEY
    old = read_object(aws, place, answer_key)
    aws.s3.put_object(
        Bucket=place.bucket, Key=place.prefix + REQUEST_KEY, Body=secrets.token_bytes(16)
    )
    deadline, polls = time.monotonic() + wait_s, 0
    while (answer := read_object(aws, place, answer_key)) in (old, None):
        if time.monotonic() >= deadline:
            raise ConfigError(
                f"job {job.short_id} did not answer within {wait_s:g} s",
                f"See the end of `batchgang logs {job.short_id} --node {job.main_node}`.",
            )
        time.sleep(_POLL_S)
        if (polls := polls + 1) % _POLLS_A_STATUS == 0:
            _place_of_running(load_job(aws, job.id))
    try:
        return str(json.loads(answer or b"")["stacks"])
    except (ValueError, LookupError, TypeError):
        advice = "Use the version of batchgang that built its image."
        raise ConfigError(f"the answer of job {job.short_id} cannot be read", advice) from None


def _place_of_running(job: Job) -> JobPlace:
    if job.has_ended:
        advice = f"If it hung, `batchgang report {job.short_id} --json` has its stacks."
        raise ConfigError(f"job {job.short_id} has ended", advice)
    if job.status != "RUNNING":
        advice = f"`batchgang status {job.short_id}` says why it waits."
        raise ConfigError(f"job {job.short_id} is {job.status}, so it has no stacks yet", advice)
    if job.place is None:
        raise ConfigError(
            f"job {job.short_id} was not submitted by batchgang, so it cannot be asked from here",
            "Send SIGUSR1 to batchgang-node on any of its nodes: the main node prints the stacks.",
        )
    return job.place
