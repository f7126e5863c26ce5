"""Classes that are registered as pytrees. Python's own containers are left to the walk.

A node is rebuilt with the live node's treedef. None is ever stored, since it may hold functions.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import deque
from collections.abc import MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from tensorkeep.source.entry import Value
from tensorkeep.source.tree import Branch, Node, join
from tensorkeep.source.values import SCALARS
from tensorkeep.state.attributes import items_of, warn_of_hidden_state
from tensorkeep.state.containers import Group, describe_mapping, describe_sequence
from tensorkeep.state.places import CannotStore, Place, ValuePlace

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

ROLE = "pytree"

_LEFT_TO_THE_WALK = (dict, list, deque, enum.Enum, *SCALARS)
_NAME_IN = {GetAttrKey: "name", DictKey: "key", SequenceKey: "idx", FlattenedIndexKey: "key"}


def is_custom_node(cls: type) -> bool:
    if (
        issubclass(cls, _LEFT_TO_THE_WALK)
        or cls is tuple
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    ):
        return False
    has_own_way = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    return jax.tree_util.is_tree_node(cls) and not has_own_way


def is_custom_container(cls: type) -> bool:
    """Keras registers its tracked lists and dicts, which have nothing but their items."""
    is_known = cls.__module__.partition(".")[0] in ("builtins", "collections", "keras")
    is_container = issubclass(cls, dict | list) and not hasattr(cls, "load_state_dict")
    return is_container and not is_known and jax.tree_util.is_tree_node(cls)


def flatten(node: Any) -> tuple[dict[Any, Any], Any]:
    """Its children by name, and the treedef that makes such a node of them."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    children = {
        getattr(step, _NAME_IN[type(step)]) if type(step) in _NAME_IN else str(step): child
        for (step,), child in pairs
    }
    if len(children) < len(pairs):
        raise CannotStore(f"its {type(node).__name__} gives two children one key. Register it with others.")
    return children, treedef


class Vacancy(ValuePlace):
    """`None`, which is no leaf of a pytree: an export leaves it out, and it is never missing."""

    __slots__ = ()
    bookkeeping = _is_placeholder = True

    def __init__(self) -> None:
        super().__init__(None, None)


class Branching(Group):
    """Closed. Children that are functions are no state, and are left as they are."""

    __slots__ = ("_functions", "_left_out", "places")

    def __init__(self, target: Any, walk: Walk) -> None:
        super().__init__(target, notes={"role": ROLE, "class": walk.note_class(type(target))})
        self.places: dict[Any, Place] = {}
        """The children by their live names."""
        self._left_out: list[Any] = []
        self._functions: list[Any] = []

    def unfold(self, children: dict[Any, Any], key: str, walk: Walk, *, is_layer: bool) -> None:
        """In a layer, `None` says that it has no such part, as a bias. Elsewhere it waits for a value."""
        for name, child in children.items():
            stored_name = self.stored_name(name, walk)
            child_key = join(key, stored_name)
            functions = _functions_in(child, child_key, walk)
            self._functions += functions
            if (functions and functions[0] is child) or (child is None and is_layer):
                self._left_out.append(stored_name)
            else:
                place = Vacancy() if child is None else walk.visit(child, child_key)
                self.places[name] = self.children[stored_name] = place

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        super().match(stored, key, plan)
        for name in self._left_out if isinstance(stored, Branch) else ():
            child = stored.children.get(name)  # type: ignore[union-attr]
            if isinstance(child, Value) and child.value is None:
                plan.used.add(child)

    def changes(self, builder: Builder) -> dict[Any, Any]:
        return {
            name: value
            for name, place in self.places.items()
            if (value := builder.result(place)) is not place.target
        }

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == ROLE

    def copy_into(self, copies: dict[int, Any]) -> None:
        copies.update({id(function): function for function in self._functions})


class _Node(Branching):
    __slots__ = ("_children", "_treedef", "by_value")

    def __init__(self, target: Any, walk: Walk) -> None:
        super().__init__(target, walk)
        self._children, self._treedef = flatten(target)
        self.by_value = False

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
    place = _Node(node, walk)
    children = place._children
    if is_mutable := _can_be_assigned(node, children):
        place = walk.remember(_MutableNode(node, walk))
    place.unfold(children, key, walk, is_layer=is_layer)
    if dataclasses.is_dataclass(node) and place.places.keys() == {f.name for f in dataclasses.fields(node)}:
        place.notes["role"] = "dataclass"  # which can be made again where the state has none yet
    if not is_mutable:
        place.by_value = place.holds_only_values()
        for child in place.places.values():
            child.protect()
    return place


def describe_container(container: Any, key: str, walk: Walk) -> Place:
    """As any dict or list, unless it is registered with children that are not among its items."""
    items = set(map(id, items_of(container) or ()))
    if not items.issuperset(map(id, flatten(container)[0].values())):
        return describe_node(container, key, walk)
    return (describe_mapping if isinstance(container, dict) else describe_sequence)(container, key, walk)


def describe_module(module: Any, key: str, walk: Walk) -> Place:
    return describe_node(module, key, walk, is_layer=True)


def _functions_in(value: Any, key: str, walk: Walk) -> list[Any]:
    """Also those in its lists and dicts, where the walk then keeps their positions."""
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
                walk.postpone(partial(warn_of_hidden_state, item, key, walk))
    return functions


def _is_function(item: Any) -> bool:
    """A proxy for an array may well be callable. Equinox's mark for a tie is not, but is no state either."""
    cls = type(item)
    is_array = hasattr(cls, "__jax_array__") or hasattr(cls, "__array__")
    return not is_array and (callable(item) or cls.__module__.startswith("equinox."))


def _can_be_assigned(node: Any, children: dict[Any, Any]) -> bool:
    if dataclasses.is_dataclass(node):
        is_frozen = type(node).__dataclass_params__.frozen or type(node).__setattr__ is not object.__setattr__  # type: ignore[union-attr]
        return not is_frozen and all(_fields_of(node).get(name) is child for name, child in children.items())
    return isinstance(node, MutableMapping) and children.keys() == set(node)


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}


def _takes_values(place: Any, plan: Plan) -> bool:
    """Even a list or a NumPy array that is filled in place, since a node may have handed out a copy."""
    if place.keeps_identity and not isinstance(place.target, np.ndarray):
        return False
    if place.closed:
        return any(_takes_values(child, plan) for child in place.children.values())
    return place in plan.taken
