"""Remembers, from one walk to the next, which live values a restore has given."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorkeep.source.entry import Entry, Value
from tensorkeep.source.tree import Node, join
from tensorkeep.state.attributes import is_more_than_plain
from tensorkeep.state.containers import Container
from tensorkeep.state.places import Place, ValuePlace
from tensorkeep.state.plan import Part, Plan
from tensorkeep.state.walk import Walk

Spot = tuple[Any, str | None]
"""Says which value is meant: an object, and a path in it or `None` for the object itself."""


class Receipt(NamedTuple):
    stored: Node | None
    plain_only: bool = False  # it does not hold for a tensor or an object that is put at that spot later
    is_guess: bool = False
    is_foreign: bool = False  # only a later restore has given it
    is_overtaken: bool = False  # a later restore has given it, and wins

    def as_foreign(self) -> Receipt:
        plain_only = self.plain_only and self.stored is not None and not is_more_than_plain(self.stored)
        return Receipt(None, plain_only, is_foreign=True, is_overtaken=True)


def spot_of(part: Part) -> Spot:
    return part.place.target, f"\0{part.name}"


class Spots:
    """Where each place of a walk is. A value that is rebound, not filled, is known by its name."""

    def __init__(self, walk: Walk) -> None:
        root = walk.root
        self._named: dict[Place, list[Spot]] = {root: [(root.target, "")]}
        self._in_containers: dict[Place, list[tuple[Any, str]]] = {}
        self._renewed: set[Place] = set()
        self._twins: dict[Place, list[Spot]] = {}
        for twin, place in walk.ties:
            self._twins.setdefault(place, []).append((twin, None))
        waiting = [root]
        while waiting:
            holder = waiting.pop()
            if not holder.closed:
                continue
            anchor, path = (holder.target, "") if holder.keeps_identity else self._named[holder][0]
            is_shareable = isinstance(holder.target, dict | list)
            for name, child in holder.takers.items():
                if child not in self._named:
                    waiting.append(child)
                self._named.setdefault(child, []).append((anchor, join(path or "", name)))
                if holder.renews(name) or (holder in self._renewed and not holder.keeps_identity):
                    self._renewed.add(child)
                if is_shareable and child.plain:
                    self._in_containers.setdefault(child, []).append((holder, join("", name)))

    def __contains__(self, place: Place) -> bool:
        """False for what lies inside an open place."""
        return place in self._named

    def to_look_at(self, place: Place) -> list[Spot]:
        within = [(holder.target, name) for holder, name in self._in_containers.get(place, ())]
        return [*self._itself(place), *self._named.get(place, ()), *within]

    def to_sign(self, place: Place) -> list[Spot]:
        if place.keeps_identity and place not in self._renewed:
            return self._itself(place)
        return self.to_look_at(place)

    def to_sign_for_others(self, place: Place, root: Any) -> list[Spot]:
        """By name too, so that an earlier restore does not fill a replacement. It keeps no model alive."""
        within = [
            (holder.target, name)
            for holder, name in self._in_containers.get(place, ())
            if all(isinstance(child, Entry) or child.plain for child in holder.children.values())
        ]
        named = [
            (a, path) for a, path in self._named.get(place, ()) if a is root or type(a).__weakrefoffset__
        ]
        return [*self._itself(place), *named, *within]

    def _itself(self, place: Place) -> list[Spot]:
        if place.closed or not (place.keeps_identity or isinstance(place.target, dict | list | set)):
            return []
        return [place.identity(), *self._twins.get(place, ())]


def receipts_of(plan: Plan, spots_of: Callable[[Place], list[Spot]]) -> Iterator[tuple[Spot, Receipt]]:
    for place in plan.taken:
        if not place.closed and not place.takes_parts:
            receipt = receipt_for(place, plan.as_stored(place))
            yield from ((spot, receipt) for spot in spots_of(place))
    for part in plan.parts:
        yield spot_of(part), Receipt(part.stored, is_guess=part.is_guess)


def receipt_for(place: Place, stored: Node) -> Receipt:
    return Receipt(stored, plain_only=isinstance(place, ValuePlace | Container))


def has_grown(place: Place, stored: Node) -> bool:
    """Whether it was a plain value, and has been given tensors or objects that have no receipts yet."""
    return isinstance(place, ValuePlace | Container) and not place.closed and not isinstance(stored, Value)


class _Hold:
    """For an object that cannot be referred to weakly. There is only one, so its use can be counted."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def is_abandoned(self) -> bool:
        return sys.getrefcount(self.held) <= 2  # ours, and the argument


_HOLDS: weakref.WeakValueDictionary[int, _Hold] = weakref.WeakValueDictionary()


class Receipts:
    def __init__(self) -> None:
        self._by_anchor: dict[int, tuple[Any, dict[str | None, Receipt]]] = {}

    def get(self, spot: Spot) -> Receipt | None:
        kept = self._by_anchor.get(id(spot[0]))
        return kept[1].get(spot[1]) if kept else None

    def put(self, spot: Spot, receipt: Receipt | None) -> None:
        by_path = self._of(spot[0])
        if receipt is None:
            by_path.pop(spot[1], None)
        else:
            by_path[spot[1]] = receipt

    def overtake(self, spot: Spot, foreign: Receipt) -> None:
        own = self.get(spot)
        self.put(spot, foreign if own is None or own.is_foreign else own._replace(is_overtaken=True))

    def prune(self) -> None:
        for identity, (hold, _) in list(self._by_anchor.items()):
            if type(hold) is _Hold and hold.is_abandoned():
                self._by_anchor.pop(identity, None)

    def _of(self, anchor: Any) -> dict[str | None, Receipt]:
        identity, by_anchor = id(anchor), self._by_anchor
        if identity not in by_anchor:
            if type(anchor).__weakrefoffset__:
                by_anchor[identity] = weakref.ref(anchor, lambda _: by_anchor.pop(identity, None)), {}
            else:
                by_anchor[identity] = _HOLDS.setdefault(identity, _Hold(anchor)), {}
        return by_anchor[identity][1]
