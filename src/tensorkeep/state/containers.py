"""Python's own containers as places: dicts, lists, tuples, deques and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from tensorkeep.source.entry import Value
from tensorkeep.source.tree import Branch, Node, children_of, join
from tensorkeep.source.values import SCALARS
from tensorkeep.state.claims import Terms
from tensorkeep.state.legacy import legacy_of
from tensorkeep.state.places import CannotStore, Place, ValuePlace, kind_of

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

MAPPINGS: dict[str, type] = {
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "defaultdict": defaultdict,
    "dict": dict,
}
FACTORIES = {factory.__name__: factory for factory in (bool, int, float, str, list, set, dict)}


class Group(Branch, Place):
    """A place with children. As it stands it is closed, and leaves their results to its owner."""

    __slots__ = ("closed", "plain", "target")

    def __init__(self, target: Any, kind: str = "dict", notes: dict[str, Any] | None = None) -> None:
        super().__init__(kind, {}, notes)
        self.target = target
        self.closed = True
        self.plain = False

    @property
    def takers(self) -> dict[Any, Any]:
        """The places to which the stored children are offered."""
        return self.children

    def renews(self, name: Any) -> bool:
        """Whether the child may be another object in each walk, and still be the same value."""
        return False

    def holds_only_values(self) -> bool:
        """Whether it has immutable tensors, and no mutable ones."""
        children = self.children.values()
        return any(child.by_value for child in children) and all(
            child.by_value or child.plain or child.bookkeeping or (child.closed and not child.children)
            for child in children
        )

    def stored_name(self, name: Any, walk: Walk) -> Any:
        if type(name) is not str:
            return walk.freeze(name)
        legacy = legacy_of(self.target) if walk.saving else None
        if legacy is None:
            return name
        if name in legacy.written.values():
            raise CannotStore(f"{name!r} is both its child and the old name of another. Drop write_old.")
        return legacy.written.get(name, name)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        offered = plan.offered(self, stored, key)
        for name, child in self.takers.items():
            plan.offer(child, offered.get(name), join(key, name))
        if isinstance(stored, Value) and offered:
            plan.used.add(stored)
            plan.left_over += [join(key, name) for name in offered if name not in self.children]

    def adopt(self, items: Iterable[tuple[Any, Any]], key: str, walk: Walk) -> None:
        is_renamed = legacy_of(self.target) is not None
        for name, item in items:
            stored_name = name if type(name) is str and not is_renamed else self.stored_name(name, walk)
            self.children[stored_name] = walk.visit(item, join(key, stored_name))

    def adopt_mapping(self, mapping: dict[Any, Any], key: str, walk: Walk) -> None:
        self.kind = next(kind for kind, cls in MAPPINGS.items() if isinstance(mapping, cls))
        if isinstance(mapping, defaultdict) and (factory := mapping.default_factory):
            self.notes["factory"] = factory.__name__ if factory in FACTORIES.values() else "unknown"
        if isinstance(mapping, OrderedDict) and "_metadata" in vars(mapping):  # a torch module's state_dict
            self.notes["module_metadata"] = walk.freeze(vars(mapping)["_metadata"])
        self.adopt(mapping.items(), key, walk)


class Container(Group):
    """A container of the user's. Empty ones, and sequences of plain values, are open."""

    __slots__ = ("_is_protected", "by_value")

    def __init__(self, target: Any, kind: str = "dict", notes: dict[str, Any] | None = None) -> None:
        super().__init__(target, kind, notes)
        self.by_value = self._is_protected = False

    def settle(self) -> Container:
        self.plain = all(child.plain for child in self.children.values())
        if "role" not in self.notes:
            self.closed = bool(self.children) if self.kind in MAPPINGS else not self.plain
        if self.kind == "tuple":  # which cannot grow, so what it holds is meant to stay
            self.closed |= any(
                child.closed or not isinstance(child.target, Hashable) for child in self.children.values()
            )
        is_object = self.notes.get("role") == "dataclass" and not self._is_immutable()
        self.by_value = not is_object and self.holds_only_values()
        return self

    def protect(self) -> None:
        if self.by_value and not self._is_protected:
            self._is_protected = True
            for child in self.children.values():
                child.protect()

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if self.closed:
            super().match(stored, key, plan)
        else:
            plan.claim(stored, key, self, Terms(refill=True))

    def _is_immutable(self) -> bool:
        frozen = self.notes.get("role") == "dataclass" and self.target.__dataclass_params__.frozen
        return frozen or self._is_protected or isinstance(self.target, tuple)

    def stands_for(self, stored: Node) -> bool:
        if self._is_immutable():
            return False
        if "role" in self.notes:  # a dataclass
            return children_of(stored).keys() == self.children.keys()
        return kind_of(stored) in MAPPINGS if self.kind in MAPPINGS else kind_of(stored) == self.kind

    def rebinds(self, plan: Plan) -> bool:
        if self.closed:
            return self._is_immutable() and any(child.rebinds(plan) for child in self.children.values())
        return self in plan.taken and not self.stands_for(plan.taken[self])

    def result(self, builder: Builder) -> Any:
        if not self.closed:
            stored = builder.plan.taken.get(self)
            if stored is None:
                return self.target
            return builder.refill(self.target, stored) if self.stands_for(stored) else builder.build(stored)
        target = self.target
        names = list(target) if isinstance(target, dict) else list(self.children)  # the real, unfrozen ones
        changed = {
            name: value
            for name, child in zip(names, self.children.values(), strict=True)
            if (value := builder.result(child)) is not child.target
        }
        if not changed:
            return target
        if isinstance(target, tuple):
            return tuple.__new__(
                type(target), [changed.get(*pair) for pair in zip(names, target, strict=True)]
            )
        if self._is_immutable():
            target = copy.copy(target)
        for name, value in changed.items():
            if isinstance(target, dict | list | deque):
                target[name] = value
            else:
                object.__setattr__(target, name, value)
        return target


def describe_mapping(mapping: dict[Any, Any], key: str, walk: Walk) -> Place:
    place = walk.remember(Container(mapping))
    place.adopt_mapping(mapping, key, walk)
    return place.settle()


def describe_sequence(items: list[Any] | tuple[Any, ...] | deque[Any], key: str, walk: Walk) -> Place:
    cls = next(cls for cls in (list, tuple, deque) if isinstance(items, cls))
    place: Place
    if cls is not deque and SCALARS.issuperset(map(type, items)):
        place = ValuePlace(items, cls(items))
        return place if cls is tuple else walk.remember(place)
    place = Container(items, cls.__name__, {"maxlen": items.maxlen} if isinstance(items, deque) else None)
    if cls is not tuple:  # identity means nothing for an immutable value
        walk.remember(place)
    place.adopt(enumerate(items), key, walk)
    return place.settle()


def describe_named_tuple(record: Any, key: str, walk: Walk) -> Place:
    place = Container(record, notes={"role": "namedtuple", "class": walk.note_class(type(record))})
    place.adopt(zip(record._fields, record, strict=True), key, walk)
    return place.settle()


def describe_dataclass(record: Any, key: str, walk: Walk) -> Place:
    place = Container(record, notes={"role": "dataclass", "class": walk.note_class(type(record))})
    if not record.__dataclass_params__.frozen:
        walk.remember(place)
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    place.adopt(((name, getattr(record, name)) for name in names), key, walk)
    return place.settle()
