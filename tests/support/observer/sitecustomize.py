"""Records what each rank of an unmodified example trains on, and the weights that it ends with."""

import atexit
import hashlib
import json
import os
import sys
from pathlib import Path


def digest(tensors):
    total = hashlib.sha256()
    for each in tensors:
        local = each.to_local() if hasattr(each, "to_local") else each
        stride = 101 if local.numel() > 100_000 else 1  # all of a real model would take seconds
        total.update(local.detach().flatten()[::stride].double().numpy().tobytes())
    return total.hexdigest()


def observe():
    import torch

    rank, seen, found = os.environ["RANK"], [], {}

    def before_forward(module, inputs):
        if "weights" not in found:  # not the module, which would keep its process group alive
            weights = list(module.parameters())
            found.update(weights=weights, first_weights=digest(weights))
        is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        if is_layer and found.setdefault("first_layer", module) is module:
            seen.extend(digest([row]) for row in inputs[0])

    def save():
        weights = found["weights"]
        record = {
            "samples": seen,
            "first_weights": found["first_weights"],
            "weights": digest(weights),
            "sums": [each.sum().item() for each in weights if not hasattr(each, "to_local")],
        }
        Path(f"observed-{rank}.json").write_text(json.dumps(record))

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    atexit.register(save)
    if Path(sys.argv[0]).parent.name == "deepspeed":
        import deepspeed

        # On the CPU it would compile this shortcut for 80 s. Without it, it uses gloo.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


if Path(sys.argv[0]).parent.parent.name == "examples" and "RANK" in os.environ:
    observe()
