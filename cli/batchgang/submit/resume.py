"""Gives a new job the checkpoint folder of an old one."""

from dataclasses import replace

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang.submit.spec import JobSpec
from batchgang.watch.jobs.fetch import JobNotFoundError
from batchgang.watch.jobs.find import find_job
from batchgang.watch.jobs.record import Job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.variables import CHECKPOINT_DIR

_BY_FOLDER = f"name its folder instead: --env {CHECKPOINT_DIR}=/shared/checkpoints/ID."


def resuming(aws: Aws, cluster: Cluster, spec: JobSpec, wanted: str) -> JobSpec:
    if CHECKPOINT_DIR in spec.env:
        raise ConfigError(f"--resume and --env {CHECKPOINT_DIR} both choose the checkpoint folder")
    if cluster.shared == "none":
        raise ConfigError(
            f"--resume needs /shared, and cluster {cluster.name} has none: "
            "a job's checkpoints went with its nodes",
            "Add a shared file system under [shared] in batchgang.toml.",
        )
    try:
        job = find_job(aws, cluster, wanted)
    except JobNotFoundError as error:
        advice = f"{error.advice} If Batch has forgotten it, {_BY_FOLDER}".strip()
        raise JobNotFoundError(str(error), advice) from None
    if not job.has_ended:
        raise ConfigError(
            f"job {job.short_id} is {job.status}, and two jobs must not share a checkpoint folder",
            f"Wait for it to end, or run `batchgang cancel {job.short_id}`.",
        )
    old = _job_file(aws, job)
    if folder := old.env.get(CHECKPOINT_DIR):
        spec = replace(spec, env={**spec.env, CHECKPOINT_DIR: folder})
    return replace(spec, checkpoint_id=old.checkpoint_id or job.id)


def _job_file(aws: Aws, job: Job) -> JobFile:
    """It says whether that job had itself resumed another."""
    if job.place is None:
        return JobFile([])
    try:
        stored = aws.s3.get_object(Bucket=job.place.bucket, Key=job.place.job_file_key)
        return JobFile.from_json(stored["Body"].read())
    except ClientError as error:
        if error_code(error) != "NoSuchKey":
            raise
        why = "it is gone"
    except ValueError as error:
        why = str(error)
    raise ConfigError(
        f"cannot read {job.place.url}job.json: {why}", f"Its log shows it, so {_BY_FOLDER}"
    )
