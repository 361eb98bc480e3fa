"""Turns settings into a job: it looks up the earlier jobs that they name, and checks the rest."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import aws_errors
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.arguments import JOB_OUTPUTS
from batchgang.submit.chaining import all_before, find_source, jobs_to_wait_for, refuse_stale_data
from batchgang.submit.defaults import with_commands_defaults
from batchgang.submit.git import git_commit
from batchgang.submit.like import StoredCode, like
from batchgang.submit.resume import continuing
from batchgang.submit.settings import Settings
from batchgang.submit.spec import DEFAULT_RETRIES, JobSpec, option_variables
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.submission import Submission
from batchgang_runtime.arguments import require_command

# job.json has the first three. The others are about one run of the command, and not the job.
_NOT_OPTIONS = (
    *("command", "env", "secret"),
    *("like", "new_code", "without", "detach", "dry_run", "report", "cluster", "region"),
)


@aws_errors()
def compose_job(
    settings: Settings,
    folder: Path | None,
    opened: Callable[[], tuple[Aws, Cluster]],
    notices: Notices,
    cleanup: ExitStack,
) -> JobSpec:
    """AWS is asked only about jobs that are named, so most mistakes are found without it."""
    code, given_data = None, settings.get("data", [])
    if "like" in settings:
        settings, code = like(*opened(), settings, notices, cleanup)
    folder = None if settings.get("no_upload") else code.folder if code else folder
    data = settings.get("data", [])
    sources = {each: find_source(*opened(), each, notices) for each in data if JOB_OUTPUTS in each}
    for_nodes = [sources[each].for_nodes if each in sources else each for each in data]
    spec = _spec({**settings, "data": for_nodes}, folder, code)
    variables = list(spec.env)

    after = [find_job(*opened(), each) for each in settings.get("after", [])]
    refuse_stale_data([sources[each] for each in sources if each not in given_data], after)
    after += [each.job for each in sources.values() if not each.job.has_ended]
    if after:
        aws, _ = opened()
        ids = jobs_to_wait_for(aws, after, notices)
        spec = replace(spec, after=ids, all_before=all_before(aws, ids))
    by_id: Settings = {
        "after": list(dict.fromkeys(job.id for job in after)),
        "data": [sources[each].by_id if each in sources else each for each in data],
    }
    if given := [key for key in ("resume", "from") if key in settings]:
        resume, from_job = settings.get("resume"), settings.get("from")
        spec, by_id[given[0]] = continuing(*opened(), spec, notices, resume, from_job)
    options = {
        key: value
        for key, value in {**settings, **by_id}.items()
        if key not in _NOT_OPTIONS and value not in ([], {})
    }
    if code:
        submission = replace(code.origin, options=options, variables=variables)
    elif folder:
        submission = Submission(options, variables, str(folder.absolute()), git_commit(folder))
    else:
        submission = Submission({**options, "no_upload": True}, variables)
    return replace(spec, submission=submission)


def _spec(settings: Settings, folder: Path | None, code: StoredCode | None) -> JobSpec:
    command = settings.get("command", [])
    require_command(command, "batchgang submit --nodes 2")
    spec = JobSpec(
        command,
        nodes=settings.get("nodes", 1),
        fleet=settings.get("fleet"),
        name=settings.get("name"),
        folder=folder,
        env=settings.get("env", {}),
        secrets=settings.get("secret", {}),
        variables=option_variables(settings, {}),
        requirements=settings.get("requirements"),
        image=settings.get("image"),
        tags=settings.get("tag", {}),
        timeout_s=settings.get("timeout"),
        retries=settings.get("retries", DEFAULT_RETRIES),
        max_cost=settings.get("max_cost"),
        stored_links=code.links if code else None,
    )
    return with_commands_defaults(spec, has_nodes="nodes" in settings)
