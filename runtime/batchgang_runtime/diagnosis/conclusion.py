"""The one place where what was recorded becomes the job's verdict.

`judge_generation` gives the verdict on one start of the ranks. `judge_job` turns the last of those
into the job's. Trouble that needs no weighing, such as a missing node, comes as a `Fault` event
that holds its wording.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.diagnosis import blame, hardware, last_collectives, remarks, verdicts
from batchgang_runtime.diagnosis.events import Event, Fault
from batchgang_runtime.diagnosis.group_joins import HOW_TO_JOIN, GroupJoins
from batchgang_runtime.diagnosis.hangs import standstills
from batchgang_runtime.diagnosis.hangs.survey import Stall, SurveyResult, examine
from batchgang_runtime.diagnosis.left_behind import describe_left_behind
from batchgang_runtime.diagnosis.recovery_notes import JobHistory, with_history
from batchgang_runtime.diagnosis.restarts import can_restart, is_curable
from batchgang_runtime.diagnosis.uneven_files import uneven_files_note
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import (
    EARLIER_WARNING,
    HELD_AT_EXIT,
    LEFT_BEHIND,
    STACKS_SAVED,
    UNRELATED_COPIES,
    Cause,
    Note,
    Outcome,
    Verdict,
)
from batchgang_runtime.protocol.files import OVER_THE_LIMIT, FilesSeen, LeftBehind, Uploaded
from batchgang_runtime.protocol.hangs import folder_name
from batchgang_runtime.protocol.training import Leftovers, NanLoss


@dataclass(frozen=True)
class GenerationRecord:
    """All that the main node knows of one start of the ranks."""

    layout: Layout
    restart_count: int
    has_restarts_left: bool
    events: Sequence[Event]
    groups: GroupJoins
    stall: Stall | None  # the wait that was going on when the trouble came
    last_survey: SurveyResult  # taken just before the ranks were stopped
    survivors: Mapping[int, Sequence[int]]  # by node, the pids that SIGKILL has not ended
    files_seen: Mapping[int, FilesSeen]  # by node, once the ranks have been stopped
    bench: BenchResult | None
    gpus: hardware.GpuRecord
    losses: Mapping[int, NanLoss]  # by rank
    leftovers: Mapping[int, Leftovers]  # by node


def judge_generation(record: GenerationRecord) -> Verdict:
    if record.bench and not record.events:
        return verdicts.bench_finished(record.bench)
    verdict = _corrected_by_later_loss(_before_any_later_loss(record), record)
    verdict = remarks.with_leftovers(verdict, record.leftovers)
    verdict = remarks.with_nan_losses(_corrected_by_groups(verdict, record), record.losses)
    verdict = verdict.with_notes(*filter(None, [uneven_files_note(verdict, record.files_seen)]))
    if record.survivors and wants_restart(verdict, record):
        return verdicts.survived(record.survivors, after=verdict)
    return verdict


def wants_restart(verdict: Verdict, record: GenerationRecord) -> bool:
    return record.has_restarts_left and can_restart(verdict, record.events)


def uses_a_restart(record: GenerationRecord) -> bool:
    """Whether the script failed by itself, whatever befell other nodes afterwards."""
    verdict = _before_any_later_loss(record)
    return is_curable(verdict) and not hardware.has_lost_its_node(verdict, record.events)


def stacks_for_report(verdict: Verdict, record: GenerationRecord) -> str:
    if verdict.cause in standstills.CAUSES and record.stall:
        return record.stall.stacks
    return record.last_survey.stacks() if last_collectives.timed_out(record.events) else ""


def judge_job(last: Verdict, history: JobHistory, uploads: Mapping[int, Uploaded]) -> Verdict:
    verdict = with_history(last, history)
    if problems := {node: each.problem for node, each in uploads.items() if each.problem}:
        nodes, first = numbered("node", problems), problems[min(problems)]
        what = f"the outputs of {nodes} were not all uploaded: {first.summary}"
        verdict = verdicts.with_save_failure(verdict, what, first.advice)
    return _with_files_left_behind(verdict, uploads)


def _corrected_by_last_collectives(verdict: Verdict, record: GenerationRecord) -> Verdict:
    """The rank that crashed or timed out may only be the victim of another's collective."""
    events, survey, layout = record.events, record.last_survey, record.layout
    is_of_waiting = verdict.cause in standstills.CAUSES
    if last_collectives.shapes_differed(events) and (crash := blame.culprits_exit(verdict, events)):
        return last_collectives.after_odd_shapes(verdict, crash, survey, layout)
    if last_collectives.timed_out(events):
        earlier = (
            record.stall if record.stall and record.stall.verdict.cause is Cause.HANG else None
        )
        verdict = last_collectives.after_timeout(verdict, [examine(survey, layout), earlier])
        is_of_waiting = True
    if not is_of_waiting or not any(each.stack for each in survey.views):
        return verdict
    folder = folder_name(record.restart_count)
    text = f"Stacks and flight recorders are in {folder}/ of each node's output folder."
    return verdict.with_notes(Note(STACKS_SAVED, text))


