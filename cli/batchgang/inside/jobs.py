"""The running job that a command is about: on Batch, or under `local` on this machine."""

import contextlib
import re
import time
from dataclasses import dataclass
from pathlib import Path

from batchgang.aws.cluster import Cluster, open_cluster
from batchgang.aws.session import Aws
from batchgang.local.running import running_jobs
from batchgang.submit.features import image_features, lacks
from batchgang.watch.jobs.fetch import load_job_alone
from batchgang.watch.jobs.find import find_job, fleet_of
from batchgang.watch.jobs.live import Reading, parse_snapshot, read_live
from batchgang.watch.jobs.record import ENDED, Job
from batchgang_runtime.model.errors import ConfigError

RUNNING = "RUNNING"
_LOCAL_ID = r"local-\d{8}-"


@dataclass(frozen=True)
class Look:
    status: str  # Batch's
    reading: Reading | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in (*ENDED, "ENDED")


@dataclass
class LocalJob:
    id: str
    file: Path

    @property
    def title(self) -> str:
        return self.id

    def look(self) -> Look:
        if self.id not in running_jobs():
            return Look("ENDED")
        with contextlib.suppress(OSError):
            age_s = max(time.time() - self.file.stat().st_mtime, 0)
            return Look(RUNNING, Reading(parse_snapshot(self.file.read_bytes()), age_s))
        return Look(RUNNING)


@dataclass
class BatchJob:
    aws: Aws
    cluster: Cluster
    job: Job  # without its nodes, whose number must not decide the number of calls

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def title(self) -> str:
        return f"{self.job.name} ({self.job.short_id})"

    def look(self) -> Look:
        self.job = load_job_alone(self.aws, self.job.id)
        return Look(self.job.status, read_live(self.aws, self.job))

    def require(self, feature: str, what: str) -> None:
        """Raises ConfigError if the image is known to lack it."""
        fleet = fleet_of(self.cluster, self.job)
        if fleet and lacks(image_features(fleet, None), feature):
            raise ConfigError(
                f"the image of fleet {fleet.name} has an older batchgang, with no {what}",
                "Run `cdk deploy --all` with this batchgang to deploy again, and submit anew.",
            )


def open_job(wanted: str | None, cluster: str | None, region: str | None) -> LocalJob | BatchJob:
    """Raises ConfigError, also for a job that has ended."""
    here = running_jobs()
    if wanted is None and here and not (cluster or region):
        return LocalJob(*here.popitem())
    if wanted and re.match(_LOCAL_ID, wanted):
        if not (found := [each for each in here if each.startswith(wanted)]):
            advice = f"These are: {', '.join(here)}." if here else "None is."
            raise ConfigError(f"`local` is not running a job {wanted[:80]}", advice)
        return LocalJob(found[-1], here[found[-1]])
    aws, opened = open_cluster(cluster, region)
    job = find_job(aws, opened, wanted, load=load_job_alone)
    if job.has_ended:
        advice = f"`batchgang report {job.short_id} --html page.html` draws how it ran."
        raise ConfigError(f"job {job.short_id} has ended", advice)
    return BatchJob(aws, opened, job)
