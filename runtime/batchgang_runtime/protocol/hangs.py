"""What nodes say about ranks that wait. While all is well they say nothing."""

from dataclasses import dataclass, field

from batchgang_runtime.protocol.probe import Wait
from batchgang_runtime.protocol.wire import Message

RUNNING = "running"
SUSPENDED = "suspended"  # by a signal or a debugger
HOLDS_GIL = "holds the GIL"
LEAVING = "leaving"  # its Python is shutting down
UNPROBED = "unprobed"
EXITED = "exited"
FAILED = "failed"

REQUEST_KEY, ANSWER_KEY = "stacks/request", "stacks/answer.json"  # in a submitted job's folder
SAME_STACK = "="  # as the view before it in the message


def notice_after_s(hang_timeout_s: float, idle_timeout_s: float = 0.0) -> float:
    return min(60.0, hang_timeout_s / 2 or 60.0, idle_timeout_s / 2 or 60.0)


def look_interval_s(notice_s: float) -> float:
    return min(max(notice_s / 10, 0.1), 2.0)


def folder_name(restart_count: int) -> str:
    """The folder, inside the output folder, that gets a hang's stacks and flight recorders."""
    return f"hang-after-restart-{restart_count}" if restart_count else "hang"


@dataclass(frozen=True)
class RankView:
    rank: int
    world_size: int  # 0 for a launcher and whatever else of a node is not a known worker
    state: str
    waits: tuple[Wait, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    issued: int = 0
    unchanged_s: float = 0.0  # since an operation of its own began or ended
    idle_s: float = 0.0  # since it computed, read, wrote or printed
    dry_s: float = 0.0  # since data moved in bulk, as in a collective that is only slow
    busy: bool | None = None  # of late; None if it is too soon to tell
    call: str = ""
    place: str = ""
    stack: str = ""
    error: str = ""  # one line
    echo: bool = False  # that error is what losing a peer looks like
    handling: str = ""  # the exception that it is cleaning up after, with its place
    unwinding: bool = False  # and that clean-up will pass it on
    printed_error: str = ""  # just before it began to leave, as ahead of sys.exit(1)
    last_line: str = ""  # of its standard error, if it came just before then
    still_s: float | None = None  # since its main thread moved, read or wrote
    raised_s: float = 0.0  # since `error`, if it is sure to end the rank
    held_by: str = ""  # what keeps it from exiting
    holder: str = ""  # and its code
    left_group: bool = False


@dataclass(frozen=True)
class Waiting(Message):
    """Sent when it changes. Each must have lasted long enough for a notice."""

    waiting: bool  # a rank of this node waits for peers, or to exit
    idle: bool = False  # none of its ranks does anything


@dataclass(frozen=True)
class StacksWanted(Message):
    """This node got SIGUSR1 or SIGQUIT, which ask the main node to print every rank's stack."""


@dataclass(frozen=True)
class Survey(Message):
    number: int
    save: bool = False  # also write stacks and flight recorders to the output folder


@dataclass(frozen=True)
class Views(Message):
    """Answers a Survey, in as many parts as it takes."""

    survey: int
    ranks: tuple[RankView, ...]
    last: bool
