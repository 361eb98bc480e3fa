"""Which ranks run on which node."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Layout:
    nodes: tuple[int, ...]  # Batch's indexes, in the order of their ranks
    main_node: int
    procs: int  # of each node

    @classmethod
    def main_first(cls, node_count: int, main_node: int, procs: int) -> "Layout":
        """Batch's main node holds rank 0, whatever its index; the rest follow in index order."""
        others = (node for node in range(node_count) if node != main_node)
        return cls((main_node, *others), main_node, procs)

    @property
    def node_count(self) -> int:
        return len(self.nodes)

    @property
    def world_size(self) -> int:
        return self.node_count * self.procs

    def node_rank(self, node: int) -> int:
        return self._node_ranks[node]

    def ranks(self, node: int) -> range:
        first = self.node_rank(node) * self.procs
        return range(first, first + self.procs)

    def node_of(self, rank: int) -> int:
        """A script may form a group with more ranks than we started. They count as the last's."""
        return self.nodes[min(rank // self.procs, self.node_count - 1)]

    @cached_property
    def _node_ranks(self) -> dict[int, int]:
        return {node: node_rank for node_rank, node in enumerate(self.nodes)}
