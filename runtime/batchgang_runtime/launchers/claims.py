"""What a launch line says about the job, and how that compares with the job itself. No I/O.

A line that was written for one machine is corrected: its user plainly wants it on all nodes. A
line that names another number of nodes, or more processes than fit, is refused: either the line
or the job may be the mistake, and a guess would change the global batch size.
"""

import re
from dataclasses import dataclass, replace

from batchgang_runtime.launchers.line import Flag
from batchgang_runtime.launchers.topology import Shape, Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import MOST_PROCS
from batchgang_runtime.model.phrases import count


@dataclass(frozen=True)
class Claim:
    source: str  # as the user wrote it
    value: str

    @property
    def number(self) -> int:
        if not re.fullmatch("[0-9]{1,9}", self.value.strip()):
            raise ConfigError(
                f"{self.source} is not a whole number",
                "Leave it out: batchgang gives the launcher the job's topology.",
            )
        return int(self.value)


def claim_of(flag: Flag | None) -> Claim | None:
    return Claim(str(flag), flag.value) if flag else None


@dataclass(frozen=True)
class Claims:
    nodes: Claim | None = None  # a number, or torchrun's MIN:MAX
    node_rank: Claim | None = None
    address: Claim | None = None
    procs: Claim | None = None  # of each node
    total: Claim | None = None  # of all nodes
    remarks: tuple[str, ...] = ()  # on whatever else is changed
    restarts: Claim | None = None


@dataclass(frozen=True)
class Fit:
    procs: int | None  # None: the job's default
    corrections: tuple[str, ...]
    warnings: tuple[str, ...]


def fit_claims(claims: Claims, shape: Shape) -> Fit:
    """Raises ConfigError where the intent is not plain."""
    one_machine = _is_for_one_machine(claims.nodes, shape)
    procs = _procs(claims, shape, one_machine) or shape.procs
    each = procs or shape.gpus or 1
    corrections = _size_mismatches(claims, shape.nodes, each)
    if shape.nodes > 1:
        if claims.node_rank:
            corrections.append(f"{claims.node_rank.source}: each node gets its own rank")
        if claims.address:
            corrections.append(f"{claims.address.source}: the main node's address is used")
    warnings = []
    if each < shape.gpus and (stated := claims.procs or claims.total):
        warnings.append(
            f"{stated.source} leaves {shape.gpus - each} of each node's {shape.gpus} GPUs "
            "idle; without it, every GPU gets a process"
        )
    if shape.nodes > 1 and claims.restarts and claims.restarts.value != "0":
        warnings.append(f"{claims.restarts.source} is unreliable across nodes: use --restarts")
    return Fit(procs, (*corrections, *claims.remarks), tuple(warnings))


def without_truths(claims: Claims, topology: Topology | None) -> Claims:
    if topology and claims.node_rank and claims.node_rank.value == str(topology.node_rank):
        claims = replace(claims, node_rank=None)
    if topology and claims.address and claims.address.value == topology.master_address:
        claims = replace(claims, address=None)
    return claims


def shape_for(claims: Claims, topology: Topology) -> Shape:
    """In a gang that has shrunk, a script may count the nodes that it has or that it had."""
    counts_these = claims.nodes and claims.nodes.value == str(topology.nodes)
    return replace(topology.shape, nodes=topology.nodes) if counts_these else topology.shape


def contradictions(claims: Claims, topology: Topology) -> list[str]:
    """What is untrue on this node, in a line whose flags a shell script may have computed."""
    found = _size_mismatches(claims, topology.nodes, topology.procs)
    if claims.node_rank and claims.node_rank.number != topology.node_rank:
        found.append(f"{claims.node_rank.source}: this node's rank is {topology.node_rank}")
    if claims.address and topology.misses_main_node(claims.address.value):
        found.append(f"{claims.address.source}: the main node is {topology.master_address}")
    return found


def _node_range(claim: Claim) -> range:
    low, colon, high = claim.value.partition(":")
    ends = [Claim(claim.source, each).number for each in (low, high if colon else low)]
    return range(ends[0], ends[1] + 1)


def _is_for_one_machine(claim: Claim | None, shape: Shape) -> bool:
    if claim is None or (allowed := _node_range(claim)) == range(1, 2):
        return True
    if shape.nodes in allowed:
        return False
    raise ConfigError(
        f"{claim.source} contradicts the job, which has {count(shape.nodes, 'node')}",
        f"Start the job with --nodes {max(allowed.start, 1)}, or leave the number out of the "
        "launch line and its files: batchgang gives the launcher the job's topology.",
    )


def _procs(claims: Claims, shape: Shape, one_machine: bool) -> int | None:
    """The processes per node that the line asks for."""
    stated = claims.procs or claims.total
    if stated is None:
        return None
    asked, room = stated.number, shape.procs or shape.gpus
    if room and asked in (room, room * shape.nodes):  # either reading gives the same job
        return room
    each = asked
    if claims.total and not one_machine and asked >= shape.nodes:
        each, left_over = divmod(asked, shape.nodes)
        if left_over:
            raise ConfigError(
                f"{stated.source} cannot be shared among {shape.nodes} nodes",
                "It counts the whole job's processes. Give a multiple of the nodes, or none.",
            )
    if shape.procs:
        raise ConfigError(
            f"{stated.source} contradicts --procs {shape.procs}", "Give only one of the two."
        )
    if shape.gpus and each > shape.gpus:
        raise ConfigError(
            f"{stated.source} puts {each} processes on each node's {count(shape.gpus, 'GPU')}, "
            "and NCCL refuses two on one GPU",
            f"Leave it out to get one for each GPU, or insist with --procs {each}.",
        )
    if not 1 <= each <= MOST_PROCS:
        raise ConfigError(f"{stated.source} must give each node 1 to {MOST_PROCS} processes")
    return each


def _size_mismatches(claims: Claims, nodes: int, procs: int) -> list[str]:
    found = []
    if claims.nodes and nodes not in _node_range(claims.nodes):
        found.append(f"{claims.nodes.source}: the job has {count(nodes, 'node')}")
    if claims.procs and claims.procs.number != procs:
        found.append(f"{claims.procs.source}: each node runs {count(procs, 'process')}")
    if claims.total and claims.total.number != nodes * procs:
        found.append(
            f"{claims.total.source}: it counts the whole job, which has "
            f"{count(nodes * procs, 'process')}"
        )
    return found
