"""Which attributes of an `AutoTrackable` are its children, and which of their parts wait to be replaced."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep.errors import warn
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Branch, Node, edges
from tensorkeep.source.values import SCALARS
from tensorkeep.state.containers import Container
from tensorkeep.state.places import Place, ValuePlace
from tensorkeep.state.watched import unwrapped

if TYPE_CHECKING:
    from tensorkeep.state.walk import Walk

_MOST_LOOKS = 1000


def holds_state(value: Any, key: str, walk: Walk) -> bool:
    """Whether it is or contains a tensor or a stateful object. Functions and the like are left out of it."""
    if type(value) in SCALARS:
        return False
    # Arithmetic turns a 0-d array into a NumPy scalar.
    if isinstance(value, np.number | np.bool_) or walk.is_stateful(unwrapped(value)):
        return True
    found, others = False, []
    seen, waiting = set(), [value]
    while waiting:
        item = unwrapped(waiting.pop())
        if id(item) in seen:
            continue
        seen.add(id(item))
        if walk.is_stateful(item):
            found = True
        elif (items := items_of(item)) is not None:
            waiting += [each for each in items if type(each) not in SCALARS]
        else:
            others.append(item)
    if found:
        walk.left_out.update(map(id, others))
    for other in others if walk.saving else ():
        walk.postpone(partial(warn_of_hidden_state, other, key, walk))
    return found


def items_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque | set | frozenset):
        return value
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def warn_of_hidden_state(other: Any, key: str, walk: Walk) -> None:
    """Looks into an object of an unknown class, and into the objects that it holds, but no further."""
    waiting = deque((item, name, 1) for name, item in _attributes_of(other))
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_LOOKS:
        item, name, depth = waiting.popleft()
        if type(item) in SCALARS or id(item) in seen or walk.has_met(item):
            continue
        seen.add(id(item))
        if walk.is_stateful(item):
            warn(
                f"{key!r} is not saved, although its {type(other).__name__} holds state in {name!r}. "
                "Make that class an AutoTrackable, or name it in register_type()."
            )
            return
        if (items := items_of(item)) is not None:
            waiting += ((each, name, depth) for each in islice(items, _MOST_LOOKS))
        elif depth < 2:
            waiting += ((each, name, depth + 1) for _, each in _attributes_of(item))


def _attributes_of(obj: Any) -> list[tuple[str, Any]]:
    is_code = isinstance(obj, type | ModuleType | FunctionType | MethodType)
    return [] if is_code else list(getattr(obj, "__dict__", {}).items())


def mark_placeholders(place: Place, walk: Walk) -> None:
    """Containers without tensors, and `None` in a container, wait for tensors instead of taking them."""
    waiting = [place]
    while waiting:
        place = waiting.pop()
        if isinstance(place, Container | ValuePlace) and place not in walk.placeholders:
            grows = place.target is None or isinstance(place.target, list | tuple | dict)
            walk.placeholders[place] = is_more_than_plain if grows and not place.closed else _never
            if isinstance(place, Container) and place.closed:
                waiting += place.children.values()


def is_more_than_plain(stored: Node) -> bool:
    return any(
        isinstance(node, Tensor) or (isinstance(node, Branch) and node.notes.get("role") not in _RECORDS)
        for _, node in edges(stored, "")
    )


def _never(stored: Node) -> bool:
    return False


_RECORDS = (None, "dataclass", "namedtuple")
