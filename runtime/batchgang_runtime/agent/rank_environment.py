"""The variables that a rank starts with: torchrun's, and a few of our own."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.variables import OUTPUT_DIR
from batchgang_runtime.protocol.control import Start

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_WORTH_A_NOTICE = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    """All that one node needs to know to start its ranks."""

    layout: Layout
    node: int
    run_id: str
    generation: int  # names the files of this start, which an earlier one must not have left
    own_address: str
    order: Start


def rank_environment(
    inherited: Mapping[str, str], placement: Placement, local_rank: int, scratch: Path
) -> dict[str, str]:
    layout = placement.layout
    rank, node_rank = layout.ranks(placement.node)[local_rank], layout.node_rank(placement.node)
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    defaults["NCCL_DEBUG"] = "WARN"  # NCCL's exceptions say little, and its warnings hold the cause
    defaults["NCCL_SET_THREAD_NAME"] = "1"  # its threads spin, which must not pass for work
    if layout.procs > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # or each rank starts a thread for every core
    if OUTPUT_DIR in inherited and "TORCH_NCCL_DEBUG_INFO_TEMP_FILE" not in inherited:
        # When its own timeout fires, NCCL's recorder is dumped where the container takes it along.
        defaults["TORCH_FR_DUMP_TEMP_FILE"] = f"{inherited[OUTPUT_DIR]}/nccl_trace_rank_"
    facts = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": layout.world_size,
        "LOCAL_WORLD_SIZE": layout.procs,
        "NODE_RANK": node_rank,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": layout.node_count,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": layout.world_size,
        "MASTER_ADDR": placement.order.master_address,
        "MASTER_PORT": placement.order.master_port,
        "TORCHELASTIC_RUN_ID": placement.run_id,
        "TORCHELASTIC_RESTART_COUNT": placement.order.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": placement.order.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # we host no store, so rank 0 must
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        ERROR_FILE: scratch / f"error-{placement.generation}-{rank}.json",
    }
    return {**defaults, **inherited, **{name: str(value) for name, value in facts.items()}}


def overwrite_notice(inherited: Mapping[str, str]) -> str | None:
    found = [f"{name}={inherited[name]}" for name in _WORTH_A_NOTICE if name in inherited]
    if not found:
        return None
    return f"overwriting inherited {', '.join(found)} with this job's values"
