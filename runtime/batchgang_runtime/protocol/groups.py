"""What a node's processes tell the main node about how they train."""

from dataclasses import dataclass

from batchgang_runtime.protocol.wire import Message

AFTERWARDS = "afterwards"  # the one topic of warning that outlasts the forming of the group


@dataclass(frozen=True)
class GroupNews(Message):
    pass


@dataclass(frozen=True)
class Refusal(GroupNews):
    """Ends the job as misconfigured."""

    summary: str
    advice: str
    evidence: str = ""


@dataclass(frozen=True)
class GroupWarning(GroupNews):
    """A warning. Of those on one topic, only the first is shown."""

    topic: str
    text: str


@dataclass(frozen=True)
class Launching(GroupNews):
    """The command is starting a launcher, or a step of srun's."""

    number: int  # on its node, from 1
    what: str


@dataclass(frozen=True)
class LaunchNotice(GroupNews):
    """Shown once, however many nodes say it."""

    text: str
    is_a_warning: bool = False


@dataclass(frozen=True)
class LaunchDoubt(GroupNews):
    """A warning that is repeated in the verdict, even of a success."""

    text: str


@dataclass(frozen=True)
class Reached(Message):
    """For the agent: the script has got to one of its launchers, or to an srun."""


@dataclass(frozen=True)
class LaunchEnded(Message):
    """Of a launch or any step of srun's, for the agent."""

    what: str
    code: int
    stops_at_failure: bool = False
    is_a_launch: bool = True  # of the gang; else a helper, such as a monitor or a copy

    @property
    def ends_the_command(self) -> bool:
        """If so, the agent ends it, or else closes the connection."""
        return bool(self.code) and self.stops_at_failure


@dataclass(frozen=True)
class Present(GroupNews):
    """A Python process that should join the job's group has started."""


@dataclass(frozen=True)
class TrainsAlone(GroupNews):
    """It is taking an optimizer step, and has not made a single collective call."""

    place: str
    in_group: bool


@dataclass(frozen=True)
class Communicates(GroupNews):
    """Takes back a TrainsAlone."""


@dataclass(frozen=True)
class Joining(GroupNews):
    """It is calling init_process_group."""

    rank: int
    world_size: int
    slot: int | None  # the rank that it was started as; None if the command chose that
    place: str
    flaw: str = ""  # why this cannot be the job's group
    certain: bool = True  # a command that starts its own workers may have reasons for a flaw
    evidence: str = ""
