"""Who is to blame, as a pure function of the recorded events.

One death makes every other rank fail too, and victims often exit before the rank that they lost.
So order of arrival counts for nothing: the earliest real cause wins, and echoes ("connection
closed by peer") are only evidence that something else went wrong.
"""

import signal
from collections.abc import Sequence

from batchgang_runtime.diagnosis import verdicts
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled, RankExit
from batchgang_runtime.diagnosis.exits.known_errors import OF_A_SILENT_PEER, SHAPES
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import Cause, Culprit, Verdict, failed

SETTLE_S = 0.75
_ECHO_SETTLE_S = 5.0
_SYMPTOM_SETTLE_S = 3.0
_SAME_CAUSE_S = 1.0


def is_trouble(event: Event) -> bool:
    return event.failed if isinstance(event, RankExit) else True


def first_trouble_at(events: Sequence[Event]) -> float:
    return min(map(_onset, filter(is_trouble, events)))


def patience_s(events: Sequence[Event]) -> float:
    """How long after the first trouble to let ranks end by themselves.

    SIGTERM would wipe out the exit code of a culprit that is still on its way out, or silence a
    launcher that has yet to say why the launch is wrong.
    """
    if of_nodes := [event for event in events if not isinstance(event, RankExit)]:
        only_symptoms = all(isinstance(each, Fault) and each.may_be_a_symptom for each in of_nodes)
        return _SYMPTOM_SETTLE_S if only_symptoms else 0.0
    exits = [event for event in events if isinstance(event, RankExit)]
    may_be_victims = all(each.report.echo or each.report.known_error == SHAPES for each in exits)
    return _ECHO_SETTLE_S if may_be_victims else SETTLE_S


def only_echoes(events: Sequence[Event]) -> bool:
    return all(isinstance(each, RankExit) and not _is_own_failure(each) for each in events)


def decide(events: Sequence[Event], layout: Layout) -> Verdict:
    exits = sorted((each for each in events if isinstance(each, RankExit)), key=_onset)
    of_nodes = sorted((each for each in events if not isinstance(each, RankExit)), key=_onset)
    crashes = without_quotes(
        [
            each
            for each in exits
            if _is_own_failure(each) and not _died_with_its_node(each, of_nodes)
        ]
    )
    causes: list[Event] = [*of_nodes, *crashes]
    match min(causes, key=_onset, default=None):
        case Fault(verdict=verdict):
            return verdict
        case RankExit() if crashes[0].report.asked:
            return verdicts.crashed_slowly(crashes[0])
        case RankExit():
            return verdicts.crashed(crashes[0], crashes[1:])
        case NodeLost():
            losses = [each for each in of_nodes if isinstance(each, NodeLost)]
            return verdicts.lost(losses, layout)
        case NodeSignalled():
            return _signalled(
                [each for each in of_nodes if isinstance(each, NodeSignalled)], layout
            )
    if any(each.failed for each in exits):
        return _from_echoes(exits, layout)
    clean = {each.rank for each in exits if each.report.code == 0 and not each.report.asked}
    if len(clean) == layout.world_size:
        return verdicts.all_ranks_exited(layout)
    return failed(
        Cause.INTERNAL_ERROR, f"only {len(clean)} of {layout.world_size} ranks finished", ""
    )


def without_quotes(failures: Sequence[RankExit]) -> list[RankExit]:
    """Leaves out the ranks that only repeat the error of another, which is among them."""
    quoting = [(each, each.quoted_ranks) for each in failures]
    sources = {each.true_rank for each, quoted in quoting if each.true_rank in quoted}
    return [each for each, quoted in quoting if each.true_rank in quoted or not quoted & sources]


def culprits_exit(verdict: Verdict, events: Sequence[Event]) -> RankExit | None:
    """The exit of the rank that the verdict names, if it names one that has exited."""
    exits = (each for each in events if isinstance(each, RankExit))
    return next((e for e in exits if Culprit(e.node, e.true_rank) in verdict.culprits), None)


def is_a_stop(event: NodeSignalled, layout: Layout) -> bool:
    """Whether the signal asks the job to stop, as opposed to a host being taken away."""
    return event.node == layout.main_node or event.number == signal.SIGINT


def was_stopped(events: Sequence[Event], layout: Layout) -> bool:
    return any(isinstance(each, NodeSignalled) and is_a_stop(each, layout) for each in events)


def _is_own_failure(ended: RankExit) -> bool:
    """An uncaught exception counts even if the rank was still exiting when we stopped it."""
    report = ended.report
    return (report.asked and report.uncaught) or (ended.failed and not report.echo)


def _onset(event: Event) -> float:
    return event.onset if isinstance(event, RankExit) else event.at


def _died_with_its_node(ended: RankExit, of_nodes: Sequence[Event]) -> bool:
    """Whether what killed this rank hit its whole node, as when a host shuts down."""
    code = ended.report.code
    killed_by = -code if code < 0 else code - 128
    return killed_by in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP) and any(
        isinstance(each, NodeLost | NodeSignalled)
        and each.node == ended.node
        and each.at - ended.at < _SAME_CAUSE_S
        for each in of_nodes
    )


def _signalled(signals: Sequence[NodeSignalled], layout: Layout) -> Verdict:
    # Batch ends a job by signalling its nodes in no particular order.
    for each in signals:
        if each.node == layout.main_node:
            return verdicts.stopped_by(each.number, "the main node")
    if signals[0].number == signal.SIGINT:  # a person, not a failing host
        return verdicts.stopped_by(signal.SIGINT, f"node {signals[0].node}")
    return verdicts.signalled_children(signals)


def _from_echoes(exits: Sequence[RankExit], layout: Layout) -> Verdict:
    """Ranks lost a peer, yet no peer failed before we stopped it."""
    victims = [each for each in exits if each.failed]
    others = [each for each in exits if not each.report.echo]
    for each in others:
        if each.report.asked and each.report.raised:
            return verdicts.crashed_slowly(each)
    for each in others:
        if not each.report.asked:
            return verdicts.left_early(each, victims[0])
    for each in victims:
        if each.report.left_first is not None:  # it shared its launcher with a victim
            return verdicts.left_early(each, each)
    if witnesses := [each for each in victims if each.report.known_error in OF_A_SILENT_PEER]:
        return verdicts.silent_over_efa(witnesses, layout)
    if len(others) == 1 and len(victims) == layout.world_size - 1:
        return verdicts.stopped_answering(others[0], victims[0])
    return verdicts.lost_a_peer(victims[0])
