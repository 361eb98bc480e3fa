"""accelerate. It runs as it is, or under `accelerate launch`."""

import torch
import torch.distributed.nn  # if torch imports it later, it keeps the process group alive
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()

inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
model, optimizer, batches = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), lr=0.01),
    DataLoader(data, batch_size=16, shuffle=True),
)

for epoch in range(3):
    for x, y in batches:
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")

accelerator.free_memory()
del model  # it holds the process group, whose threads must end before Python does
accelerator.end_training()
