"""What nodes say about getting ready, the checkpoint folder and uploading."""

from dataclasses import dataclass

from batchgang_runtime.protocol.wire import Message

ANSWER_MARK = "batchgang-answer:"  # an image's own start-up code may print beside the S3 worker

# Where the checkpoint folder is: on the shared file system, where the user put it, or on the node.
SHARED, CHOSEN, LOCAL = "shared", "chosen", "local"


@dataclass(frozen=True)
class Problem:
    summary: str
    advice: str = ""
    evidence: str = ""
    may_pass: bool = False  # another attempt may go better


class TransferError(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.summary)
        self.problem = problem


@dataclass(frozen=True)
class CheckpointPlace:
    folder: str = ""
    kind: str = LOCAL
    resumes: bool = False  # it is another job's


@dataclass(frozen=True)
class Prepared(Message):
    """The node has its code, packages and folders, or `problem` says why not."""

    problem: Problem | None = None
    checkpoints: CheckpointPlace = CheckpointPlace()


@dataclass(frozen=True)
class FindMark(Message):
    """The main node has left a file with this number in the checkpoint folder."""

    number: int


@dataclass(frozen=True)
class MarkSought(Message):
    problem: str  # empty if the node sees it


@dataclass(frozen=True)
class Upload(Message):
    """From the main node, once every rank has ended."""


@dataclass(frozen=True)
class Uploaded(Message):
    problem: Problem | None = None
