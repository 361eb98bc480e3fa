"""Lightning, with no word of nodes, devices, strategy or ClusterEnvironment."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.layers(x), y)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
lightning.Trainer(max_epochs=3).fit(Regression(), DataLoader(data, batch_size=16, shuffle=True))

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()  # its threads must end before Python does
