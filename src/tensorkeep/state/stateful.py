"""Objects that hand out their state and take it back, such as those with `state_dict()`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep.source.entry import Value
from tensorkeep.source.tree import Branch, Node
from tensorkeep.source.values import class_name
from tensorkeep.state.claims import Terms
from tensorkeep.state.containers import Group
from tensorkeep.state.legacy import with_new_names
from tensorkeep.state.places import describe

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk


class Order(IntEnum):
    """When an object is handed its state. Each may disturb those after it, never those before."""

    TENSOR = 0
    MODULE = 1
    OPTIMIZER = 2
    SCHEDULER = 3
    OBJECT = 4
    LOADER = 5
    GENERATOR = 6


Regroup = Callable[[Any, Any, Branch, int, str], tuple[Node, str | None]]
"""Says what an object is to take on another number of ranks, and what is lost by that.

It is given the object; what this rank had stored, if anything; what the first had; this rank; and the new
ranks in words.
"""


class Recipe(NamedTuple):
    """How one sort of object gives and takes its state."""

    role: str
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    order: Order
    fixed: tuple[str, ...] = ()  # plain parts that must be stored as the live object has them
    check: Callable[[Any, dict[Any, Any]], str | None] | None = None  # objects to the stored plain parts

    is_global: bool = False  # a copy of the object would still stand for the same state
    regroup: Regroup | None = None  # for state that each process has of its own

    def describe(self, target: Any, key: str, walk: Walk) -> Stateful:
        return Stateful(target, self).unfold(key, walk)


STATE_DICT = Recipe(
    "object",
    lambda target: target.state_dict(),
    lambda target, state: target.load_state_dict(state),
    Order.OBJECT,
)


class Stateful(Group):
    """Open: the object gets whatever is stored beneath it, in new containers and new tensors."""

    __slots__ = ("recipe",)
    keeps_identity = True

    def __init__(self, target: Any, recipe: Recipe) -> None:
        super().__init__(target, notes={"role": recipe.role, "class": class_name(type(target))})
        self.recipe = recipe
        self.closed = False

    def unfold(self, key: str, walk: Walk) -> Stateful:
        walk.remember(self)
        if self.recipe.regroup:
            walk.per_rank.setdefault(self, None)
        try:
            state = self.recipe.get(self.target)
        except Exception:
            if walk.saving or self.recipe.role != STATE_DICT.role:
                raise
            state = {}  # a new object may have nothing to give yet, and can still take
        if not isinstance(state, dict):
            self.notes["bare"] = True
            state = {"state": state}
        self.adopt_mapping(state, key, walk)
        return self

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        objection = self.objection(stored, plan) if isinstance(stored, Branch) else self._unlike(stored)
        if objection:
            plan.mismatch(key, objection)
        else:
            order = self.recipe.order
            plan.claim(
                stored, key, self, Terms(whole=order == Order.LOADER, incidental=order >= Order.LOADER)
            )

    def conforms(self, stored: Branch) -> bool:
        return self.recipe.role == STATE_DICT.role and stored.notes.get("role") in (None, "trackable")

    def objection(self, stored: Branch, plan: Plan) -> str | None:
        if self.recipe.role != STATE_DICT.role and stored.notes.get("role") != self.recipe.role:
            return self._unlike(stored)
        parts = {name: child.read() for name, child in stored.children.items() if isinstance(child, Value)}
        for name in self.recipe.fixed:
            if parts.get(name) != (live := self.children[name].read()):
                return f"the {name} {parts.get(name)} is stored, but the state has {live}"
        return self.recipe.check(self.target, parts) if self.recipe.check else None

    def _unlike(self, stored: Node) -> str:
        return f"{describe(stored)} is stored, but the state has a {type(self.target).__name__}"

    def result(self, builder: Builder) -> Any:
        stored = builder.plan.taken.get(self)
        if stored is not None and self.recipe.is_global and not builder.in_place:
            warnings.warn("load() leaves the global generators alone. restore() sets them.", stacklevel=2)
        elif isinstance(stored, Branch):
            state = builder.contents(stored)
            state = state["state"] if stored.notes.get("bare") else with_new_names(type(self.target), state)
            builder.later(self.recipe.order, self, partial(self.recipe.put, self.target, state))
        return self.target

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == self.recipe.role
