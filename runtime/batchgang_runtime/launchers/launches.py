"""The launches of one command, in turn. Each begins in the launcher's own process, or in srun's.

Every node runs the same script, so a launch's number on its node tells the others which it is.
"""

import fcntl
import os
from dataclasses import replace
from pathlib import Path

from batchgang_runtime.launchers.framework_variables import framework_variables, torchrun_defaults
from batchgang_runtime.launchers.topology import Topology
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.control import STORE_PORTS
from batchgang_runtime.protocol.groups import Launching
from batchgang_runtime.protocol.wire import Send

SIDE_BY_SIDE = "starts two launches side by side, and the nodes could pair them wrongly"
ONE_AT_A_TIME = "Run them one after the other, or as two jobs."

_held: list[int] = []  # the lock lasts as long as this process


def begin_launch(topology: Topology, what: str, tell: Send) -> Topology:
    """Returns the topology with this launch's own port. Raises ConfigError.

    A node may begin the next launch while rank 0 still holds the store of this one.
    """
    if topology.in_launch:
        return topology
    while _held:
        os.close(_held.pop())
    _held.append(os.open(_count_file(topology), os.O_RDWR | os.O_CREAT | os.O_APPEND))
    try:
        fcntl.flock(_held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"the command {SIDE_BY_SIDE}", ONE_AT_A_TIME) from None
    earlier = os.fstat(_held[0]).st_size
    os.write(_held[0], b".")
    tell(Launching(earlier + 1, shorten(Path(what).name, 200)))  # each node has its own folder
    return replace(
        topology, master_port=topology.master_port + earlier % STORE_PORTS, in_launch=True
    )


def is_launch_running(topology: Topology) -> bool:
    """For the agent: whether the process that began the latest launch still lives."""
    try:
        with _count_file(topology).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def rank_variables(topology: Topology, tasks: int, local: int) -> dict[str, str]:
    """For a launch with no launcher. They win over a script's own, which may differ by node."""
    facts = {
        "RANK": topology.node_rank * tasks + local,
        "LOCAL_RANK": local,
        "WORLD_SIZE": topology.nodes * tasks,
        "LOCAL_WORLD_SIZE": tasks,
        "MASTER_ADDR": topology.master_address,
        "MASTER_PORT": topology.master_port,
    }
    if tasks > 1:
        facts["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    ours = topology.to_variable() | torchrun_defaults(topology)
    return ours | framework_variables(topology, os.environ) | {k: str(v) for k, v in facts.items()}


def _count_file(topology: Topology) -> Path:
    return Path(topology.scratch, f"launches-{topology.generation}")
