"""The places of classes that are registered as pytrees. Python's own containers are left to the walk.

A node is rebuilt with the live node's treedef. No treedef is ever stored, since it may hold functions.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import deque
from collections.abc import KeysView, MutableMapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from tensorkeep.contract.places import Builder, CannotStore, Place, Plan, Walk
from tensorkeep.errors import first_few
from tensorkeep.frameworks.jax import renamed
from tensorkeep.objects.attributes import refuse_hidden_state
from tensorkeep.objects.containers import (
    Group,
    describe_mapping,
    describe_named_tuple,
    describe_sequence,
    items_of,
)
from tensorkeep.objects.values import ValuePlace
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, edges, join, role_of
from tensorkeep.tree.values import SCALARS

_LEFT_TO_THE_WALK = (dict, list, deque, enum.Enum, *SCALARS)
_LABELS = "labels"
_NAME_IN = {GetAttrKey: "name", DictKey: "key", SequenceKey: "idx", FlattenedIndexKey: "key"}


def is_custom_node(cls: type) -> bool:
    """Says whether the class is a registered pytree node, other than a container or a stateful object."""
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    if issubclass(cls, _LEFT_TO_THE_WALK) or cls is tuple or is_named_tuple:
        return False
    has_state_dict = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    return renamed.is_tree_node(cls) and not has_state_dict


def is_custom_container(cls: type) -> bool:
    """Says whether the class is a subclass of dict or list that is registered as a pytree of its own.

    Keras's tracked lists and dicts do not count: they are registered, but have nothing but their items.
    """
    is_known = cls.__module__.partition(".")[0] in ("builtins", "collections", "keras")
    is_container = issubclass(cls, dict | list) and not hasattr(cls, "load_state_dict")
    return is_container and not is_known and renamed.is_tree_node(cls)


def has_own_flattening(cls: Any) -> bool:
    """Says whether a named tuple's class is registered with other children than its fields."""
    fields = [object() for _ in cls._fields]
    try:
        return list(flatten(tuple.__new__(cls, fields))[0].values()) != fields
    except Exception:  # Only a function of the class's own looks into the fields.
        return not hasattr(cls, "load_state_dict")


