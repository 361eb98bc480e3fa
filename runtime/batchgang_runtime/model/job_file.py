"""What a submitted job keeps in S3, and where.

Batch limits a job's overrides to 8 KB, refuses empty arguments and rewrites `Ref::`. So the
command travels in a file, and the job gets only that file's folder, as BATCHGANG_JOB_URL.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields

JOB_URL = "BATCHGANG_JOB_URL"

# What this runtime can do that the first release could not. An older one ignores what it does not
# know, so a job lists those that it needs, and a cluster's description those that its images have.
FEATURES = (
    "output",
    "output_limit",
    "checkpoints",
    "data",
    "setup",
    "setup_timeout",
    "from",
    "links",
    "secret_key",
    "idle_timeout",
    "spares",
    "min_nodes",
    "live",
    "shell",
    "hold_on_failure",
    "starts_launcher",
    "uv",
    "max_cost",
    "job_outputs",
    "block_end",
)

# A job that needs a feature has version 2, so that the first release refuses it too.
VERSION, _VERSION_WITH_NEEDS = 1, 2


@dataclass(frozen=True)
class JobFile:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # Secrets Manager ids, by variable
    code_key: str | None = None  # of a .tar.gz in the same bucket, which becomes the working folder
    requirements: str | None = None  # a file for pip, relative to the working folder
    checkpoint_id: str | None = None  # names the checkpoint folder; by default the job's own
    copy_checkpoints: str | None = None  # a folder's id or absolute path, to start from a copy of
    links: dict[str, str] = field(default_factory=dict)  # into /shared or /scratch, by their path
    needs: list[str] = field(default_factory=list)  # of FEATURES

    def to_json(self) -> str:
        version = _VERSION_WITH_NEEDS if self.needs else VERSION
        return json.dumps({"version": version, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "JobFile":
        """Raises ValueError."""
        data = json.loads(text)
        if not isinstance(data, dict) or not isinstance(data.get("command"), list):
            raise ValueError("it names no command")
        if data.get("version") not in (VERSION, _VERSION_WITH_NEEDS):
            raise ValueError(
                f"its version is {data.get('version')}, and this image reads {_VERSION_WITH_NEEDS}"
            )
        return cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})


@dataclass(frozen=True)
class JobPlace:
    """One job's folder in the cluster's bucket."""

    bucket: str
    prefix: str  # ends with a slash

    @classmethod
    def from_url(cls, url: str) -> "JobPlace":
        """Raises ValueError with what it expected."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not url.startswith("s3://") or not bucket or not prefix.strip("/"):
            raise ValueError("like s3://bucket/folder/")
        return cls(bucket, prefix.rstrip("/") + "/")

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"

    @property
    def job_file_key(self) -> str:
        return f"{self.prefix}job.json"

    @property
    def submission_key(self) -> str:
        """How the job was asked for. Only the command reads it."""
        return f"{self.prefix}submission.json"

    @property
    def spent_prefix(self) -> str:
        """Under a cost cap, each start of the main node keeps its seconds in an object here."""
        return f"{self.prefix}spent/"

    @property
    def streams_prefix(self) -> str:
        """Each start of a node leaves an empty `node-N/STREAM` here, to name its log."""
        return f"{self.prefix}log-streams/"

    @property
    def live_key(self) -> str:
        """Of the latest attempt that has run for a few seconds."""
        return f"{self.prefix}live.json"

    def last_attempt_among(self, prefixes: Iterable[str]) -> int:
        """Returns the highest N of any `attempt-N/` folder of this job's, or 0."""
        names = (each.removeprefix(self.prefix) for each in prefixes)
        numbered = (re.fullmatch(r"attempt-(\d{1,2})/", name) for name in names)
        return max((int(each[1]) for each in numbered if each), default=0)

    def report_key(self, attempt: int) -> str:
        return f"{self.prefix}attempt-{attempt}/report.json"

    def lineup_key(self, attempt: int) -> str:
        """Only a job with spares or --min-nodes has it."""
        return f"{self.prefix}attempt-{attempt}/lineup.json"

    def outputs_prefix(self, attempt: int) -> str:
        return f"{self.prefix}attempt-{attempt}/output/"

    def node_outputs_prefix(self, attempt: int, node: int) -> str:
        """Each node has its own, as two may write a file of the same name."""
        return f"{self.outputs_prefix(attempt)}node-{node}/"
