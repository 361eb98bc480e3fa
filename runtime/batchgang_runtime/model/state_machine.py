"""Named states, the moves between them, and the messages that fit each."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Generic, TypeVar

from batchgang_runtime.protocol.wire import Message

S = TypeVar("S", bound=Enum)


class IllegalMoveError(Exception):
    """A bug in batchgang. It ends the job, which might otherwise wait for ever."""


class StateMachine(Generic[S]):
    def __init__(
        self,
        first: S,
        moves: Mapping[S, Collection[S]],
        expected: Mapping[type[Message], Collection[S]],
    ) -> None:
        """`expected` gives the states in which each kind of message may come."""
        self.state = first
        self._moves = moves
        self._expected = expected

    def enter(self, state: S) -> None:
        if state not in self._moves[self.state]:
            raise IllegalMoveError(f"{state.name} cannot follow {self.state.name}")
        self.state = state

    def expects(self, message: Message) -> bool:
        return any(self.state in self._expected.get(kind, ()) for kind in type(message).__mro__)
