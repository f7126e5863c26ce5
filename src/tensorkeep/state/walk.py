"""Turns live objects into a tree of places."""

from __future__ import annotations

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.source.dtypes import describe_dtype
from tensorkeep.source.tree import MOST_LEVELS, Node
from tensorkeep.source.values import COLLECTIONS, SCALARS, Symbol, class_name
from tensorkeep.state import containers, registry
from tensorkeep.state.adapter import Adapter, Describe
from tensorkeep.state.holders import describe_holder
from tensorkeep.state.places import CannotStore, LeftOut, Place, TensorPlace, Unstorable, ValuePlace
from tensorkeep.state.savers import Errand, describe_saved
from tensorkeep.state.split import Component, describe_component
from tensorkeep.state.stateful import STATE_DICT
from tensorkeep.state.trackable import PythonState, Trackable
from tensorkeep.state.watched import Watched, unwrapped

_DEEPEST_TRACKABLE = 40  # beyond it they are put off, so that a chain of them needs no deep stack
_LONGEST_KEY = 100_000  # the keys of a chain take memory by the square of its length

_AnyPlace = TypeVar("_AnyPlace", bound=Place)


class Walk:
    """One pass over a state. Plain values are copied; tensors are only referred to."""

    known: Mapping[int, Any] = {}
    """By `id`, the trackables that are not to be entered."""

    def __init__(self, state: Any, adapters: Sequence[Adapter], *, saving: bool, ranks: int = 1) -> None:
        self.adapters = adapters
        self.saving = saving
        self.ranks = ranks
        """How many processes make this save together."""
        self.classes: dict[str, type] = {}
        self.ties: list[tuple[Any, TensorPlace]] = []
        """Each further sight of a tensor: the object that was met, and the place that it shares."""
        self.tensor_keys: dict[int, str] = {}
        """By `id`, the keys of tensors that their owners store only as copies."""
        self.errands: dict[str, Errand] = {}
        self.shared: dict[Hashable, Any] = {}
        """For objects that are described together."""
        self.left_out: set[int] = set()
        """By `id`, objects that are passed over if they cannot be stored."""
        self.placeholders: dict[Place, Callable[[Node], bool]] = {}
        """Open places, each with a test for the stored nodes that it would rather leave to a later child."""
        self.per_rank: dict[Any, Any] = {}
        """What each process stores for itself, with the `PerRank` around it, if there is one."""
        self.buffers: set[Any] = set()
        """Tensors that may differ a little from process to process, and of which any one will do."""
        self.has_trackables = False
        self._seen: dict[Hashable, Any] = {}
        self._keys: dict[Place, str] = {}
        self._describers: dict[type, Describe] = dict.fromkeys(SCALARS, _describe_value)
        self._deeper: deque[tuple[Callable[[], None], str]] = deque()
        self._postponed: deque[Callable[[], None]] = deque()
        self._depth = 0
        self.root: Any = self._visit_root(state)
        while self._deeper or self._postponed:
            work, key = self._deeper.popleft() if self._deeper else (self._postponed.popleft(), "")
            try:
                work()
            except CannotStore as reason:
                raise UnsupportedError(_refusal(key, reason)) from None
        for adapter in adapters:
            adapter.settle()

    def _visit_root(self, state: Any) -> Place:
        return self.visit(state, "")

    def visit(self, obj: Any, key: str, describe: Describe | None = None) -> Place:
        place: Place | None = self._seen.get(id(obj))
        if place is not None:
            if place.by_value:
                return self._visit_again(place, key, describe)
            if isinstance(place, TensorPlace):
                self.ties.append((obj, place))
            return place
        if self._depth >= MOST_LEVELS:
            raise UnsupportedError(
                f"The state is nested over {MOST_LEVELS} deep at {key!r:.200}. Flatten it."
            )
        if registry.SAVERS and (saver := registry.saver_for(obj)):
            describe = partial(describe_saved, saver)
        self._depth += 1
        try:
            return (describe or self._describers.get(type(obj)) or self._describer(obj))(obj, key, self)
        except CannotStore as reason:
            if id(obj) in self.left_out:
                return LeftOut(obj)
            if self.saving:
                raise UnsupportedError(_refusal(key, reason)) from None
            return Unstorable(obj, _refusal(key, reason))
        finally:
            self._depth -= 1

    def _visit_again(self, first: Place, key: str, describe: Describe | None) -> Place:
        """A dict of immutable tensors has a place for each path, and may get other values in each."""
        del self._seen[id(first.target)]
        second = Walk.visit(self, first.target, key, describe)
        first.protect()
        second.protect()
        return second

    def remember(self, place: _AnyPlace) -> _AnyPlace:
        """Makes later paths to a mutable object lead to this place. Call it before visiting the children."""
        self._seen[id(place.target)] = place  # the place keeps the object alive, and so its id unique
        return place

    def share(self, identity: Hashable, place: TensorPlace, key: str) -> TensorPlace:
        """The one place for all tensors of this identity, which tells views of the same memory too."""
        first: TensorPlace = self._seen.setdefault(identity, place)
        if first is place:
            self._seen[id(place.target)] = place
            self._keys[place] = key
        else:
            self.ties.append((place.target, first))
        return first

    def locate(self, tensor: Any, describe: Describe) -> tuple[str, Place]:
        """A tensor's key and place; the key is empty if the state lacks it. Asking makes no tie."""
        place = self._seen.get(id(tensor))
        if place is None:  # the state may hold another view of its memory
            ties, saving, self.saving = len(self.ties), self.saving, False
            place = self.visit(tensor, "", describe)
            self.saving = saving
            del self.ties[ties:]
        return self._keys.get(place, ""), place

    def tensors(self) -> list[tuple[Any, str, Place]]:
        """Each mutable tensor that has been met, with its key and its place."""
        return [(place.target, key, place) for place, key in self._keys.items() if key]

    def postpone(self, work: Callable[[], None]) -> None:
        """Until every object has been visited."""
        self._postponed.append(work)

    def descend(self, unfold: Callable[[], None], key: str) -> None:
        if len(key) > _LONGEST_KEY:
            raise UnsupportedError(
                f"The state has a chain so deep that the key {key!r:.80}... is over {_LONGEST_KEY} "
                "characters long. Keep its objects in a list."
            )
        if self._depth < _DEEPEST_TRACKABLE:
            unfold()
        else:
            self._deeper.append((unfold, key))

    def has_met(self, obj: Any) -> bool:
        return id(obj) in self._seen

    def is_stateful(self, obj: Any) -> bool:
        """Whether it is more than a plain value or a container."""
        describe = self._describers.get(type(obj)) or self._describer(obj)
        return describe not in _OF_PLAIN_DATA or self.takes_over(obj)

    def takes_over(self, obj: Any) -> bool:
        """Whether something other than its owner's adapter says how it is stored."""
        is_registered = registry.recipe_for(type(obj)) or (registry.SAVERS and registry.saver_for(obj))
        return bool(is_registered) or any(adapter.overrules(type(obj)) for adapter in self.adapters)

    def note_class(self, cls: type) -> str:
        self.classes[class_name(cls)] = cls
        return class_name(cls)

    def _describer(self, obj: Any) -> Describe:
        cls = type(obj)
        if recipe := registry.recipe_for(cls):
            return recipe.describe
        if cls is Component:
            return describe_component
        if issubclass(cls, Watched):
            return _describe_watched
        if issubclass(cls, Trackable | PythonState) and not any(
            a.finds_trackables(cls) for a in self.adapters
        ):
            return self._describers.setdefault(cls, describe_holder)
        describe = self.describer_of_own_state(obj) or self._data_describer(obj)
        return self._describers.setdefault(cls, describe) if cls in (dict, list, tuple) else describe

    def describer_of_own_state(self, obj: Any) -> Describe | None:
        """For a framework's objects, and those with `state_dict()`."""
        cls = type(obj)
        for adapter in self.adapters:
            if describe := adapter.describer(cls):
                self._describers.setdefault(cls, describe)
                return describe
            if recipe := next(filter(None, map(adapter.generators.get, cls.__mro__)), None):
                return recipe.describe
        # A dict that answers for any attribute must not pass for a stateful object.
        owner = cls if isinstance(obj, dict | type) else obj
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
            return getattr(cls, "_tensorkeep_recipe", STATE_DICT).describe
        return None

    def _data_describer(self, obj: Any) -> Describe:
        cls = type(obj)
        if isinstance(obj, enum.Enum) or any(adapter.symbol(obj) for adapter in self.adapters):
            return _describe_value
        if isinstance(obj, dict):
            return containers.describe_mapping
        if isinstance(obj, tuple) and hasattr(cls, "_fields"):
            return containers.describe_named_tuple
        if isinstance(obj, list | deque) or cls is tuple:
            return containers.describe_sequence
        return containers.describe_dataclass if dataclasses.is_dataclass(cls) else _describe_value

    def freeze(self, value: Any) -> Any:
        return freeze(value, self.adapters, self.note_class)


