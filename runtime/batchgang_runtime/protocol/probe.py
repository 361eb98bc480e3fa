"""What a probe and its node's agent say to each other, one message a line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from batchgang_runtime.protocol.wire import Message

# How far a process has come. Of several that claim one rank, the furthest is the rank.
STARTED, HAS_TORCH, JOINING, JOINED = range(4)

# How far a look goes. The recorder's entries cost milliseconds, and NCCL's make calls to CUDA.
GLANCE, IF_UNFINISHED, DEEP = range(3)

# What keeps a process from exiting, where the script can mend that. Anything else has no code.
THREAD, EXIT_HANDLER = "thread", "exit_handler"

INIT = "init_process_group"
BACKWARD = "_engine_run_backward"  # the innermost Python frame of a backward pass
WORLD = "0"  # torch's name for the default group
WORK_WAIT = "Work.wait"  # for an operation that no recorder shows, such as gloo's irecv
CAPTURED = "What its subprocess had said:"  # begins an error whose child's output was captured
DESTROY = "destroy_process_group"
_PAIRWISE = ("send", "recv", "batch_isend_irecv", "coalesced", WORK_WAIT)


@dataclass(frozen=True)
class Wait:
    """A rank's first unfinished operation in one process group."""

    op: str
    group: str
    members: tuple[int, ...]  # as `pack` leaves them
    number: int | None = None  # among the group's collectives, where torch records that
    shape: str = ""
    size: int = 0  # in bytes, roughly: it only orders the shapes
    certain: bool = True  # if not, the rank may be at useful work meanwhile
    peer: int | None = None  # the other end of a send or recv, where that is known
    timeout_s: float = 0.0  # torch's own, where it records that

    @property
    def is_pairwise(self) -> bool:
        return self.op.startswith(_PAIRWISE)

    @property
    def direction(self) -> str:
        """`send` or `recv`, also for their forms that take objects."""
        return self.op.partition("_")[0]

    @property
    def may_spin(self) -> bool:
        """Under NCCL such a wait uses the CPU, so that is no sign of work."""
        return self.is_pairwise or self.op == DESTROY


@dataclass(frozen=True)
class Attached(Message):
    pid: int
    thread: int
    rank: int
    world_size: int
    stack_signal: int  # makes it write its stacks without the GIL; 0 if there is none
    parent: int = 0


@dataclass(frozen=True)
class Look(Message):
    """Asks for a RankSample. A glance costs well under a millisecond."""

    depth: int = GLANCE
    dump_to: str = ""  # a file for the flight recorder


@dataclass(frozen=True)
class RankSample(Message):
    rank: int
    world_size: int
    standing: int
    deep: bool = False
    issued: int = 0  # operations, in all groups
    mark: str = ""  # changes when an operation ends; empty while new ones keep coming
    waits: tuple[Wait, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)  # each group's last collective
    call: str = ""  # the function of torch.distributed that the main thread is in
    place: str = ""  # its innermost line of the user's code
    stack: str = ""
    other_threads: str = ""
    error: str = ""  # the traceback of the exception that is ending it
    leaving: bool = False
    blind: bool = False  # NCCL is at work, and no flight recorder shows it
    polls: bool = False  # its stack may move while it only waits
    connections: int = 0  # that it has finished with
    left_group: bool = False  # it has destroyed its process group
    held_by: str = ""  # what keeps it from exiting, once it is leaving
    holder: str = ""  # and its code
    handling: str = ""  # the exception that it is cleaning up after, with its place
    unwinding: bool = False  # and that clean-up will pass it on
    threads_may_work: bool = False  # it has threads that are no daemons, and nothing else spins
    in_the_jobs_group: bool = False  # as opposed to one with a store of its own


@dataclass(frozen=True)
class Finalizing(Message):
    """The probe's last word: the exit handlers are done, and only destructors are left."""


def pack(ranks: Sequence[int]) -> tuple[int, ...]:
    """Runs of (start, stop, step), one after another: a group of 8,000 is three numbers."""
    packed: list[int] = []
    for rank in sorted(ranks):
        if packed and packed[-2] - packed[-3] == 1:
            packed[-2:] = rank + 1, rank - packed[-3]
        elif packed and packed[-2] - 1 + packed[-1] == rank:
            packed[-2] = rank + 1
        else:
            packed += rank, rank + 1, 1
    return tuple(packed)


def unpack(packed: Sequence[int]) -> Iterator[int]:
    for start, stop, step in zip(packed[::3], packed[1::3], packed[2::3], strict=False):
        yield from range(start, stop, step or 1)
