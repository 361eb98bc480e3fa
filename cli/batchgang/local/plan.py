"""How one machine is divided into nodes."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchgang.local.node_entry import JOB_VARIABLE_PREFIX
from batchgang_runtime.launchers.launcher import Surroundings
from batchgang_runtime.launchers.recognise import options_for
from batchgang_runtime.model import batch
from batchgang_runtime.model.batch import Identity
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import OPTIONS, JobOptions
from batchgang_runtime.model.phrases import count
from batchgang_runtime.model.variables import DISK_IS_KEPT, VISIBLE_DEVICES
from batchgang_runtime.system.gpus import Gpus
from batchgang_runtime.system.network.interfaces import LOOPBACK
from batchgang_runtime.system.output.console import WAIT_FOR_READER

MAIN_NODE = 0


@dataclass(frozen=True)
class GpuShares:
    by_node: list[tuple[str, ...]]
    notice: str


@dataclass(frozen=True)
class NodePlace:
    folder: Path | None = None  # its working folder, unless that is the user's
    variables: Mapping[str, str] = field(default_factory=dict)  # for the job; they win over --env


def local_options(
    command: Sequence[str], options: JobOptions, nodes: int, gpus: Gpus, here: Surroundings
) -> JobOptions:
    """A launch line that wants more GPUs than there are runs on the CPU, as --procs would."""
    with contextlib.suppress(ConfigError):
        return options_for(command, options, nodes, len(gpus.ids) // nodes, here)
    return options_for(command, options, nodes, 0, here)


def share_gpus(gpus: Gpus, nodes: int, procs: int | None) -> GpuShares:
    """NCCL refuses two ranks on one GPU, so it is a GPU for every rank or none for any."""
    found, each = len(gpus.ids), procs or max(len(gpus.ids) // nodes, 1)
    if found >= nodes * each:
        shares = [gpus.ids[node * each : (node + 1) * each] for node in range(nodes)]
        return GpuShares(shares, f"each gets {each} of its {count(found, 'GPU')}")
    if gpus.fault:
        why = gpus.fault
    elif found:
        why = f"{count(found, 'GPU')} cannot be shared among {count(nodes * each, 'process')}"
    else:
        why = "no GPU is visible"
    return GpuShares([()] * nodes, f"they run on the CPU, as {why}")


def node_environments(
    inherited: Mapping[str, str],
    shares: GpuShares,
    places: Sequence[NodePlace],
    *,
    env: Mapping[str, str],
    job_id: str,
    token: str,
    procs: int | None,
    cores: int,
) -> list[dict[str, str]]:
    # Options travel as flags; a variable left here would undo a flag that restates a default.
    stale = {*batch.MULTI_NODE_VARIABLES, *(option.variable for option in OPTIONS)}
    base = {name: value for name, value in inherited.items() if name not in stale}
    nodes = len(shares.by_node)
    if nodes > 1 and (procs or len(shares.by_node[0])) <= 1:
        # Each node would take every core for its own; with more ranks the runtime sets this.
        base.setdefault("OMP_NUM_THREADS", str(max(cores // nodes, 1)))
    environments = []
    for node, (share, place) in enumerate(zip(shares.by_node, places, strict=True)):
        own = {
            **batch.batch_variables(Identity(nodes, node, MAIN_NODE, LOOPBACK, job_id, 1, token)),
            VISIBLE_DEVICES: ",".join(share),
            WAIT_FOR_READER: "1",
            DISK_IS_KEPT: "1",
        }
        of_the_job = {
            JOB_VARIABLE_PREFIX + name: value
            for name, value in {**env, **place.variables}.items()
            if name not in own
        }
        environments.append(base | own | of_the_job)
    return environments
