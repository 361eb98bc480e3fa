"""The earlier jobs that a new one waits for, and whose outputs are its data."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgang.aws.cluster import Cluster
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.arguments import JOB_OUTPUTS
from batchgang.watch.api import ending
from batchgang.watch.jobs.attempt_folders import last_output_folder
from batchgang.watch.jobs.fetch import describe
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.live import is_held
from batchgang.watch.jobs.record import Job, read_job
from batchgang.watch.outputs.transfer import stored_under
from batchgang_runtime.model.data_sets import DataSet
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import job_folder, read_value
from batchgang_runtime.model.output_tree import names_under, plan_download
from batchgang_runtime.model.phrases import count, size
from batchgang_runtime.model.verdict import Verdict

_MOST_DEPENDENCIES = 20  # Batch's limit


@dataclass(frozen=True)
class Source:
    """One `--data DIR=job:JOB/PATH`."""

    folder: str
    job: Job
    path: str

    @property
    def by_id(self) -> str:
        """As it is remembered: a name will mean another job tomorrow."""
        return f"{self.folder}{JOB_OUTPUTS}{self.job.id}/{self.path}".rstrip("/")

    @property
    def for_nodes(self) -> str:
        assert self.job.place
        return f"{self.folder}={DataSet.of_outputs(self.folder, self.job.place, self.path).url}"


def find_source(aws: Aws, cluster: Cluster, option: str, notices: Notices) -> Source:
    """Looks at the files of a job that has ended. Raises ConfigError."""
    folder, _, place = option.partition(JOB_OUTPUTS)
    read_value("the folder of --data", folder, job_folder)
    wanted, _, path = place.partition("/")
    path = posixpath.normpath(f"/{path}").strip("/")
    job = find_job(aws, cluster, wanted)
    if job.place is None:
        raise ConfigError(f"job {job.short_id} was not submitted by batchgang: it has no outputs")
    what = f"{folder} comes from {path or 'the outputs'} of job {job.short_id} ({job.name})"
    if not job.has_ended:
        notices.say(f"{what}, once that has succeeded")
        return Source(folder, job, path)
    prefix = job.place.outputs_prefix(last_output_folder(aws, job))
    files = {f.path: f for f in plan_download(stored_under(aws, job.place.bucket, prefix), prefix)}
    links = [name for name, file in files.items() if file.is_link]
    if any(f"{path}/".startswith(f"{link}/") for link in links):  # which the nodes follow
        notices.say(what)
    elif names := names_under(files, path):
        total = sum(files[name].source.size for name in names)
        notices.say(f"{what}: {count(len(names), 'file')}, {size(total)}")
    else:
        raise ConfigError(
            f"--data {folder}: job {job.short_id} ({job.name}) left no {path or 'outputs'}",
            f"`batchgang download {job.short_id} --list` shows what it left.",
        )
    if job.status != "SUCCEEDED":
        notices.warn(f"job {job.short_id} did not succeed, so its outputs may be incomplete")
    return Source(folder, job, path)


def refuse_stale_data(inherited: Sequence[Source], after: Sequence[Job]) -> None:
    """Run again after a new `train`, an evaluation would still read the old one's model."""
    ids = {job.id for job in after}
    for source in (each for each in inherited if each.job.id not in ids):
        if new := next((job for job in after if job.name == source.job.name), None):
            old = source.job
            raise ConfigError(
                f"this job would wait for job {new.short_id} ({new.name}), but take "
                f"{source.folder} from job {old.short_id} ({old.name})",
                f"Add --data {replace(source, job=new).by_id}, "
                f"or to keep the old files, --data {source.by_id}",
            )


def jobs_to_wait_for(aws: Aws, jobs: Sequence[Job], notices: Notices) -> tuple[str, ...]:
    """Returns the ids of those that are unfinished. Raises ConfigError if one cannot succeed."""
    waiting = []
    for job in {job.id: job for job in jobs}.values():
        named = f"job {job.short_id} ({job.name})"
        verdict = ending(aws, job).verdict if job.has_ended else None
        if why := _why_no_success(aws, job, verdict):
            raise ConfigError(
                f"this job would never run, as {named} did not succeed: {why}",
                "Give --after another job. With --like, --without after drops that job's own.",
            )
        if verdict:
            notices.say(f"{named} has already succeeded, so there is no need to wait for it")
        else:
            notices.say(f"it waits for {named} at no cost, and runs only if that succeeds")
            waiting.append(job.id)
    if len(waiting) > _MOST_DEPENDENCIES:
        raise ConfigError(
            f"this job waits for {len(waiting)} others, but Batch allows {_MOST_DEPENDENCIES}",
            "Put a small job in between, which waits for some of them.",
        )
    return tuple(waiting)


def _why_no_success(aws: Aws, job: Job, verdict: Verdict | None) -> str | None:
    if verdict:
        return verdict.summary if verdict.exit_code else None
    if job.cancelled:
        return "it has been cancelled"
    return "it has failed, and its nodes are only being held" if is_held(aws, job) else None


def all_before(aws: Aws, ids: Sequence[str]) -> frozenset[str]:
    """With the jobs that these wait for in turn. None of them can run beside the new job."""
    known: set[str] = set()
    new = set(ids)
    while new:
        known |= new
        new = {i for job in map(read_job, describe(aws, new)) for i in job.depends_on} - known
    return frozenset(known)
