"""The places of plain values, and of what is not stored at all."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkeep.contract.adapter import Adapter
from tensorkeep.contract.places import Builder, CannotStore, Place, Plan, Walk
from tensorkeep.contract.scalars import NUMBERS, holds_numbers
from tensorkeep.errors import UnsupportedError
from tensorkeep.objects.advice import refusal
from tensorkeep.tree.dtypes import STRING, Array, describe_dtype
from tensorkeep.tree.entry import Entry, Tensor, Value
from tensorkeep.tree.nodes import Node, describe, kind_of
from tensorkeep.tree.values import COLLECTIONS, SCALARS, STANDARD, Symbol, class_name, thaw

# These give the value itself, whatever a subclass has made of `__str__` and the like.
_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    int: int.__int__,
    float: float.__float__,
    tuple: lambda value: tuple(tuple.__iter__(value)),
}


class ValuePlace(Value, Place):
    """A scalar, or a collection of scalars. `None` and collections take whatever is stored."""

    __slots__ = ("target",)
    plain = True

    def __init__(self, target: Any, frozen: Any) -> None:
        self.target = target
        self.value = frozen

    def _is_open(self) -> bool:
        return self.target is None or type(self.value) in COLLECTIONS

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if self._is_open():
            plan.claim(stored, key)
        elif isinstance(stored, Value):
            if self._is_member(stored) and find_member(type(self.target), stored.value) is None:
                shown = stored.value.name if type(stored.value) is Symbol else stored.value
                plan.mismatch(
                    key, f"{shown!r:.40} is stored, which is no member of {type(self.target).__name__}"
                )
            plan.take_whole(stored, key) if self._is_member(stored) else plan.claim(stored, key)
        elif isinstance(stored, Tensor) and self.is_like(stored):
            plan.read_array(self, stored, key)
        else:
            plan.mismatch(key, f"{describe(stored)} is stored, but the state has {describe(self)}")

    def is_like(self, stored: Tensor) -> bool:
        """Says whether the stored tensor is this number or string, in a format that has only tensors."""
        if type(self.target) in (str, bytes):
            return stored.shape == () and stored.dtype == STRING
        return isinstance(self.target, NUMBERS) and stored.shape == () and holds_numbers(stored.spec)

    def _is_member(self, stored: Value) -> bool:
        return isinstance(self.target, enum.Enum) and stored.value is not None

    def result(self, builder: Builder) -> Any:
        stored = builder.plan.taken.get(self)
        if stored is None:
            return self.target
        if builder.has_array(self):
            return self.from_array(builder.array(self))
        if isinstance(stored, Value) and self._is_member(stored):
            return find_member(type(self.target), stored.value)
        if self.stands_for(stored):
            return builder.refill(self.target, stored)
        return self._in_own_class(builder.build(stored))

    def _in_own_class(self, value: Any) -> Any:
        """Gives a restored value the live one's class, if that is a subclass of its own."""
        cls = type(self.target)
        if cls is type(self.value) or type(value) is not type(self.value) or plain_base(self.target) is None:
            return value
        if value == self.value:
            return self.target
        with suppress(TypeError):  # A class that is written in C may not allow it.
            return type(value).__new__(cls, value)
        return value

    def from_array(self, array: Array) -> Any:
        """Returns the item of a 0-d array, as the type that the live value has."""
        item = array[()] if isinstance(self.target, np.generic) else array.item()
        if type(self.target) is str and isinstance(item, bytes):
            return item.decode(errors="surrogateescape")
        return item.encode() if type(self.target) is bytes and isinstance(item, str) else item

    def rebinds(self, plan: Plan) -> bool:
        return self in plan.taken and not self.stands_for(plan.taken[self])

    def stands_for(self, stored: Node) -> bool:
        return type(self.value) in (list, set) and kind_of(stored) == type(self.value).__name__


class AnyValue(Place):
    """Wraps a place so that whatever is stored replaces it, with any keys and shapes."""

    def __init__(self, live: Place | None = None) -> None:
        self.live = live
        self.target = live.target if live else None

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.claim(stored, key, self.live)

    def result(self, builder: Builder) -> Any:
        stored = builder.plan.taken.get(self)
        return self.target if stored is None else builder.build(stored)


