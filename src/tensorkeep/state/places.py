"""Places: the nodes of a live state.

Each is also a node of a tree, so a walked state can be written as it is. Beyond that, a place
knows how to take a stored node: `match` decides and changes nothing; `result` comes after the read.
"""

from __future__ import annotations

import enum
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.source.dtypes import STRING, Array, bytes_of
from tensorkeep.source.entry import Buffer, Entry, Sink, Spec, Tensor, Value
from tensorkeep.source.tree import Branch, Node
from tensorkeep.source.values import COLLECTIONS, Symbol, thaw

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


class CannotStore(Exception):
    """Says why an object cannot be stored. The walk adds its key."""


class CannotTake(Exception):
    """Says why a new tensor cannot hold the stored values. The builder adds their key."""


class Place:
    __slots__ = ()

    target: Any
    """The live object."""

    closed = False
    """Whether each of its children is matched by key. Otherwise it takes a stored node as a whole."""

    plain = False
    """Whether it holds nothing but plain values."""

    keeps_identity = False
    """Whether the target is filled in place, and so can be recognised in a later walk."""

    takes_parts = False
    """Whether it is open, but takes what is stored piece by piece as the state grows."""

    waits_for_others = False
    """Whether it is filled only together with other places, which may be attached later."""

    bookkeeping = False
    """Whether it is never missing, and a match on it alone is trivial."""

    is_excerpt = False
    """Whether it shows only some of the target's children."""

    by_value = False
    """Whether it is made of immutable tensors, so that two keys that hold it are still separate."""

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        raise NotImplementedError

    def result(self, builder: Builder) -> Any:
        """What its holder should refer to after the restore: the target, unless that is immutable."""
        return self.target

    def rebinds(self, plan: Plan) -> bool:
        """Whether the result will be a new object."""
        return False

    def attributes(self) -> dict[str, Any] | None:
        """What a copy of the target must have, if `copy.deepcopy` would leave some of it out."""
        return None

    def copy_into(self, copies: dict[int, Any]) -> None:
        """Adds to the memo of `copy.deepcopy` what that would get wrong. Its children have done so."""

    def protect(self) -> None:
        """Makes a restore replace a container of immutable tensors, which others may hold, with a new one."""

    def conforms(self, stored: Branch) -> bool:
        """For an open place: whether what is stored may have lost the form that the place has."""
        is_pickled_member = isinstance(self.target, enum.Enum) and "class" in stored.notes
        is_flat = self.target is not None and "flat" in stored.notes
        return is_pickled_member or (self.plain and (is_flat or _is_numbered(stored, self.target)))

    def identity(self) -> tuple[Any, str | None]:
        """What a later walk knows the target by: itself, or another object and a path in that."""
        return self.target, None

    def check_copy(self) -> None:
        """Raises if a deep copy of the target would not be independent of it."""

    def stands_for(self, stored: Node) -> bool:
        """Whether other paths to the node that it took should lead to its result too."""
        return False


class ValuePlace(Value, Place):
    """A scalar, or a collection of scalars. `None` and collections are open: they take anything."""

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
            plan.claim(stored, key)
        elif isinstance(stored, Tensor) and self.is_like(stored):
            plan.read_array(self, stored, key)
        else:
            plan.mismatch(key, f"{describe(stored)} is stored, but the state has {describe(self)}")

    def is_like(self, stored: Tensor) -> bool:
        """Formats without plain values have a number or a string as a 0-d tensor."""
        if type(self.target) in (str, bytes):
            return stored.shape == () and stored.dtype == STRING
        return isinstance(self.target, _NUMBERS) and stored.shape == () and _holds_numbers(stored.spec)

    def _is_member(self, stored: Value) -> bool:
        return isinstance(self.target, enum.Enum) and stored.value is not None

    def result(self, builder: Builder) -> Any:
        stored = builder.plan.taken.get(self)
        if stored is None:
            return self.target
        if self in builder.plan.arrays:
            return self.from_array(builder.array(self))
        if isinstance(stored, Value) and self._is_member(stored):
            return find_member(type(self.target), stored.value)
        if self.stands_for(stored):
            return builder.refill(self.target, stored)
        return builder.build(stored)

    def from_array(self, array: Array) -> Any:
        item = array[()] if isinstance(self.target, np.generic) else array.item()
        if type(self.target) is str and isinstance(item, bytes):
            return item.decode(errors="surrogateescape")
        return item.encode() if type(self.target) is bytes and isinstance(item, str) else item

    def rebinds(self, plan: Plan) -> bool:
        return self in plan.taken and not self.stands_for(plan.taken[self])

    def stands_for(self, stored: Node) -> bool:
        return type(self.value) in (list, set) and kind_of(stored) == type(self.value).__name__


