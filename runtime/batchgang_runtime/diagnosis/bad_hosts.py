"""Which hosts should leave the fleet."""

from collections.abc import Collection, Sequence, Set

from batchgang_runtime.model.check_summary import BAD_NODE, Finding
from batchgang_runtime.model.verdict import Cause, Verdict

# A crash, a hang or a blocked path can come from the image, the job or the security group.
_OF_HARDWARE = ("gpu", "gpu-health", "wrong-sums", "efa-devices", "slow-node")


def with_bad_hardware(
    verdict: Verdict, findings: Sequence[Finding], with_gpu_faults: Set[int]
) -> set[int]:
    """The nodes of its culprits against whose hardware there is evidence."""
    nodes = {each.node for each in verdict.culprits}
    if verdict.cause is Cause.GPUS_UNUSABLE:
        return nodes
    if verdict.cause is Cause.GPU_FAULT:
        return nodes.intersection(with_gpu_faults)
    proofs = (each for each in findings if each.kind in _OF_HARDWARE and each.severity == BAD_NODE)
    proved = {node for each in proofs for node in each.nodes}
    return nodes & proved if verdict.cause is Cause.CHECK_FAILED else set()


def may_be_retired(accused: Collection[int], among: int) -> bool:
    """What is wrong with most nodes lies in what they share, and new hosts would share it too."""
    return 2 * len(accused) <= among
