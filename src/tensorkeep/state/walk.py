"""Turns live objects into a tree of places."""

from __future__ import annotations

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from tensorkeep.contract.adapter import Adapter
from tensorkeep.contract.places import CannotStore, Describe, Place, TensorPlace, Walk
from tensorkeep.errors import UnsupportedError
from tensorkeep.objects import containers, registry
from tensorkeep.objects.adapters import PLAIN_DESCRIBERS, BuiltIn, in_order
from tensorkeep.objects.advice import refusal
from tensorkeep.objects.savers import describe_saved
from tensorkeep.objects.values import LeftOut, UnknownClass, Unstorable, ValuePlace, describe_value, freeze
from tensorkeep.objects.watched import unwrapped
from tensorkeep.tree.nodes import MOST_LEVELS
from tensorkeep.tree.values import SCALARS, class_name

_DEEPEST_TRACKABLE = 40  # Deeper ones are put off, so that a chain of them needs no deep stack.
_LONGEST_KEY = 100_000  # The memory for the keys of a chain grows with the square of its length.

_AnyPlace = TypeVar("_AnyPlace", bound=Place)


class _Packed:
    """A table of places by `id` or by address, kept as two columns in a fifth of the memory."""

    __slots__ = ("_numbers", "_places")

    def __init__(self, table: dict[int, Any]) -> None:
        self._numbers, self._places = array("Q", table), list(table.values())

    def table(self) -> dict[int, Any]:
        return dict(zip(self._numbers, self._places, strict=True))


