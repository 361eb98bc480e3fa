"""What the verdict says of restarts, swaps and the nodes that left."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from batchgang_runtime.model.fleet import KEEP, REBOOT
from batchgang_runtime.model.lineup import RESTART, SHRINK, SWAP, Recovery
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.verdict import (
    EXIT_BAD_NODE,
    LEFT_OUT,
    NO_SPARE,
    RECOVERED,
    RESTARTED,
    RETIRED,
    SHRUNK,
    Cause,
    Note,
    Outcome,
    Verdict,
)
from batchgang_runtime.protocol.files import Problem

_MOST_TOLD = 5


@dataclass(frozen=True)
class JobHistory:
    recoveries: Sequence[Recovery] = ()
    restart_was_futile: bool = False  # restarts were left, but the same failure came twice
    ran_out_of_spares: bool = False
    was_cut_short: bool = False  # a signal came before the job could go on without a node
    wanted_nodes: int = 0
    left_out: Mapping[int, str] = field(default_factory=dict)  # why, for nodes that never trained
    unsaved: Mapping[int, Problem] = field(default_factory=dict)  # of nodes that trained and left
    retired: Collection[int] = ()
    bad_hosts: str = KEEP


def with_history(verdict: Verdict, history: JobHistory) -> Verdict:
    verdict = _with_counts(_as_a_retry_would_cure(verdict, history), history)
    notes = [
        Note(RECOVERED, line) for line in _latest(list(map(Recovery.describe, history.recoveries)))
    ]
    told = {node for each in history.recoveries if each.kind == SWAP for node in each.left}
    left_out = (
        f"Node {node} was left out: {why}"
        for node, why in history.left_out.items()
        if node not in told
    )
    notes += [Note(LEFT_OUT, line) for line in _latest(list(left_out))]
    sizes = [each.nodes for each in history.recoveries]
    if sizes and min(sizes) < history.wanted_nodes:
        notes.append(Note(SHRUNK, f"WARNING: {batch_warning(history.wanted_nodes, min(sizes))}."))
    if unsaved := history.unsaved:
        text = (
            f"What {numbered('node', unsaved)} had uploaded before leaving is kept, but not the "
            f"rest of its own files: {unsaved[min(unsaved)].summary}."
        )
        notes.append(Note(LEFT_OUT, text))
    if history.ran_out_of_spares:
        notes.append(Note(NO_SPARE, "Too few good nodes were left: see --spares and --min-nodes."))
    if history.was_cut_short:
        notes.append(Note(NO_SPARE, "A signal stopped the job before it could go on without that."))
    if history.retired:
        notes.append(Note(RETIRED, f"The {retirement(history.retired, history.bad_hosts)}."))
    return verdict.with_notes(*notes)


def batch_warning(wanted: int, nodes: int) -> str:
    return (
        f"on {nodes} of {count(wanted, 'node')}, the GLOBAL BATCH is {nodes / wanted:.0%} of what "
        "it was meant to be, unless the script makes up for that"
    )


def retirement(nodes: Collection[int], bad_hosts: str) -> str:
    hosts = "host of {} is" if len(nodes) == 1 else "hosts of {} are"
    fate = "rebooted" if bad_hosts == REBOOT else "terminated"
    return f"{hosts.format(numbered('node', nodes))} being {fate}, as the fleet's bad_hosts says"


def _as_a_retry_would_cure(verdict: Verdict, history: JobHistory) -> Verdict:
    """A launch line in a shell script may fit only the gang that the job began with."""
    has_changed = any(each.kind != RESTART for each in history.recoveries)
    if verdict.cause is not Cause.WRONG_LAUNCH or not has_changed:
        return verdict
    summary = f"the command does not fit the gang as it now is: {verdict.summary}"
    return replace(verdict, outcome=Outcome.BAD_NODE, exit_code=EXIT_BAD_NODE, summary=summary)


def _with_counts(verdict: Verdict, history: JobHistory) -> Verdict:
    kinds = Counter(each.kind for each in history.recoveries)
    if not kinds:
        return verdict
    counts = " and ".join(count(kinds[k], k) for k in (RESTART, SWAP, SHRINK) if kinds[k])
    if verdict.outcome is Outcome.SUCCEEDED:
        return replace(verdict, summary=f"{verdict.summary}, after {counts}")
    text = f"This came after {counts}."
    if history.restart_was_futile:
        text += " It failed the same way twice with no progress between, so no more were tried."
    return verdict.with_notes(Note(RESTARTED, text))


def _latest(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_TOLD:
        return lines
    return [*lines[-_MOST_TOLD:], f"There were {len(lines) - _MOST_TOLD} more before those."]
