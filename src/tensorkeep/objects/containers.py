"""Python's own containers as places: dicts, lists, tuples, deques and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any

from tensorkeep.contract.places import Builder, CannotStore, ClaimOptions, Place, Plan, TensorPlace, Walk
from tensorkeep.objects import extras, records
from tensorkeep.objects.legacy import legacy_of
from tensorkeep.objects.values import AnyValue, ValuePlace
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of, edges, join, kind_of, role_of
from tensorkeep.tree.values import SCALARS

MAPPINGS: dict[str, type] = {
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "defaultdict": defaultdict,
    "dict": dict,
}
FACTORIES = {factory.__name__: factory for factory in (bool, int, float, str, list, set, dict)}
_is_plain, _is_by_value = attrgetter("plain"), attrgetter("by_value")
_DATA = (None, *roles.RECORDS)
_CONFIG = re.compile(r"(?i)config|cfg|args|hparams|settings|options")


class Group(Branch, Place):
    """The base class of places with children. It is closed, and matches each child by its name."""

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
        """Says whether the child may be another object in each walk, and still stand for the same value."""
        return False

    def holds_only_values(self) -> bool:
        """Says whether it has immutable tensors, and no mutable ones."""
        children = self.children.values()
        return any(map(_is_by_value, children)) and all(
            child.by_value or child.plain or child.bookkeeping or (child.closed and not child.children)
            for child in children
        )

    def stored_name(self, name: Any, walk: Walk) -> Any:
        """Returns the name under which a child is stored, which `legacy_names` may change."""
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
        # Orbax stores `None` for a node without children, such as Optax's `EmptyState`.
        if isinstance(stored, Value) and (offered or (stored.value is None and not self.takers)):
            plan.use(stored)
            plan.report_unused(*(join(key, name) for name in offered if name not in self.children))

    def add(self, name: Any, place: Place) -> None:
        """Adds a child. Raises `CannotStore` if a different child already has the name."""
        if self.children.setdefault(name, place) is not place:
            raise CannotStore(f"two different children have the name {name!r}. Rename either of them.")

    def adopt(self, items: Iterable[tuple[Any, Any]], key: str, walk: Walk) -> None:
        """Visits each item, and makes it a child under its name."""
        is_renamed = legacy_of(self.target) is not None
        for name, item in items:
            stored_name = name if type(name) is str and not is_renamed else self.stored_name(name, walk)
            self.children[stored_name] = walk.visit(item, join(key, stored_name))

    def adopt_mapping(self, mapping: dict[Any, Any], key: str, walk: Walk) -> None:
        """Does as `adopt` for a dict's items, and notes what is needed to make such a dict again."""
        self.kind = next(kind for kind, cls in MAPPINGS.items() if isinstance(mapping, cls))
        if isinstance(mapping, defaultdict) and (factory := mapping.default_factory):
            self.notes["factory"] = factory.__name__ if factory in FACTORIES.values() else "unknown"
        # A torch module's `state_dict()` carries versions in this attribute.
        if isinstance(mapping, OrderedDict) and "_metadata" in vars(mapping):
            self.notes["module_metadata"] = walk.freeze(vars(mapping)["_metadata"])
        self.adopt(mapping.items(), key, walk)


