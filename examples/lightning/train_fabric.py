"""Lightning Fabric, with a bare Fabric()."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

fabric = lightning.Fabric()
fabric.launch()

inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
batches = fabric.setup_dataloaders(DataLoader(data, batch_size=16, shuffle=True))

model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))

for epoch in range(3):
    for x, y in batches:
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
    fabric.print(f"epoch {epoch}: loss {loss.item():.3f}")

del model, optimizer  # they hold the process group, whose threads must end before Python does
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
