"""The variables without which a framework would train N unrelated copies. No I/O."""

from collections.abc import Mapping

from batchgang_runtime.launchers.topology import Topology

PEERS = "BATCHGANG_PEERS"


def framework_variables(topology: Topology, inherited: Mapping[str, str]) -> dict[str, str]:
    """The user's own settings stay."""
    if not topology.framework_defaults:
        return {}
    # PL_TRAINER_* are for Lightning's Trainer, LT_* for Fabric, and the rest for DeepSpeed.
    wanted: dict[str, object] = {"CROSS_RANK": topology.node_rank}
    wanted |= dict.fromkeys(("PL_TRAINER_NUM_NODES", "LT_NUM_NODES", "CROSS_SIZE"), topology.nodes)
    if not topology.starts_own_workers:
        wanted |= dict.fromkeys(("PL_TRAINER_DEVICES", "LT_DEVICES", "LOCAL_SIZE"), topology.procs)
    if not topology.gpus and topology.world_size > 1:
        wanted |= {
            "ACCELERATE_USE_CPU": "true",  # or accelerate and Transformers form no group
            "PL_TRAINER_ACCELERATOR": "cpu",  # not a Mac's GPU, which has no collectives
            "DS_ACCELERATOR": "cpu",
        }
    return {name: str(value) for name, value in wanted.items() if not inherited.get(name)}


def torchrun_defaults(topology: Topology) -> dict[str, str]:
    """These also reach a torchrun that another tool calls as a library."""
    return {
        "PET_NNODES": str(topology.nodes),
        "PET_NODE_RANK": str(topology.node_rank),
        "PET_NPROC_PER_NODE": str(topology.procs),
        "PET_MASTER_ADDR": topology.master_address,
        "PET_MASTER_PORT": str(topology.master_port),
    }
