"""DeepSpeed with ZeRO stage 1. It runs as it is, or under `deepspeed`."""

import time

import deepspeed
import torch
from torch import nn
from torch.utils.data import TensorDataset

inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
engine, _, batches, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    training_data=TensorDataset(inputs, inputs.sum(1, keepdim=True)),
    config={"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 1}},
)

for epoch in range(3):
    for x, y in batches:
        loss = nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        engine.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

torch.distributed.destroy_process_group()
time.sleep(1)  # DeepSpeed keeps gloo's threads alive, and they must be idle when Python ends