class Unstorable(Entry, Place):
    """An object that cannot be stored. A restore raises for it only if it would have to fill it."""

    __slots__ = ("message", "target")

    def __init__(self, target: Any, message: str) -> None:
        self.target = target
        self.message = message

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        raise UnsupportedError(self.message)


class LeftOut(Value, Place):
    """A function or the like among an `AutoTrackable`'s tensors. It is stored as `None`, and left alone."""

    __slots__ = ("target",)
    bookkeeping = is_placeholder = True

    def __init__(self, target: Any) -> None:
        self.target = target
        self.value = None

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if isinstance(stored, Value) and stored.value is None:
            plan.use(stored)
        else:
            plan.mismatch(
                key, f"{describe(stored)} is stored, but the state has a {type(self.target).__name__}"
            )


def describe_value(value: Any, key: str, walk: Walk) -> Place:
    """Makes the place of a plain value. Raises `CannotStore` for an object of an unknown class."""
    if type(value) in SCALARS:
        return ValuePlace(value, value)
    place = ValuePlace(value, walk.freeze(value))
    return walk.remember(place) if type(value) is set else place


def freeze(value: Any, adapters: Sequence[Adapter], name_class: Callable[[type], str] = class_name) -> Any:
    """Returns a private copy of a plain value, in the form that is stored."""
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls in COLLECTIONS:
        return cls([freeze(item, adapters, name_class) for item in value])
    if isinstance(value, enum.Enum):
        name = value.name or str(value.value)
        plain = name
        with suppress(CannotStore, TypeError):
            hash(frozen := freeze(value.value, adapters))  # A member may be a dict's key.
            plain = frozen
        return Symbol(name_class(cls), name, plain)
    if isinstance(value, dict):
        return {
            freeze(name, adapters, name_class): freeze(item, adapters, name_class)
            for name, item in value.items()
        }
    if isinstance(value, np.generic | np.dtype):
        try:
            describe_dtype(value if isinstance(value, np.dtype) else value.dtype)
        except UnsupportedError as error:
            raise CannotStore(f"{error}. Convert it to another dtype.") from None
        return value.copy() if isinstance(value, np.void) else value  # A record is a view of its array.
    for adapter in adapters:
        if symbol := adapter.symbol(value):
            return symbol
    if hasattr(cls, "_tensorkeep_is_text"):
        return str(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Symbol(name_class(cls), str(tuple(value)), freeze(tuple(value), adapters, name_class))
    if class_name(cls) in STANDARD:
        return _standard(value, adapters)
    if (base := plain_base(value)) is not None:
        return freeze(_BASES[base](value), adapters, name_class)
    raise UnknownClass(value)


class UnknownClass(CannotStore):
    """Says that a value is of no class that can be stored. The walk adds what to do about it."""

    def __init__(self, value: Any) -> None:
        super().__init__(refusal(value, lambda attribute: False))
        self.value = value


def _standard(value: Any, adapters: Sequence[Adapter]) -> Any:
    if type(value) is slice:
        return slice(*(freeze(each, adapters) for each in (value.start, value.stop, value.step)))
    return value


def plain_base(value: Any) -> type | None:
    """Returns the built-in class whose value is all that this instance of a subclass holds, or `None`."""
    base = next((each for each in _BASES if isinstance(value, each)), None)
    if base is None or isinstance(value, np.generic | enum.Enum):
        return None
    # Private attributes are how it is to be printed, as with the numbers of a YAML library.
    has_slots = any(vars(each).get("__slots__") for each in type(value).__mro__)
    return None if has_slots or any(name[0] != "_" for name in getattr(value, "__dict__", ())) else base


def find_member(cls: type[enum.Enum], stored: Any) -> enum.Enum | None:
    """Returns the enum's member for a stored one, or `None`.

    It goes by name, so that renumbering keeps the meaning. Combined flags and plain values go by value.
    """
    if type(stored) is Symbol and (stored.name in cls.__members__ or not issubclass(cls, enum.Flag)):
        return cls.__members__.get(stored.name)
    try:
        return cls(thaw(stored))
    except (ValueError, TypeError):
        return None
