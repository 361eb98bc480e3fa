"""Whether the job's processes form one group, from what each says as it joins. No I/O."""

from dataclasses import dataclass

from batchgang_runtime.protocol.groups import Joining


@dataclass(frozen=True)
class _Owner:
    node: int
    slot: int | None

    def __str__(self) -> str:
        return f"node {self.node}" if self.slot is None else f"rank {self.slot} (node {self.node})"


class GroupJoins:
    def __init__(self, nodes: int) -> None:
        self.is_whole = False
        self._nodes = nodes
        self._groups: dict[int, dict[int, _Owner]] = {}  # by size, then by rank

    def enter(self, node: int, joining: Joining) -> str:
        """Returns what is wrong. Once the gang has been whole, any further group is fine."""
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
