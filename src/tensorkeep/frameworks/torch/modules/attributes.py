"""Finds the state that a module keeps in plain attributes, and leaves out of its `state_dict()`.

Most such tensors are caches and masks, which the program makes again. They count as state in only three
cases: in a module that would store nothing without them, in a metric of torchmetrics, and as the scales of a
quantized weight.
"""

from __future__ import annotations

import copy
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter

from tensorkeep.contract.places import Builder, ClaimOptions, Part, Place, Plan, TensorPlace
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.modules.structure import TORCH_ATTRIBUTES, Structure
from tensorkeep.frameworks.torch.tensors.subclasses import is_subclass
from tensorkeep.objects.values import AnyValue
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Spec, Tensor, Value
from tensorkeep.tree.nodes import Node, describe, role_of

NOTE = "attributes"
"""The note of a submodule that lists which of its stored children are attributes."""

_TENSOR_ROLES = (roles.TORCH_SPARSE, roles.TORCH_QUANTIZED, roles.TORCH_SUBCLASS)
_NUMBERS = (bool, int, float)
_SCALE = re.compile("scale|absmax|zero_point")


class Attribute(AnyValue):
    """The place of one such attribute. A checkpoint may lack it.

    It is open, since such state may grow, or start as `None`.
    """

    bookkeeping = True

    def __init__(self, owner: Place, name: str, live: Place | None = None) -> None:
        super().__init__(live)
        self._owner = owner
        self._name = name
        self.is_due = False
        """Whether this plan gives it a value."""

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        self.bookkeeping = False  # Once something is stored for it, it counts as a real match.
        live = self.live if _has_fixed_shape(self._owner.target, self._name) else None
        if isinstance(live, Tensor) and getattr(stored, "shape", None) != live.shape:
            plan.mismatch(key, f"{describe(stored)} is stored, but the state has {live.spec}")
        elif plan.begin(Part(self._owner, self._name, stored, key)):
            # Asking the plan gives the value only once, even if this restore makes the attribute.
            self.is_due = True
            self._claim(stored, key, plan)

    def _claim(self, stored: Node, key: str, plan: Plan) -> None:
        super().match(stored, key, plan)

    def result(self, builder: Builder) -> Any:
        return super().result(builder) if self.is_due else self.target

    def put(self, value: Any) -> None:
        """Sets the attribute to its restored value."""
        holder, name = _holder_of(self._owner.target, self._name)
        value = in_form_of(self.target, value)
        forget_result(holder)
        if is_metric(holder):
            # The states of a collection's metrics are stored tied. Left so, a new collection would update the
            # shared state once for each metric.
            value = copy.deepcopy(value)
        setattr(holder, name, value)


class LateBuffer(Attribute):
    """The place of a buffer that is `None` in a new module, and had been set in the stored one."""

    def _claim(self, stored: Node, key: str, plan: Plan) -> None:
        is_unset = isinstance(stored, Value) and stored.value is None
        if is_unset or isinstance(stored, Tensor) or role_of(stored) in _TENSOR_ROLES:
            plan.claim(stored, key, options=ClaimOptions(self._allocate))
        else:
            plan.mismatch(key, f"{describe(stored)} is stored, but the state has a buffer")

    def _allocate(self, plan: Plan, spec: Spec, name: str, live: Place | None) -> TensorPlace:
        module = self._owner.target
        return plan.new_tensor("torch", spec, next(chain(module.parameters(), module.buffers()), None))


def unset_buffers(module: Module) -> list[str]:
    """Returns the names of the module's persistent buffers that are `None`, and that it may yet set."""
    unset = [name for name, each in private.buffers_of(module).items() if each is None]
    # A norm that tracks no statistics has them as `None` for good, and would use any that it was given.
    if not unset or getattr(module, "track_running_stats", None) is False:
        return []
    return [name for name in unset if name not in private.unsaved_buffers(module)]


def in_form_of(live: Any, value: Any) -> Any:
    """Returns a restored value in the type that the module expects.

    Flat formats turn tensors and numbers into arrays, and lists into dicts. This undoes that.
    """
    if isinstance(value, np.ndarray):
        return value.item() if type(live) in _NUMBERS and not value.ndim else torch.from_numpy(value)
    if type(value) is dict and type(live) is list and all(str(name).isdecimal() for name in value):
        return [in_form_of(None, value[name]) for name in sorted(value, key=int)]
    return value


def may_set(module: Module, name: Any) -> bool:
    """Says whether a checkpoint may set this attribute. It must not replace a method, a layer or the like."""
    if type(name) is not str or name in TORCH_ATTRIBUTES:
        return False
    holder, name = _holder_of(module, name)
    if holder is not module and not isinstance(holder, torch.Tensor):
        return False
    live = getattr(holder, name, None)
    return _is_data(live) or (isinstance(live, torch.Tensor) and not isinstance(live, Parameter))


