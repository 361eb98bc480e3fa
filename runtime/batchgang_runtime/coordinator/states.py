"""The coordinator's states, the moves between them, and what nodes may say in each."""

from enum import Enum

from batchgang_runtime.model.state_machine import StateMachine
from batchgang_runtime.protocol.check import CheckNews
from batchgang_runtime.protocol.control import Exited, PortClaimed, Signalled, Stopped
from batchgang_runtime.protocol.files import FilesSeen, MarkSought, Prepared, Staged, Uploaded
from batchgang_runtime.protocol.groups import GroupNews
from batchgang_runtime.protocol.hangs import StacksWanted, Views, Waiting
from batchgang_runtime.protocol.spares import Retired
from batchgang_runtime.protocol.training import TrainingNews
from batchgang_runtime.protocol.wire import Message


class State(Enum):
    JOINING = "joining"  # not every node is here yet
    PREPARING = "preparing"  # nodes fetch the job, and prove the checkpoint folder
    CHECKING = "checking"  # the check runs, or the bandwidth test
    STAGING = "staging"  # nodes get their data and run their setup
    TRAINING = "training"  # the command runs
    STOPPING = "stopping"  # nodes end the processes of the check or of the command
    UPLOADING = "uploading"  # nodes upload their outputs, and the report is saved
    HOLDING = "holding"  # the job has failed, and --hold-on-failure keeps its nodes
    FINISHED = "finished"  # nodes have been told the verdict


_MOVES: dict[State, set[State]] = {
    State.JOINING: {State.PREPARING, State.STOPPING},
    State.PREPARING: {State.CHECKING, State.STAGING, State.STOPPING},
    State.CHECKING: {State.STOPPING},
    State.STAGING: {State.CHECKING, State.TRAINING, State.STOPPING},
    State.TRAINING: {State.STOPPING},
    # The check ends with a stop, and so does each generation. Trouble in a stop brings another.
    State.STOPPING: {
        State.CHECKING,
        State.STAGING,
        State.TRAINING,
        State.STOPPING,
        State.UPLOADING,
    },
    State.UPLOADING: {State.HOLDING, State.FINISHED},
    State.HOLDING: {State.FINISHED},
    State.FINISHED: set(),
}

# These are about the node or the whole job. All others are about one start of the ranks, and mean
# nothing to the next.
OUTLIVES_A_GENERATION = (Prepared, MarkSought, Signalled, StacksWanted, Uploaded, Retired)

# In these no node waits for another, so one can leave without a stop of the rest.
FORMING = (State.JOINING, State.PREPARING, State.STAGING)
CLOSING = (State.UPLOADING, State.HOLDING, State.FINISHED)

_ENDING = {State.STOPPING, *CLOSING}  # trouble can overtake an answer
_WHILE_RANKS_LIVE = {State.TRAINING, State.STOPPING}
_EXPECTED: dict[type[Message], set[State]] = {
    Prepared: {State.JOINING, State.PREPARING, *_ENDING},
    MarkSought: {State.PREPARING, *_ENDING},
    Staged: {State.STAGING, State.STOPPING},
    CheckNews: {State.CHECKING, State.STOPPING},
    PortClaimed: _WHILE_RANKS_LIVE,
    Exited: _WHILE_RANKS_LIVE,
    GroupNews: _WHILE_RANKS_LIVE,
    TrainingNews: _WHILE_RANKS_LIVE,
    Waiting: _WHILE_RANKS_LIVE,
    Views: _WHILE_RANKS_LIVE,
    Stopped: {State.STOPPING},
    FilesSeen: {State.STOPPING},
    Uploaded: {State.UPLOADING},
    Retired: {State.UPLOADING},
    Signalled: set(State),
    StacksWanted: set(State),
}


def new_state_machine() -> StateMachine[State]:
    return StateMachine(State.JOINING, _MOVES, _EXPECTED)
