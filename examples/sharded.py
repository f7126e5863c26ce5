"""Trains a small network with FSDP2. Stop it in any way, and start it again on any number of processes.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/sharded.py runs/sharded
torchrun --nproc-per-node=3 --master-addr=127.0.0.1 examples/sharded.py runs/sharded
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tensorkeep as tk


def train(directory: str, steps: int, save_every: int, device: str) -> None:
    torch.manual_seed(0)
    points = torch.rand(4800, 2) * 6
    samples = TensorDataset(points, points.sin().prod(dim=1, keepdim=True))
    model = nn.Sequential(
        nn.Linear(2, 100), nn.GELU(), nn.Dropout(0.01), nn.Linear(100, 100), nn.GELU(), nn.Linear(100, 1)
    )
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = tk.ResumableLoader(DataLoader(samples, batch_size=32, sampler=DistributedSampler(samples)))
    state = {"model": model, "optimizer": optimizer, "data": data, "rng": tk.RandomState()}
    torch.manual_seed(dist.get_rank())  # so that each rank has its own dropout

    with tk.CheckpointManager(
        directory, every_steps=save_every, keep_last=2, save_on_signals=[signal.SIGTERM], distributed=True
    ) as manager:
        done = manager.resume(state)
        for step, (inputs, targets) in zip(range(done + 1, steps + 1), data.forever(), strict=False):
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if dist.get_rank() == 0:
                print(f"step {step} of {steps}, epoch {data.epoch}, loss {loss.item():.4f}", flush=True)
            manager.maybe_save(step, state, force=step == steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    train(**vars(options))
    dist.destroy_process_group()