def is_metric(module: Any) -> bool:
    """Says whether the module is a metric of torchmetrics, without importing that."""
    return isinstance(module, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def is_open_state(module: Any, name: str) -> bool:
    """Says whether the name is a metric's state that updates may give another shape or length."""
    states = private.metric_defaults(module) if is_metric(module) else ()
    return name in states and not _has_fixed_shape(module, name)


def forget_result(module: Module) -> None:
    """Clears a metric's cached result, which it would otherwise go on giving after the restore."""
    if is_metric(module):
        private.clear_metric_result(module)


def stores_nothing(structure: Structure, state_dict: Mapping[str, Any]) -> bool:
    """Says whether the module has neither values in its `state_dict()` nor parameters.

    A module that has parameters and gives none means them to be left out.
    """
    return not state_dict and not any(True for _ in structure.parts[""].module.parameters())


def of_lone_module(
    structure: Structure, state_dict: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each prefix with the attributes to store there, unless the module is an ordinary model.

    This applies only if the outermost module is a metric, a collection of them, or would store nothing.
    """
    root, is_bare = structure.parts[""].module, stores_nothing(structure, state_dict)
    collection = getattr(sys.modules.get("torchmetrics"), "MetricCollection", ())
    if not (is_bare or is_metric(root) or isinstance(root, collection)):
        return
    for prefix, (module, *_) in structure.parts.items():
        found = {name: value for name, value in _data_of(module) if prefix + name not in state_dict}
        if is_metric(module):
            states = private.metric_defaults(module)
            if not states or any(prefix + name not in state_dict for name in states):
                names = [name for name in found if name in states or holds_tensors(found[name])]
                names += [name for name in private.METRIC_COUNTERS if name in found]
                yield prefix, {name: found[name] for name in names if name not in private.METRIC_CACHES}
        elif is_bare and any(map(holds_tensors, found.values())):
            yield prefix, found  # Its numbers are included, since a sum is of no use without its count.


def scales_of(module: Module, prefix: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the scales that `state_dict()` lacks for the module's weights of 8 bits or less.

    They are attributes of the module or of the weight itself.
    """
    weights = {
        name: tensor
        for name, tensor in private.tensors_of(module)
        if prefix + name in state_dict and tensor is not None and _is_quantized(name, tensor)
    }
    if not weights:
        return {}
    found = dict(_data_of(module))
    for name, weight in weights.items():
        found |= {f"{name}.{each}": value for each, value in vars(weight).items() if _is_data(value)}
    return {
        name: value
        for name, value in found.items()
        if _SCALE.search(name)
        and prefix + name not in state_dict
        and (holds_tensors(value) or type(value) is float)
    }


def holds_tensors(value: Any) -> bool:
    """Says whether the value is a tensor, or a container with one at any depth."""
    return isinstance(value, torch.Tensor) or any(map(holds_tensors, _items_of(value) or ()))


def _is_quantized(name: str, tensor: torch.Tensor) -> bool:
    """Says whether a parameter or a buffer looks like a weight of 8 bits or less."""
    if tensor.dtype.itemsize > 1 or tensor.dtype is torch.bool or is_subclass(tensor):
        return False
    # A buffer of bytes under any other name is more likely a mask.
    return tensor.dtype.is_floating_point or isinstance(tensor, Parameter) or "weight" in name


def _has_fixed_shape(module: Any, name: str) -> bool:
    """Says whether the name is a metric's state whose default has several elements."""
    default = private.metric_defaults(module).get(name) if is_metric(module) else None
    return isinstance(default, torch.Tensor) and default.numel() > 1


def _holder_of(module: Module, name: str) -> tuple[Any, str]:
    """Returns the object that has an attribute, and its name there. In "weight.scale" that is the weight."""
    weight, _, name = name.rpartition(".")
    return getattr(module, weight, None) if weight else module, name


def _data_of(module: Module) -> Iterator[tuple[str, Any]]:
    """Yields the module's buffers and attributes that are data, except for text and torch's own."""
    for name, value in (*private.buffers_of(module).items(), *vars(module).items()):
        if name not in TORCH_ATTRIBUTES and not isinstance(value, str) and _is_data(value):
            yield name, value


def _is_data(value: Any, depth: int = 0) -> bool:
    """Says whether the value is made only of plain values and real tensors.

    A parameter does not count, since it belongs to another module.
    """
    if isinstance(value, torch.Tensor):
        return not isinstance(value, Parameter) and not value.is_meta
    if (items := _items_of(value)) is None:
        return value is None or type(value) in (*_NUMBERS, str)
    return depth < 8 and all(_is_data(item, depth + 1) for item in items)


def _items_of(value: Any) -> Any:
    """Returns all that a plain container holds, including its keys, or `None` for anything else."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if type(value) in (list, tuple, deque) else None