class StateWalk(Walk):
    """Walks `state` when it is constructed, and leaves the tree of places in `root`.

    `frameworks` are the adapters of the frameworks in use. `Walk` documents what places may call.
    """

    known: Mapping[int, Any] = {}

    def __init__(
        self,
        state: Any,
        frameworks: Sequence[Adapter],
        *,
        saving: bool,
        ranks: int = 1,
        is_glance: bool = False,
        is_late: bool = False,
    ) -> None:
        self.frameworks = frameworks
        self.saving, self.ranks = saving, ranks
        self.is_glance, self.is_late = is_glance, is_late or saving
        self.shared = {}
        self.ties = []
        self.tensor_keys = {}
        self.left_out = set()
        self.per_rank = {}
        self.buffers = set()
        self.updaters = []
        self.has_trackables = False
        self.placeholders = {}
        self.hosted = {}
        self.classes: dict[str, type] = {}
        """By their stored names, the classes of the dataclasses, named tuples and enums that were met."""
        self._packed_seen = _Packed({})
        self._packed_views: dict[Hashable, _Packed] = {}
        self._adapters = in_order(frameworks)
        self._describers: dict[type, Describe] = dict.fromkeys(SCALARS, describe_value)
        self._tensors: list[Place] = []
        self._names: list[str] = []  # The key of each of those tensors.
        self._keys: dict[Place, str] = {}  # The same as a table, which only `locate` needs and fills.
        self._deeper: deque[tuple[Callable[[], None], str]] = deque()
        self._postponed: deque[Callable[[], None]] = deque()
        self._depth = 0
        self.root: Any = self._visit_root(state)
        self._finish_postponed()
        for adapter in frameworks:
            adapter.synchronize()
        # These tables outweigh small tensors, and few callers need them again. They come back on demand.
        self._packed_seen = _Packed(self.seen)
        self._packed_views = {view: _Packed(places) for view, places in self.views.items()}
        del self.seen, self.views

    @cached_property
    def seen(self) -> dict[Any, Any]:
        """The place of each mutable object, by its `id`."""
        return self._packed_seen.table()

    @cached_property
    def views(self) -> dict[Hashable, dict[Any, TensorPlace]]:
        """The places of tensors by how they view memory, and then by address, so that none needs a tuple."""
        return defaultdict(dict, {view: packed.table() for view, packed in self._packed_views.items()})

    def _visit_root(self, state: Any) -> Place:
        return self.visit(state, "")

    def _finish_postponed(self) -> None:
        while self._deeper or self._postponed:
            work, key = self._deeper.popleft() if self._deeper else (self._postponed.popleft(), "")
            try:
                work()
            except CannotStore as reason:
                if not self.saving or self._stops_at(reason):
                    raise UnsupportedError(_refusal(key, reason)) from None

    def visit(self, obj: Any, key: str, describe: Describe | None = None) -> Place:
        if type(obj) in SCALARS and describe is None and not registry.SAVERS:
            return ValuePlace(obj, obj)
        place: Place | None = self.seen.get(id(obj))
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
            if isinstance(reason, UnknownClass):
                reason = CannotStore(refusal(reason.value, self._can_store))
            if self._stops_at(reason):
                raise UnsupportedError(_refusal(key, reason)) from None
            return Unstorable(obj, _refusal(key, reason))
        finally:
            self._depth -= 1

    def _can_store(self, value: Any) -> bool:
        """Says whether a value holds only what has a state or is plain. It visits nothing."""
        try:
            freeze(self.search(value)[1], self.frameworks)
        except CannotStore:
            return False
        return True

    def _stops_at(self, reason: CannotStore) -> bool:
        """Says whether an object that cannot be stored is an error now. A restore may not need it."""
        return self.saving

    def _visit_again(self, first: Place, key: str, describe: Describe | None) -> Place:
        """Makes a second place for a container of immutable tensors: each path may get other values."""
        del self.seen[id(first.target)]
        second = StateWalk.visit(self, first.target, key, describe)
        first.protect()
        second.protect()
        return second

    def visit_separately(self, obj: Any) -> Any:
        return StateWalk(obj, self.frameworks, saving=False).root

    def remember(self, place: _AnyPlace) -> _AnyPlace:
        self.seen[id(place.target)] = place  # The place keeps the object alive, so its id stays unique.
        return place

    def share(self, identity: Hashable, place: TensorPlace, key: str, address: int = 0) -> TensorPlace:
        table, entry = (self.views[identity], address) if address else (self.seen, identity)
        first: TensorPlace = table.setdefault(entry, place)
        if first is place:
            self.seen[id(place.target)] = place
            self._tensors.append(place)
            self._names.append(key)
        else:
            self.ties.append((place.target, first))
        return first

    def locate(self, tensor: Any, describe: Describe) -> tuple[str, Place]:
        place = self.seen.get(id(tensor))
        if place is None:  # The state may hold another view of its memory.
            ties, saving, self.saving = len(self.ties), self.saving, False
            place = self.visit(tensor, "", describe)
            self.saving = saving
            del self.ties[ties:]
        done = len(self._keys)
        self._keys.update(zip(self._tensors[done:], self._names[done:], strict=True))
        return self._keys.get(place, ""), place

    def tensors(self) -> list[tuple[Any, str, Place]]:
        named = zip(self._tensors, self._names, strict=True)
        return [(place.target, key, place) for place, key in named if key]

    def places(self) -> Iterable[Place]:
        return self.seen.values()

    def postpone(self, work: Callable[[], None]) -> None:
        self._postponed.append(work)

    def descend(self, visit_children: Callable[[], None], key: str) -> None:
        if len(key) > _LONGEST_KEY:
            raise UnsupportedError(
                f"The state has a chain so deep that the key {key!r:.80}... is over {_LONGEST_KEY} "
                "characters long. Keep its objects in a list."
            )
        if self._depth < _DEEPEST_TRACKABLE:
            visit_children()
        else:
            self._deeper.append((visit_children, key))

    def has_met(self, obj: Any) -> bool:
        return id(obj) in self.seen

    def is_stateful(self, obj: Any) -> bool:
        describe = self._describers.get(type(obj)) or self._describer(obj)
        return describe not in PLAIN_DESCRIBERS or self.takes_over(obj)

    def holds_state(self, value: Any) -> bool:
        found, others = self.search(value)
        if found:
            self.left_out.update(map(id, others))
        return found

    def search(self, value: Any) -> tuple[bool, list[Any]]:
        found, others = False, []
        seen, waiting = set(), [] if type(value) in SCALARS else [value]
        while waiting:
            item = unwrapped(waiting.pop())
            if id(item) in seen:
                continue
            seen.add(id(item))
            if self.is_stateful(item):
                found = True
            elif (items := containers.items_of(item)) is not None:
                waiting += [each for each in items if type(each) not in SCALARS]
            else:
                others.append(item)
        return found, others

    def takes_over(self, obj: Any) -> bool:
        if registry.SAVERS and registry.saver_for(obj):
            return True
        return any(adapter.overrules(type(obj)) for adapter in self._adapters)

    def note_class(self, cls: type) -> str:
        self.classes[class_name(cls)] = cls
        return class_name(cls)

    def _describer(self, obj: Any) -> Describe:
        cls = type(obj)
        for adapter in self._adapters:
            if describe := adapter.describer(obj):
                # Any object of another class might have a `state_dict` of its own, so each is asked anew.
                if type(adapter) is not BuiltIn or cls in (dict, list, tuple):
                    self._describers[cls] = describe
                return describe
        raise AssertionError("The last adapter takes any object.")

    def describer_of_own_state(self, obj: Any) -> Describe | None:
        offers = (adapter.describer(obj) for adapter in (*self.frameworks, self._adapters[-1]))
        describe = next(filter(None, offers))
        return None if describe in PLAIN_DESCRIBERS else describe

    def freeze(self, value: Any) -> Any:
        return freeze(value, self.frameworks, self.note_class)


def _refusal(key: str, reason: CannotStore) -> str:
    return f"Cannot store {repr(key) if key else 'the state'}: {reason}"
