"""torchrun, and the older `python -m torch.distributed.launch`."""

import re
from functools import partial

from batchgang_runtime.launchers.claims import Claim, Claims, claim_of
from batchgang_runtime.launchers.launcher import (
    Fitted,
    Launcher,
    Surroundings,
    elastic_script_flags,
)
from batchgang_runtime.launchers.line import Grammar, Line
from batchgang_runtime.launchers.topology import Topology

_REPLACED = (
    "nnodes",
    "nproc_per_node",
    "node_rank",
    "master_addr",
    "master_port",
    "local_addr",
    "rdzv_backend",
    "rdzv_endpoint",
)
_GRAMMAR = Grammar(
    switches=("standalone", "module", "no_python", "run_path", "virtual_local_rank", "use_env"),
    known_values=(*_REPLACED, "max_restarts"),
    aliases={"m": "module"},
)
_ONE_PER_DEVICE = ("auto", "gpu", "cpu", "xpu")


def _claims(line: Line, _: Surroundings) -> Claims:
    remarks, restarts = [], claim_of(line.flag("max_restarts"))
    procs = claim_of(line.flag("nproc_per_node"))
    if procs and procs.value in _ONE_PER_DEVICE:
        remarks.append(f"{procs.source}: each GPU gets a process; on the CPU, --procs decides")
        procs = None
    if standalone := line.flag("standalone"):  # torchrun then ignores every other address
        alone = Claim(str(standalone), "1")
        return Claims(alone, procs=procs, remarks=tuple(remarks), restarts=restarts)

    node_rank, address = claim_of(line.flag("node_rank")), claim_of(line.flag("master_addr"))
    if (backend := line.flag("rdzv_backend")) and backend.value != "static":
        remarks.append(f"{backend}: static is used, so that the main node holds rank 0")
        node_rank = address = None  # only static reads them
    if (endpoint := line.flag("rdzv_endpoint")) and endpoint.value:
        address = Claim(str(endpoint), re.sub(r":\d*$", "", endpoint.value))
    nodes = claim_of(line.flag("nnodes"))
    return Claims(nodes, node_rank, address, procs, remarks=tuple(remarks), restarts=restarts)


def _fit(line: Line, topology: Topology, _: Surroundings, *, passes_local_rank: bool) -> Fitted:
    flags = [
        f"--nnodes={topology.nodes}",
        f"--nproc_per_node={topology.procs}",
        f"--node_rank={topology.node_rank}",
        "--rdzv_backend=static",
        f"--master_addr={topology.master_address}",
        f"--master_port={topology.master_port}",
    ]
    script_flags = elastic_script_flags(topology)
    if script_flags and passes_local_rank:
        flags.append("--use_env")  # or it adds its own spelling too
    drop = [*_REPLACED, "standalone"]
    if topology.in_launch and line.flag("rdzv_id"):  # each node has drawn its own $RANDOM
        drop.append("rdzv_id")
        flags.append(f"--rdzv_id={topology.master_port}")
    argv = line.rebuilt(drop=drop, add=flags, script_flags=script_flags)
    # No flag can undo these, if they are inherited.
    return Fitted(argv, {"PET_STANDALONE": "0", "PET_RDZV_ENDPOINT": ""})


def _launcher(name: str, *, passes_local_rank: bool) -> Launcher:
    true_flags = "--nnodes=$GROUP_WORLD_SIZE --node_rank=$NODE_RANK --master_addr=$MASTER_ADDR"
    fit = partial(_fit, passes_local_rank=passes_local_rank)
    return Launcher(name, _GRAMMAR, _claims, fit, true_flags, reads_variables=True)


TORCHRUN = _launcher("torchrun", passes_local_rank=False)
TORCH_LAUNCH = _launcher("torch.distributed.launch", passes_local_rank=True)
