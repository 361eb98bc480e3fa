"""The signals that ask this process to stop."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
T = TypeVar("T")


class StoppedEarlyError(Exception):
    """A stop signal came before there was anything to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopSignals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._listeners: list[Callable[[int], None]] = []
        self._loop = asyncio.get_running_loop()
        self._first: asyncio.Future[int] = self._loop.create_future()
        for number in _STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._loop.add_signal_handler(number, self._receive, number)
        # Children inherit the mask, and we depend on SIGCHLD.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def listen(self, listener: Callable[[int], None]) -> None:
        """The listener also hears of the signals that came before."""
        self._listeners.append(listener)
        for number in self.received:
            listener(number)

    async def unless_stopped(self, work: Awaitable[T]) -> T:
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
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        for number in _STOP_SIGNALS:
            self._loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)

    def _receive(self, number: int) -> None:
        self.received.append(number)
        if not self._first.done():
            self._first.set_result(number)
        for listener in self._listeners:
            listener(number)


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """A process started inside begins with them blocked, until it has handlers of its own."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


SIGNALS = (signal.SIGUSR1, signal.SIGQUIT)


def on_stack_signals(callback: Callable[[], None]) -> None:
    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, callback)
