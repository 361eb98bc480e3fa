"""Whether other nodes can carry a job on, and which of them gets which place."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from batchgang_runtime.diagnosis import blame
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled
from batchgang_runtime.model.check_summary import Finding
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict

# With any of these the main node cannot train, but it can still lead.
_MAIN_NODE_CAN_STILL_LEAD = (
    Cause.GPU_FAULT,
    Cause.GPUS_UNUSABLE,
    Cause.CHECK_FAILED,
    Cause.PROCESS_SURVIVED,
    Cause.NOT_STAGED,
)


def nodes_at_fault(verdict: Verdict, main_node: int) -> set[int]:
    """Returns the nodes whose leaving would cure the failure, or none if it would not."""
    nodes = {each.node for each in verdict.culprits}
    needs_the_main_node = main_node in nodes and verdict.cause not in _MAIN_NODE_CAN_STILL_LEAD
    return nodes if verdict.outcome is Outcome.BAD_NODE and not needs_the_main_node else set()


def ends_the_job(event: Event, layout: Layout) -> bool:
    """Whether the event ends the job, however many spares there are."""
    match event:
        case NodeSignalled():
            return blame.is_a_stop(event, layout)
        case NodeLost():
            return event.amid_silence
        case Fault(verdict=verdict) if verdict.outcome is Outcome.BAD_NODE:
            return bool(verdict.culprits) and not nodes_at_fault(verdict, layout.main_node)
        case Fault(verdict=verdict):
            return verdict.outcome in (Outcome.MISCONFIGURED, Outcome.STOPPED)
    return False


def nodes_to_replace(
    verdict: Verdict, events: Sequence[Event], layout: Layout, with_survivors: Iterable[int]
) -> set[int]:
    """Empty unless nodes are what ended these ranks: a script's own failure uses no spare."""
    if verdict.outcome is not Outcome.BAD_NODE or any(ends_the_job(e, layout) for e in events):
        return set()
    at_fault = nodes_at_fault(verdict, layout.main_node)
    if verdict.culprits and not at_fault:
        return set()
    for each in events:
        if isinstance(each, NodeLost | NodeSignalled):
            at_fault.add(each.node)
        elif isinstance(each, Fault):
            at_fault |= nodes_at_fault(each.verdict, layout.main_node)
    return (at_fault | set(with_survivors)) & set(layout.nodes)


def regroup(
    nodes: Sequence[int], leaving: Collection[int], spares: Sequence[int], wanted: int
) -> tuple[int, ...]:
    """In the order of their ranks. A spare takes a leaver's place, or else the last node does."""
    staying = sum(node not in leaving for node in nodes)
    coming = list(spares[: max(wanted - staying, 0)])
    places: list[int | None] = [
        node if node not in leaving else coming.pop(0) if coming else None for node in nodes
    ]
    places += coming
    while None in places:
        if (last := places.pop()) is not None:
            places[places.index(None)] = last
    return tuple(node for node in places if node is not None)


def best_first(nodes: Sequence[int], findings: Sequence[Finding]) -> list[int]:
    """Sorts the nodes by how few findings name them. Among equals, the order stays."""
    grave = Counter(node for each in findings if each.stops for node in each.nodes)
    slight = Counter(node for each in findings for node in each.nodes)
    return sorted(nodes, key=lambda node: (grave[node], slight[node]))
