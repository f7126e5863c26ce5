"""Fits the tensors of a parameter's optimizer state to that parameter: shape, dtype, device and strides."""

from __future__ import annotations

from typing import Any

import torch

from tensorkeep.contract.places import Place, Plan, TensorPlace
from tensorkeep.frameworks.torch.tensors import dense, dtensors, subclasses
from tensorkeep.tree.casts import cast, check_casts
from tensorkeep.tree.dtypes import DType
from tensorkeep.tree.entry import Spec, Tensor
from tensorkeep.tree.nodes import Node, children_of, join

# torch keeps these in float32, whatever the parameter's dtype is.
_SCALARS = ("step", "mu_product", "eta", "mu")


def fit_shape(optimizer: Any, shape: tuple[int, ...], saved_shape: list[int] | None, state: Node) -> bool:
    """Says whether a stored state can be that of a parameter of this shape."""
    if saved_shape is not None:
        return list(shape) == saved_shape
    # A plain state_dict records no shapes, but moments have their parameter's shape or broadcast to it.
    moments = [node.shape for node in children_of(state).values() if isinstance(node, Tensor) and node.shape]
    if not moments or isinstance(optimizer, torch.optim.LBFGS):
        return True
    return any(
        len(moment) == len(shape) and all(n in (1, m) for n, m in zip(moment, shape, strict=True))
        for moment in moments
    )


def check_range(state: Node, old: DType, parameter: Any, key: str) -> None:
    """Raises if casting the moments from the dtype `old` to the parameter's dtype would overflow."""
    moments = [(name, node) for name, node in children_of(state).items() if isinstance(node, Tensor)]
    check_casts(
        cast(node, parameter.dtype, join(key, name))
        for name, node in moments
        if node.dtype == old and name not in _SCALARS
    )


def cast_state(state: dict[Any, Any], old: torch.dtype, new: torch.dtype) -> dict[Any, Any]:
    """Returns a parameter's state with its moments cast from `old` to `new`, as the parameter was.

    A step fails unless the moments that had their parameter's dtype still have it.
    """
    result = dict(state)
    for name, value in state.items():
        if torch.is_tensor(value) and value.dtype == old and name not in _SCALARS:
            result[name] = value.to(new)
    return result


def allocate(
    tied: set[Any], parameter: torch.Tensor, plan: Plan, spec: Spec, name: str, live: Place | None
) -> TensorPlace:
    """Returns the tensor to fill for one entry of a parameter's state, reusing the live one if it suits.

    A moment must have its parameter's strides, or fused kernels go silently wrong. The places in `tied` are
    shared with other keys, and are never reused.
    """
    if spec.traits.get("framework", "torch") != "torch":
        return plan.new_tensor(spec.traits["framework"], spec)
    like_parameter = spec.shape == parameter.shape and parameter.layout is torch.strided and name != "step"
    if dtensors.is_dtensor(parameter) and (like_parameter or spec.shape):
        if isinstance(live, dtensors.DTensorPlace) and live not in tied and live.accepts(spec):
            return live
        return dtensors.new_like(parameter, spec) or plan.new_tensor("numpy", spec)
    if isinstance(live, dense.TorchTensor) and live not in tied and live.accepts(spec):
        moment = live.target
        if not moment.is_meta and (not like_parameter or moment.stride() == parameter.stride()):
            return live
    # Step counts and other scalars live on the host unless the optimizer had moved them.
    on_host = not like_parameter and not spec.shape and "device" not in spec.traits
    layout_of = parameter if like_parameter and not subclasses.is_subclass(parameter) else None
    place = dense.new_tensor(spec, "cpu" if on_host else dense.real_device(parameter), layout_of)
    return place or plan.new_tensor("numpy", spec)
