"""Whether a GPU or its host, and not the script, is what ended the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from batchgang_runtime.diagnosis import blame
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled, RankExit
from batchgang_runtime.diagnosis.exits.gpu_errors import (
    HARDWARE,
    HARDWARE_FIX,
    MAY_BE_HARDWARE,
    SERIOUS_XIDS,
)
from batchgang_runtime.diagnosis.exits.known_errors import KNOWN_ERRORS, recognise
from batchgang_runtime.diagnosis.hangs.survey import SurveyResult
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.phrases import numbered, shorten
from batchgang_runtime.model.tracebacks import without_frames
from batchgang_runtime.model.verdict import GPU_HEALTH, Cause, Note, Outcome, Verdict, bad_node
from batchgang_runtime.protocol.training import GpusRead, Xid

_OF_THE_COMMAND = (Outcome.FAILED, Outcome.HUNG)
# A GPU that stops leaves its own ranks and their peers waiting alike, so these may name anyone.
_OF_WAITING = (Cause.HANG, Cause.COLLECTIVE_TIMEOUT, Cause.PEER_LOST, Cause.RANK_STOPPED_ANSWERING)
_MOST_FAULTS = 3


@dataclass
class GpuRecord:
    """What the nodes' drivers have said during one start of the ranks, by node."""

    xids: dict[int, list[Xid]] = field(default_factory=dict)  # only serious ones
    readings: dict[int, GpusRead] = field(default_factory=dict)

    def add_xid(self, node: int, xid: Xid) -> None:
        if xid.code in SERIOUS_XIDS:
            self.xids.setdefault(node, []).append(xid)

    def new_faults(self) -> dict[int, list[str]]:
        faults = {node: list(map(describe_xid, xids)) for node, xids in self.xids.items()}
        for node, reading in self.readings.items():
            faults.setdefault(node, []).extend(reading.new_faults)
        return {node: found for node, found in faults.items() if found}


def describe_xid(xid: Xid) -> str:
    return f"GPU {xid.gpu} reported Xid {xid.code}"


def with_gpu_faults(
    verdict: Verdict, events: Sequence[Event], survey: SurveyResult, gpus: GpuRecord
) -> Verdict:
    faults = gpus.new_faults()
    if verdict.outcome not in _OF_THE_COMMAND:
        return verdict.with_notes(*_other_faults(faults))
    if errors := list(_hardware_errors(events, survey)):
        if any(each.quoted_ranks for each in _exits_over_hardware(events)) and faults:
            return _blaming(faults, verdict)  # a quoted rank may be that of a subgroup
        node, said, evidence = errors[0]
        evidence = "\n".join([evidence, *(f"NVML: {each}" for each in faults.get(node, ()))])
        nodes = {node for node, *_ in errors}
        return bad_node(Cause.GPU_FAULT, said, nodes, HARDWARE_FIX, evidence.strip())
    crash = blame.culprits_exit(verdict, events)
    suspects_a_gpu = crash is not None and crash.report.known_error in MAY_BE_HARDWARE
    if not suspects_a_gpu and verdict.cause not in _OF_WAITING:
        culprits = {each.node for each in verdict.culprits}
        blamed = {node: found for node, found in faults.items() if node in culprits}
    elif crash and suspects_a_gpu and (old := gpus.readings.get(crash.node, GpusRead()).old_faults):
        blamed = {crash.node: list(old)} | faults
    else:
        blamed = faults
    if blamed:
        return _blaming(blamed, verdict)
    if crash and suspects_a_gpu and (reading := gpus.readings.get(crash.node)):
        verdict = verdict.with_notes(_clean_reading(crash.node, reading))
    return verdict.with_notes(*_other_faults(faults))


def with_proved_faults(events: Sequence[Event], survey: SurveyResult, gpus: GpuRecord) -> set[int]:
    """An error's text can be passed from rank to rank, so it is proof only if one node has it."""
    proved = {*gpus.new_faults(), *(node for node, e in gpus.readings.items() if e.old_faults)}
    printed = {node for node, *_ in _hardware_errors(events, survey)}
    is_quoted = any(each.quoted_ranks for each in _exits_over_hardware(events))
    return proved | printed if len(printed) == 1 and not is_quoted else proved