class Slot(Place):
    """Makes any place open: what is stored replaces it, whatever its keys and shapes."""

    def __init__(self, live: Place | None = None) -> None:
        self.live = live
        self.target = live.target if live else None

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.claim(stored, key, self.live)

    def result(self, builder: Builder) -> Any:
        stored = builder.plan.taken.get(self)
        return self.target if stored is None else builder.build(stored)


class TensorPlace(Tensor, Place):
    """A live tensor: it gives bytes as a `Tensor`, and takes them as a `Sink`."""

    __slots__ = ("target",)
    keeps_identity = True

    must_agree = False
    """Whether it is an error that two ranks have other values in it, as in a weight or a random key."""

    is_immutable = False
    """Whether nothing can change the values of `unboxed`, so that the same object has the same ones."""

    @property
    def unboxed(self) -> Any:
        """The framework's tensor, where the target is only a box for one."""
        return self.target

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if isinstance(stored, Tensor):
            if self.accepts(stored.spec):
                return plan.fill(self, stored, key)
            return plan.misfit(self, stored, key)
        if isinstance(stored, Value) and isinstance(stored.value, _NUMBERS) and self.spec.shape == ():
            converted = _as_dtype(stored.value, self.spec)
            if converted is None:
                return plan.mismatch(key, f"{stored.value!r:.40} is stored, which {self.spec} cannot hold")
            plan.used.add(stored)
            return plan.fill(self, Buffer(self.spec, bytes_of(converted)), key)
        return plan.mismatch(key, f"{describe(stored)} is stored, but the state has {describe(self)}")

    @property
    def has_values(self) -> bool:
        """False for one that is only a shape yet."""
        return True

    def accepts(self, spec: Spec) -> bool:
        return spec.shape == self.spec.shape and spec.same_elements(self.spec)

    def prepare(self, stored: Tensor) -> Sink:
        """Gets ready to be filled. It is the first step that may change the target."""
        raise NotImplementedError

    def extent(self) -> tuple[int, int] | None:
        """The first address of its memory and the one after the last, if it has any."""
        return None

    def blank(self, original: Any) -> Any:
        """An unfilled tensor like `original`, which is the target or a twin of it."""
        raise NotImplementedError

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Tensor)


class Unstorable(Entry, Place):
    """An object that cannot be stored. A restore minds it only if it would have to fill it."""

    __slots__ = ("message", "target")

    def __init__(self, target: Any, message: str) -> None:
        self.target = target
        self.message = message

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        raise UnsupportedError(self.message)


class LeftOut(Value, Place):
    """A function or the like among an `AutoTrackable`'s tensors. It is stored as `None`, and left alone."""

    __slots__ = ("target",)
    bookkeeping = _is_placeholder = True

    def __init__(self, target: Any) -> None:
        self.target = target
        self.value = None

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if isinstance(stored, Value) and stored.value is None:
            plan.used.add(stored)
        else:
            plan.mismatch(
                key, f"{describe(stored)} is stored, but the state has a {type(self.target).__name__}"
            )


def find_member(cls: type[enum.Enum], stored: Any) -> enum.Enum | None:
    """By name, so that renumbering keeps the meaning. Combined flags and plain values have only a value."""
    if type(stored) is Symbol and (stored.name in cls.__members__ or not issubclass(cls, enum.Flag)):
        return cls.__members__.get(stored.name)
    try:
        return cls(thaw(stored))
    except (ValueError, TypeError):
        return None


def kind_of(node: Node) -> str:
    if isinstance(node, Branch):
        return node.kind
    return type(node.value).__name__ if isinstance(node, Value) else "tensor"


def describe(node: Node) -> str:
    if isinstance(node, Tensor):
        return str(node.spec)
    if isinstance(node, Value):
        return f"a plain {type(node.read()).__name__}"
    return f"a {node.notes.get('role', node.kind)}" if isinstance(node, Branch) else "an unknown object"


def _is_numbered(stored: Branch, live: Any) -> bool:
    """Whether it is a sequence as Flax writes one: a dict whose keys are "0", "1" and so on."""
    has_items = isinstance(live, list | tuple) and len(live) > 0
    return (
        has_items and stored.kind == "dict" and all(name == str(n) for n, name in enumerate(stored.children))
    )


def _holds_numbers(spec: Spec) -> bool:
    return (
        not issubclass(spec.dtype.type, np.flexible)
        and spec.dtype.kind not in "OMm"
        and "element" not in spec.traits
    )


def _as_dtype(number: Any, spec: Spec) -> Array | None:
    """The number as a 0-d array. A float may be rounded; any other loss gives `None`."""
    if not _holds_numbers(spec):
        return None
    number = number.item() if isinstance(number, np.generic) else number
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            array = np.array(number).astype(spec.dtype)
    except (OverflowError, TypeError, ValueError):
        return None
    held = array.item()
    if held == number or (held != held and number != number):
        return array
    inexact = isinstance(number, float | complex) and isinstance(held, float | complex)
    return array if inexact and abs(held - number) <= abs(number) / 8 and np.isfinite(held) else None
