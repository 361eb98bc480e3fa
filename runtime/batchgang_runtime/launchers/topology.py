"""The job's true shape, as one node knows it. Its processes find it in a variable."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

TOPOLOGY = "BATCHGANG_TOPOLOGY"


@dataclass(frozen=True)
class Shape:
    """What is known before any node has started."""

    nodes: int
    gpus: int  # of each node
    procs: int | None  # None: the launch line may choose


@dataclass(frozen=True)
class Topology:
    nodes: int
    node_rank: int
    procs: int
    gpus: int
    master_address: str
    master_port: int
    scratch: str  # a folder of this node's
    per_node: bool = False
    procs_chosen: bool = False  # by --procs, and not just by default
    launcher_fitted: bool = False  # a launcher has been given all this
    framework_defaults: bool = True
    set_device: bool = True
    local_rank_arg: str | None = None
    generation: int = 0  # which start of the ranks this is
    wanted_nodes: int = 0  # what a launch line was written for, though the gang may have shrunk
    starts_launcher: bool = False  # as the option of that name
    knows_nodes: bool = True  # the command is written for several, and tells them apart
    stops_at_failure: bool = False  # of any launch, as the command itself would go on
    launches_due: int | None = None  # launchers and sruns that are sure to run; None if no script
    in_launch: bool = False  # the port is that of a launch which has begun
    workspace: str = ""  # of a submitted job: what is in it is not the image's

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs

    @property
    def starts_own_workers(self) -> bool:
        """Whether it is left to the command how many processes a node has."""
        alone = self.world_size == 1 and self.gpus <= 1
        return (self.per_node or alone) and not self.launcher_fitted

    @property
    def joined_mark(self) -> Path:
        """Exists once a process on this node has set out to join the job's group."""
        return Path(self.scratch, f"joined-{self.generation}")

    @property
    def widened_mark(self) -> Path:
        """Exists once a launch for one machine has been given all nodes."""
        return Path(self.scratch, f"widened-{self.generation}")

    @property
    def shape(self) -> Shape:
        nodes = self.wanted_nodes or self.nodes
        return Shape(nodes, self.gpus, self.procs if self.procs_chosen else None)

    def misses_main_node(self, host: str) -> bool:
        """Whether `host` surely does not lead there. Another machine's name might."""
        if self.node_rank == 0 or host == self.master_address:
            return False
        return is_this_machine(host) or host.replace(".", "").isdigit()

    def to_variable(self) -> dict[str, str]:
        return {TOPOLOGY: json.dumps(asdict(self))}


def is_this_machine(host: str) -> bool:
    return host.lower() in ("", "localhost", "0.0.0.0", "::1", "[::1]") or host.startswith("127.")


def read_topology(environ: Mapping[str, str]) -> Topology | None:
    text = environ.get(TOPOLOGY)
    return Topology(**json.loads(text)) if text else None
