"""Extras: attributes that are stored only while they matter, so a checkpoint or a new object may lack them.

They are the tensors that a dataclass holds beside its fields, and an `AutoTrackable`'s plain values that have
changed since it was built. The note `extra` of their owner's branch names them.
"""

from __future__ import annotations

import copy
import enum
import re
from collections import ChainMap, deque
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np

from tensorkeep.contract.places import Builder, ClaimOptions, Order, Plan
from tensorkeep.tree.nodes import Branch, Node, children_of, join
from tensorkeep.tree.values import SCALARS, STANDARD, class_name
from tensorkeep.util.identity import ByIdentity
from tensorkeep.util.introspection import calling_frames

NOTE = "extra"

_CHANGING = (list, dict, set, deque)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")
_IS_BUILT = re.compile("built|init|ready|set_?up|created")
_MOST_DEPTH = 8
_MOST_FRAMES = 8  # How far up the stack a constructor is looked for.
_ABSENT: Any = object()

_AS_BUILT: ByIdentity[dict[str, Any]] = ByIdentity()
"""For each `AutoTrackable`, a copy of each plain attribute as it was built."""

_AS_LAUNCHED: ByIdentity[dict[str, Any]] = ByIdentity()
"""For each that has been walked, the attributes that the program had changed before its first restore."""


def names_in(stored: Node) -> list[str]:
    """Returns the names of a stored branch's extras."""
    if not isinstance(stored, Branch):
        return []
    return [name for name in stored.notes.get(NOTE, ()) if name in stored.children]


def note_assignment(holder: Any, name: str, value: Any) -> None:
    """Remembers an attribute's value as built. Call it before the attribute is set.

    That is its first value, or the last one that a constructor gives it.
    """
    if _is_set_by_framework(holder.__class__):
        return
    built = _AS_BUILT.made(holder, dict)
    before = vars(holder).get(name, getattr(type(holder), name, _ABSENT))
    if before is not _ABSENT and not _is_being_built(holder):
        if name not in built and _may_be_plain(before):
            built[name] = copy.copy(before)
    elif _may_be_plain(value):
        built[name] = copy.copy(value)
    else:
        built.pop(name, None)


def note_launch_values(holder: Any, *, saving: bool) -> None:
    """Remembers what the program has changed by the time of the object's first restore.

    What is set between the constructor and the resume is configuration, and not training's state.
    """
    if _AS_LAUNCHED.get(holder) is None:
        values = {} if saving else getattr(holder, "__dict__", {})
        changed = [name for name, value in values.items() if changed_since_built(holder, name, value)]
        _AS_LAUNCHED.put(holder, {name: copy.copy(values[name]) for name in changed})


def _at_start(holder: Any) -> Mapping[str, Any]:
    return ChainMap(_AS_LAUNCHED.get(holder) or {}, _AS_BUILT.get(holder) or {})


def changed_since_built(holder: Any, name: str, value: Any) -> bool:
    """Says whether a plain attribute differs from its value at the program's start."""
    built = _at_start(holder).get(name, _ABSENT)
    try:
        return built is not _ABSENT and _may_be_plain(value) and built is not value and bool(built != value)
    except (ValueError, RuntimeError):  # It holds tensors by now, and so is an ordinary child.
        return False


def take_stored_extras(place: Any, stored: Node, key: str, plan: Plan) -> None:
    """Makes a dataclass or a trackable take the stored extras that are not among its children."""
    names = names_in(stored)
    is_unbuilt = bool(names) and bool(children_of(stored).keys() - place.children.keys() - {*names})
    for name in names:
        node, name_key = stored.children[name], join(key, name)  # type: ignore[union-attr]
        if name in place.children or plan.skips(name_key, node):
            continue
        if plan.begin_part(place, f"extra {name}", node, name_key):
            current = getattr(place.target, name, None)
            # Restoring a flag such as `is_built` would keep the object from ever making its tensors.
            if is_unbuilt and current is False and _IS_BUILT.search(name):
                plan.take_whole(node, name_key)
                continue
            live = plan.live.visit(current, name_key) if type(current) in _CHANGING else None
            plan.claim(node, name_key, live, ClaimOptions(refill=True))
            plan.when_built(partial(_set, place, name, node))


def reset_others(place: Any, stored: Node, key: str, plan: Plan) -> None:
    """Resets the plain attributes that have changed in the live object, but had not in the stored one."""
    holder = place.target
    if plan.is_warm or not isinstance(stored, Branch) or NOTE not in stored.notes:
        return
    if not plan.begin_part(place, NOTE, None, key):
        return
    for name, built in list(_at_start(holder).items()):
        is_unstored = name not in stored.children and name not in place.children
        has_changed = is_unstored and changed_since_built(holder, name, getattr(holder, name, built))
        if has_changed and not plan.skips(join(key, name)):
            plan.later(Order.TENSOR, place, partial(object.__setattr__, holder, name, copy.copy(built)))


def _set(place: Any, name: str, node: Node, builder: Builder) -> None:
    owner, value = builder.result(place), builder.build(node)
    if _AS_BUILT.get(owner) is not None or not hasattr(owner, "__dataclass_fields__"):
        # Otherwise the next save would take the restored value for the one that it was built with.
        _AS_BUILT.made(owner, dict).setdefault(name, copy.copy(getattr(owner, name, None)))
    (_AS_LAUNCHED.get(owner) or {}).pop(name, None)
    object.__setattr__(owner, name, value)


def _may_be_plain(value: Any, depth: int = _MOST_DEPTH) -> bool:
    """Says whether it holds only plain values, unlike a list of callbacks, which the program makes again."""
    if type(value) is tuple or isinstance(value, _CHANGING):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(type(each) in SCALARS or _may_be_plain(each, depth - 1) for each in items)
    cls = type(value)
    return cls in SCALARS or isinstance(value, enum.Enum | np.generic) or class_name(cls) in STANDARD


def _is_set_by_framework(cls: type) -> bool:
    """Says whether the assignment comes from a framework's base class, as for its own flag `built`."""
    if not (packages := _packages_of_bases(cls)):
        return False
    for frame in calling_frames():
        if _package_of(frame) != "tensorkeep" and frame.f_code.co_name != "__setattr__":
            return _package_of(frame) in packages
    return False


@lru_cache
def _packages_of_bases(cls: type) -> set[str]:
    """Returns the packages of the base classes, without any that also defines a trackable among them."""
    packages = {each: each.__module__.partition(".")[0] for each in cls.__mro__[:-1]}
    own = {name for each, name in packages.items() if hasattr(each, "_tracks_attributes")}
    return set(packages.values()) - own


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_being_built(holder: Any) -> bool:
    """Says whether one of the object's constructors is among the callers."""
    for frame in islice(calling_frames(), 1, 1 + _MOST_FRAMES):
        code = frame.f_code
        if (
            code.co_name in _CONSTRUCTORS
            and code.co_argcount
            and frame.f_locals.get(code.co_varnames[0]) is holder
        ):
            return True
    return False
