"""Fits each Python process under a rank's command to the job, before the script's first line."""

import os
from types import ModuleType

from batchgang_runtime.in_rank.imports import after_import
from batchgang_runtime.in_rank.join_watch import JoinWatch
from batchgang_runtime.launchers.topology import read_topology
from batchgang_runtime.protocol.wire import Send


def install(tell: Send, *, is_launcher: bool) -> None:
    topology = read_topology(os.environ)
    if topology is None:
        return
    if is_launcher:
        if not topology.launcher_fitted:
            from batchgang_runtime.launchers.hidden import fit_this_launcher

            fit_this_launcher(topology, tell)
        return
    if topology.set_device and topology.gpus > 1:
        after_import("torch.cuda", default_to_own_gpu)
    if (topology.nodes if topology.starts_own_workers else topology.world_size) > 1:
        JoinWatch(topology, tell).install()


def default_to_own_gpu(cuda: ModuleType) -> None:
    """Makes "cuda" mean the rank's own GPU.

    Hiding the other GPUs would break `set_device(LOCAL_RANK)`, and calling that at the start would
    start CUDA before the script has set its variables or forked. So the call is queued, and torch
    makes it as CUDA starts: before it resolves the first "cuda", and before the script's own
    `set_device`.
    """

    def choose() -> None:
        local_rank = os.environ.get("LOCAL_RANK", "")
        # A script that narrows CUDA_VISIBLE_DEVICES itself has made its own choice.
        if local_rank.isdecimal() and 0 < int(local_rank) < cuda.device_count():
            cuda.set_device(int(local_rank))

    cuda._lazy_call(choose)
