"""Wrote `lightning-progress`, from the middle of an epoch and of an accumulation. Never rewrite it."""

import os
from pathlib import Path

import lightning
import torch

from tensorkeep.integrations import LightningCheckpointIO


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(2, 1))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


class Save(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (0, 2):
            trainer.save_checkpoint("lightning-progress")


def fit(*callbacks, start=None):
    torch.manual_seed(0)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    sizes = {"max_epochs": 2, "accumulate_grad_batches": 2}
    trainer = lightning.Trainer(
        accelerator="cpu", plugins=[LightningCheckpointIO()], callbacks=list(callbacks), **quiet, **sizes
    )
    loader = torch.utils.data.DataLoader(torch.arange(12.0).view(6, 2), shuffle=True)
    trainer.fit(net := Net(), loader, ckpt_path=start)
    return net.state_dict()


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    fit(Save())
