"""Fits a small network with DDP, and saves it to out/. It knows nothing of batchgang."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it later, it keeps the process group alive
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # each rank draws its own data
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
for step in range(1, 101):
    inputs = torch.randn(64, 8)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}  lr {options.lr}  loss {loss.item():.4f}")

if dist.get_rank() == 0:
    Path("out").mkdir(exist_ok=True)
    torch.save(model.module.state_dict(), "out/model.pt")
del model  # it holds the process group, whose threads must end before Python does
dist.destroy_process_group()
