"""The signals that a supervising process answers: those that stop it, and those for stacks."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
STACK_SIGNALS = (signal.SIGUSR1, signal.SIGQUIT)
_ALL = (*_STOP_SIGNALS, *STACK_SIGNALS)  # main.py holds the same ones

T = TypeVar("T")


class StoppedEarlyError(Exception):
    """A stop signal came before there was anything to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []  # the stop signals so far
        self.on_stacks_wanted: Callable[[], None] = lambda: None
        self._listeners: list[Callable[[int], None]] = []
        self._loop = asyncio.get_running_loop()
        self._first: asyncio.Future[int] = self._loop.create_future()

    def install(self) -> None:
        for number in _ALL:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._loop.add_signal_handler(number, self.receive, number)
        # Children inherit the mask, and we depend on SIGCHLD.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def receive(self, number: int) -> None:
        if number in STACK_SIGNALS:
            self.on_stacks_wanted()
            return
        self.received.append(number)
        if not self._first.done():
            self._first.set_result(number)
        for listener in self._listeners:
            listener(number)

    def listen(self, listener: Callable[[int], None]) -> None:
        """The listener hears of every stop signal, also of those that came before."""
        self._listeners.append(listener)
        for number in self.received:
            listener(number)

    async def unless_stopped(self, work: Awaitable[T]) -> T:
        """Raises StoppedEarlyError if a stop signal comes first."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._first]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        task.cancel()
        await asyncio.wait([task])
        raise StoppedEarlyError(self._first.result())

    def close(self) -> None:
        """The exit code is settled: a late signal must not replace it."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)
        for number in _ALL:
            self._loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process started inside begins with them blocked, until it has handlers of its own."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
