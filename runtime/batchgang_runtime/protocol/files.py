"""What nodes say about getting ready, the checkpoint folder and uploading."""

from dataclasses import dataclass, field

from batchgang_runtime.protocol.wire import Message

ANSWER_MARK = "batchgang-answer:"  # an image's own start-up code may print beside the S3 worker

# Where the checkpoint folder is: on the shared file system, where the user put it, or on the node.
SHARED, CHOSEN, LOCAL = "shared", "chosen", "local"

COMPARE_S = 3.0  # for a node to answer CompareFiles

# Why a file is left behind.
OVER_THE_LIMIT, CREDENTIALS = "over-the-limit", "credentials"
OUTER_LINK, UNREADABLE = "outer-link", "unreadable"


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
    resumes: bool = False  # it is another job's, or a copy of that


@dataclass(frozen=True)
class Prepared(Message):
    """The node has its code, packages and folders, or `problem` says why not."""

    problem: Problem | None = None
    checkpoints: CheckpointPlace = CheckpointPlace()
    working_folder: str = ""


@dataclass(frozen=True)
class FindMark(Message):
    """The main node has left a file with this number in the checkpoint folder."""

    number: int


@dataclass(frozen=True)
class MarkSought(Message):
    problem: str  # empty if the node sees it


@dataclass(frozen=True)
class Stage(Message):
    """Get the job's data and run its setup. It comes once, between the check and the ranks."""

    node_rank: int = 0  # a spare's is beyond the gang's
    nodes: int = 1


@dataclass(frozen=True)
class Staged(Message):
    problem: Problem | None = None


@dataclass(frozen=True)
class CompareFiles(Message):
    """After a failure: say whether you have these paths, and what the job made where you are."""

    paths: tuple[str, ...]  # absolute, or relative to the node's working folder


@dataclass(frozen=True)
class FilesSeen(Message):
    found: dict[str, int] = field(default_factory=dict)  # each with its number of entries
    made: tuple[str, ...] = ()
    is_whole: bool = True  # if not, `made` is only the first part
    is_known: bool = True


@dataclass(frozen=True)
class Upload(Message):
    """From the main node, once every rank has ended."""


@dataclass(frozen=True)
class LeftBehind:
    """Files that the job made and that stay on the node, all for one reason."""

    reason: str
    files: int
    size_bytes: int
    largest: tuple[str, ...]  # the first few


@dataclass(frozen=True)
class Uploaded(Message):
    problem: Problem | None = None  # why S3 lacks some of the outputs
    left_behind: tuple[LeftBehind, ...] = ()
    absent: tuple[str, ...] = ()  # the paths of --output that this node does not have
