"""What a rank's own process knows of its exceptions, and of what keeps it from exiting."""

import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from types import FrameType

from batchgang_runtime.in_rank.bytecode import will_raise_again
from batchgang_runtime.model import stacks
from batchgang_runtime.model.tracebacks import abridge_text
from batchgang_runtime.protocol.probe import CAPTURED, EXIT_HANDLER, THREAD

TEXT_CHARACTERS = 8000
_CAPTURED_CHARACTERS, _MOST_READ = 4000, 100_000
_NO_TROUBLE = (StopIteration, StopAsyncIteration, ImportError)
_CLEAN_UP_OPERATIONS = 4
_LONGEST_RETRY_PAUSE_S = 120.0


def uncaught_exception() -> BaseException | None:
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or not error.__traceback__:
        return None
    # pytest and IPython set `last_value` too, for exceptions that they caught.
    outermost = error.__traceback__.tb_frame
    is_top = outermost.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if is_top and outermost.f_back is None else None


def format_error(error: BaseException) -> str:
    """With the end of what a failed subprocess said, if the script captured that."""
    while type(error).__name__.endswith("ExceptionGroup") and hasattr(error, "exceptions"):
        error = error.exceptions[0]  # the first task to fail, after which the rest were cancelled
    said = None
    if type(error).__module__ == "subprocess":
        said = getattr(error, "stderr", None) or getattr(error, "output", None)
    if isinstance(said, bytes):
        said = said.decode(errors="replace")
    text = abridge_text("".join(traceback.format_exception(error)), TEXT_CHARACTERS)
    if not said or not isinstance(said, str):
        return text
    return f"{CAPTURED}\n{abridge_text(said[-_MOST_READ:], _CAPTURED_CHARACTERS)}\n{text}"


def raised_at(error: BaseException) -> str:
    steps = traceback.walk_tb(error.__traceback__)
    return stacks.place_of([stacks.as_frame(*step) for step in steps])


def is_on_its_way_up(error: BaseException) -> bool:
    """Whether the handler that is running will pass it on."""
    handler = error.__traceback__.tb_frame if error.__traceback__ else None
    return handler is not None and will_raise_again(handler.f_code, handler.f_lasti)


def handled_in(thread: int) -> BaseException | None:
    """The exception whose `finally`, `except` or `__exit__` that thread is running."""
    handled: object = sys._current_exceptions().get(thread)  # type: ignore[attr-defined,unused-ignore]
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


class CleanUps:
    """Tells a clean-up from a loop that retries, and from a script that trains on in a handler."""

    def __init__(self) -> None:
        # Keeping the exception itself would keep its frames' tensors, and its id may be reused.
        self._arguments: object = None
        self._issued_by_then = 0
        self._caught: object = None
        self._may_retry_until = 0.0

    def is_for(self, error: BaseException, issued: int) -> bool:
        """True from the second look at the same exception on.

        Two looks can fall into one pause of a retry, so one that comes again must outlast that.
        """
        if not isinstance(error, Exception) or isinstance(error, _NO_TROUBLE):
            return False
        if error.args is not self._arguments:
            self._arguments, self._issued_by_then = error.args, issued
            earlier, self._caught = self._caught, _how_caught(error)
            comes_again = earlier is not None and earlier == self._caught
            self._may_retry_until = time.monotonic() + _LONGEST_RETRY_PAUSE_S if comes_again else 0
            return False
        if time.monotonic() < self._may_retry_until and not is_on_its_way_up(error):
            return False
        return issued - self._issued_by_then <= _CLEAN_UP_OPERATIONS


def _how_caught(error: BaseException) -> object:
    """Equal for exceptions of one type that one line of a `try` has passed to its handler."""
    step = error.__traceback__
    return (type(error), step.tb_frame.f_code, step.tb_lineno) if step else None


def is_joining_threads(stack: Sequence[FrameType]) -> bool:
    """Python's shutdown begins with this, and a stuck thread pool keeps it from going further."""
    codes = (each.f_code for each in stack)
    return any(c.co_name == "_shutdown" and c.co_filename.endswith("threading.py") for c in codes)


def has_lasting_threads() -> bool:
    """Whether the script has a thread that Python would wait for."""
    return any(
        not each.daemon and each is not threading.main_thread() for each in threading.enumerate()
    )


def what_holds(stack: Sequence[FrameType], others: Mapping[int, FrameType]) -> tuple[str, str]:
    """Returns a code, and words such as `thread prefetch at train.py:9`, after a script's end."""
    if not is_joining_threads(stack):
        return (EXIT_HANDLER, f"an exit handler at {_place(stack)}") if stack else ("", "")
    lasting = {
        each.name: stacks.walk(others[each.ident or 0])
        for each in threading.enumerate()
        if each.ident in others and not each.daemon
    }
    if not lasting:
        return THREAD, "a thread"
    name = max(lasting, key=lambda it: stacks.has_own_code(map(stacks.as_frame, lasting[it])))
    return THREAD, f"thread {name[:60]} at {_place(lasting[name])}"


def _place(stack: Sequence[FrameType]) -> str:
    return stacks.place_of(list(map(stacks.as_frame, stack)))
