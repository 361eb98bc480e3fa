"""What a rank's output says about why it ended."""

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from batchgang_runtime.diagnosis.efa_errors import SILENT_PEER
from batchgang_runtime.diagnosis.exits.tracebacks import (
    MESSAGE_LINES,
    Tail,
    Traceback,
    last_traceback,
)
from batchgang_runtime.model.phrases import shorten

_EVIDENCE_CHARACTERS = 8000
_LAST_LINES = 6
RECENT_S = 10.0
SUDDEN_DEATHS = (-signal.SIGKILL, -signal.SIGSEGV)

# What gloo, NCCL and torch's store say when the trouble is at the other end. A bare "Connection
# reset by peer" is not here: a rank's own download can end that way.
_ECHO = re.compile(
    "|".join(
        [
            r"Connection closed by peer",
            r"(gloo|Gloo|Read error \[|writev? \[|pair\.cc).{0,200}"
            r"(reset by peer|Broken pipe|Connection refused|Socket closed|Connect timeout)",
            r"Timed out waiting \d+ms for (recv|send) operation",
            r"Application timeout caused pair closure",
            r"connectFullMesh failed",
            r"Ranks? [\d, ]+ failed to pass monitoredBarrier",
            r"DistNetworkError: (?!The server socket)",
            r"DistStoreError: .{0,80}(timeout|Timed out|Timeout)",
            r"Failed to recv, got 0 bytes",
            r"store->get\(.{0,200}got error",
            r"ncclRemoteError|remote process exited",
            r"Connection closed by remote peer",
            r"Watchdog caught collective operation timeout",
            r"NCCL operation timed out|Aborting process on rank \d+ due to timeout",  # torch 2.15
            r"NCCL communicator was aborted",
            SILENT_PEER,
        ]
    )
)
# NCCL's monitor warns for pages once rank 0's store is gone, in ranks that are quite well.
_WARNING = re.compile(r"(\[rank\d+\]:)?\[W\d|frame #\d|Exception raised from ")
# What a launcher raises after its workers have printed the real thing.
_LAUNCHER = re.compile(r"\.(ChildFailedError|SignalException|ProcessExitedException)\b")


@dataclass(frozen=True)
class Evidence:
    error: str = ""
    text: str = ""
    echo: bool = False
    traceback_age_s: float | None = None  # only of one that may be why it ended
    uncaught: bool = False  # and that one was certainly not handled


def examine(
    code: int, stdout: Tail, stderr: Tail, recorded: str, now: float, asked_at: float = math.inf
) -> Evidence:
    """`recorded` is the traceback from torchrun's error file; `asked_at`, when we sent SIGTERM."""
    printed = stderr.tracebacks() or stdout.tracebacks()
    if not printed and (saved := last_traceback(recorded.encode(errors="replace"), now)):
        printed = [saved]
    recent = [each for each in printed if min(now, asked_at) - each.at <= RECENT_S]
    # What a SIGTERM handler raises is our doing.
    cause = _most_telling([each for each in recent if each.at <= asked_at] or recent)

    errors = [line for line in stderr.last_lines() if not _WARNING.match(line)]
    # An abort from C++ prints its reason, then pages of context.
    last_words = errors[-MESSAGE_LINES if code == -signal.SIGABRT else -_LAST_LINES :]
    last_words += stdout.last_lines()[-2:]
    can_be_echo = code != 0 and code not in SUDDEN_DEATHS
    if cause and not _was_handled(cause, printed, last_words, code, asked_at):
        age_s = now - cause.at if cause.at <= asked_at else None
        echo = can_be_echo and is_echo(cause.lines)
        uncaught = cause.uncaught and age_s is not None and not is_echo(cause.lines)
        return Evidence(cause.error, _bounded(cause.text), echo, age_s, uncaught)

    errors_are_current = errors and stderr.written_at >= stdout.written_at - RECENT_S
    last = (errors if errors_are_current else stdout.last_lines())[-_LAST_LINES:]
    parts = ["Its last output:", *last] if last else []
    if printed:
        old = _most_telling(printed) or printed[-1]
        parts += [f"Its last traceback, {now - old.at:.0f} s before it ended:", old.text]
        last_words += old.lines
    return Evidence("", _bounded("\n".join(parts)), can_be_echo and is_echo(last_words))


def _most_telling(tracebacks: Sequence[Traceback]) -> Traceback | None:
    own = [each for each in tracebacks if not each.at_shutdown and not _LAUNCHER.search(each.error)]
    # Under a launcher several workers share the stream, and one's cause has the others' echoes.
    fatal = [each for each in own if each.uncaught]
    if any(_LAUNCHER.search(each.error) for each in tracebacks):
        fatal = fatal or own
    causes = [each for each in fatal if not is_echo(each.lines)]
    return next(reversed(causes or fatal or own or tracebacks), None)


def _was_handled(
    cause: Traceback, printed: Sequence[Traceback], last_words: list[str], code: int, asked: float
) -> bool:
    """Whether the rank went on after this traceback, and something else ended it."""
    if cause.uncaught or any(_LAUNCHER.search(each.error) for each in printed):
        return False
    if code in SUDDEN_DEATHS and asked == math.inf:
        return True
    up_to_error = cause.lines[: cause.lines.index(cause.error) + 1] if cause.error else []
    # torch's own errors have the telling words on a later line of the message.
    if is_echo(up_to_error) or "torch." in cause.error:
        return False
    return is_echo(list(takewhile(lambda line: line != cause.error, reversed(last_words))))


def is_echo(lines: Sequence[str]) -> bool:
    return any(_ECHO.search(line) for line in lines if not _WARNING.match(line))


def _bounded(text: str) -> str:
    return shorten(text, _EVIDENCE_CHARACTERS)
