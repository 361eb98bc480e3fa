"""Plain DistributedDataParallel: an ordinary torchrun script."""

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it later, it keeps the process group alive
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"  # "cuda" is this rank's own GPU
dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)
inputs = torch.randn(256, 16)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
sampler = DistributedSampler(data)
batches = DataLoader(data, batch_size=16, sampler=sampler)

model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in batches:
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

del model  # it holds the process group, whose threads must end before Python does
dist.destroy_process_group()