def flatten(node: Any) -> tuple[dict[Any, Any], Any]:
    """Returns a node's direct children by name, and the treedef that makes such a node of them."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    children = {
        getattr(step, _NAME_IN[type(step)]) if type(step) in _NAME_IN else str(step): child
        for (step,), child in pairs
    }
    if len(children) < len(pairs):
        raise CannotStore(
            f"its {type(node).__name__} gives two children one key. Register the class with a different key "
            "for each child."
        )
    return children, treedef


def _labels_of(children: dict[Any, Any], treedef: Any) -> list[str] | None:
    """Returns the names that a node without keys keeps in its auxiliary data, one for each child."""
    if len(children) < 2 or list(children) != list(range(len(children))):
        return None
    data = treedef.node_data()[1]
    for each in (data, *data) if type(data) in (tuple, list) else (data,):
        are_names = isinstance(each, tuple | list | KeysView) and all(type(name) is str for name in each)
        if are_names and len(set(each)) == len(each) == len(children):
            return list(each)
    return None


class NonePlace(ValuePlace):
    """The place of `None`. It is not a leaf of a pytree, so an export omits it and it is never missing."""

    __slots__ = ()
    bookkeeping = is_placeholder = True

    def __init__(self) -> None:
        super().__init__(None, None)


class PytreePlace(Group):
    """The closed place of a pytree node. Children that are functions are not state, and stay as they are."""

    __slots__ = ("_functions", "_left_out", "places")

    def __init__(self, target: Any, walk: Walk) -> None:
        super().__init__(target, notes={"role": roles.PYTREE, "class": walk.note_class(type(target))})
        self.places: dict[Any, Place] = {}
        """The children by their live names."""
        self._left_out: list[Any] = []
        self._functions: list[Any] = []

    def unfold(self, children: dict[Any, Any], key: str, walk: Walk, *, is_layer: bool) -> None:
        """Visits the node's children.

        In a layer, `None` means that there is no such part, such as a bias, and is left out. Elsewhere it
        stands for a value to come.
        """
        for name, child in children.items():
            stored_name = self.stored_name(name, walk)
            child_key = join(key, stored_name)
            functions = _functions_in(child, child_key, walk)
            self._functions += functions
            if (functions and functions[0] is child) or (child is None and is_layer):
                self._left_out.append(stored_name)
            else:
                place = NonePlace() if child is None else walk.visit(child, child_key)
                self.places[name] = self.children[stored_name] = place

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        super().match(stored, key, plan)
        if not isinstance(stored, Branch):
            return
        unwanted = [stored.children.get(name) for name in self._left_out]
        if isinstance(self.target, renamed.nnx_classes("State")):
            # It lacks a module's functions, whose positions in a plain list are stored as `None`.
            unwanted += (node for _, node in edges(stored, key))
        for child in unwanted:
            if isinstance(child, Value) and child.value is None:
                plan.use(child)

    def changes(self, builder: Builder) -> dict[Any, Any]:
        """Returns, by live name, the children that the restore replaces with new objects."""
        return {
            name: value
            for name, place in self.places.items()
            if (value := builder.result(place)) is not place.target
        }

    def stands_for(self, stored: Node) -> bool:
        return role_of(stored) == roles.PYTREE

    def copy_into(self, copies: dict[int, Any]) -> None:
        copies.update({id(function): function for function in self._functions})


class _Node(PytreePlace):
    """An immutable node. A restore rebuilds it around its new children."""

    __slots__ = ("_children", "_treedef", "by_value")

    def __init__(self, target: Any, walk: Walk) -> None:
        super().__init__(target, walk)
        self._children, self._treedef = flatten(target)
        self.by_value = False
        if labels := _labels_of(self._children, self._treedef):
            self.notes[_LABELS] = labels

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        ours = self.notes.get(_LABELS)
        theirs = stored.notes.get(_LABELS) if isinstance(stored, Branch) else None
        if ours and type(theirs) is list and any(a != b for a, b in zip(ours, theirs, strict=False)):
            return plan.mismatch(
                key,
                f"its children were {first_few(theirs)}, and are now {first_few(ours)}. Its class registers "
                "them by position, so build it in the same order",
            )
        return super().match(stored, key, plan)

    def rebinds(self, plan: Plan) -> bool:
        return any(_takes_values(place, plan) for place in self.places.values())

    def result(self, builder: Builder) -> Any:
        changes = self.changes(builder)
        return self._rebuilt(changes) if changes or self.rebinds(builder.plan) else self.target

    def copy_into(self, copies: dict[int, Any]) -> None:
        super().copy_into(copies)
        copied = {name: copy.deepcopy(self._children[name], copies) for name in self.places}
        copies.setdefault(id(self.target), self._rebuilt(copied))

    def _rebuilt(self, changes: dict[Any, Any]) -> Any:
        return self._treedef.unflatten((self._children | changes).values())


class _MutableNode(_Node):
    """A mapping or a dataclass that can be assigned to. It stays the same object."""

    __slots__ = ()

    def rebinds(self, plan: Plan) -> bool:
        return False

    def result(self, builder: Builder) -> Any:
        for name, value in self.changes(builder).items():
            if dataclasses.is_dataclass(self.target):
                setattr(self.target, name, value)
            else:
                self.target[name] = value
        return self.target


def describe_node(node: Any, key: str, walk: Walk, *, is_layer: bool = False) -> Place:
    """Returns the place of a registered pytree node. `is_layer` is as for `PytreePlace.unfold`."""
    place = _Node(node, walk)
    children = place._children
    if is_mutable := _can_be_assigned(node, children):
        place = walk.remember(_MutableNode(node, walk))
    place.unfold(children, key, walk, is_layer=is_layer)
    if dataclasses.is_dataclass(node) and place.places.keys() == {f.name for f in dataclasses.fields(node)}:
        # With this role, it can be made again where the state has no such object yet.
        place.notes["role"] = roles.DATACLASS
    if not is_mutable:
        place.by_value = place.holds_only_values()
        for child in place.places.values():
            child.protect()
    return place


def describe_container(container: Any, key: str, walk: Walk) -> Place:
    """Returns the place of a registered dict or list.

    It is stored as any other dict or list, unless it has children that are not among its items.
    """
    items = set(map(id, items_of(container) or ()))
    if not items.issuperset(map(id, flatten(container)[0].values())):
        return describe_node(container, key, walk)
    return (describe_mapping if isinstance(container, dict) else describe_sequence)(container, key, walk)


def describe_registered_named_tuple(record: Any, key: str, walk: Walk) -> Place:
    """Returns the place of such a named tuple. It is stored by its fields, unless one cannot be."""
    try:
        walk.freeze(walk.search(tuple(record))[1])
    except CannotStore:
        return describe_node(record, key, walk)
    return describe_named_tuple(record, key, walk)


def describe_module(module: Any, key: str, walk: Walk) -> Place:
    """Returns the place of an Equinox module."""
    return describe_node(module, key, walk, is_layer=True)


def _functions_in(value: Any, key: str, walk: Walk) -> list[Any]:
    """Returns the functions in a child, and tells the walk to leave them out.

    It also looks into lists and dicts, where the walk then keeps their positions.
    """
    functions = []
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if type(item) in SCALARS or walk.is_stateful(item) or id(item) in seen:
            continue
        seen.add(id(item))
        if (items := items_of(item)) is not None:
            waiting += items
        elif _is_function(item):
            functions.append(item)
            walk.left_out.add(id(item))
            if walk.saving:
                walk.postpone(partial(refuse_hidden_state, item, key, walk))
    return functions


def _is_function(item: Any) -> bool:
    """Says whether it is a function, or Equinox's mark for a tie, which is not state either.

    A proxy for an array may well be callable, and does not count.
    """
    cls = type(item)
    is_array = hasattr(cls, "__jax_array__") or hasattr(cls, "__array__")
    return not is_array and (callable(item) or cls.__module__.startswith("equinox."))


def _can_be_assigned(node: Any, children: dict[Any, Any]) -> bool:
    """Says whether each child is a field or an item that can be set in place."""
    if dataclasses.is_dataclass(node):
        cls: Any = type(node)
        is_frozen = cls.__dataclass_params__.frozen or cls.__setattr__ is not object.__setattr__
        return not is_frozen and all(_fields_of(node).get(name) is child for name, child in children.items())
    return isinstance(node, MutableMapping) and children.keys() == set(node)


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}


def _takes_values(place: Any, plan: Plan) -> bool:
    """Says whether the plan gives a child values for which its node must be rebuilt.

    That includes a list or a NumPy array that is filled in place, since the node may have handed out a copy.
    """
    if place.keeps_identity and not isinstance(place.target, np.ndarray):
        return False
    if place.closed:
        return any(_takes_values(child, plan) for child in place.children.values())
    return place in plan.taken
