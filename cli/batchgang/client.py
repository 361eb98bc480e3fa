"""Submits and watches jobs from Python.

    client = Client("research")
    job = client.submit(["python", "train.py"], fleet="gpu", nodes=2)
    print(client.wait(job).verdict.summary)

Bad input and AWS's refusals raise ConfigError. A job that fails raises nothing: see its verdict.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import boto3

from batchgang.aws.cluster import open_cluster
from batchgang.aws.errors import AwsError, aws_errors
from batchgang.notices import Notices
from batchgang.submit.arguments import parse_dollars
from batchgang.submit.compose import compose_job
from batchgang.submit.plan import plan_job
from batchgang.submit.send import SubmitInDoubtError, send_job
from batchgang.submit.settings import Settings, from_options
from batchgang.submit.spec import DEFAULT_RETRIES
from batchgang.watch import api
from batchgang.watch.api import StillRunningError
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.stacks import fetch_stacks
from batchgang.watch.logs.lines import LogLine
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import OPTIONS, JobOptions
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Outcome

__all__ = [
    "AwsError",
    "Client",
    "ConfigError",
    "JobOptions",
    "LogLine",
    "Outcome",
    "Report",
    "StillRunningError",
    "SubmitInDoubtError",
]

_log = logging.getLogger("batchgang")


class _Default(int):
    """Tells a value that was left out from the same one given."""


_ONE_BY_DEFAULT = _Default(1)
_RETRIES_BY_DEFAULT = _Default(DEFAULT_RETRIES)


class Client:
    """The cluster is found as the command finds it. `job` is an id, the start of one, or a name."""

    def __init__(
        self,
        cluster: str | None = None,
        region: str | None = None,
        *,
        session: boto3.Session | None = None,
    ) -> None:
        self.aws, self.cluster = open_cluster(cluster, region, session)

    def submit(
        self,
        command: Sequence[str],
        *,
        fleet: str | None = None,
        nodes: int = _ONE_BY_DEFAULT,
        name: str | None = None,
        folder: str | Path | None = ".",
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        requirements: str | None = None,
        image: str | None = None,
        timeout: timedelta | None = None,
        retries: int = _RETRIES_BY_DEFAULT,
        resume: str | None = None,
        tags: Mapping[str, str] | None = None,
        options: JobOptions | None = None,
        from_job: str | None = None,
        like: str | None = None,
        new_code: bool = False,
        after: Sequence[str] = (),
        max_cost: float | None = None,
    ) -> str:
        """Returns the job's id once Batch has it. Notices go to the logger `batchgang`.

        With `like`, an empty command and whatever is left out are that job's.
        """
        if (not command and like is None) or (command and not command[0]):
            raise ConfigError("no command to run", "Give one like ['python', 'train.py'].")
        given = {
            "command": command or None,
            "fleet": fleet,
            "nodes": None if nodes is _ONE_BY_DEFAULT else nodes,
            "name": name,
            "no_upload": folder is None or None,
            "env": dict(env) if env else None,
            "secret": dict(secrets) if secrets else None,
            "requirements": requirements and str(requirements),
            "image": image,
            "timeout": None if timeout is None else round(timeout.total_seconds()),
            "retries": None if retries is _RETRIES_BY_DEFAULT else retries,
            "resume": resume,
            "tag": dict(tags) if tags else None,
            "from": from_job,
            "like": like,
            "new_code": new_code or None,
            "after": ([after] if isinstance(after, str) else list(after)) or None,
            "max_cost": None if max_cost is None else parse_dollars(f"{max_cost:f}"),
            **_changed(options or JobOptions()),
        }
        settings = {key: value for key, value in given.items() if value is not None}
        aws, cluster, notices = self.aws, self.cluster, Notices(_log)
        path = None if folder is None else Path(folder).expanduser()
        with aws_errors(), ExitStack() as cleanup:
            spec = compose_job(settings, path, lambda: (aws, cluster), notices, cleanup)
            return send_job(aws, plan_job(aws, cluster, spec, notices), notices)

    def wait(self, job: str, timeout: timedelta | None = None) -> Report:
        """Raises TimeoutError, which leaves the job running."""
        timeout_s = None if timeout is None else timeout.total_seconds()
        if job not in self.aws.known_jobs:  # to find one may take longer than the timeout
            found = self._find(job)
            if found.is_forgotten:
                return self.report(found.id)
            job = found.id
        return api.wait(self.aws, job, timeout_s)

    def logs(
        self,
        job: str,
        *,
        follow: bool = False,
        node: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> Iterator[LogLine]:
        """The nodes' lines in time order. With `follow`, until the job ends."""
        found = self._find(job)
        return api.logs(self.aws, found, follow=follow, node=node, rank=rank, attempt=attempt)

    @aws_errors()
    def report(self, job: str, attempt: int | None = None) -> Report:
        """Of the last attempt by default. Raises StillRunningError before its end."""
        return api.ending(self.aws, self._find(job), attempt).report

    @aws_errors()
    def stacks(self, job: str) -> str:
        """Where each rank of a running job is. It takes a few seconds."""
        return fetch_stacks(self.aws, self._find(job))

    def cancel(self, job: str) -> bool:
        """Does not wait for the job to stop. False if it had already ended."""
        found = self._find(job, to_cancel=True)
        return not found.has_ended and api.cancel(self.aws, found.id)

    @aws_errors()
    def _find(self, job: str, *, to_cancel: bool = False) -> Job:
        return find_job(self.aws, self.cluster, job, to_cancel=to_cancel)


def _changed(options: JobOptions) -> Settings:
    if options.report:
        raise ConfigError("JobOptions.report is for commands: `wait` returns the report")
    changed = [each for each in OPTIONS if getattr(options, each.name) != each.default]
    return from_options({each.name: getattr(options, each.name) for each in changed})
