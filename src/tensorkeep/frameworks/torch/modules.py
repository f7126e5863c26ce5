"""PyTorch modules: closed places, with one level for each submodule."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from tensorkeep.errors import first_few
from tensorkeep.frameworks.torch import migration
from tensorkeep.frameworks.torch.anatomy import Anatomy, is_ordinary, migrates, overrides, takes_keyword
from tensorkeep.frameworks.torch.flattened import refuse_wrappers
from tensorkeep.frameworks.torch.migration import EXTRA_STATE, FIRST_VERSION
from tensorkeep.frameworks.torch.tensors import describe_tensor, materialise
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Branch, Node, edges, join
from tensorkeep.source.values import class_name
from tensorkeep.state.claims import Terms, on_host
from tensorkeep.state.containers import Group
from tensorkeep.state.holders import holder_within, hosts_trackables
from tensorkeep.state.places import CannotStore, Place, Slot
from tensorkeep.state.plan import Part
from tensorkeep.state.split import replaced_by
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_describe_as_data = partial(describe_tensor, as_data=True)
_TORCH_ATTRIBUTES = frozenset(vars(Module()))


class _Level(Group):
    """One submodule's share of the keys."""

    __slots__ = ("has_guests", "key", "migrated", "prefix", "takers", "wrapping")

    def __init__(self, module: Module | None, prefix: str, key: str) -> None:
        super().__init__(module, notes={"role": "module"})
        self.prefix = prefix
        self.key = key
        self.wrapping: list[str] = []  # the names that its wrappers add in torch's own files
        self.takers: dict[str, Place] = {}  # the children, with extra state made open
        self.has_guests = False  # at any depth: children that are not in its state_dict()
        self.migrated: dict[str, Node] | None = None  # what its own load takes in their stead

    @property
    def keeps_identity(self) -> bool:  # type: ignore[override]
        return self.target is not None

    def renews(self, name: Any) -> bool:
        # Hooks make copies, and to() replaces buffers.
        parameters = {} if self.target is None else self.target._parameters
        return name not in parameters or parameters[name] is not self.children[name].target

    def add(self, name: str, place: Place, taker: Place | None = None) -> None:
        if self.children.setdefault(name, place) is not place:
            raise CannotStore(f"two different children have the name {name!r}. Rename either of them.")
        self.takers[name] = taker or place

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if self.wrapping and self.wrapping[0] not in self.takers:
            stored = plan.follow(key, "/".join(self.wrapping)) or stored
        if self.target is not None and migrates(self.target) and self._migrate(stored, key, plan):
            return
        offered = plan.offered(self, stored, key)
        for name, child in self.takers.items():
            plan.offer(child, offered.get(name), join(key, name))

    def _migrate(self, stored: Node, key: str, plan: Plan) -> bool:
        whole = Part(self, "migrated", stored, key)
        if plan.has_done(whole):
            return True
        live, flat = migration.flatten(self), migration.flatten(stored)
        if not flat or (live.keys() == flat.keys() and all(_fits(live[name], flat[name]) for name in live)):
            return False
        keys = {name: join(key, name.replace(".", "/")) for name in (*live, *flat)}
        if self.has_guests or any(map(plan.skip.covers, keys.values())):
            return False
        if any(plan.is_spent(place, keys[name]) for name, place in live.items()):  # type: ignore[arg-type]
            return False
        anatomy = Anatomy(self.target)
        versions = _current_versions(anatomy) | migration.stored_metadata(anatomy, stored)
        if not migration.accepts(self.target, live, stored, versions):
            return False
        self.migrated = flat
        plan.begin(whole)
        for name, node in flat.items():
            plan.claim(node, keys[name], terms=Terms(on_host("torch")))
        return True


def _fits(live: Any, stored: Node) -> bool:
    return not isinstance(live, Tensor) or not isinstance(stored, Tensor) or live.accepts(stored.spec)  # type: ignore[attr-defined]


def _current_versions(anatomy: Anatomy) -> dict[str, Any]:
    return {part.attribute_prefix[:-1]: {"version": part.module._version} for part in anatomy.parts.values()}


