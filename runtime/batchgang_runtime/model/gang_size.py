"""How many of a job's nodes train."""

from dataclasses import dataclass

from batchgang_runtime.model.batch import NUM_NODES
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.phrases import count


@dataclass(frozen=True)
class GangSize:
    wanted: int
    spares: int
    least: int

    @classmethod
    def asked_for(cls, nodes: int, options: JobOptions) -> "GangSize":
        """`nodes` is --nodes, which does not count the spares. Raises ConfigError."""
        if (options.min_nodes or 0) > nodes:
            raise ConfigError(
                f"--min-nodes is {options.min_nodes}, but the job trains on {count(nodes, 'node')}",
                "It is the fewest nodes to go on with, and spares do not count. Lower it.",
            )
        return cls(nodes, options.spares, options.min_nodes or nodes)

    @classmethod
    def within(cls, batch_nodes: int, options: JobOptions) -> "GangSize":
        """Batch counts the spares too. Raises ConfigError."""
        if options.spares >= batch_nodes:
            raise ConfigError(
                f"--spares {options.spares} leaves none of {count(batch_nodes, 'node')} to train",
                f"The spares are among the nodes that {NUM_NODES} counts.",
            )
        return cls.asked_for(batch_nodes - options.spares, options)

    def describe(self) -> str:
        spares = f" and {count(self.spares, 'spare')}" if self.spares else ""
        return count(self.wanted, "node") + spares

    @property
    def total(self) -> int:
        return self.wanted + self.spares

    @property
    def is_flexible(self) -> bool:
        """Whether the job can outlive a node."""
        return self.least < self.total
