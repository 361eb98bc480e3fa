"""Why a command ended, going by its probes, which know more exactly than its output does."""

import math
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis.exits.evidence import (
    RECENT_S,
    SUDDEN_DEATHS,
    Evidence,
    examine,
    is_a_wrappers,
    is_echo,
)
from batchgang_runtime.diagnosis.exits.tracebacks import Tail, error_line
from batchgang_runtime.protocol.control import Worker
from batchgang_runtime.protocol.probe import CAPTURED

# How torchrun, and so accelerate, tells of each worker that did not exit 0.
_WORKER_CODE = re.compile(r"exitcode\s*: (-?\d+)\)? (?:local_rank: \d+ )?\(pid: (\d+)\)")
_LAUNCHERS_EXIT_S = 60.0  # torchrun gives the other workers 30 s


@dataclass(frozen=True)
class ProcessEnd:
    """How and when one Python process under the command ended."""

    pid: int
    rank: int
    traceback: str  # of its uncaught exception
    ended_at: float  # when it raised, began to shut down or vanished
    gone_at: float
    shut_down: bool  # as opposed to vanishing

    @property
    def echoes(self) -> bool:
        return is_echo(self.traceback.splitlines())


@dataclass(frozen=True)
class ExitCause:
    """What the agent reports of an exit. `worker` and `left_first` are as in `Exited`."""

    evidence: Evidence
    worker: Worker | None = None
    left_first: int | None = None


def of_a_rank(printed: Evidence, rank: ProcessEnd | None, now: float, asked_at: float) -> ExitCause:
    """A wrapper may have gone on long after its script, and what we stopped is not to blame."""
    if rank and rank.traceback and rank.ended_at <= asked_at and now - rank.gone_at <= RECENT_S:
        return ExitCause(raised(printed, rank, now))
    return ExitCause(printed)


def of_a_launcher(
    printed: Evidence,
    workers: Sequence[ProcessEnd],
    lines: Sequence[str],
    now: float,
    asked_at: float,
) -> ExitCause:
    """A launcher stops the other workers when one fails, so the first to end is the cause."""
    codes = {int(pid): int(code) for code, pid in _WORKER_CODE.findall("\n".join(lines))}
    recent = (each for each in workers if now - each.gone_at <= _LAUNCHERS_EXIT_S)
    ended = sorted((each for each in recent if each.ended_at < asked_at), key=lambda e: e.ended_at)
    # With no codes to go by, the sign of a worker's failure is that the others were killed.
    may_be_clean = codes or asked_at < math.inf or all(each.shut_down for each in ended)
    echoes = [each for each in ended if each.echoes]
    first_echo_at = min((each.ended_at for each in echoes), default=math.inf)
    left_first = None
    for each in ended:
        code = codes.get(each.pid)
        if each.echoes:
            continue
        if each.traceback:
            return ExitCause(raised(printed, each, now), Worker(each.rank, code))
        if each.shut_down and code is None and (may_be_clean or echoes):
            if left_first is None and each.ended_at < first_echo_at:
                left_first = each.rank
        elif code in SUDDEN_DEATHS or (each.ended_at < first_echo_at and code != -signal.SIGTERM):
            # Its peers' errors are in the same stream, and are no part of its own story.
            own = code in SUDDEN_DEATHS or bool(echoes) or not printed.echo
            error = "" if code is not None or own else printed.error
            if not echoes and code not in SUDDEN_DEATHS and _is_a_complaint(printed):
                error = printed.error
            text = "" if echoes else printed.text
            evidence = Evidence(error, text, not own, now - each.ended_at, uncaught=own)
            return ExitCause(evidence, Worker(each.rank, code))
    if echoes:
        return ExitCause(raised(printed, echoes[0], now), Worker(echoes[0].rank), left_first)
    return ExitCause(printed, left_first=left_first)


def raised(printed: Evidence, process: ProcessEnd, now: float) -> Evidence:
    error, age_s = error_line(process.traceback), now - process.ended_at
    found = Evidence(error, process.traceback.rstrip(), process.echoes, age_s, not process.echoes)
    if is_a_wrappers(process.traceback):
        inner = _behind_wrapper(printed, process.traceback)
        age_s = max(age_s, inner.traceback_age_s or 0.0)
        return replace(inner, traceback_age_s=age_s, uncaught=not inner.echo)
    if printed.error == error and printed.traceback_age_s:  # printing it came first
        return replace(found, traceback_age_s=max(age_s, printed.traceback_age_s))
    return found


def _behind_wrapper(printed: Evidence, traceback: str) -> Evidence:
    """If the wrapper captured its child's errors, the probe has put them in front."""
    if printed.text and not traceback.startswith(CAPTURED):
        return printed
    captured = Tail()
    captured.add(traceback.removeprefix(CAPTURED).encode(errors="replace"), 0)
    return examine(1, Tail(), captured, "", 0)


def _is_a_complaint(printed: Evidence) -> bool:
    return printed.is_last_output and not is_a_wrappers(printed.error)
