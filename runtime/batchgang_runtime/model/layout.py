"""Which ranks run on which node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Batch's main node holds rank 0, whatever its index; the rest follow in index order."""

    nodes: int
    main_node: int
    procs: int

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs

    def node_rank(self, node: int) -> int:
        if node == self.main_node:
            return 0
        return node + 1 if node < self.main_node else node

    def ranks(self, node: int) -> range:
        first = self.node_rank(node) * self.procs
        return range(first, first + self.procs)

    def node_of(self, rank: int) -> int:
        node_rank = rank // self.procs
        if node_rank == 0:
            return self.main_node
        return node_rank - 1 if node_rank <= self.main_node else node_rank
