"""Training that can lose a rank or a node at any moment, and end with the same weights.

    batchgang local --nodes 4 --spares 2 --restarts 3 -- python examples/resume/train.py

Four habits make it so: a checkpoint counts only once it has been renamed, the one before it is
deleted only after that, each step's data depends on nothing but the step and the rank, and DDP's
first backward pass is thrown away.
"""

import argparse
import hashlib
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

CHECKPOINTS = Path(os.environ["BATCHGANG_CHECKPOINT_DIR"])


def whole_checkpoints():
    """Oldest first."""
    return sorted(CHECKPOINTS.glob("step-*"))


def save(model, optimizer, step):
    draft = CHECKPOINTS / "draft"
    if dist.get_rank() == 0:
        shutil.rmtree(draft, ignore_errors=True)  # what an interrupted save left
    dist.barrier()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=draft)  # a shard per rank
    if dist.get_rank() == 0:  # `save` has returned, so every rank's shard is on the disk
        draft.rename(CHECKPOINTS / f"step-{step:09}")
        for old in whole_checkpoints()[:-1]:
            shutil.rmtree(old)


def resume(model, optimizer):
    """Returns the number of steps that are done."""
    found = [whole_checkpoints()[-1:]]
    dist.broadcast_object_list(found)  # rank 0's view, as a node may have cached an older listing
    if not found[0]:
        return 0
    [latest] = found[0]
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=latest)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return int(latest.name.removeprefix("step-"))


def batch(step, device):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, 16, generator=generator).to(device)
    return inputs, inputs[:, :4].sum(dim=1, keepdim=True).sin()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=200)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    say = print if dist.get_rank() == 0 else lambda text: None

    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    # DDP regroups the gradients after one pass. With over two ranks, that changes how sums round.
    model(batch(0, device)[0]).sum().backward()
    optimizer.zero_grad()
    done = resume(model, optimizer)
    say(f"resumed after step {done}" if done else "starting afresh")

    for step in range(done + 1, options.steps + 1):
        inputs, targets = batch(step, device)
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % options.save_every == 0 or step == options.steps:
            save(model, optimizer, step)
            say(f"saved step {step}, loss {loss.item():.4f}")

    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    say(f"weights {hashlib.sha256(flat.numpy().tobytes()).hexdigest()[:16]}")
    del model  # it holds the process group, whose threads must end before Python does
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
