"""Restores the layers of bitsandbytes, which give their scales in `state_dict()` but do not load them."""

from __future__ import annotations

import copy
import json
import math
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.frameworks.torch.modules.structure import Structure
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node

_SETTINGS = ".quant_state.bitsandbytes__"


def is_settings(name: str) -> bool:
    """Says whether the name is that of a 4-bit weight's settings, which are JSON in a tensor of bytes.

    With double quantization they include an offset, and so have no fixed length.
    """
    return _SETTINGS in name


def has_no_fixed_shape(name: str) -> bool:
    """Says whether it names the settings, or the scales, which an evaluation on a CPU transposes."""
    return is_settings(name) or name.endswith("weight.absmax")


class QuantizedWeight:
    """The weight of one quantized layer. `scales` names all else that `state_dict()` gives for it."""

    def __init__(self, name: str, layer: Any, scales: list[str]) -> None:
        self.name = name
        self.scales = scales
        self._layer = layer

    def objections(self, taken: Mapping[str, Node]) -> dict[str, str]:
        """Returns, by name, why the stored weight and scales cannot be restored. It is empty if they can."""
        names = [self.name, *(name for name in self.scales if not name.endswith("weight_format"))]
        filled = [name for name in names if name in taken]
        if len(filled) < len(names):
            return dict.fromkeys(filled, "a quantized weight and its scales can only be restored together")
        for name in filter(is_settings, names):
            stored, live = _shape_in(taken[name]), list(self._layer.weight.quant_state.shape)
            if stored != live:
                return dict.fromkeys(filled, f"a weight of {stored} is stored, but the state has {live}")
            scales, blocks = taken[f"{self.name}.absmax"], self._layer.weight.quant_state.absmax.numel()
            if not isinstance(scales, Tensor) or math.prod(scales.shape) != blocks:
                return dict.fromkeys(filled, "it was quantized with another block size")
        return {}

    def put(self, values: Mapping[str, Any]) -> None:
        """Rebuilds a 4-bit weight's quantization state from the restored values.

        Its large tensors have been filled in place, but `state_dict()` gave only copies of the rest.
        """
        if any(is_settings(name) and name in values for name in self.scales):
            weight = self._layer.weight
            parts = {name: torch.as_tensor(values[name]) for name in self.scales}
            # The object is updated in place, since the layer refers to it too.
            vars(weight.quant_state).update(vars(type(weight.quant_state).from_dict(parts, weight.device)))

    def copy_into(self, copies: dict[int, Any]) -> None:
        """Keeps a deep copy of the weight from sharing the original's scales, or using its integers."""
        weight = self._layer.weight
        if (twin := copies.get(id(weight))) is None:
            return
        for holder in (weight, getattr(self._layer, "state", None)):
            if getattr(holder, "CB", None) is not None:
                copies[id(holder.CB)] = twin.data  # type: ignore[union-attr]
        for name, value in vars(weight).items():
            setattr(twin, name, None if name == "module" else copy.deepcopy(value, copies))


def quantized_weights(structure: Structure, state_dict: Collection[str]) -> list[QuantizedWeight]:
    """Returns the weights of the bitsandbytes layers whose scales are in `state_dict`."""
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None:
        return []
    scales: dict[str, list[str]] = {}
    for name in state_dict:
        prefix, found, _ = name.rpartition("weight.")
        if not found and name.endswith(("SCB", "weight_format")):
            prefix, found = name[: name.rfind(".") + 1], name
        part = structure.parts.get(prefix) if found else None
        if part and isinstance(part.module, layers.Linear4bit | layers.Linear8bitLt):
            scales.setdefault(prefix, []).append(name)
    return [QuantizedWeight(f"{at}weight", structure.parts[at].module, names) for at, names in scales.items()]


def _shape_in(settings: Node) -> Any:
    """Returns the weight's shape from its stored settings, or `None` if they cannot be read."""
    try:
        return json.loads(settings.read().tobytes())["shape"] if isinstance(settings, Tensor) else None
    except (ValueError, LookupError, TypeError):
        return None
