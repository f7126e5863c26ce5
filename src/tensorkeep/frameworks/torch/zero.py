"""`ZeroRedundancyOptimizer`, which is stored as the optimizer that it wraps. A rank has some of its state."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from tensorkeep.frameworks.torch.exact_load import load_exactly
from tensorkeep.frameworks.torch.optimizers import OptimizerPlace
from tensorkeep.source.values import class_name
from tensorkeep.state.places import CannotStore, Place

if TYPE_CHECKING:
    from tensorkeep.state.walk import Walk


def is_zero(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ()))


class _ZeroPlace(OptimizerPlace):
    def __init__(self, zero: Any, state_dict: dict[str, Any]) -> None:
        super().__init__(zero, state_dict)
        self.notes["class"] = class_name(type(zero.optim))
        self._own = set(_parameters_of(zero.optim))

    def _has_state_of(self, parameter: torch.Tensor) -> bool:
        return parameter in self._own

    def _load(self, state_dict: dict[str, Any]) -> None:
        zero, local = self.target, self.target.optim
        states = {self._parameters[number]: each for number, each in state_dict["state"].items()}
        own = local.state_dict()
        own["state"] = {at: states[each] for at, each in enumerate(_parameters_of(local)) if each in states}
        own["param_groups"] = [
            given | {"params": live["params"]}
            for given, live in zip(state_dict["param_groups"], own["param_groups"], strict=True)
        ]
        load_exactly(local, own)
        zero._sync_param_groups(local.param_groups, zero.param_groups)


def describe_zero(zero: Any, key: str, walk: Walk) -> Place:
    if zero._overlap_with_ddp:
        raise CannotStore("with overlap_with_ddp=True, its state is out of reach. Turn that off.")
    if walk.saving and walk.ranks < zero.world_size:
        if not zero._all_state_dicts:
            raise CannotStore(
                "it is sharded across processes, and this one has only a part of it. "
                "Make the call on every rank, with distributed=True."
            )
        return _ZeroPlace(zero, zero.state_dict()).announce(key, walk)  # as consolidate_state_dict() left it
    held = zero.optim.state
    state = {number: held[each] for number, each in enumerate(_parameters_of(zero)) if each in held}
    return _ZeroPlace(zero, Optimizer.state_dict(zero) | {"state": state}).announce(key, walk)


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
