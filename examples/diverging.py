"""Trains a small network with a learning rate that keeps rising, until the run diverges.

python examples/diverging.py runs/night                    # ends with a loss of NaN
tensorkeep health runs/night                               # when and where it went wrong
tensorkeep report runs/night -o report.html
tensorkeep rollback runs/night --to best --yes
python examples/diverging.py runs/night --highest-rate 0.02   # goes on from there, and ends well
"""

import argparse
import logging

import torch

import tensorkeep as tk


class Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, 2 * width), torch.nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.5 * self.down(torch.nn.functional.gelu(self.up(x)))


def train(directory: str, blocks: int, steps: int, highest_rate: float) -> None:
    torch.manual_seed(0)
    teacher = torch.randn(16, 16) / 4
    model = torch.nn.Sequential(*(Block(16) for _ in range(blocks)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    state = {"model": model, "optimizer": optimizer, "rng": tk.RandomState()}

    with tk.CheckpointManager(directory, every_steps=50, keep_last=20, keep_best=tk.Best("loss")) as manager:
        for step in range(manager.resume(state) + 1, steps + 1):
            optimizer.param_groups[0]["lr"] = min(0.01 * 1.018**step, highest_rate)
            inputs = torch.randn(64, 16)
            loss = torch.nn.functional.mse_loss(model(inputs), torch.tanh(inputs @ teacher))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            manager.maybe_save(step, state, metrics={"loss": loss.item()}, force=step == steps)
            if step == steps:
                print(f"step {step}, loss {loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--highest-rate", type=float, default=10.0)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    train(**vars(parser.parse_args()))
