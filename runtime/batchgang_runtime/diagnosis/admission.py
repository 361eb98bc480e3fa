"""Who may join, decided by comparing a node's greeting with the main node's own."""

from itertools import zip_longest

from batchgang_runtime.model import batch
from batchgang_runtime.protocol.control import Hello


def why_a_stranger(hello: Hello, main: Hello) -> str | None:
    """A stranger is turned away and the job goes on. The reason repeats nothing that it sent."""
    if hello.job_id != main.job_id:
        return f"it belongs to another job ({batch.JOB_ID} differs)"
    # A lower number is fine: Batch may not count an attempt that never started this child.
    if hello.attempt > main.attempt:
        return f"it belongs to another attempt ({batch.ATTEMPT} differs)"
    if not _equal_in_constant_time(hello.token, main.token):
        return f"it has the wrong token ({batch.TOKEN} differs)"
    return None


def _equal_in_constant_time(given: str, wanted: str) -> bool:
    """hmac.compare_digest would load OpenSSL, which is a tenth of the supervisor's memory."""
    pairs = zip_longest(map(ord, given), map(ord, wanted), fillvalue=-1)
    return not sum(theirs ^ ours != 0 for theirs, ours in pairs)


def disagreement(hello: Hello, main: Hello) -> str | None:
    """One of the job's own nodes that disagrees ends the job: the gang can never be whole."""
    settings: list[tuple[str, object, object]] = [
        ("the protocol version of batchgang-node", hello.protocol, main.protocol),
        (f"the node count ({batch.NUM_NODES})", hello.nodes, main.nodes),
        (f"the main node's index ({batch.MAIN_NODE_INDEX})", hello.main_node, main.main_node),
        ("--per-node", "on" if hello.per_node else "off", "on" if main.per_node else "off"),
        ("--spares", hello.spares, main.spares),
        ("--min-nodes", hello.min_nodes or "none", main.min_nodes or "none"),
    ]
    if not hello.gpu_fault and not main.gpu_fault:  # that is reported as what it is
        settings.append(("the number of GPUs", hello.gpus, main.gpus))
        settings.append(("the processes per node (--procs)", hello.procs, main.procs))
    for what, theirs, ours in settings:
        if theirs != ours:
            return (
                f"nodes disagree on {what}: node {hello.node} has {theirs}, "
                f"the main node (node {main.node}) has {ours}"
            )
    if not 0 <= hello.node < main.nodes:
        return f"node {hello.node} is outside a job of {main.nodes} nodes"
    return None
