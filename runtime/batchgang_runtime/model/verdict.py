"""How a job ended, and how that is put in words."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.model.tracebacks import abridge

EXIT_BAD_NODE = 75  # the one exit code that Batch is told to retry
EXIT_MISCONFIGURED = 78
EXIT_HUNG = 124
EXIT_INTERRUPTED = 130
EXIT_STOPPED = 143

_SHOWN_EVIDENCE_LINES = 12
_SHOWN_LINE_CHARACTERS = 400


class Outcome(str, Enum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    BAD_NODE = "bad_node"
    MISCONFIGURED = "misconfigured"
    HUNG = "hung"
    STOPPED = "stopped"

    @property
    def heading(self) -> str:
        return self.value.upper().replace("_", " ")


class Cause(str, Enum):
    """The kind of ending, finer than the outcome. The codes are stable: see docs/jobs.md."""

    COMPLETED = "completed"

    RANK_FAILED = "rank_failed"
    RANK_LEFT_EARLY = "rank_left_early"
    RANK_STOPPED_ANSWERING = "rank_stopped_answering"
    PEER_LOST = "peer_lost"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    SHAPES_DIFFER = "shapes_differ"
    HANG = "hang"
    IDLE = "idle"
    STUCK_AT_EXIT = "stuck_at_exit"
    LEFT_IN_BACKGROUND = "left_in_background"
    NOT_SAVED = "not_saved"
    INTERNAL_ERROR = "internal_error"

    NODE_MISSING = "node_missing"
    NODE_LOST = "node_lost"
    NODE_SIGNALLED = "node_signalled"
    MAIN_NODE_LOST = "main_node_lost"
    GPUS_UNUSABLE = "gpus_unusable"
    GPU_FAULT = "gpu_fault"
    PROCESS_SURVIVED = "process_survived"

    NOT_PREPARED = "not_prepared"
    NOT_STAGED = "not_staged"
    CHECKPOINTS_NOT_SHARED = "checkpoints_not_shared"
    CHECK_FAILED = "check_failed"
    BAD_INPUT = "bad_input"
    NODES_DISAGREE = "nodes_disagree"
    WRONG_LAUNCH = "wrong_launch"
    SIGNAL = "signal"
    COST_CAP = "cost_cap"
    BLOCK_ENDS = "block_ends"

    # Only Batch knows of these, so only the command gives them.
    CANCELLED = "cancelled"
    TIME_LIMIT = "time_limit"
    QUEUE_BLOCKED = "queue_blocked"
    EARLIER_JOB_FAILED = "earlier_job_failed"
    IMAGE_UNUSABLE = "image_unusable"
    OUT_OF_MEMORY = "out_of_memory"

    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        return cls.UNKNOWN  # the report of a later version


# The kinds of note.
STACKS_SAVED = "stacks_saved"
EARLIER_WARNING = "earlier_warning"
UNRELATED_COPIES = "unrelated_copies"
RESTARTED = "restarted"
NOT_SAVED = "not_saved"
LEFT_BEHIND = "left_behind"
UNEVEN_FILES = "uneven_files"
CHECK_LOGS = "check_logs"
HELD_AT_EXIT = "held_at_exit"
KILLED_AT_THE_END = "killed_at_the_end"
NAN_LOSS = "nan_loss"
GPU_HEALTH = "gpu_health"
RECOVERED = "recovered"
SHRUNK = "shrunk"
LEFT_OUT = "left_out"
NO_SPARE = "no_spare"
RETIRED = "retired"


@dataclass(frozen=True)
class Note:
    """Something else that the user should know, whatever the cause was."""

    kind: str
    text: str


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
    advice: str = ""  # ends with the notes' text, for programs that know no notes
    cause: Cause = Cause.UNKNOWN
    notes: tuple[Note, ...] = ()

    @property
    def notes_on_outputs(self) -> list[Note]:
        return [each for each in self.notes if each.kind in (NOT_SAVED, LEFT_BEHIND)]

    def reworded(self, change: Callable[[str], str]) -> "Verdict":
        return replace(
            self,
            summary=change(self.summary),
            evidence=change(self.evidence),
            advice=change(self.advice),
            notes=tuple(replace(each, text=change(each.text)) for each in self.notes),
        )

    def with_notes(self, *notes: Note) -> "Verdict":
        advice = "\n".join(filter(None, [self.advice, *(each.text for each in notes)]))
        return replace(self, advice=advice, notes=(*self.notes, *notes))


def succeeded(summary: str, advice: str = "") -> Verdict:
    return Verdict(Outcome.SUCCEEDED, 0, summary, (), "", advice, Cause.COMPLETED)


def failed(cause: Cause, summary: str, advice: str, evidence: str = "", code: int = 1) -> Verdict:
    return Verdict(Outcome.FAILED, code, summary, (), evidence, advice, cause)


def bad_node(
    cause: Cause, summary: str, nodes: Iterable[int], advice: str, evidence: str = ""
) -> Verdict:
    culprits = tuple(map(Culprit, sorted(nodes)))
    return Verdict(Outcome.BAD_NODE, EXIT_BAD_NODE, summary, culprits, evidence, advice, cause)


def misconfigured(
    cause: Cause, summary: str, nodes: Iterable[int], advice: str, evidence: str = ""
) -> Verdict:
    verdict = bad_node(cause, summary, nodes, advice, evidence)
    return replace(verdict, outcome=Outcome.MISCONFIGURED, exit_code=EXIT_MISCONFIGURED)


def bad_input(error: ConfigError) -> Verdict:
    return misconfigured(Cause.BAD_INPUT, str(error), [], error.advice)


def stopped(cause: Cause, summary: str, advice: str = "", evidence: str = "") -> Verdict:
    return Verdict(Outcome.STOPPED, EXIT_STOPPED, summary, (), evidence, advice, cause)


def as_shell(code: int) -> int:
    """A process's exit code as a shell gives it. Python's is minus the signal that killed it."""
    return 128 - code if code < 0 else code


def render(verdict: Verdict, time_use: str = "") -> str:
    lines = [f"{verdict.outcome.heading}: {verdict.summary}", *render_evidence(verdict.evidence)]
    lines += filter(None, [verdict.advice, time_use])
    if verdict.exit_code:
        lines.append(f"The job's exit code is {verdict.exit_code}.")
    return "\n".join(lines)


def outcome_of_line(line: str) -> Outcome | None:
    """A logged verdict begins with its outcome's code. Returns None for its other lines."""
    return next((each for each in Outcome if line.startswith(f"{each.heading}: ")), None)


def render_evidence(evidence: str) -> list[str]:
    lines = [line for line in evidence.splitlines() if line.strip(" ^~")]
    shown = abridge(lines, _SHOWN_EVIDENCE_LINES)
    return [f"  {shorten(line, _SHOWN_LINE_CHARACTERS)}" for line in shown]