class Container(Group):
    """A container of the user's. An empty one, or a sequence of plain values, takes whatever is stored."""

    __slots__ = ("_is_protected", "by_value")

    def __init__(self, target: Any, kind: str = "dict", notes: dict[str, Any] | None = None) -> None:
        super().__init__(target, kind, notes)
        self.by_value = self._is_protected = False

    def settle(self) -> Container:
        """Decides whether it is open or closed, once its children are known. Returns the place."""
        self.plain = all(map(_is_plain, self.children.values()))
        if "role" not in self.notes:
            self.closed = bool(self.children) if self.kind in MAPPINGS else not self.plain
        elif not self.children:
            self.closed = not records.is_namespace(type(self.target))
        if self.kind == "tuple" and not self.closed:  # A tuple cannot grow, so the objects in it are to stay.
            self.closed = any(
                child.closed or not isinstance(child.target, Hashable) for child in self.children.values()
            )
        is_object = self.role == roles.DATACLASS and not self._is_immutable()
        self.by_value = not is_object and self.holds_only_values()
        return self

    def protect(self) -> None:
        if self.by_value and not self._is_protected:
            self._is_protected = True
            for child in self.children.values():
                child.protect()

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        # A deque is meant to grow, so one that holds only data takes any number of items.
        if self.kind == kind_of(stored) == "deque" and len(children_of(stored)) != len(self.children):
            holds_data = all(role_of(node) in _DATA for _, node in edges(self, key))
            self.closed &= not holds_data or plan.taken.get(self) is not stored
        if not self.closed:
            plan.claim(stored, key, self, ClaimOptions(refill=True))
            return
        if self.role == roles.NAMEDTUPLE:
            stored = self._with_field_names(stored)
        if "role" in self.notes or _CONFIG.search(key):
            self._note_replaced_fields(children_of(stored), key, plan)
        # An extra attribute, such as a mask or the last batch, may have any shape.
        for name in self.notes.get(extras.NOTE, ()):
            live, node = self.children[name], children_of(stored).get(name)
            if isinstance(live, TensorPlace) and isinstance(node, Tensor) and not live.accepts(node.spec):
                self.children[name] = AnyValue(live)
        super().match(stored, key, plan)
        if self.role == roles.DATACLASS:
            extras.take_stored_extras(self, stored, key, plan)
            for name in self.notes.get(extras.NOTE, ()):
                self._excuse(name, stored, join(key, name), plan)

    def _with_field_names(self, stored: Node) -> Node:
        """Names the items of a pickled named tuple of this class, which a pickle stores by position."""
        if not isinstance(stored, Branch) or stored.role:
            return stored
        # A lone dict or list among the arguments has been read as the object's own contents.
        items = (
            [*stored.children.values()] if stored.kind == "tuple" else [Branch(stored.kind, stored.children)]
        )
        is_same = str(stored.notes.get("class")).rpartition(":")[2] == type(self.target).__qualname__
        if not is_same or len(items) != len(self.children) or stored.children.keys() == self.children.keys():
            return stored
        return Branch("dict", dict(zip(self.children, items, strict=True)))

    def _excuse(self, name: str, stored: Node, key: str, plan: Plan) -> None:
        """Lets a dataclass's extra attribute be absent: it may be newer than the checkpoint."""
        if name not in children_of(stored) and not plan.is_stored(key):
            plan.excuse(*(each for _, each in edges(self.children[name], key)))
            if plan.begin_part(self, f"lacks {name}", None, key) and not plan.skips(key):
                plan.leaves_live(key)

    def _note_replaced_fields(self, stored: Mapping[Any, Node], key: str, plan: Plan) -> None:
        """Adds a line to the log for each plain value of a config that the checkpoint changes."""
        for name, child in self.children.items():
            node, name_key = stored.get(name), join(key, name)
            if not (isinstance(child, ValuePlace) and isinstance(node, Value)):
                continue
            old, new = repr(child.read()), repr(node.read())
            if old != new and not plan.skips(name_key, child) and not plan.is_spent(child, name_key):
                line = f"{name_key} was {old:.80}, and the checkpoint sets it to {new:.80}."
                # Training may have moved the field, so it comes back. But the user expects otherwise.
                if plan.settings == "live" and _CONFIG.search(key):
                    advice = f"settings='live' does not cover a config: to keep yours, name {key!r} in skip=."
                    plan.messages.warnings.append(f"{line} {advice}")
                else:
                    plan.messages.replaced_fields.append(line)

    def _is_immutable(self) -> bool:
        frozen = self.role == roles.DATACLASS and records.is_frozen(self.target)
        return frozen or self._is_protected or isinstance(self.target, tuple)

    def stands_for(self, stored: Node) -> bool:
        if self._is_immutable():
            return False
        if "role" in self.notes:  # It is a dataclass.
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
        # A dict's own keys are needed here, and not their stored forms.
        names = list(target) if isinstance(target, dict) else list(self.children)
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
                records.set_field(target, name, value)
        return target


def items_of(value: Any) -> Iterable[Any] | None:
    """Returns the items of a container or a dataclass, and `None` for anything else."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque | set | frozenset):
        return value
    if dataclasses.is_dataclass(type(value)):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return {**getattr(value, "__dict__", {}), **fields}.values()
    return None


def describe_mapping(mapping: dict[Any, Any], key: str, walk: Walk) -> Place:
    """Makes the place of a dict of any class."""
    place = walk.remember(Container(mapping))
    place.adopt_mapping(mapping, key, walk)
    return place.settle()


def describe_sequence(items: list[Any] | tuple[Any, ...] | deque[Any], key: str, walk: Walk) -> Place:
    """Makes the place of a list, a tuple or a deque. A list or tuple of scalars is stored as one value."""
    cls: Any = tuple if isinstance(items, tuple) else list if isinstance(items, list) else deque
    place: Place
    if cls is not deque and SCALARS.issuperset(map(type, items)):
        place = ValuePlace(items, cls(items))
        return place if cls is tuple else walk.remember(place)
    place = Container(items, cls.__name__, {"maxlen": items.maxlen} if isinstance(items, deque) else None)
    if cls is not tuple:  # Two equal tuples may be one object by chance, so they are not tied.
        walk.remember(place)
    start, visit = f"{key}/" if key else "", walk.visit
    place.children = {at: visit(item, f"{start}{at}") for at, item in enumerate(items)}
    return place.settle()


def describe_named_tuple(record: Any, key: str, walk: Walk) -> Place:
    """Makes the place of a named tuple, whose children are its fields."""
    place = Container(record, notes={"role": roles.NAMEDTUPLE, "class": walk.note_class(type(record))})
    place.adopt(zip(record._fields, record, strict=True), key, walk)
    return place.settle()


def describe_dataclass(record: Any, key: str, walk: Walk) -> Place:
    """Makes the place of a record, whose children are its fields and any other attributes with state."""
    place = Container(record, notes={"role": roles.DATACLASS, "class": walk.note_class(type(record))})
    if not records.is_frozen(record):
        walk.remember(place)
    if further := _state_beside_fields(record, walk):
        place.notes[extras.NOTE] = list(further)
    place.adopt((records.fields_of(record) | further).items(), key, walk)
    return place.settle()


def _state_beside_fields(record: Any, walk: Walk) -> dict[str, Any]:
    """Returns the other attributes that hold tensors or stateful objects, as `__post_init__` may make."""
    return {
        name: value
        for name, value in records.other_attributes(record).items()
        if not isinstance(getattr(type(record), name, None), cached_property) and walk.holds_state(value)
    }
