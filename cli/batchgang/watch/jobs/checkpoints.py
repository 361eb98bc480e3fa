"""Which folder a job's nodes take as its checkpoint folder."""

import posixpath
from collections.abc import Mapping
from pathlib import PurePosixPath

from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import Job
from batchgang.watch.jobs.stored import stored_job_file
from batchgang_runtime.model.job_file import JobFile
from batchgang_runtime.model.options import VARIABLES
from batchgang_runtime.model.variables import CHECKPOINT_DIR, SHARED_PATH

# Names the folder of a job that does not use its own, in Batch's record of the job. That outlives
# job.json in a bucket that expires objects. Nodes do not read it.
CLAIMED_FOLDER = "BATCHGANG_CLAIMED_FOLDER"


def folder_by_id(checkpoint_id: str) -> str:
    return f"{SHARED_PATH}/checkpoints/{checkpoint_id}"


def is_on_shared(folder: str) -> bool:
    return PurePosixPath(folder).is_relative_to(SHARED_PATH)


def chosen_folder(file: JobFile, own: str | None) -> str | None:
    """None if the job gets a new folder. `own` is its --checkpoints."""
    if folder := file.env.get(CHECKPOINT_DIR):
        return through_links(folder, file.links)
    if own and is_on_shared(parent := through_links(posixpath.dirname(own), file.links)):
        return f"{parent}/{posixpath.basename(own)}"  # a node replaces nothing on /shared
    return folder_by_id(file.checkpoint_id) if file.checkpoint_id else None


def own_folder(job: Job) -> str | None:
    """The job's --checkpoints."""
    return job.variables.get(VARIABLES["checkpoints"]) or None


def checkpoint_folder(aws: Aws, job: Job) -> str | None:
    """On a cluster with /shared. None if the job's file no longer tells."""
    if folder := job.variables.get(CLAIMED_FOLDER):
        return folder
    try:
        file = stored_job_file(aws, job)
    except ValueError:
        return None
    return chosen_folder(file, own_folder(job)) or folder_by_id(job.id)


def through_links(folder: str, links: Mapping[str, str]) -> str:
    path = PurePosixPath(posixpath.normpath(folder).replace("//", "/"))
    for name, target in links.items():
        if path.is_relative_to(name):
            return str(target / path.relative_to(name))
    return str(path)
