"""What a node says of its training beyond the ranks' exits: GPUs, losses and leftover processes."""

from dataclasses import dataclass

from batchgang_runtime.protocol.wire import Message


@dataclass(frozen=True)
class TrainingNews(Message):
    pass


@dataclass(frozen=True)
class Xid(TrainingNews):
    """An error that the NVIDIA driver reports by its number."""

    gpu: int
    code: int


@dataclass(frozen=True)
class GpusRead(TrainingNews):
    """What NVML says once a rank has failed, or is stopped."""

    new_faults: tuple[str, ...] = ()  # since the ranks started
    old_faults: tuple[str, ...] = ()
    error: str = ""  # why it could not tell


@dataclass(frozen=True)
class NanLoss(TrainingNews):
    rank: int
    times: int  # in a row; 0 if the loss is a number again
    line: str = ""  # the first of them


@dataclass(frozen=True)
class Leftovers(TrainingNews):
    """What still ran after every command on the node had exited 0, and was killed."""

    total: int
    commands: tuple[str, ...]  # the first few
    trainers: tuple[int, ...] = ()  # the ranks whose trainer was among them
