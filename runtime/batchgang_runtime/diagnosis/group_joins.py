"""Whether the job's processes form one group, from what each says as it joins. No I/O."""

from dataclasses import dataclass

from batchgang_runtime.protocol.groups import Joining

HOW_TO_JOIN = (
    "A torch script needs init_process_group, and DistributedDataParallel or FSDP. With "
    "Lightning, leave devices= and num_nodes= out of the Trainer. With accelerate or Transformers "
    "on the CPU, keep ACCELERATE_USE_CPU=true."
)


@dataclass(frozen=True)
class _Owner:
    node: int
    slot: int | None

    def __str__(self) -> str:
        return f"node {self.node}" if self.slot is None else f"rank {self.slot} (node {self.node})"


class GroupJoins:
    """What is known of the process groups of one start of the ranks."""

    def __init__(self, nodes: int) -> None:
        self.is_whole = False  # every rank has joined one group
        self.is_expected = False  # a Python that should join has run
        self.is_unused = False  # a rank has joined, but trains without a collective call
        self.warnings: dict[str, str] = {}  # by topic
        self.doubts: list[str] = []  # about a script's launches
        self._nodes = nodes
        self._groups: dict[int, dict[int, _Owner]] = {}  # by size, then by rank

    def enter(self, node: int, joining: Joining) -> str:
        """Returns what is wrong with the join, or "". Once the gang is whole, nothing is."""
        if self.is_whole:
            return ""
        if joining.flaw:
            return f"{joining.place} on node {node} {joining.flaw}"
        owner, group = _Owner(node, joining.slot), self._groups.setdefault(joining.world_size, {})
        first = group.setdefault(joining.rank, owner)
        if first != owner:
            return (
                f"{first} and {owner} both join a group as rank {joining.rank}, at {joining.place}"
            )
        if len(group) == joining.world_size:
            owners = set(group.values())
            # One rank's own workers are no gang, even if there are as many of them as ranks.
            self.is_whole = len(owners) == (self._nodes if joining.slot is None else len(group))
        return ""
