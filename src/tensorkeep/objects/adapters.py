"""The adapters that belong to no framework, and the order in which all adapters are asked."""

from __future__ import annotations

import dataclasses
import enum
from collections import deque
from collections.abc import Sequence
from typing import Any

from tensorkeep.contract.adapter import Adapter
from tensorkeep.contract.places import Describe, Place, Walk
from tensorkeep.objects import containers, libraries, records, registry
from tensorkeep.objects.holders import describe_holder
from tensorkeep.objects.split import Component, describe_component
from tensorkeep.objects.stateful import STATE_DICT
from tensorkeep.objects.trackable import PythonState, Trackable
from tensorkeep.objects.values import LeftOut, describe_value, plain_base
from tensorkeep.objects.watched import Watched, unwrapped
from tensorkeep.tree.values import SCALARS, STANDARD, class_name


def in_order(frameworks: Sequence[Adapter]) -> list[Adapter]:
    """Returns all adapters, in the order in which they are asked. The last one takes any object."""
    return [Registered(), Trackables(frameworks), *frameworks, BuiltIn(frameworks)]


class Registered(Adapter):
    """Knows the classes that the program has named in `register_type`."""

    def describer(self, obj: Any) -> Describe | None:
        recipe = registry.recipe_for(type(obj))
        return recipe.describe if recipe else None

    def overrules(self, cls: type) -> bool:
        return registry.recipe_for(cls) is not None


class Trackables(Adapter):
    """Knows `Trackable` and `PythonState`, unless the object is also a framework's module."""

    def __init__(self, frameworks: Sequence[Adapter]) -> None:
        self._frameworks = frameworks

    def describer(self, obj: Any) -> Describe | None:
        cls = type(obj)
        if cls is Component:
            return describe_component
        if issubclass(cls, Watched):
            return _describe_watched
        if not issubclass(cls, Trackable | PythonState):
            return None
        return None if any(each.finds_trackables(cls) for each in self._frameworks) else describe_holder


class BuiltIn(Adapter):
    """Knows objects with `state_dict()`, Python's containers and plain values.

    It looks at the object and not only at its class, since a wrapper may forward `state_dict` to another.
    """

    def __init__(self, frameworks: Sequence[Adapter]) -> None:
        self._frameworks = frameworks

    def describer(self, obj: Any) -> Describe:
        cls = type(obj)
        # A dict that answers for any attribute must not pass for a stateful object.
        owner = cls if isinstance(obj, dict | type) else obj
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
            return getattr(cls, "_tensorkeep_recipe", STATE_DICT).describe
        if isinstance(obj, enum.Enum) or any(each.symbol(obj) for each in self._frameworks):
            return describe_value
        if isinstance(obj, dict):
            return containers.describe_mapping
        if isinstance(obj, tuple) and hasattr(cls, "_fields"):
            return containers.describe_named_tuple
        if isinstance(obj, list | deque) or cls is tuple:
            return containers.describe_sequence
        if dataclasses.is_dataclass(cls):
            return containers.describe_dataclass
        return libraries.ITERATOR.describe if libraries.is_iterator(cls) else _describe_other


def _describe_other(obj: Any, key: str, walk: Walk) -> Place:
    """Makes the place of settings or of a plain value. Raises `CannotStore` for anything else."""
    cls = type(obj)
    describe: Describe | None = libraries.describe_config if libraries.is_config(obj) else None
    if records.declared_fields(cls) is not None:
        describe = containers.describe_dataclass
    # Beside an object's tensors, such things are part of how the program builds it, as its functions are.
    is_setting = describe or class_name(cls) in STANDARD or (cls not in SCALARS and plain_base(obj))
    if is_setting and id(obj) in walk.left_out and not hasattr(cls, "_tensorkeep_is_text"):
        return LeftOut(obj)
    return (describe or describe_value)(obj, key, walk)


def _describe_watched(proxy: Watched, key: str, walk: Walk) -> Place:
    return walk.visit(unwrapped(proxy), key)


PLAIN_DESCRIBERS = (
    describe_value,
    _describe_other,
    containers.describe_mapping,
    containers.describe_named_tuple,
    containers.describe_sequence,
    containers.describe_dataclass,
)
"""Those of values and containers, which have no state of their own."""
