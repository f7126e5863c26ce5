"""`TrainerMixin` under DDP and FSDP2, on real processes."""

import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny_models import tiny_gpt
from trainers import Noisy, accelerate, launch, logs_of, transformers, with_lora

import tensorkeep as tk

pytestmark = [pytest.mark.processes, pytest.mark.slow]


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **sizes))


def shard_with_accelerate(trainer, saving):
    """Turns on what `fsdp=True` does on a GPU. accelerate ignores that argument on the CPU."""
    trainer.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=saving
    )
    for state in (trainer.accelerator.state, accelerate.PartialState()):
        state.distributed_type = accelerate.DistributedType.FSDP
    trainer.is_fsdp_enabled = True


def sharded_as_it_loads(folder, ranks):
    options = {"distributed_config": transformers.DistributedConfig(fsdp_size=ranks)} if ranks > 1 else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def train(folder, kind, resume=None, **options):
    accelerate.state.AcceleratorState._reset_state(True)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    model = {
        "DDP": tiny_gpt,
        "DDP with LoRA": lambda: with_lora(tiny_gpt()),
        "FSDP2": llama,
        "FSDP2 with LoRA": lambda: with_lora(llama(), target_modules=["q_proj"], fan_in_fan_out=False),
        "from_pretrained": lambda: sharded_as_it_loads(folder.parent / "base", ranks),
    }[kind]
    options |= {"per_device_train_batch_size": 4 // ranks, "max_steps": 7, "save_steps": 3}
    trainer = launch(folder, model=model, **options)
    if "FSDP2" in kind and ranks > 1:
        shard_with_accelerate(trainer, "SHARDED_STATE_DICT" if "LoRA" in kind else "FULL_STATE_DICT")
    rows, step = [], trainer.training_step
    trainer.training_step = lambda m, inputs, *rest: (
        rows.append(inputs["labels"].tolist()),
        step(m, inputs, *rest),
    )[1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume)
    weights = {
        name: (each.full_tensor() if hasattr(each, "full_tensor") else each).numpy().copy()
        for name, each in trainer.model.state_dict().items()
    }
    return {
        "weights": weights,
        "logs": logs_of(trainer),
        "rows": rows,
        "warned": [str(w.message) for w in caught],
    }


def join(rank):
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


KINDS = ["DDP", "DDP with LoRA", "FSDP2", "FSDP2 with LoRA", "from_pretrained"]


def two_ranks(rank, folder):
    join(rank)
    found = {}
    for kind in KINDS:
        found[kind] = train(folder / kind, kind)
        found[kind, "resumed"] = train(folder / f"{kind} resumed", kind, folder / kind / "checkpoint-3")
    found["noisy"] = train(folder / "noisy", "DDP", data=Noisy)
    if rank == 0:  # The other rank checks this file, so both must learn of its finding.
        for step in (6, 7):
            next(Path(folder, f"noisy/checkpoint-{step}/tensorkeep").glob("*-1-0.safetensors")).write_bytes(
                b""
            )
    dist.barrier()
    found["noisy", "resumed"] = train(folder / "noisy", "DDP", True, data=Noisy)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    llama().save_pretrained(folder / "base")
    return on_ranks(2, two_ranks, folder)


@pytest.mark.parametrize("kind", [*KINDS, "noisy"])
def test_two_ranks_resume_exactly(results, kind):
    for found in results:
        whole, resumed = found[kind], found[kind, "resumed"]
        torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)
        assert (resumed["logs"], resumed["rows"]) == (whole["logs"], whole["rows"][3:])


@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_goes_on_from_two(results, folder, kind):
    alone = train(folder / f"{kind} alone", kind, folder / kind / "checkpoint-3")
    together = [
        first + second for first, second in zip(*(each[kind]["rows"] for each in results), strict=True)
    ]
    assert alone["rows"] == together[3:]
    assert any("on 2 ranks, and are now 4 on 1" in line for line in alone["warned"])
    if kind in ("FSDP2", "from_pretrained"):  # These have no dropout, so only the order of the sums differs.
        torch.testing.assert_close(alone["weights"], results[0][kind]["weights"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["FSDP2", "from_pretrained"])
def test_sharded_run_leaves_a_folder_that_loads(results, folder, kind):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / kind / "checkpoint-7")
    weights = {name: each.numpy() for name, each in loaded.state_dict().items()}
    torch.testing.assert_close(weights, results[0][kind]["weights"], rtol=0, atol=0)
    tk.verify(folder / kind)
