"""Lightning ranks that fall out of step in mid-epoch, over a logged metric."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader


class SaveTheBest(lightning.Callback):
    best = float("inf")

    def on_train_batch_end(self, trainer, *_):
        if (loss := trainer.callback_metrics["loss"]) < self.best:
            self.best = loss
            trainer.save_checkpoint("best.ckpt")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if sys.argv[1] == "synchronizes alone":
            if index == 3 and self.global_rank == 1:
                self.log("rare", 1.0, sync_dist=True, prog_bar=True)
            self.log("loss", 1.0)
        else:  # only rank 1's keeps improving
            self.log("loss", -float(index if self.global_rank == 1 else min(index, 2)))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    max_epochs=1, callbacks=[SaveTheBest()], logger=False, enable_checkpointing=False
)
trainer.fit(Model(), DataLoader(torch.ones(16, 4)))
