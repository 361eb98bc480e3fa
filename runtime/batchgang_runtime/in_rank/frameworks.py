"""Fits each Python process under a rank's command to the job, before the script's first line."""

import importlib
import os
import sys
from functools import partial
from types import ModuleType

from batchgang_runtime.in_rank.imports import after_import
from batchgang_runtime.in_rank.join_watch import JoinWatch
from batchgang_runtime.launchers.front_ends import is_started_without_a_launcher
from batchgang_runtime.launchers.topology import Topology, read_topology
from batchgang_runtime.model.held_packages import UV_CACHE
from batchgang_runtime.protocol.groups import LaunchNotice
from batchgang_runtime.protocol.wire import Send


def install(tell: Send, *, is_launcher: bool) -> None:
    topology = read_topology(os.environ)
    if topology is None:
        return
    if is_launcher:
        if not topology.launcher_fitted:
            from batchgang_runtime.in_rank.launcher_hooks import fit_this_launcher

            fit_this_launcher(topology, tell)
        return
    if topology.starts_launcher and not topology.launcher_fitted:
        _watch_front_ends(topology, tell)
    if topology.workspace:
        after_import("torch.version", partial(_warn_of_own_torch, topology, tell))
    if topology.set_device and topology.gpus > 1:
        after_import("torch.cuda", default_to_own_gpu)
    if (topology.nodes if topology.starts_own_workers else topology.world_size) > 1:
        JoinWatch(topology, tell).install()


def _watch_front_ends(topology: Topology, tell: Send) -> None:
    def hooks() -> ModuleType:  # few processes need them
        return importlib.import_module("batchgang_runtime.in_rank.launcher_hooks")

    if not topology.in_launch and is_started_without_a_launcher(sys.argv[0]):
        hooks().run_as_a_rank(topology, tell)
    after_import(
        "accelerate.commands.launch",
        lambda each: hooks().fit_accelerate_calls(each, topology, tell),
    )
    after_import(
        "torch.distributed.run", lambda each: hooks().fit_torchrun_calls(each, topology, tell)
    )


def _warn_of_own_torch(topology: Topology, tell: Send, version: ModuleType) -> None:
    """A script may make an environment of its own, as with `uv sync`."""
    file = version.__file__ or ""
    if file.startswith(f"{topology.workspace}/") or f"/{UV_CACHE}/" in file:
        text = (
            f"the job runs on a torch {version.__version__} that it has installed itself, and not "
            "on the image's, whose NCCL the check has proved"
        )
        tell(LaunchNotice(text, is_a_warning=True))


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
