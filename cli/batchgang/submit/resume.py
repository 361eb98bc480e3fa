"""Gives a new job the checkpoint folder of an old one, or a copy of it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath

from batchgang.aws.cluster import Cluster
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.claims import in_use
from batchgang.submit.spec import JobSpec
from batchgang.watch.jobs.checkpoints import (
    chosen_folder,
    folder_by_id,
    own_folder,
)
from batchgang.watch.jobs.fetch import JobNotFoundError
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.stored import stored_job_file
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.options import VARIABLES
from batchgang_runtime.model.variables import CHECKPOINT_DIR, SCRATCH_PATH

_BY_FOLDER = f"name its folder instead: --env {CHECKPOINT_DIR}={folder_by_id('ID')}."


def continuing(
    aws: Aws,
    cluster: Cluster,
    spec: JobSpec,
    notices: Notices,
    resume: str | None,
    from_job: str | None,
) -> tuple[JobSpec, str]:
    """Applies --resume or --from, and also returns that job's id.

    `plan_job` then checks that no other job uses the folder.
    """
    if resume is not None and from_job is not None:
        raise ConfigError(
            "--resume and --from both choose the checkpoints to start from",
            "--resume goes on in that job's folder, and --from in a copy of it. Give one.",
        )
    flag, wanted = ("--from", from_job) if resume is None else ("--resume", resume)
    assert wanted is not None
    if resume is not None and CHECKPOINT_DIR in spec.env:
        raise ConfigError(f"--resume and --env {CHECKPOINT_DIR} both choose the checkpoint folder")
    if cluster.shared == "none":
        raise ConfigError(
            f"{flag} needs /shared, and cluster {cluster.name} has none: "
            "a job's checkpoints went with its nodes",
            "Add a shared file system under [shared] in batchgang.toml.",
        )
    job, old = _earlier_job(aws, cluster, wanted, spec.all_before)
    spec = _with_its_checkpoints_option(spec, job, old, notices)
    checkpoint_id = old.checkpoint_id or job.id
    folder = chosen_folder(old, own_folder(job))
    if folder == folder_by_id(checkpoint_id) and CHECKPOINT_DIR not in old.env:
        folder = None
    if resume is not None:
        env = {**spec.env, CHECKPOINT_DIR: folder} if folder else spec.env
        return replace(spec, env=env, checkpoint_id=checkpoint_id), job.id
    if folder and (
        not folder.startswith("/") or PurePosixPath(folder).is_relative_to(SCRATCH_PATH)
    ):
        raise ConfigError(
            f"job {job.short_id} kept its checkpoints in {folder}, which went with its nodes",
            f"`batchgang download {job.short_id}` gets what it uploaded.",
        )
    return replace(spec, copy_checkpoints=folder or checkpoint_id), job.id


def _earlier_job(
    aws: Aws, cluster: Cluster, wanted: str, before: Collection[str]
) -> tuple[Job, JobFile]:
    """It has ended, or is among those that the new job waits for."""
    try:
        job = find_job(aws, cluster, wanted)
    except JobNotFoundError as error:
        advice = f"{error.advice} If Batch has forgotten it, {_BY_FOLDER}".strip()
        raise JobNotFoundError(str(error), advice) from None
    if not job.has_ended and job.id not in before:
        raise in_use(aws, job, "its checkpoints")
    try:
        old = stored_job_file(aws, job)  # it says whether that job had itself resumed another
    except ValueError as why:
        raise ConfigError(
            f"cannot read the job.json of job {job.short_id}: {why}",
            f"Its log shows it, so {_BY_FOLDER}",
        ) from None
    if old.copy_checkpoints and job.has_ended and not any(run.started_ms for run in job.runs):
        raise ConfigError(
            f"job {job.short_id} never started, so it did not copy {old.copy_checkpoints}",
            "Give --from the job that it was to start from.",
        )
    return job, old


def _with_its_checkpoints_option(
    spec: JobSpec, job: Job, old: JobFile, notices: Notices
) -> JobSpec:
    """Without it the script would find its folder empty, and start again from nothing."""
    variable, own = VARIABLES["checkpoints"], own_folder(job)
    if variable in spec.variables:
        return spec
    if own:
        notices.say(f"job {job.short_id} had --checkpoints {own}, so this one has it too")
        return replace(spec, variables={**spec.variables, variable: own})
    if "checkpoints" in old.needs:
        raise ConfigError(
            f"job {job.short_id} had --checkpoints, but Batch does not say with which folder",
            "Give --checkpoints DIR again.",
        )
    notices.say(
        f"job {job.short_id} had no --checkpoints, so this one finds only what that job's script "
        f"saved in ${CHECKPOINT_DIR}"
    )
    return spec
