"""What a rank's output says about why it ended."""

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from batchgang_runtime.diagnosis.efa_errors import SILENT_PEER
from batchgang_runtime.diagnosis.exits.tracebacks import (
    MESSAGE_LINES,
    Tail,
    Traceback,
    last_traceback,
)
from batchgang_runtime.model.tracebacks import abridge_text

_EVIDENCE_CHARACTERS = 8000
_LAST_LINES = 6
RECENT_S = 10.0
SUDDEN_DEATHS = (-signal.SIGKILL, -signal.SIGSEGV)

# What gloo, NCCL and torch's store say when the trouble is at the other end. A rank's own download
# can end in much the same words, so those need a sign of who says them.
_OF_TORCH = r"(?i:gloo|nccl|pair\.cc|c10d|TCPStore|torch\.distributed|Dist\w+Error|socketProgress)"
_PEER_LEFT = (
    r"Connection closed by (remote )?peer|remote process exited|Failed to recv, got 0 bytes"
)
_ECHO = re.compile(
    "|".join(
        [
            rf"{_OF_TORCH}.{{0,200}}({_PEER_LEFT})|({_PEER_LEFT}).{{0,200}}{_OF_TORCH}",
            r"Connection closed by peer \[[\da-f.:]+\]:\d",  # gloo's way to write an address
            r"(gloo|Gloo|Read error \[|writev? \[|pair\.cc).{0,200}"
            r"(reset by peer|Broken pipe|Connection refused|Socket closed|Connect timeout)",
            r"Timed out waiting \d+ms for (recv|send) operation",
            r"Application timeout caused pair closure",
            r"connectFullMesh failed",
            r"Ranks? [\d, ]+ failed to pass monitoredBarrier",
            r"DistNetworkError: (?!The server socket)",
            r"DistStoreError: .{0,80}(timeout|Timed out|Timeout)",
            r"store->get\(.{0,200}got error",
            r"ncclRemoteError",
            r"Watchdog caught collective operation timeout",
            r"NCCL operation timed out|Aborting process on rank \d+ due to timeout",  # torch 2.15
            r"NCCL communicator was aborted",
            SILENT_PEER,
        ]
    )
)
# NCCL's monitor warns for pages once rank 0's store is gone, in ranks that are quite well.
_WARNING = re.compile(r"(\[rank\d+\]:)?\[W\d|Exception raised from ")
# What a launcher or a wrapper raises after its child has printed the real thing.
_LAUNCHER = re.compile(r"\.(ChildFailedError|SignalException|ProcessExitedException)\b")
_WRAPPER = re.compile(rf"^\S*{_LAUNCHER.pattern}|^subprocess\.CalledProcessError", re.MULTILINE)
# How a program says why it ends, if not by a traceback.
_ABORT = re.compile(r"^\s*what\(\):\s*(.+)")
_COMPLAINT = re.compile(r"^(\S+( \S+)?: )?(error|fatal|[\w.]+(Error|Exception)): ", re.IGNORECASE)
_COMPLAINT_LINES = 3
_LAST_OUTPUT, OLD_TRACEBACK = "Its last output:", "Its last traceback, "


@dataclass(frozen=True)
class Evidence:
    error: str = ""
    text: str = ""
    echo: bool = False
    traceback_age_s: float | None = None  # only of one that may be why it ended
    uncaught: bool = False  # and that one was certainly not handled
    is_last_output: bool = False  # `text` begins with its last lines, as no traceback explains it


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
        found = _behind(cause) if is_a_wrappers(cause.text) else _of(cause, recent)
        uncaught = cause.uncaught and age_s is not None and not found.echo
        text, echo = _bounded(found.text), can_be_echo and found.echo
        return replace(found, text=text, echo=echo, traceback_age_s=age_s, uncaught=uncaught)

    errors_are_current = errors and stderr.written_at >= stdout.written_at - RECENT_S
    error, last = _last_words(errors if errors_are_current else stdout.last_lines(), code)
    parts = [_LAST_OUTPUT, *last] if last else []
    if printed:
        old = _most_telling(printed) or printed[-1]
        parts += [f"{OLD_TRACEBACK}{now - old.at:.0f} s before it ended:", old.text]
        last_words += old.lines
        error = "" if error in old.lines else error
    is_its_own = can_be_echo and asked_at == math.inf
    text = _bounded("\n".join(parts))
    echo = can_be_echo and is_echo(last_words)
    return Evidence(error if is_its_own else "", text, echo, is_last_output=bool(last))


def is_a_wrappers(traceback: str) -> bool:
    """Whether it says only that a child process failed."""
    return bool(_WRAPPER.search(traceback))


def _of(cause: Traceback, recent: Sequence[Traceback]) -> Evidence:
    wrappers = [each for each in recent if is_a_wrappers(each.text) and each.at >= cause.at]
    after = [f"Then: {each.error}" for each in wrappers if not _LAUNCHER.search(each.error)]
    return Evidence(cause.headline, "\n".join([cause.text, *after[-1:]]), is_echo(cause.lines))


def _behind(wrapper: Traceback) -> Evidence:
    """The child left no traceback, so its last words are just above the wrapper's."""
    before = [line for line in wrapper.before if not _WARNING.match(line)]
    error, last = _last_words(before, -signal.SIGABRT if "SIGABRT" in wrapper.text else 1)
    if not last:
        return Evidence(wrapper.error, wrapper.text, is_echo(wrapper.lines))
    shown = []
    if not _LAUNCHER.search(wrapper.error):
        shown, error = [wrapper.text], error or f"{last[-1].strip()}; then {wrapper.error}"
    text = "\n".join([_LAST_OUTPUT, *last, *shown])
    return Evidence(
        error or wrapper.error, text, is_echo([*last, *wrapper.lines]), is_last_output=True
    )


def _last_words(lines: Sequence[str], code: int) -> tuple[str, Sequence[str]]:
    """The error that a program's last lines hold, if any, and those that are worth showing."""
    if code in (-signal.SIGABRT, 128 + signal.SIGABRT):
        for at in reversed(range(len(lines))):
            if reason := _ABORT.match(lines[at]):
                return reason[1], lines[at : at + _LAST_LINES]
    complaints = filter(_COMPLAINT.match, reversed(lines[-_COMPLAINT_LINES:]))
    return next(complaints, ""), lines[-_LAST_LINES:]


def _most_telling(tracebacks: Sequence[Traceback]) -> Traceback | None:
    own = [each for each in tracebacks if not each.at_shutdown and not is_a_wrappers(each.text)]
    innermost = [each for each in tracebacks if is_a_wrappers(each.text)][:1]
    if innermost and not _may_be_of_a_python(innermost[0]):  # then earlier ones were dealt with
        later = tracebacks[tracebacks.index(innermost[0]) :]
        own = [each for each in own if each.uncaught or each in later]
    # Under a launcher several workers share the stream, and one's cause has the others' echoes.
    fatal = [each for each in own if each.uncaught] or (own if innermost else [])
    causes = [each for each in fatal if not is_echo(each.lines)]
    return next(reversed(causes or fatal or own or innermost or tracebacks), None)


def _may_be_of_a_python(wrapper: Traceback) -> bool:
    """Whether the child that failed can have ended with a traceback, which gives status 1."""
    status = re.search(
        r"^subprocess\.CalledProcessError.* exit status (\d+)\.$", wrapper.text, re.M
    )
    if not status:
        return True
    speaker = re.match(r"([\w.-]+): ", wrapper.before[-1]) if wrapper.before else None
    return status[1] == "1" and not (speaker and speaker[1] in status[0])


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
    return abridge_text(text, _EVIDENCE_CHARACTERS)
