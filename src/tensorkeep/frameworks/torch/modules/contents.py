"""Visits all that a module holds, and arranges it in a tree with one branch for each submodule."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import Module

from tensorkeep.contract.places import Place, Walk
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.fsdp1 import refuse_wrappers
from tensorkeep.frameworks.torch.modules import attributes, bitsandbytes, lora, replicas
from tensorkeep.frameworks.torch.modules.attributes import Attribute
from tensorkeep.frameworks.torch.modules.meta_devices import homes_of
from tensorkeep.frameworks.torch.modules.migration import FIRST_VERSION
from tensorkeep.frameworks.torch.modules.structure import TORCH_ATTRIBUTES, Structure, overrides
from tensorkeep.frameworks.torch.modules.submodule import SubmodulePlace
from tensorkeep.frameworks.torch.tensors import describe_tensor
from tensorkeep.frameworks.torch.tensors.dense import TorchTensor, UnallocatedTensor
from tensorkeep.frameworks.torch.tensors.dtensors import DTensorPlace
from tensorkeep.objects.holders import holder_within, hosts_trackables
from tensorkeep.objects.split import replaced_by
from tensorkeep.objects.values import AnyValue
from tensorkeep.tree.nodes import edges, join
from tensorkeep.util.introspection import supported_options

_describe_as_data = partial(describe_tensor, as_data=True)


class ModuleContents:
    """The places beneath a module, and the indexes that a restore needs to check and load them.

    Names and prefixes are dotted as in `state_dict()`, but lack what wrappers such as DDP add.
    """

    def __init__(self, root: SubmodulePlace) -> None:
        self.root = root
        self.structure = Structure(root.target)
        self.submodules: dict[str, SubmodulePlace] = {"": root}
        """By prefix, the places of the submodules that have anything to store."""
        self.state_dict: dict[str, Any] = {}
        """What `state_dict()` gives, except for the values in `omitted`."""
        self.places: dict[str, Place] = {}
        """The place of each value in `state_dict`."""
        self.metadata: dict[str, Any] = {}
        """The submodules' versions, as torch keeps them beside a state dict."""
        self.delegates: list[Place] = []
        """The trackables that the module holds, and the submodules that are stored in another way."""
        self.omitted: dict[str, Any] = {}
        """The values that `state_dict()` gives, but that the delegates store instead."""
        self.copied: dict[str, Any] = {}
        """The parameters of which `state_dict()` gives only copies, as a hook may make it do."""
        self.lora_layers: list[SubmodulePlace] = []
        """The layers that a LoRA adapter can be merged into."""
        self.quantized: list[bitsandbytes.QuantizedWeight] = []
        self.homes: dict[str, str] = {}
        """In a sharded model, the type of device on which each meta tensor is to get its memory."""

    def visit(self, walk: Walk) -> None:
        """Makes the places, and fills the indexes."""
        refuse_wrappers(part.module for part in self.structure.parts.values())
        values = self._read_state_dict()
        delegated, hosts = self._find_delegates(walk)
        self._add_values(values, delegated, hosts, walk)
        self._add_delegates(values, delegated, hosts, walk)
        self._add_other_state(values, delegated, walk)
        if not walk.saving:
            self._choose_homes()
        if walk.ranks > 1:
            self._mark_replicas(walk)
        self._note_wrappers_and_versions(walk)
        self._find_copied_parameters(values, walk)

    def key_of(self, name: str) -> str:
        """Returns the key in the state of a dotted name."""
        cut = name.rfind(".") + 1
        while name[:cut] not in self.submodules:
            cut = name.rfind(".", 0, cut - 1) + 1
        return join(self.submodules[name[:cut]].key, name[cut:])

    def scale_names(self) -> set[str]:
        """Returns the names of all that bitsandbytes gives beside its quantized weights."""
        return {name for weight in self.quantized for name in weight.scales}

    def _read_state_dict(self) -> dict[str, Any]:
        """Returns the module's `state_dict()` under our names, and keeps its metadata."""
        module = self.root.target
        # keep_vars gives the parameters themselves, which meta and lazy modules need.
        keeps = not overrides(module, "state_dict") or supported_options(module.state_dict, keep_vars=True)
        state = module.state_dict(keep_vars=True) if keeps else module.state_dict()
        self.metadata = private.metadata_of(state) or self.structure.versions()
        return {self.structure.our_name(name): value for name, value in state.items()}

    def _find_delegates(self, walk: Walk) -> tuple[tuple[str, ...], dict[str, Module]]:
        """Returns, by prefix, the submodules that a saver or the like stores, and those with trackables."""
        delegated: tuple[str, ...] = ()
        hosts = {}
        for prefix, part in self.structure.parts.items():
            if prefix.startswith(delegated):
                continue
            if prefix and walk.takes_over(part.module):
                delegated += (prefix,)
            elif hosts_trackables(part.module, TORCH_ATTRIBUTES):
                hosts[prefix] = part.module
        return delegated, hosts

    def _add_values(
        self, values: dict[str, Any], delegated: tuple[str, ...], hosts: dict[str, Module], walk: Walk
    ) -> None:
        """Visits the values of `state_dict()` that no delegate stores."""
        replaced = replaced_by(value for host in hosts.values() for value in vars(host).values())
        for name, value in values.items():
            if id(value) in replaced or (delegated and name.startswith(delegated)):
                self.omitted[name] = value
                walk.tensor_keys.setdefault(id(value), join(self.root.key, name.replace(".", "/")))
                continue
            submodule, rest = self._submodule_of(name, values, walk)
            describe = _describe_as_data if isinstance(value, torch.Tensor) else None
            place = walk.visit(value, join(submodule.key, rest.replace(".", "/")), describe)
            submodule.children[rest] = place
            is_open = type(value) is not torch.nn.Parameter and (
                rest == private.EXTRA_STATE
                or bitsandbytes.has_no_fixed_shape(name)
                or attributes.is_open_state(submodule.target, rest)
            )
            self.places[name] = submodule.takers[rest] = AnyValue(place) if is_open else place
            self.state_dict[name] = value

    def _add_delegates(
        self, values: dict[str, Any], delegated: tuple[str, ...], hosts: dict[str, Module], walk: Walk
    ) -> None:
        for prefix in delegated:
            submodule, name = self._submodule_for_extra(prefix[:-1], values, walk)
            self.delegates.append(walk.visit(self.structure.parts[prefix].module, join(submodule.key, name)))
            submodule.add(name, self.delegates[-1])
        for prefix, host in hosts.items():
            submodule, _ = self._submodule_for_extra(prefix, values, walk)
            holder = holder_within(submodule, host, TORCH_ATTRIBUTES, submodule.key, walk)
            self.delegates.append(holder)
            for name, child in holder.children.items():
                submodule.add(name, child)

    def _add_other_state(self, values: dict[str, Any], delegated: tuple[str, ...], walk: Walk) -> None:
        """Adds the state that affects the module's results, but that `state_dict()` or its load drops."""
        structure = self.structure
        self.quantized = bitsandbytes.quantized_weights(structure, self.state_dict)
        is_bare = not self.delegates and attributes.stores_nothing(structure, values)
        own = {} if self.delegates else dict(attributes.of_lone_module(structure, values))
        for prefix, (module, *_) in structure.parts.items():
            if delegated and prefix.startswith(delegated):
                continue
            found = own.get(prefix) or attributes.scales_of(module, prefix, values)
            if (merged := lora.merged_in(module)) is not None and prefix in self.submodules:
                self.submodules[prefix].notes[lora.NOTE] = merged
                self.lora_layers.append(self.submodules[prefix])
                found |= lora.caches_of(module)
            for name in () if walk.saving else attributes.unset_buffers(module):
                submodule, _ = self._submodule_of(prefix, values, walk)
                if submodule.target is module:
                    submodule.takers.setdefault(name, attributes.LateBuffer(submodule, name))
            if found or (is_bare and not walk.saving):
                submodule, _ = self._submodule_for_extra(prefix, values, walk)
                # They are visited last, or a view of another module's tensor would give that a new key.
                walk.postpone(partial(_add_attributes, submodule, found, prefix in own and not is_bare, walk))
        if own and is_bare:
            walk.postpone(partial(_keep_for_each_rank, self.root, walk))

    def _choose_homes(self) -> None:
        self.homes = homes_of(self.structure, self.state_dict)
        for name, home in self.homes.items():
            if isinstance(place := self.places[name], UnallocatedTensor | DTensorPlace):
                place.home = home

    def _mark_replicas(self, walk: Walk) -> None:
        """Marks the tensors that must be equal on all ranks, and those of which any rank's will do."""
        for name in replicas.weights_among(self.structure, self.state_dict):
            if isinstance(place := self.places[name], TorchTensor | DTensorPlace):
                place.is_weight = True
        broadcast = replicas.broadcast_buffers(self.structure)
        walk.buffers.update(
            self.places[name] for name, each in self.state_dict.items() if id(each) in broadcast
        )

    def _note_wrappers_and_versions(self, walk: Walk) -> None:
        for prefix, submodule in self.submodules.items():
            part = self.structure.parts.get(prefix)
            if part and self.structure.wrappers:
                submodule.wrapping = self.structure.wrapping(prefix)
            metadata = self.metadata.get(part.attribute_prefix[:-1], FIRST_VERSION) if part else FIRST_VERSION
            if metadata != FIRST_VERSION:
                submodule.notes["metadata"] = walk.freeze(metadata)

    def _find_copied_parameters(self, values: dict[str, Any], walk: Walk) -> None:
        """Records the keys of the parameters that are stored as copies, so that an optimizer finds them."""
        for prefix, part in self.structure.parts.items():
            for name, parameter in private.parameters_of(part.module).items():
                if values.get(prefix + name, parameter) is not parameter:
                    self.copied[prefix + name] = parameter
                    key = join(self.root.key, (prefix + name).replace(".", "/"))
                    walk.tensor_keys.setdefault(id(parameter), key)

    def _submodule_for_extra(
        self, name: str, values: dict[str, Any], walk: Walk
    ) -> tuple[SubmodulePlace, str]:
        """Does as `_submodule_of`, and marks that place and its ancestors as having extra children."""
        submodule, rest = self._submodule_of(name, values, walk)
        steps = submodule.prefix.split(".")
        for count in range(len(steps)):
            self.submodules["".join(f"{step}." for step in steps[:count])].has_extra_children = True
        return submodule, rest

    def _submodule_of(self, name: str, values: dict[str, Any], walk: Walk) -> tuple[SubmodulePlace, str]:
        """Returns the place that holds a dotted name, made if need be, and the rest of the name as stored."""
        cut = name.rfind(".") + 1
        prefix = name[:cut]
        if prefix not in self.submodules:
            parent, step = self._submodule_of(prefix[:-1], values, walk)
            # A value cannot also be a branch, so "weight.absmax" keeps its dot and lies beside "weight".
            if prefix[:-1] in values or "." in step:
                return parent, name[len(parent.prefix) :]
            part = self.structure.parts.get(prefix)
            submodule = SubmodulePlace(
                part.module if part else None, prefix, join(parent.key, step), self.root
            )
            self.submodules[prefix] = parent.children[step] = parent.takers[step] = submodule
        submodule = self.submodules[prefix]
        return submodule, submodule.stored_name(name[cut:], walk)


def _add_attributes(submodule: SubmodulePlace, found: dict[str, Any], is_per_rank: bool, walk: Walk) -> None:
    for name, value in found.items():
        if name not in submodule.children:
            describe = _describe_as_data if isinstance(value, torch.Tensor) else None
            place = walk.visit(value, join(submodule.key, name), describe)
            submodule.add(name, place, Attribute(submodule, name, place))
            submodule.notes.setdefault(attributes.NOTE, []).append(name)
            if is_per_rank:
                _keep_for_each_rank(place, walk)


def _keep_for_each_rank(place: Any, walk: Walk) -> None:
    """Makes each rank store its own copy, since a metric has seen only its own rank's samples."""
    if not any(isinstance(node, DTensorPlace) for _, node in edges(place, "")):
        walk.per_rank.setdefault(place, None)
