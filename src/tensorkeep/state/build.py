"""Finishes a restore: makes live values of stored nodes, and hands them to their holders."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tensorkeep.contract.allocators import as_saved
from tensorkeep.contract.places import Builder, CannotTake, Place, TensorPlace
from tensorkeep.errors import CheckpointError, UnsupportedError, warn
from tensorkeep.objects import records
from tensorkeep.objects.containers import FACTORIES, MAPPINGS, Container
from tensorkeep.objects.legacy import with_new_names
from tensorkeep.state.classes import Classes, refuse
from tensorkeep.state.plan import RestorePlan
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Sink, Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, edges
from tensorkeep.tree.values import thaw


class StateBuilder(Builder):
    """Carries out a plan, apart from reading the bytes. Call `prepare`, read, and then call `finish`.

    `plain_as` names the framework of a load without a template, which makes no class of the user's.
    `Builder` documents what places may call.
    """

    plan: RestorePlan

    def __init__(self, plan: RestorePlan, *, in_place: bool, plain_as: str | None = None) -> None:
        self.plan = plan
        self.in_place = in_place
        self._plain = plain_as is not None
        self._classes = Classes(plan.live, refuse, plain=self._plain)  # The plan has seen that none lacks.
        self._rebuilders: dict[str, Callable[[dict[str, Any]], Any]] = {}
        for adapter in plan.live.frameworks:
            if plain_as is None or adapter.name in (plain_as, "numpy", "python"):
                self._rebuilders.update(adapter.rebuilders)
        self._fresh: dict[Tensor, TensorPlace] = {}
        self._arrays: dict[Place, TensorPlace] = {}
        self._soon: deque[Callable[[], None]] = deque()
        self._results: dict[Place, Any] = {}
        self._built: dict[Node, Any] = {}
        self._refilled: dict[int, tuple[Any, Any]] = {}
        self._later: list[tuple[int, Place, Callable[[], object]]] = []

    def prepare(self) -> list[tuple[Tensor, Sink]]:
        """Allocates what is needed, and pairs each stored tensor with where its bytes go."""
        pairs: list[tuple[Tensor, Any]] = []
        for fill in self.plan.fills:
            stored, place = fill
            sink: Any = self._sink(place, stored)
            # Most places are their own sinks, and then the plan's pair saves making another.
            pairs.append(fill if sink is place else (stored, sink))
        for stored, (options, name, live) in self.plan.claims.tensors.items():
            if stored not in self._bound:
                place = self._fresh[stored] = (options.allocate or as_saved)(
                    self.plan, stored.spec, name, live
                )
                pairs.append((stored, self._sink(place, stored)))
        for taker, stored in self.plan.arrays.items():
            place = self._arrays[taker] = self.plan.new_tensor("numpy", stored.spec)
            pairs.append((stored, place.prepare(stored)))
        return pairs

    def _sink(self, place: TensorPlace, stored: Tensor) -> Sink:
        try:
            return place.prepare(stored)
        except CannotTake as reason:
            key = self.plan.stored.keys.get(stored)
            raise UnsupportedError(f"Cannot restore {repr(key) if key else 'a value'}: {reason}") from None

    def finish(self) -> Any:
        """Works out every place's result, hands objects their state, and returns the new root."""
        root = self.result(self.plan.live.root)
        for place in self.plan.taken:  # Some are reached only through an open place.
            if place not in self._results:
                self.result(place)
        while self._soon:
            self._soon.popleft()()
        for work in self.plan.builds:
            work(self)
        for _, place, load in sorted(self._later, key=lambda item: item[0]):
            try:
                load()
            except Exception as error:
                every_edge: Any = edges(self.plan.live.root, self.plan.key)
                key = next((key for key, node in every_edge if node is place), self.plan.key)
                raise CheckpointError(
                    f"The {type(place.target).__name__} at {key!r} refused its stored state ({error!r}). "
                    "The state is now partly overwritten: build it again before you train."
                ) from error
        for container, contents in self._refilled.values():
            # An object that is handed its own list may clear it before it copies the items over.
            if contents and not container:
                _replace_items(container, contents)
        return root

    def soon(self, work: Callable[[], None]) -> None:
        self._soon.append(work)

    def has_array(self, place: Place) -> bool:
        return place in self._arrays

    def array(self, place: Place) -> Any:
        return self.result(self._arrays[place])

    def later(self, order: int, place: Place, load: Callable[[], object]) -> None:
        self._later.append((order, place, load))

    def result(self, place: Place) -> Any:
        results = self._results
        if place not in results:
            results[place] = place.target  # A cycle back to this place sees the target.
            results[place] = place.result(self)
            if (wrapper := self.plan.live.per_rank.get(place)) and results[place] is not place.target:
                wrapper.obj, results[place] = results[place], wrapper
        return results[place]

    @cached_property
    def _bound(self) -> dict[Node, Place]:
        """The stored nodes that a live place stands for, so that other paths to them lead to that place."""
        return {
            stored: place for place, stored in reversed(self.plan.taken.items()) if place.stands_for(stored)
        }

    def build(self, stored: Node) -> Any:
        if stored in self._bound:
            return self.result(self._bound[stored])
        if stored not in self._built:
            if container := self._to_refill(stored):
                self._built[stored] = container.target
                return self.refill(container.target, stored)
            try:
                made = self._make(stored) if isinstance(stored, Branch) else self.contents(stored)
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                raise self._unusable(stored, error) from error
            return self._built.setdefault(stored, made)
        return self._built[stored]

    def _unusable(self, stored: Node, error: Exception) -> CheckpointError:
        key = next((key for key, node in edges(self.plan.stored.root, "") if node is stored), "")
        outcome = " The state is now partly overwritten: build it again before you train."
        return CheckpointError(
            f"No value can be made of what is stored at {key!r} ({type(error).__name__}: {error!s:.200})."
            + (outcome if self.in_place else " Open the checkpoint, and drop that key to load the rest.")
        )

    def _to_refill(self, stored: Node) -> Place | None:
        """Returns the user's own container for a claimed node, unless that is already used elsewhere."""
        live, options = self.plan.claims.counterparts.get(stored, (None, None))
        if live and options and options.refill and live.stands_for(stored):
            return None if live in self.plan.taken or id(live.target) in self._refilled else live
        return None

    def contents(self, stored: Node) -> Any:
        if isinstance(stored, Tensor):
            return self.result(self._fresh[stored])
        if isinstance(stored, Value):
            return thaw(stored.value, self._classes.revive)
        assert isinstance(stored, Branch)
        return self._fill(self._empty(stored), stored)

    def refill(self, container: Any, stored: Node) -> Any:
        self._refilled[id(container)] = container, None  # Its items must not take it again.
        self._refilled[id(container)] = container, self.contents(stored)
        _replace_items(*self._refilled[id(container)])
        return container

    def _make(self, stored: Branch) -> Any:
        role = stored.role
        if role in self._rebuilders:
            return self._rebuilders[role](self.contents(stored))
        if role in roles.RECORDS and not self._plain and (cls := self._classes.record_class(stored)):
            if role == roles.NAMEDTUPLE:
                items = with_new_names(cls, self._items(stored))
                return tuple.__new__(cls, [items[field] for field in cls._fields])
            # A copy of the live one keeps what `__post_init__` has added.
            live = None if records.takes_any_field(cls) else self._counterpart(stored)
            record = self._built[stored] = copy.copy(live) if type(live) is cls else records.blank(cls)
            for name, item in with_new_names(cls, self._items(stored)).items():
                records.set_field(record, name, item)
            return record
        container = self._empty(stored)
        if stored.kind != "tuple":
            self._built[stored] = container  # Its items may lead back to it.
        return self._fill(container, stored)

    def _empty(self, stored: Branch) -> Any:
        if stored.kind in ("list", "tuple"):
            return []
        if stored.kind == "deque":
            return deque(maxlen=stored.notes.get("maxlen"))
        if isinstance(live := self._counterpart(stored), dict):  # A copy keeps its class and its factory.
            mapping = copy.copy(live)
            mapping.clear()
        elif stored.kind == "defaultdict":
            if stored.notes.get("factory") == "unknown" and not self._plain:
                warn(
                    "A defaultdict is restored without its factory, which is code. Set its default_factory "
                    "again, or restore into a defaultdict that has it."
                )
            mapping = defaultdict(FACTORIES.get(stored.notes.get("factory", "")))
        else:
            mapping = MAPPINGS.get(stored.kind, dict)()
        if isinstance(mapping, OrderedDict) and "module_metadata" in stored.notes:
            mapping._metadata = OrderedDict(thaw(stored.notes["module_metadata"]))  # type: ignore[attr-defined]
        return mapping

    def _counterpart(self, stored: Branch) -> Any:
        live, _ = self.plan.claims.counterparts.get(stored, (None, None))
        return live.target if isinstance(live, Container) and live.kind == stored.kind else None

    def _fill(self, container: Any, stored: Branch) -> Any:
        items = self._items(stored)
        if not isinstance(container, dict):
            container.extend(items.values())
            return tuple(container) if stored.kind == "tuple" else container
        for name, item in items.items():
            container[name] = item
        return container

    def _items(self, stored: Branch) -> dict[Any, Any]:
        edits: Mapping[Any, Place | None] = self.plan.claims.edits.get(stored, {})
        items = {}
        for name, child in {**stored.children, **edits}.items():
            if child is not None:
                live_name = name if type(name) is str else thaw(name, self._classes.revive)
                if live_name in items:  # Members of two enums may read as the same plain value.
                    live_name = name
                items[live_name] = child.target if name in edits else self.build(child)
        return items


def _replace_items(container: Any, contents: Any) -> None:
    if not isinstance(container, dict | list | set | deque) or dataclasses.is_dataclass(container):
        for name, item in contents.items():
            records.set_field(container, name, item)
        return
    container.clear()
    if isinstance(container, dict):
        for name, item in contents.items():  # `update` would add to a Counter's counts.
            container[name] = item
        if isinstance(container, OrderedDict) and hasattr(contents, "_metadata"):
            container._metadata = contents._metadata  # type: ignore[attr-defined]
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
