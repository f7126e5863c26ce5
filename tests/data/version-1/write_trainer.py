"""Wrote the run `trainer`, an `output_dir` of `TrainerMixin` with an adapter. Never rewrite it."""

import os
from pathlib import Path

import peft
import torch
import transformers

from tensorkeep.integrations import TrainerMixin


class Trainer(TrainerMixin, transformers.Trainer): ...


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        torch.nn.init.constant_(self.layer.weight, 0.5)
        torch.nn.init.constant_(self.layer.bias, 0.25)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def launch(folder):
    transformers.set_seed(0)
    model = peft.get_peft_model(Net(), peft.LoraConfig(r=1, target_modules=["layer"], lora_dropout=0.5))
    sizes = {"max_steps": 4, "save_steps": 1, "per_device_train_batch_size": 1}
    args = transformers.TrainingArguments(folder, learning_rate=0.1, use_cpu=True, disable_tqdm=True, **sizes)
    return Trainer(model, args, train_dataset=[{"x": torch.tensor([1.0, n])} for n in range(3)])


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_training_stop = True


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    trainer = launch("trainer")
    trainer.add_callback(Stop())
    trainer.train()