class _ModulePlace(_Level):
    """The top level, which holds what the whole module needs to finish a restore."""

    __slots__ = ("anatomy", "copied", "guests", "levels", "metadata", "omitted", "places", "stored")

    def __init__(self, module: Module, key: str) -> None:
        super().__init__(module, "", key)
        self.anatomy = Anatomy(module)
        self.notes["class"] = class_name(type(self.anatomy.parts[""].module))
        self.levels: dict[str, _Level] = {"": self}
        self.places: dict[str, Place] = {}  # by our dotted name
        self.copied: dict[str, Any] = {}  # parameters of which a hook gives copies
        self.guests: list[Place] = []  # trackables, and submodules that are stored in another way
        self.omitted: dict[str, Any] = {}  # what state_dict() gives, and the guests store instead
        self.stored: Node | None = None

    def unfold(self, key: str, walk: Walk) -> _ModulePlace:
        module = self.target
        refuse_wrappers(part.module for part in self.anatomy.parts.values())
        # keep_vars gives the parameters themselves, which meta and lazy modules need.
        keeps = not overrides(module, "state_dict") or takes_keyword(module.state_dict, "keep_vars")
        state = module.state_dict(keep_vars=True) if keeps else module.state_dict()
        self.metadata: dict[str, Any] = getattr(state, "_metadata", None) or _current_versions(self.anatomy)
        values = {self.anatomy.our_name(name): value for name, value in state.items()}
        handed_over, hosts = self._find_guests(walk)
        replaced = replaced_by(value for host in hosts.values() for value in vars(host).values())
        for name, value in values.items():
            if id(value) in replaced or (handed_over and name.startswith(handed_over)):
                self.omitted[name] = value
                walk.tensor_keys.setdefault(id(value), join(key, name.replace(".", "/")))
                continue
            level, rest = self._level_of(name, values, walk)
            describe = _describe_as_data if isinstance(value, torch.Tensor) else None
            place = level.children[rest] = walk.visit(
                value, join(level.key, rest.replace(".", "/")), describe
            )
            if walk.saving and describe and not isinstance(value, torch.nn.Parameter):
                walk.buffers.add(place)
            self.places[name] = level.takers[rest] = Slot(place) if rest == EXTRA_STATE else place
        for prefix in handed_over:
            level, name = self._host_level(prefix[:-1], values, walk)
            self.guests.append(walk.visit(self.anatomy.parts[prefix].module, join(level.key, name)))
            level.add(name, self.guests[-1])
        for prefix, host in hosts.items():
            level, _ = self._host_level(prefix, values, walk)
            holder = holder_within(host, _TORCH_ATTRIBUTES, level.key, walk)
            self.guests.append(holder)
            for name, child in holder.children.items():
                level.add(name, child)
        for prefix, level in self.levels.items():
            part = self.anatomy.parts.get(prefix)
            if part and self.anatomy.wrappers:
                level.wrapping = self.anatomy.wrapping(prefix)
            metadata = self.metadata.get(part.attribute_prefix[:-1], FIRST_VERSION) if part else FIRST_VERSION
            if metadata != FIRST_VERSION:
                level.notes["metadata"] = walk.freeze(metadata)
        for prefix, part in self.anatomy.parts.items():
            for name, parameter in part.module._parameters.items():
                if values.get(prefix + name, parameter) is not parameter:  # a hook has made a copy
                    self.copied[prefix + name] = parameter
                    walk.tensor_keys.setdefault(id(parameter), join(key, (prefix + name).replace(".", "/")))
        return self

    def _find_guests(self, walk: Walk) -> tuple[tuple[str, ...], dict[str, Module]]:
        """By prefix: the submodules that a saver or the like stores, and those that hold trackables."""
        handed_over: tuple[str, ...] = ()
        hosts = {}
        for prefix, part in self.anatomy.parts.items():
            if prefix.startswith(handed_over):
                continue
            if prefix and walk.takes_over(part.module):
                handed_over += (prefix,)
            elif hosts_trackables(part.module, _TORCH_ATTRIBUTES):
                hosts[prefix] = part.module
        return handed_over, hosts

    def _host_level(self, name: str, leaves: dict[str, Any], walk: Walk) -> tuple[_Level, str]:
        level, rest = self._level_of(name, leaves, walk)
        steps = level.prefix.split(".")
        for count in range(len(steps)):
            self.levels["".join(f"{step}." for step in steps[:count])].has_guests = True
        return level, rest

    def _level_of(self, name: str, leaves: dict[str, Any], walk: Walk) -> tuple[_Level, str]:
        """The level that holds a dotted name, and the rest of the name as it is stored."""
        cut = name.rfind(".") + 1
        prefix = name[:cut]
        if prefix not in self.levels:
            parent, step = self._level_of(prefix[:-1], leaves, walk)
            if prefix[:-1] in leaves or "." in step:  # as "weight.absmax" beside "weight"
                return parent, name[len(parent.prefix) :]
            part = self.anatomy.parts.get(prefix)
            level = _Level(part.module if part else None, prefix, join(parent.key, step))
            self.levels[prefix] = parent.children[step] = parent.takers[step] = level
        level = self.levels[prefix]
        return level, level.stored_name(name[cut:], walk)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        self.stored = self.stored or stored
        super().match(stored, key, plan)
        if self.copied:
            plan.postpone(Order.MODULE, partial(self._tie_copies, key, plan))

    def _tie_copies(self, key: str, plan: Plan) -> None:
        firsts: dict[int, Node] = {}
        for name, parameter in self.copied.items():
            stored = plan.taken.get(self.places[name])
            if stored is not None and (first := firsts.setdefault(id(parameter), stored)) is not stored:
                plan.ties.append((join(key, name.replace(".", "/")), first, stored))

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == "module"

    def result(self, builder: Builder) -> Any:
        taken = builder.plan.taken
        for guest in self.guests:
            builder.result(guest)
        values = {
            name: builder.result(place)
            for name, place in self.places.items()
            if (_takes_anything(place, taken) if place.closed else place in taken)
        }
        for level in self.levels.values():
            if level.migrated is not None:
                values |= {level.prefix + name: builder.build(node) for name, node in level.migrated.items()}
        if values:
            builder.later(Order.MODULE, self, partial(self._load, values, builder.plan.remarks))
        return self.target

    def _load(self, values: dict[str, Any], remarks: list[str]) -> None:
        """The tensors have been filled. Hooks, extra state and packed weights also need torch's own load."""
        modules = self.anatomy.modules()
        if not all(map(is_ordinary, modules)):
            self._load_through_torch(values)
        hollow = [
            prefix + name
            for prefix, part in self.anatomy.parts.items()
            for tensors in (part.module._parameters, part.module._buffers)
            for name, tensor in tensors.items()
            if tensor is not None and tensor.is_meta
        ]
        if hollow:
            remarks.append(
                f"Still on the meta device, without values: {first_few(hollow)}. Initialise them before use."
            )
            warnings.warn(remarks[-1], stacklevel=2)

    def _load_through_torch(self, values: dict[str, Any]) -> None:
        module, anatomy = self.target, self.anatomy
        own: dict[str, Any] = {
            prefix + name: tensor
            for prefix, part in anatomy.parts.items()
            for name, tensor in (*part.module._parameters.items(), *part.module._buffers.items())
        }
        migrating = tuple(prefix for prefix, part in anatomy.parts.items() if migrates(part.module))
        migrated = tuple(level.prefix for level in self.levels.values() if level.migrated is not None)
        for name, tensor in own.items():
            if tensor is not None and tensor.is_meta and name in values:  # only a copy of it has been filled
                materialise(tensor)
        # What was not restored is left out, except where the load insists on it, as for packed values.
        lenient = takes_keyword(module.load_state_dict, "strict")
        kept = {
            name: place.target
            for name, place in self.places.items()
            if not (lenient and (name in own or isinstance(place, Slot))) and not name.startswith(migrated)
        }
        kept |= {name: value for name, value in self.omitted.items() if not (lenient and name in own)}
        state: Any = OrderedDict()
        for name, value in (kept | values).items():
            # Code that moves values about must not find them to be the very tensors that it writes to.
            is_shared = (
                isinstance(value, torch.Tensor) and name.startswith(migrating) and value is own.get(name)
            )
            state[anatomy.torch_name(name)] = value.detach().clone() if is_shared else value
        state._metadata = OrderedDict(self.metadata | migration.stored_metadata(anatomy, self.stored))
        outcome = module.load_state_dict(state, strict=False) if lenient else module.load_state_dict(state)
        storages = {tensor.data_ptr() for tensor in own.values() if _is_dense(tensor)}
        lost = [
            name
            for name in getattr(outcome, "unexpected_keys", ())
            if not (_is_dense(state.get(name)) and state[name].data_ptr() in storages)
        ]
        if lost:
            warnings.warn(
                f"{type(module).__name__} gives {first_few(lost)} in state_dict(), but its load_state_dict() "
                "does not take them, so they were not restored.",
                stacklevel=2,
            )


def _takes_anything(place: Any, taken: dict[Any, Node]) -> bool:
    return any(node in taken and not node.closed for _, node in edges(place, ""))  # type: ignore[union-attr]


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def describe_module(module: Module, key: str, walk: Walk) -> Place:
    return walk.remember(_ModulePlace(module, key)).unfold(key, walk)
