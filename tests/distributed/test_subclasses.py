"""Tensor subclasses inside DTensors come back on the same ranks, and on others where that is exact."""

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, seeded_normal
from ranks import on_ranks
from subclasses import Scaled, parts_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard

import tensorkeep as tk

pytestmark = [pytest.mark.processes, pytest.mark.on_host]

OPTIMIZERS = ("AdamW8bit", "AdamW4bit", "AdamWFp8")


def training(name, seed, rows=128, **options):
    from torchao import optim

    torch.manual_seed(seed)
    model = nn.Linear(64, rows)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": getattr(optim, name)(model.parameters(), **options)}


def with_zero(seed):
    from torchao.optim import AdamW8bit

    torch.manual_seed(seed)
    model = nn.Linear(64, 128)
    return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), AdamW8bit)}


def train_once(state):
    with torch.compiler.set_stance("force_eager"):
        state["optimizer"].zero_grad()
        state["model"](seeded_normal(4, 64, seed=0)).square().sum().backward()
        state["optimizer"].step()
    return state


def train(state):
    train_once(state)
    return parts_of([state["model"].state_dict(), state["optimizer"].state_dict()["state"]])


def moment_of(state):
    moment = state["optimizer"].state[state["model"].weight]["exp_avg"]
    return (moment._local_tensor if isinstance(moment, DTensor) else moment).dequantize()


def own_subclasses(seed):
    mesh = init_device_mesh("cpu", (2,))
    shard, copy = (Scaled.of(seeded_normal(2, 3, seed=each)) for each in (seed + dist.get_rank(), seed))
    plain = (
        DTensor.from_local(torch.zeros(2, 3), mesh, [Shard(0)]),
        DTensor.from_local(torch.zeros(2, 3), mesh, [Replicate()]),
    )
    return [
        DTensor(local, like._spec, requires_grad=False)
        for local, like in zip((shard, copy), plain, strict=True)
    ]


def on_two_ranks(rank, folder):
    moments = {}
    # Of 129 rows, torchao quantizes only the second rank's shard.
    for name, rows in [*((name, 128) for name in OPTIMIZERS), ("AdamW8bit", 129)]:
        saved, live, path = training(name, 0, rows), training(name, 1, rows), folder / f"{name}-{rows}"
        train(saved)
        tk.save(path, saved, distributed=True)
        if rows == 128:
            moments[name] = moment_of(saved)
        expected = train(saved)
        for _ in ("new", "has stepped"):
            tk.restore(path, live, distributed=True).assert_consumed()
            assert_same(train(live), expected)

    tk.restore(folder / "one", live := training("AdamW4bit", 1), distributed=True).assert_consumed()
    moments["from one"] = moment_of(live)
    # torchao itself would leave shards of this size plain.
    tk.restore(folder / "small", live := training("AdamW8bit", 1, 64), distributed=True)
    moments["small"] = moment_of(live)
    tk.save(folder / "small again", live, distributed=True)
    tk.restore(folder / "small again", again := training("AdamW8bit", 2, 64), distributed=True)
    assert_same(train(again), train(live))
    with pytest.raises(tk.MismatchError, match="cannot be cut"):
        tk.restore(folder / "one", training("AdamW4bit", 1, block_size=64), distributed=True)

    saved, live = with_zero(0), with_zero(1)
    train_once(saved)
    tk.save(folder / "zero", saved, distributed=True)
    tk.restore(folder / "zero", live, distributed=True)
    assert_same(train_once(live)["model"].state_dict(), train_once(saved)["model"].state_dict())

    saved, live = own_subclasses(0), own_subclasses(5)
    with pytest.raises(tk.UnsupportedError, match="distributed=True"):
        tk.save(folder / f"alone-{rank}", saved)
    tk.save(folder / "own", saved, distributed=True)
    tk.restore(folder / "own", live, distributed=True).assert_consumed()
    assert_same(parts_of(live), parts_of(saved))
    return moments


def test_quantized_shards(tmp_path):
    pytest.importorskip("torchao")
    train(alone := training("AdamW4bit", 0))
    tk.save(tmp_path / "one", alone)
    train(small := training("AdamW8bit", 0, 64))
    tk.save(tmp_path / "small", small)
    shards = on_ranks(2, on_two_ranks, tmp_path)
    assert_same(torch.cat([each["small"] for each in shards]), moment_of(small))
    assert_same(torch.cat([each["from one"] for each in shards]), moment_of(alone))
    for name in OPTIMIZERS:
        tk.restore(tmp_path / f"{name}-128", live := training(name, 1)).assert_consumed()
        assert_same(moment_of(live), torch.cat([each[name] for each in shards]))
        train(live)
    with pytest.raises(tk.MismatchError, match="optimizer"):
        tk.restore(tmp_path / "AdamW8bit-129", training("AdamW8bit", 1, 129))
    with pytest.raises(tk.MismatchError, match="cannot be cut"):
        tk.restore(tmp_path / "own", [Scaled.of(torch.ones(4, 3)), Scaled.of(torch.ones(2, 3))])
