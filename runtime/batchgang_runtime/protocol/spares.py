"""What nodes say in a job that can outlive one of them, and when a bad host leaves the fleet."""

from dataclasses import dataclass

from batchgang_runtime.protocol.wire import Message

RETIRE_S = 45.0  # for a host to answer its node
KILL_MARGIN_S = 0.5  # from the end of a node's lease until its ranks are dead


def renewal_interval_s(node_timeout_s: float) -> float:
    return min(node_timeout_s / 10, 2.0)


def lease_s(node_timeout_s: float) -> float:
    """A node whose lease was last renewed a moment ago still outlasts a whole timeout."""
    return node_timeout_s + renewal_interval_s(node_timeout_s)


@dataclass(frozen=True)
class Renewal(Message):
    """A node's ranks may run until a lease after `asked_at`, once the main node sends this back.

    The time is on the node's clock, so a delay on the way can only shorten the lease.
    """

    asked_at: float


@dataclass(frozen=True)
class Dismiss(Message):
    """The job goes on without this node, which has uploaded what it had."""

    summary: str
    cause: str


@dataclass(frozen=True)
class Retire(Message):
    """Ask your host to leave the fleet."""

    after_exit: bool = False  # Batch must hear this node's exit code first


@dataclass(frozen=True)
class Retired(Message):
    problem: str = ""
