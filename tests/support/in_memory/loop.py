"""An event loop with a fake clock, on which each node's code can be paused like a process."""

import asyncio
import contextvars
import selectors
from functools import partial

_TICK_S = 1e-6
_PROCESS = contextvars.ContextVar("process", default=None)


class StuckError(BaseException):
    """Raised by a stand-in for a call that never returns. On the loop itself, it fails the test."""


class Process:
    """Whatever is scheduled from inside `run` belongs to it, and so on from there."""

    def __init__(self, loop):
        self._loop = loop
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)
        self.paused = False
        self.held = []

    def run(self, callback, *arguments, after_s=0.0):
        return self._loop.call_later(after_s, callback, *arguments, context=self._context.copy())

    def resume(self):
        held, self.held, self.paused = self.held, [], False
        for schedule_again in held:
            schedule_again()


class _JumpingSelector(selectors.SelectSelector):
    time = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every node waits, and none has a deadline"
        self.time += timeout + _TICK_S
        return []


class FakeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.time

    def call_soon(self, callback, *arguments, context=None):
        return self._pausable(super().call_soon, callback, arguments, context)

    def call_at(self, when, callback, *arguments, context=None):
        return self._pausable(partial(super().call_at, when), callback, arguments, context)

    def run_in_executor(self, executor, call, *arguments):
        """At once, as the clock would not wait for a thread."""
        future = self.create_future()
        try:
            future.set_result(call(*arguments))
        except StuckError:
            pass
        except Exception as error:
            future.set_exception(error)
        return future

    def _pausable(self, schedule, callback, arguments, context):
        context = contextvars.copy_context() if context is None else context
        call_soon = super().call_soon

        def unless_paused():
            process = _PROCESS.get()
            if process and process.paused:
                process.held.append(lambda: call_soon(unless_paused, context=context))
            elif not handle.cancelled():
                callback(*arguments)

        handle = schedule(unless_paused, context=context)
        return handle
