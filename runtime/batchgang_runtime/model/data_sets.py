"""What --data names, and where each of its objects may go."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.variables import SCRATCH_DIR
from batchgang_runtime.protocol.files import Problem, TransferError

# The working folder's path, from whoever made it as a copy of the user's for this node alone.
WORKING_COPY = "BATCHGANG_WORKING_COPY"

# After a job's folder, it stands for that job's outputs, whichever attempt and node made them.
_OUTPUTS = ":outputs/"
_LONGEST_NAME_BYTES = 255
_FAULTS_OF_THE_JOB = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


@dataclass(frozen=True)
class DataSet:
    folder: str  # relative to the working folder
    bucket: str
    path: str  # a prefix or a key, as the user wrote it

    @classmethod
    def parse(cls, option: str) -> "DataSet":
        folder, _, place = option.partition("=s3://")
        bucket, _, path = place.partition("/")
        return cls(folder, bucket, path)

    @classmethod
    def of_outputs(cls, folder: str, job: JobPlace, path: str) -> "DataSet":
        return cls(folder, job.bucket, job.prefix + _OUTPUTS + path)

    @property
    def outputs(self) -> tuple[JobPlace, str] | None:
        """The job whose outputs it names and a path in those, or None for a plain prefix."""
        prefix, mark, path = self.path.partition(f"/{_OUTPUTS}")
        return (JobPlace(self.bucket, f"{prefix}/"), path) if mark else None

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.path}"

    @property
    def prefix(self) -> str:
        """`set` means what is under `set/`, and never `set2/`."""
        return self.path if not self.path or self.path.endswith("/") else f"{self.path}/"


@dataclass(frozen=True)
class StageOrder:
    """What a node tells its S3 worker about one --data. The node holds the locks."""

    option: str
    job: str  # the same on all nodes of one attempt
    cache: str  # this set's folder in the cache
    cache_is_shared: bool  # another node or job on this host is using the set
    is_a_copy: bool  # what the folder holds is not the user's only copy, and may be replaced
    record: str  # the file that says what is ours there; empty if the folder goes with the job
    folder_is_shared: bool  # another node or job is using the folder
    timeout_s: float


def files_among(sizes: Mapping[str, int], prefix: str) -> list[str]:
    """Returns the keys that become files: all but the empty objects that stand for folders.

    Raises TransferError for a key whose part after `prefix` cannot be a path inside a folder.
    """
    folders = folders_of([key for key, size in sizes.items() if size or not key.endswith("/")])
    files = []
    for key, size in sizes.items():
        if not size and (key.endswith("/") or key in folders):
            continue
        why = "other keys need a folder of that name" if key in folders else ""
        if why := why or _why_not_a_path(key.removeprefix(prefix)):
            summary = f"the key {shorten(repr(key), 400)} cannot be a file, as {why}"
            raise TransferError(Problem(summary, "Rename or delete that object."))
        files.append(key)
    return files


def folders_of(names: list[str]) -> set[str]:
    """Every folder that these paths lie in, at any depth."""
    folders: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    return folders


def disk_problem(error: OSError) -> Problem:
    path = error.filename2 or error.filename
    summary = f"{shorten(str(path), 400)}: {error.strerror}" if path else str(error)
    advice = f"The working folder and {SCRATCH_DIR} must be writable, and have room."
    is_lasting = error.errno in (*_FAULTS_OF_THE_JOB, errno.ENAMETOOLONG)
    return Problem(summary, advice, may_pass=not is_lasting)


def _why_not_a_path(name: str) -> str:
    for part in name.split("/"):
        if not part:
            return "it has a slash too many"
        if part in (".", ".."):
            return f"it has {part!r} for a name"
        if "\0" in part:
            return "it has a null character"
        if len(part.encode()) > _LONGEST_NAME_BYTES:
            return f"it has a name of more than {_LONGEST_NAME_BYTES} bytes"
    return ""
