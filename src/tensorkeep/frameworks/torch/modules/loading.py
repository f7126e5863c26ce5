"""Calls a module's own `load_state_dict`, for modules that need more than their tensors filled."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch

from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.modules import migration
from tensorkeep.frameworks.torch.modules.contents import ModuleContents
from tensorkeep.frameworks.torch.modules.structure import load_leniently, migrates
from tensorkeep.frameworks.torch.tensors import materialise, subclasses
from tensorkeep.objects.values import AnyValue
from tensorkeep.util.introspection import supported_options


def load_through_torch(contents: ModuleContents, restored: dict[str, Any]) -> list[str]:
    """Loads the restored values into the module. Returns torch's names of those that it did not expect."""
    structure = contents.structure
    own: dict[str, Any] = {
        prefix + name: tensor
        for prefix, part in structure.parts.items()
        for name, tensor in private.tensors_of(part.module)
    }
    migrating = tuple(prefix for prefix, part in structure.parts.items() if migrates(part.module))
    for name, tensor in own.items():
        # A restored tensor is still on the meta device if only a copy of it has been filled.
        if tensor is not None and tensor.is_meta and name in restored:
            materialise(tensor, contents.homes.get(name))
    state: Any = OrderedDict()
    scales = contents.scale_names()
    for name, value in (_required_live_values(contents, own) | restored).items():
        if name in scales:
            continue
        # A load that moves values about would corrupt them if they were the very tensors that it writes to.
        is_shared = isinstance(value, torch.Tensor) and name.startswith(migrating) and value is own.get(name)
        if not subclasses.is_subclass(value):
            state[structure.torch_name(name)] = value.detach().clone() if is_shared else value
        elif is_shared or value is not own.get(name) or not _is_lenient(contents):
            # Otherwise it is left out: it has been filled, and its `copy_` may be missing or may round.
            state[structure.torch_name(name)] = subclasses.copy_of(value) if is_shared else value
    metadata = contents.metadata | migration.stored_metadata(structure, contents.root.stored)
    for prefix, submodule in contents.submodules.items():
        for name, version in submodule.versions.items():
            metadata[(structure.parts[prefix].attribute_prefix + name).rstrip(".")] = version
    private.set_metadata(state, OrderedDict(metadata))
    return load_leniently(contents.root.target, state)


def _is_lenient(contents: ModuleContents) -> bool:
    return bool(supported_options(contents.root.target.load_state_dict, strict=False))


def _required_live_values(contents: ModuleContents, own: dict[str, Any]) -> dict[str, Any]:
    """Returns the live values that the load insists on even if they are not restored, such as packed ones.

    `own` has the module's parameters and buffers, which a load with `strict=False` can do without.
    """
    lenient = _is_lenient(contents)
    migrated = tuple(each.prefix for each in contents.submodules.values() if each.migrated is not None)
    kept = {
        name: place.target
        for name, place in contents.places.items()
        if not (lenient and (name in own or isinstance(place, AnyValue))) and not name.startswith(migrated)
    }
    return kept | {name: value for name, value in contents.omitted.items() if not (lenient and name in own)}