def with_later_loss(
    verdict: Verdict, events: Sequence[Event], layout: Layout, could_restart: bool
) -> Verdict:
    """A host that is dying often takes a rank first. A loss also rules out a restart here."""
    gone, was_its_node = _gone(events), has_lost_its_node(verdict, events)
    if verdict.outcome not in _OF_THE_COMMAND or not (was_its_node or (gone and could_restart)):
        return verdict
    loss = blame.decide([each for each in events if _is_of_a_host(each)], layout)
    advice = (
        "A failing host can look just like this, so the job may pass on another."
        if was_its_node
        else "The ranks could not be restarted after that, so run the job again."
    )
    summary = f"{verdict.summary}; then {loss.summary}"
    return replace(loss, summary=summary, evidence=verdict.evidence, advice=advice)


def has_lost_its_node(verdict: Verdict, events: Sequence[Event]) -> bool:
    return not _gone(events).isdisjoint(each.node for each in verdict.culprits)


def _gone(events: Sequence[Event]) -> set[int]:
    return {each.node for each in events if isinstance(each, NodeLost | NodeSignalled)}


def _is_of_a_host(event: Event) -> bool:
    if isinstance(event, Fault):
        return event.verdict.cause is Cause.MAIN_NODE_LOST
    return isinstance(event, NodeLost | NodeSignalled)


def _exits_over_hardware(events: Sequence[Event]) -> list[RankExit]:
    exits = (each for each in events if isinstance(each, RankExit))
    failures = (each for each in exits if each.failed or each.report.uncaught)
    return sorted((e for e in failures if e.report.known_error in HARDWARE), key=lambda e: e.onset)


def _hardware_errors(
    events: Sequence[Event], survey: SurveyResult
) -> Iterator[tuple[int, str, str]]:
    """Each is a node, a summary and evidence. A rank that is stuck may not have printed its own."""
    exits = _exits_over_hardware(events)
    for each in blame.without_quotes(exits):
        report = each.report
        lines = [report.error, *without_frames(report.evidence).splitlines()]
        telling = (line.strip() for line in lines if recognise(line, "") in HARDWARE)
        error = next(telling, report.error or KNOWN_ERRORS[report.known_error].cause)
        yield each.node, _failed_under(each.node, each.true_rank, error), report.evidence
    if any(each.quoted_ranks for each in exits):
        return
    for node, views in survey.by_node.items():
        for view in views:
            error = view.error or view.handling or view.printed_error
            if recognise(error, "") in HARDWARE:
                yield node, _failed_under(node, view.rank, error), view.stack


def _failed_under(node: int, rank: int, error: str) -> str:
    return f"a GPU of node {node} failed under rank {rank}: {shorten(error, 300)}"


def _blaming(faults: Mapping[int, Sequence[str]], verdict: Verdict) -> Verdict:
    node, *others = sorted(faults)
    also = f" ({numbered('node', others)} too)" if others else ""
    found = "; ".join(faults[node][:_MOST_FAULTS])
    summary = f"on node {node}, {found}{also}; {verdict.summary}"
    return bad_node(Cause.GPU_FAULT, summary, faults, HARDWARE_FIX, verdict.evidence)


def _clean_reading(node: int, reading: GpusRead) -> Note:
    if reading.error:
        return Note(GPU_HEALTH, f"The GPUs of node {node} could not be asked: {reading.error}.")
    return Note(GPU_HEALTH, f"NVML shows no fault in the GPUs of node {node}.")


def _other_faults(faults: Mapping[int, Sequence[str]]) -> list[Note]:
    return [
        Note(GPU_HEALTH, f"Also, on node {node}, {'; '.join(faults[node][:_MOST_FAULTS])}.")
        for node in sorted(faults)[:_MOST_FAULTS]
    ]
