"""`batchgang cancel`."""

from collections.abc import Sequence

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import AwsError
from batchgang.aws.identity import caller
from batchgang.aws.session import Aws
from batchgang.watch import api
from batchgang.watch.jobs.filters import has_tags
from batchgang.watch.jobs.find import choices, find_job, unfinished_jobs
from batchgang.watch.jobs.record import Job
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count


def cancel_jobs(aws: Aws, cluster: Cluster, wanted: Sequence[str], tags: Sequence[str]) -> None:
    """Finds them all before it cancels any, and goes on if one of them is refused."""
    if wanted and tags:
        raise ConfigError("jobs and --tag both choose what to cancel", "Give one or the other.")
    if tags:
        jobs = _tagged(aws, cluster, tags)
    else:
        named: Sequence[str | None] = wanted or [None]
        found = (find_job(aws, cluster, each, to_cancel=True) for each in named)
        jobs = list({job.id: job for job in found}.values())
    terminal, refusals, has_cancelled = Terminal(), [], False
    for job in jobs:
        name = f"{job.name} ({job.id})"
        try:
            if job.has_ended or not api.cancel(aws, job.id):
                terminal.out(f"{name} has already ended.")
                continue
        except AwsError as error:
            refusals.append(f"{name} was NOT cancelled: {error}")
            continue
        has_cancelled = True
        if job.status == "RUNNING":
            terminal.out(f"Cancelled {name}. Its nodes are stopping.")
        else:
            terminal.out(f"Cancelled {name}, which was {job.status}.")
    if refusals:
        raise AwsError("\n".join(refusals))
    if not has_cancelled:
        _tell_of_the_rest(aws, cluster, terminal, is_a_failure=not wanted)


def _tagged(aws: Aws, cluster: Cluster, tags: Sequence[str]) -> list[Job]:
    """Only those that are surely the caller's, as a colleague may use the same tag."""
    user = caller(aws)
    tagged = [job for job in unfinished_jobs(aws, cluster, user) if has_tags(job, tags)]
    if others := [job for job in tagged if job.user != user.name]:
        heading = f"Left alone, as not surely yours: {count(len(others), 'job')} with that tag."
        Terminal().out(f"{heading} {choices(others)}")
    if not (own := [job for job in tagged if job.user == user.name]):
        Terminal().out(f"No unfinished job of yours has the tag {', '.join(tags)}.")
    return own


def _tell_of_the_rest(aws: Aws, cluster: Cluster, terminal: Terminal, is_a_failure: bool) -> None:
    """None of them is cancelled on a guess: it may be the one that has trained for a week."""
    user = caller(aws)
    rest = [job for job in unfinished_jobs(aws, cluster, user) if user.may_own(job.user)]
    if not rest:
        terminal.out("You have no unfinished job, so there is nothing to cancel.")
        return
    still = f"you still have {count(len(rest), 'unfinished job')}"
    if is_a_failure:
        raise ConfigError(f"nothing was cancelled, and {still}", choices(rest))
    terminal.out(f"But {still}. {choices(rest)}")
