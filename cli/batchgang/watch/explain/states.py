"""A job's state in one word, where Batch calls every ending but a success FAILED. No I/O."""

from batchgang.watch.jobs.record import ENDED, PLACED, QUEUED, Job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.verdict import EXIT_STOPPED, Outcome, Verdict

STATES = ("queued", "running", "succeeded", "failed", "cancelled", "timed-out", "stopped")


def state_of(job: Job, verdict: Verdict | None = None) -> str:
    """`stopped` is by its cost cap or its Capacity Block's end, or after another job's failure."""
    if job.status == "SUCCEEDED":
        return "succeeded"
    if not job.has_ended:
        # Batch leaves a cancelled job PENDING until the jobs that it waits for have ended.
        is_over = job.cancelled and job.status in QUEUED
        return "cancelled" if is_over else "queued" if job.status in QUEUED else "running"
    if verdict and job.attempts and verdict.outcome is not Outcome.STOPPED:
        return "failed"
    if job.cancelled:
        return "cancelled"
    if job.timed_out:
        return "timed-out"
    if verdict:
        return "stopped" if verdict.outcome is Outcome.STOPPED else "failed"
    was_stopped = bool(job.attempts) and job.attempts[-1].exit_code == EXIT_STOPPED
    return "stopped" if job.dependency_failed or (was_stopped and job.place) else "failed"


def needs_its_verdict(job: Job) -> bool:
    """Batch cannot tell a stop from a rank's own exit 143, or from the end of a failure's hold."""
    return job.has_ended and state_of(job) in ("cancelled", "timed-out", "stopped")


def has_state(job: Job, verdict: Verdict | None, wanted: frozenset[str]) -> bool:
    """Batch's own words for an unfinished job, such as RUNNABLE, do too."""
    return state_of(job, verdict) in wanted or (not job.has_ended and job.status.lower() in wanted)


def read_states(given: list[str]) -> frozenset[str]:
    """Raises ConfigError."""
    words = (each.strip().lower() for text in given for each in text.split(","))
    wanted = frozenset(
        "cancelled" if each == "canceled" else each.replace("_", "-").replace(" ", "-")
        for each in words
    )
    known = {*STATES, *(each.lower() for each in (*QUEUED, *PLACED, *ENDED))}
    if unknown := sorted(wanted - known):
        raise ConfigError(
            f"--status is {unknown[0][:80]!r}, but must be one of {', '.join(STATES)}"
        )
    return wanted