def _describe_value(value: Any, key: str, walk: Walk) -> Place:
    place = ValuePlace(value, value if type(value) in SCALARS else walk.freeze(value))
    return walk.remember(place) if type(value) is set else place


def _describe_watched(stand_in: Watched, key: str, walk: Walk) -> Place:
    return walk.visit(unwrapped(stand_in), key)


_OF_PLAIN_DATA = (
    _describe_value,
    containers.describe_mapping,
    containers.describe_named_tuple,
    containers.describe_sequence,
    containers.describe_dataclass,
)


def _refusal(key: str, reason: CannotStore) -> str:
    return f"Cannot store {repr(key) if key else 'the state'}: {reason}"


def freeze(value: Any, adapters: Sequence[Adapter], name_class: Callable[[type], str] = class_name) -> Any:
    """A private copy of a plain value, in the form that is stored."""
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls in COLLECTIONS:
        return cls([freeze(item, adapters, name_class) for item in value])
    if isinstance(value, enum.Enum):
        name = value.name or str(value.value)
        plain = name
        with suppress(CannotStore, TypeError):
            hash(frozen := freeze(value.value, adapters))  # members may be keys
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
            raise CannotStore(f"{error}. Convert it to another.") from None
        return value.copy() if isinstance(value, np.void) else value  # a record is a view of its array
    for adapter in adapters:
        if symbol := adapter.symbol(value):
            return symbol
    if hasattr(cls, "_tensorkeep_is_text"):
        return str(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Symbol(name_class(cls), str(tuple(value)), freeze(tuple(value), adapters, name_class))
    raise CannotStore(
        f"it is or holds a {cls.__module__}.{cls.__qualname__}, and nothing is pickled. Convert it to "
        "tensors and plain values, make it a dataclass or an AutoTrackable, give it state_dict() and "
        "load_state_dict(), or name its class in register_type() or register_saver()."
    )