def _with_what_held_it(verdict: Verdict, stall: Stall | None) -> Verdict:
    """The rank's exit brings its traceback, and only the stall knows why that did not come."""
    is_of_an_error = stall and stall.verdict.cause is verdict.cause is Cause.RANK_FAILED
    if stall and is_of_an_error and stall.verdict.advice != verdict.advice:
        return verdict.with_notes(Note(HELD_AT_EXIT, stall.verdict.advice))
    return verdict


def _before_any_later_loss(record: GenerationRecord) -> Verdict:
    verdict = _corrected_by_last_collectives(blame.decide(record.events, record.layout), record)
    verdict = _with_what_held_it(verdict, record.stall)
    return hardware.with_gpu_faults(verdict, record.events, record.last_survey, record.gpus)


def _corrected_by_later_loss(verdict: Verdict, record: GenerationRecord) -> Verdict:
    events = record.events
    if blame.was_stopped(events, record.layout):
        return verdict  # nodes go because the job is being stopped, which needs no retry
    could_restart = record.has_restarts_left and is_curable(verdict)
    return hardware.with_later_loss(verdict, events, record.layout, could_restart)


def _corrected_by_groups(verdict: Verdict, record: GenerationRecord) -> Verdict:
    groups = record.groups
    if verdict.outcome in (Outcome.STOPPED, Outcome.BAD_NODE):
        return verdict
    # A refused launch outranks the failures that it explains, which can come a moment sooner.
    faults = (each for each in record.events if isinstance(each, Fault))
    if refusals := [each for each in faults if each.verdict.cause is Cause.WRONG_LAUNCH]:
        return min(refusals, key=lambda each: each.may_be_a_symptom).verdict
    if verdict.outcome is Outcome.SUCCEEDED:
        doubts = (Note(EARLIER_WARNING, f"WARNING: {text}.") for text in groups.doubts)
        verdict = verdict.with_notes(*doubts)
    if (groups.is_whole and not groups.is_unused) or verdict.cause is Cause.LEFT_IN_BACKGROUND:
        return verdict
    if verdict.outcome is not Outcome.SUCCEEDED:
        earlier = (f"Earlier: {text}" for text in groups.warnings.values())
        return verdict.with_notes(*(Note(EARLIER_WARNING, text) for text in earlier))
    if not groups.is_expected:
        return verdict
    flaw = "trained without using their" if groups.is_whole else "never joined one"
    verdict = replace(verdict, summary=f"{verdict.summary}, but they {flaw} process group")
    text = "WARNING: as far as torch knows they were UNRELATED COPIES, which shared no gradients."
    return verdict.with_notes(Note(UNRELATED_COPIES, f"{text}\n{HOW_TO_JOIN}"))


def _with_files_left_behind(verdict: Verdict, uploads: Mapping[int, Uploaded]) -> Verdict:
    by_reason: dict[str, dict[int, LeftBehind]] = defaultdict(dict)
    for node in sorted(uploads):
        for each in uploads[node].left_behind:
            by_reason[each.reason][node] = each
    texts = [
        f"On {numbered('node', by_node)}, {describe_left_behind(list(by_node.values()))}"
        for by_node in by_reason.values()
    ]
    if verdict.outcome is Outcome.SUCCEEDED:
        if OVER_THE_LIMIT in by_reason:
            verdict = replace(verdict, summary=f"{verdict.summary}, but files were LEFT BEHIND")
        absent = [set(each.absent) for each in uploads.values()]
        nowhere = sorted(set.intersection(*absent)) if absent else []
        texts += [f"No node has {path}, which --output names." for path in nowhere]
    return verdict.with_notes(*(Note(LEFT_BEHIND, text) for text in texts))
