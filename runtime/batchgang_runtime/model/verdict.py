"""How a job ended, and how that is put in words."""

import signal
from dataclasses import dataclass, replace
from enum import Enum

from batchgang_runtime.model.phrases import shorten

EXIT_BAD_NODE = 75  # the one exit code that Batch is told to retry
EXIT_MISCONFIGURED = 78
EXIT_HUNG = 124

ALSO = "Also, "  # begins the line of advice that says what could not be saved
_SHOWN_EVIDENCE_LINES = 12
_SHOWN_LINE_CHARACTERS = 400


class Outcome(str, Enum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    BAD_NODE = "bad_node"
    MISCONFIGURED = "misconfigured"
    HUNG = "hung"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Culprit:
    node: int  # Batch's index
    rank: int | None = None  # None where the whole node is meant


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    exit_code: int
    summary: str
    culprits: tuple[Culprit, ...] = ()
    evidence: str = ""
    advice: str = ""


def bad_node(summary: str, nodes: list[int], advice: str, evidence: str = "") -> Verdict:
    culprits = tuple(map(Culprit, sorted(nodes)))
    return Verdict(Outcome.BAD_NODE, EXIT_BAD_NODE, summary, culprits, evidence, advice)


def misconfigured(summary: str, nodes: list[int], advice: str, evidence: str = "") -> Verdict:
    culprits = tuple(map(Culprit, sorted(nodes)))
    return Verdict(Outcome.MISCONFIGURED, EXIT_MISCONFIGURED, summary, culprits, evidence, advice)


def stopped(summary: str, signal_number: int) -> Verdict:
    code = 128 + (signal.SIGINT if signal_number == signal.SIGINT else signal.SIGTERM)
    return Verdict(Outcome.STOPPED, code, summary)


def with_save_failure(verdict: Verdict, flaw: str, advice: str = "") -> Verdict:
    """Something that the job made could not be saved, so it is no success."""
    if verdict.outcome is Outcome.SUCCEEDED:
        return Verdict(Outcome.FAILED, 1, f"{verdict.summary}, but {flaw}", advice=advice)
    return replace(verdict, advice=f"{verdict.advice}\n{ALSO}{flaw}".strip())


def render(verdict: Verdict) -> str:
    title = verdict.outcome.value.upper().replace("_", " ")
    lines = [f"{title}: {verdict.summary}", *render_evidence(verdict.evidence)]
    if verdict.advice:
        lines.append(verdict.advice)
    if verdict.exit_code:
        lines.append(f"The job's exit code is {verdict.exit_code}.")
    return "\n".join(lines)


def render_evidence(evidence: str) -> list[str]:
    lines = [line for line in evidence.splitlines() if line.strip(" ^~")]
    if len(lines) > _SHOWN_EVIDENCE_LINES:
        lines = [lines[0], "  ...", *lines[2 - _SHOWN_EVIDENCE_LINES :]]
    return [f"  {shorten(line, _SHOWN_LINE_CHARACTERS)}" for line in lines]
