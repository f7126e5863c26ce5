"""Wrote the checkpoint `pretrained`, with the notes of the Hugging Face libraries. Never rewrite it."""

from pathlib import Path

import peft
import torch
from diffusers.training_utils import EMAModel
from transformers import GPT2Config, GPT2LMHeadModel

import tensorkeep as tk

torch.manual_seed(0)
sizes = {"vocab_size": 3, "n_embd": 2, "n_layer": 0, "n_head": 1, "n_positions": 2}
model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
ema = EMAModel(model.parameters())
for shadow in ema.shadow_params:
    shadow.fill_(0.5)
base = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
adapted = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["0"]))
tk.save(Path(__file__).parent / "pretrained", {"model": model, "ema": ema, "adapted": adapted})
