"""An agent's states, the moves between them, and the orders that fit each."""

from enum import Enum

from batchgang_runtime.model.state_machine import StateMachine
from batchgang_runtime.protocol.check import CheckOrder, OpenCheck
from batchgang_runtime.protocol.control import ClaimPort, Finish, Hurry, Kill, Start, Stop
from batchgang_runtime.protocol.files import CompareFiles, FindMark, Stage, Upload
from batchgang_runtime.protocol.hangs import Survey
from batchgang_runtime.protocol.spares import Dismiss, Retire
from batchgang_runtime.protocol.wire import Message


class State(Enum):
    PREPARING = "preparing"  # it fetches the job and makes its folders
    IDLE = "idle"  # it is ready, and nothing runs
    CHECKING = "checking"  # its check process runs
    STAGING = "staging"  # it gets the data and runs the setup
    TRAINING = "training"  # its ranks were started
    STOPPING = "stopping"  # it ends any of those three
    SIGNALLED = "signalled"  # it got a stop signal: it ends what runs, and starts nothing more
    UPLOADING = "uploading"  # it sends the rest of its outputs
    FINISHED = "finished"  # it has the verdict, or has lost the main node


_MOVES: dict[State, set[State]] = {
    State.PREPARING: {State.IDLE, State.SIGNALLED, State.UPLOADING, State.FINISHED},
    State.IDLE: set(State) - {State.PREPARING, State.IDLE, State.STOPPING},
    State.CHECKING: {State.STOPPING, State.SIGNALLED, State.FINISHED},
    State.STAGING: {State.IDLE, State.STOPPING, State.SIGNALLED, State.FINISHED},
    State.TRAINING: {State.STOPPING, State.SIGNALLED, State.FINISHED},
    State.STOPPING: {State.IDLE, State.SIGNALLED, State.UPLOADING, State.FINISHED},
    State.SIGNALLED: {State.UPLOADING, State.FINISHED},
    State.UPLOADING: {State.FINISHED},
    State.FINISHED: set(),
}

# The main node may have given any order before it heard of a signal, so SIGNALLED takes them all.
_EXPECTED: dict[type[Message], set[State]] = {
    FindMark: {State.IDLE, State.SIGNALLED},
    OpenCheck: {State.IDLE, State.SIGNALLED},
    CheckOrder: {State.CHECKING, State.SIGNALLED},
    Stage: {State.IDLE, State.SIGNALLED},
    ClaimPort: {State.IDLE, State.SIGNALLED},
    Start: {State.IDLE, State.SIGNALLED},
    Survey: {State.TRAINING, State.SIGNALLED},
    Stop: set(State) - {State.UPLOADING},
    CompareFiles: {State.IDLE, State.SIGNALLED},
    Kill: set(State),
    Hurry: set(State),
    Upload: {State.PREPARING, State.IDLE, State.STOPPING, State.SIGNALLED},
    Retire: set(State),
    Dismiss: set(State),
    Finish: set(State),
}


def new_state_machine() -> StateMachine[State]:
    return StateMachine(State.PREPARING, _MOVES, _EXPECTED)
