"""Refuses the first FSDP. Its shards pass for whole tensors, and its `state_dict()` waits for every rank."""

import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from tensorkeep.state.places import CannotStore

_ADVICE = (
    "FullyShardedDataParallel (FSDP1) has flattened and sharded its parameters. Use fully_shard() instead, "
    "or the dicts of torch.distributed.checkpoint.state_dict.get_state_dict() with full_state_dict=True."
)


def refuse_wrappers(modules: Iterable[Any]) -> None:
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if wrapper and any(isinstance(each, wrapper) and each.world_size > 1 for each in modules):
        raise CannotStore(_ADVICE)


def refuse_flattened(parameters: Iterable[Any]) -> None:
    if any(vars(each).get("_fsdp_flattened") for each in parameters) and dist.get_world_size() > 1:
        raise CannotStore(_ADVICE)
