"""Records what open places take: whole stored subtrees, of which the builder later makes values."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from tensorkeep.contract.allocators import on_host
from tensorkeep.contract.places import CannotTake, ClaimOptions, Place, Plan
from tensorkeep.state.classes import lacking_class
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.tree.nodes import Branch, Node, children_of, join, role_of

_REBUILT_FROM_FIELDS = (None, *roles.RECORDS)
_TAKE_ANY_KEYS = (None, roles.OBJECT, roles.MODULE, roles.RANDOM_STATE)


class ClaimedTensor(NamedTuple):
    """What is needed to allocate a new tensor for a stored one."""

    options: ClaimOptions
    name: str  # Its name in its branch.
    live: Place | None  # What the state has there now.


class Claims:
    """The stored subtrees that the open places of one plan take."""

    def __init__(self, walk: StateWalk) -> None:
        self._walk = walk
        self.tensors: dict[Tensor, ClaimedTensor] = {}
        self.counterparts: dict[Node, tuple[Place, ClaimOptions]] = {}
        """What the state has now where a container is claimed."""
        self.edits: dict[Branch, dict[Any, Place | None]] = {}
        """For each claimed branch, its skipped children: the live one to keep, if there is one."""

    def add(
        self, plan: Plan, stored: Node, key: str, name: Any, live: Place | None, options: ClaimOptions
    ) -> None:
        """Claims `stored` and all that is beneath it. `name` is its name in its branch."""
        if type(stored) is Branch and not options.as_data and _is_subclass(stored):
            self._add_subclass(plan, stored, key, name, live, options)
            return
        if isinstance(stored, Tensor):
            self.tensors.setdefault(stored, ClaimedTensor(options, name, live))
        elif not options.as_data and (objection := _objection(self._walk, stored, live, options)):
            plan.mismatch(key, objection)
        elif live is not None:
            self.counterparts.setdefault(stored, (live, options))
        if isinstance(stored, Entry):
            plan.take_whole(stored, key)
            return
        if stored in self.edits:  # It has been claimed through another path.
            return
        if stored.role == roles.SAVER and not options.as_data:
            plan.mismatch(key, "a saver wrote it, and the state has no object there that it accepts")
            return
        if options.as_data and stored.role in roles.NUMPY_GENERATORS:
            options = options._replace(allocate=on_host("numpy"))  # NumPy's generators take only arrays.
        beside: dict[Any, Any] = live.children if isinstance(live, Branch) else {}
        edits = self.edits[stored] = (
            _skipped(plan, stored, key, beside) if plan.has_skips() and not options.whole else {}
        )
        for child_name, child in stored.children.items():
            if child_name in edits:
                continue
            counterpart: Any = beside.get(child_name)
            if (
                type(child) is Branch
                and child.notes
                and _own_role(self._walk, counterpart) == (child.role or "")
            ):
                plan.offer(counterpart, child, join(key, child_name))
            else:
                self.add(plan, child, join(key, child_name), child_name, counterpart, options)
        for child_name in beside.keys() - stored.children.keys() - edits.keys():
            if _own_role(self._walk, beside[child_name]) in (
                roles.MODULE,
                roles.OPTIMIZER,
                roles.TRACKABLE,
                roles.SAVER,
            ):
                plan.offer(beside[child_name], None, join(key, child_name))  # It will be reported as missing.

    def _add_subclass(
        self, plan: Plan, stored: Branch, key: str, name: Any, live: Place | None, options: ClaimOptions
    ) -> None:
        """Plans to fill a tensor subclass: the live one if there is one, and otherwise a new one."""
        if live is not None and role_of(live) == roles.TORCH_SUBCLASS:
            plan.offer(live, stored, key)
            return
        if stored in self.edits:  # It has been claimed through another path.
            return
        self.edits[stored] = {}
        try:
            if options.new_subclass:
                place: Place | None = options.new_subclass(plan, stored, name)
            elif isinstance(live, Tensor):
                raise CannotTake(f"a tensor subclass is stored, but the state has {live.spec}")
            else:
                place = next(
                    filter(None, (each.new_subclass(plan, stored) for each in self._walk.frameworks)), None
                )
            if place is None:
                raise CannotTake("a tensor subclass of torch is stored, and the program does not use torch")
        except CannotTake as reason:
            plan.mismatch(key, str(reason))
        else:
            plan.offer(place, stored, key)


def _is_subclass(stored: Branch) -> bool:
    # A view that renames its parts loses the role, but keeps the header.
    return stored.role == roles.TORCH_SUBCLASS or roles.SUBCLASS_HEADER in stored.children


def _objection(walk: StateWalk, stored: Node, live: Place | None, options: ClaimOptions) -> str | None:
    """Returns why no value like the saved one could be made of the node, or `None`."""
    if live and options.refill:
        limit = live.target.maxlen if isinstance(live.target, deque) else None
        if limit is not None and (count := len(children_of(stored))) > limit:
            return f"{count} items are stored, but the state's deque has the maxlen {limit}"
        if live.stands_for(stored):
            return None
    if isinstance(stored, Branch) and stored.role == roles.PYTREE:
        return f"a {stored.notes.get('class')} is stored, and the state has none there to rebuild"
    if lacking := lacking_class(stored, walk):
        return f"a {lacking} is stored, which this program has not defined or imported in that form"
    return None


def _skipped(plan: Plan, stored: Branch, key: str, beside: dict[Any, Any]) -> dict[Any, Place | None]:
    """Returns the skipped children of a claimed branch, each with the live place that stays, if any."""
    children = stored.children | beside
    edits = {name: beside.get(name) for name, node in children.items() if plan.skips(join(key, name), node)}
    role = stored.role
    if stored.kind in ("list", "tuple", "deque") or role not in _TAKE_ANY_KEYS:
        for name in (name for name, kept in edits.items() if kept is None):
            plan.mismatch(
                join(key, name), f"it is skipped, but its {role or stored.kind} needs a value there"
            )
    return edits


def _own_role(walk: StateWalk, live: Place | None) -> str | None:
    """Returns the role of an object that cannot be made anew, and so is filled even inside an open place."""
    role = role_of(live)
    is_rebuilt = role in _REBUILT_FROM_FIELDS or any(role in each.rebuilders for each in walk.frameworks)
    return None if is_rebuilt else role
