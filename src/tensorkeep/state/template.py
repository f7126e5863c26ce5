"""Copies a template for `load(like=...)`."""

import copy
from collections.abc import Sequence
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.state.adapter import Adapter
from tensorkeep.state.places import Place, TensorPlace
from tensorkeep.state.walk import Walk


def blank_copy(like: Any, adapters: Sequence[Adapter]) -> Any:
    """A deep copy in which the tensors that a restore will fill are allocated, but not copied."""
    walk = Walk(like, adapters, saving=False)
    copies: dict[int, Any] = {}
    shells: list[tuple[Any, dict[str, Any]]] = []
    places = _children_first(walk.root)
    for place in places:
        place.check_copy()
        if isinstance(place, TensorPlace):
            copies[id(place.target)] = place.blank(place.target)
        elif (attributes := place.attributes()) is not None:
            shells.append(
                (copies.setdefault(id(place.target), object.__new__(type(place.target))), attributes)
            )
    for twin, place in walk.ties:
        if place in places:
            copies.setdefault(id(twin), copies[id(place.target)])
    try:
        for place in places:
            place.copy_into(copies)
        for shell, attributes in shells:
            vars(shell).update(copy.deepcopy(attributes, copies))
        return copy.deepcopy(like, copies)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise UnsupportedError(f"`like` cannot be copied ({error}). Use restore() to fill it.") from error


def _children_first(root: Place) -> dict[Place, None]:
    """Each place once, but none that lies inside an open one."""
    ordered: dict[Place, None] = {}
    entered: set[Place] = set()
    waiting: list[tuple[Any, bool]] = [(root, False)]
    while waiting:
        place, has_been_entered = waiting.pop()
        if has_been_entered or not place.closed:
            ordered[place] = None
        elif place not in entered:
            entered.add(place)
            waiting += [(place, True), *((child, False) for child in place.children.values())]
    return ordered
