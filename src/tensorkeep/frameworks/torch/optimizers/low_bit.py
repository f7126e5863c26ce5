"""Moments that are tensor subclasses, as in torchao's optimizers. A new optimizer has none to be filled."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.contract.places import CannotTake, Place, Plan
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors import dense, dtensors, new_subclasses, place_apart, subclasses
from tensorkeep.frameworks.torch.tensors.subclass_shards import name_of
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node, children_of


def blank_moment(optimizer: Any, parameter: Any, plan: Plan, stored: Node, name: Any) -> Place:
    """Returns the place of a new tensor for a stored moment, such as the optimizer would make itself."""
    if isinstance(inner := getattr(optimizer, "optim", None), torch.optim.Optimizer):
        optimizer = inner  # ZeRO leaves the moments to the optimizer that it steps.
    is_sharded = dtensors.is_dtensor(parameter)
    local = private.shard_of(parameter) if is_sharded else parameter
    shard = children_of(stored).get(name_of(dtensors.regions_of(parameter))) if is_sharded else stored
    device = dense.real_device(local)
    if is_sharded and local.is_meta:
        device = parameter.device_mesh.device_type
    if subclasses.is_subclass(local) and shard is not None and _is_like(shard, local, plan):
        moment = subclasses.copy_of(local)
        private.unmark_parameter(moment)
    elif private.makes_low_bit_moments(optimizer) and not isinstance(shard, Tensor):
        like = torch.empty(local.shape, dtype=local.dtype, device=device)
        # On more ranks a shard may be too small for torchao to quantize it, but the stored one has been.
        is_even = not is_sharded or len(dtensors.shard_shapes(parameter)) == 1
        moment = private.low_bit_moment(optimizer, like, name == "exp_avg", even_if_small=is_even)
        if not is_sharded and not subclasses.is_subclass(moment):
            raise CannotTake(
                f"{subclasses.described(stored)} is stored, but the optimizer's blocks do not fit it"
            )
    elif shard is None:
        moment = torch.empty(local.shape, dtype=local.dtype, device=device)  # It fits only if it is empty.
    else:
        moment = new_subclasses.blank_for(shard, plan, lambda cls: _can_use(optimizer, cls, plan), device)
    return place_apart(private.dtensor_like(parameter, moment) if is_sharded else moment, plan.live)


def _is_like(stored: Node, parameter: Any, plan: Plan) -> bool:
    """Says whether a stored moment is of its parameter's own kind, as `zeros_like` makes it."""
    return not isinstance(subclasses.pair(place_apart(parameter, plan.live), stored, ""), str)


def _can_use(optimizer: Any, cls: type, plan: Plan) -> bool:
    """Says whether the program vouches for this class of moment. Raises if the optimizer cannot use it."""
    package = type(optimizer).__module__.partition(".")[0]
    if package == "torch":
        if not any(type(each) is cls for group in optimizer.param_groups for each in group["params"]):
            raise CannotTake(f"a {cls.__name__} is stored, which {type(optimizer).__name__} cannot use")
        return True
    is_imported = cls in vars(sys.modules.get(type(optimizer).__module__, sys)).values()
    return (
        is_imported or cls.__module__.partition(".")[0] == package or new_subclasses.is_vouched_for(cls, plan)
    )


def partly_quantized(optimizer: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yields each sharded moment that is plain on this rank and low-bit on another, after its owner and name.

    torchao decides by the size of each shard, but all ranks must store a tensor in one form.
    """
    if not private.makes_low_bit_moments(optimizer):
        return
    for parameter, state in optimizer.state.items():
        if not dtensors.is_dtensor(parameter) or len(shapes := dtensors.shard_shapes(parameter)) == 1:
            continue
        trials = (
            private.low_bit_moment(optimizer, torch.empty(each, device="meta"), True) for each in shapes
        )
        if any(map(subclasses.is_subclass, trials)):
            yield from ((parameter, name, each) for name, each in state.items() if dtensors.is_dtensor(each))
