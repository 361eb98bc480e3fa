"""Which of a node's files are outputs, as the agent tells the S3 worker."""

import json
from dataclasses import asdict, dataclass

from batchgang_runtime.protocol.wire import read_record

DEFAULT_LIMIT_BYTES = 256 * 2**30  # a model of 70 billion parameters is 140 GB in bf16


@dataclass(frozen=True)
class Source:
    """A file or a folder, all of which is an output."""

    path: str
    name: str  # its path among the outputs; empty for their top


@dataclass(frozen=True)
class WorkingFolder:
    """Only what the job made or changed here is an output."""

    path: str
    baseline: str  # the file that says what was there before the ranks started
    limit_bytes: int
    caches: tuple[str, ...] = ()  # the folders that the job's variables name as such


@dataclass(frozen=True)
class OutputPlan:
    sources: tuple[Source, ...] = ()  # of two files with one name, the earlier source's keeps it
    working_folder: WorkingFolder | None = None
    skipped: tuple[str, ...] = ()  # paths inside those that are none of their business
    # A source's file in that folder which has not changed since then is another node's to send.
    code_folder: str = ""
    fetched_at_s: float = 0.0

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "OutputPlan":
        return read_record(cls, json.loads(text))
