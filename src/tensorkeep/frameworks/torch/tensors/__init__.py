"""PyTorch's tensors: how each kind gives its bytes, and takes them back.

This file chooses between the kinds, which are in `dense`, `dtensors`, `sparse_and_quantized` and
`subclasses`. The bytes of a tensor on an accelerator go through `transfers`, or for a background save through
`pinned_stage`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from tensorkeep.contract.places import CannotStore, Place, Walk
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors import (
    dense,
    dtensors,
    new_subclasses,
    sparse_and_quantized,
    subclasses,
)
from tensorkeep.frameworks.torch.tensors.subclass_shards import ShardsPlace, WholePlace
from tensorkeep.tree.nodes import join

_STRIDED = torch.strided


def describe_tensor(tensor: torch.Tensor, key: str, walk: Walk, as_data: bool = False) -> Place:
    """Returns the place of a tensor of any kind.

    With `as_data`, a parameter is stored as a plain tensor, which is how a module's `state_dict()` gives it.
    """
    if type(tensor) is not torch.Tensor and type(tensor) is not Parameter:
        if is_lazy(tensor):
            return dense.describe_lazy(tensor, key, walk)
        if subclasses.is_subclass(tensor):
            return describe_subclass(tensor, key, walk)
        if dtensors.is_dtensor(tensor):
            return dtensors.describe_dtensor(tensor, key, walk, as_data)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CannotStore(
                f"a {type(tensor).__name__} keeps its values elsewhere. Convert it to a plain tensor, or "
                "give its class __tensor_flatten__ and __tensor_unflatten__."
            )
    if tensor.layout is not _STRIDED or tensor.is_quantized or tensor.is_nested:
        return sparse_and_quantized.describe(tensor, key, walk)
    return dense.describe_dense(tensor, key, walk, as_data)


def describe_subclass(tensor: Any, key: str, walk: Walk) -> Place:
    """Returns the place of a tensor subclass, or of a DTensor that is stored shard by shard as such."""
    place = _subclass_place(tensor)
    if isinstance(place, ShardsPlace) and walk.saving and walk.ranks == 1:
        place.check_whole()
    new_subclasses.note_class(type(tensor), walk)
    if key:
        walk.tensor_keys.setdefault(id(tensor), key)  # An optimizer stores its state under this key.
    return walk.remember(place.unfold(lambda part, name: walk.visit(part, join(key, name), _describe_part)))


def place_apart(tensor: Any, walk: Walk) -> Place:
    """Returns the place of a new subclass or DTensor of them, which is no part of the walked state."""
    return _subclass_place(tensor).unfold(lambda part, _: walk.visit_separately(part))


def _subclass_place(tensor: Any) -> subclasses.SubclassPlace:
    if not dtensors.is_dtensor(tensor):
        return WholePlace(tensor)
    dtensors.refuse_partial(tensor)
    return ShardsPlace(tensor)


def _describe_part(tensor: torch.Tensor, key: str, walk: Walk) -> Place:
    return describe_tensor(tensor, key, walk, as_data=True)


def storage_of(value: Any) -> int | None:
    """Returns a number that all views of one storage share, or `None` for anything but a dense tensor.

    For a DTensor, it goes by the local shard.
    """
    value = private.shard_of(value) if dtensors.is_dtensor(value) else value
    if not isinstance(value, torch.Tensor) or is_lazy(value) or value.layout is not _STRIDED:
        return None
    is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return private.storage_id(value.untyped_storage()) if is_plain and not value.is_quantized else None


def materialise(tensor: torch.Tensor, home: str | None = None) -> None:
    """Gives a meta or expanded tensor memory of its own. It stays the same object, so ties survive."""
    if dtensors.is_dtensor(tensor):
        dtensors.materialise(tensor, home)
    else:
        dense.materialise(tensor, home)
