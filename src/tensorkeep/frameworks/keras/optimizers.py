"""Keras optimizers: their slots are keyed by variable, and they are built if the checkpoint has slots."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import keras

from tensorkeep.errors import warn
from tensorkeep.frameworks.keras import anatomy, building, foreign, variables
from tensorkeep.frameworks.keras.owners import Owner, Parts
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Branch, Node, children_of, edges, join
from tensorkeep.state.places import CannotStore, Place
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

ROLE = "keras.Optimizer"
_STATE = "state"


class OptimizerPlace(Owner):
    """Closed. `state` has the slots of each variable under that variable's key, or else its position."""

    def __init__(self, optimizer: Any, key: str, walk: Walk) -> None:
        super().__init__(optimizer, ROLE, walk)
        self._key = key
        self._outer: OptimizerPlace | None = None  # which builds this one
        self._members: dict[str | int, Place] = {}  # the places of its variables
        self._built: building.Snapshot | None = None  # how it will be if the plan is carried out
        self._new_places: list[Any] = []
        self._starts_again = False

    def unfold(self, walk: Walk) -> None:
        optimizer, key = self.target, self._key
        slots = anatomy.slots_of(optimizer)
        in_state = {id(slot) for each in slots for slot in each.values()}
        parts = {
            name: value
            for name, value in self.named_parts(walk).items()
            if not in_state.issuperset(map(id, anatomy.leaves_of(value, lambda v: self.is_state(v, walk))))
        }
        anatomy.add_the_rest(parts, optimizer, in_state)
        self.children = {}
        self.adopt_parts(parts, key, walk)
        for inner in self._inner_places():
            inner._outer = self
        self.notes["built"] = bool(optimizer.built)
        state, self._members = Parts(None), {}
        for position, (variable, own) in enumerate(zip(optimizer._trainable_variables, slots, strict=True)):
            name, place = _locate(variable, walk)
            self._members[name or position] = place
            group = state.children[name or position] = Parts(None)
            group.adopt(sorted(own.items()), join(join(key, _STATE), name or position), walk)
        if any(slots):
            self.add(_STATE, state)
        if self._members:
            self.notes["variables"] = list(self._members)

    def _inner_places(self) -> list[OptimizerPlace]:
        return [node for _, node in edges(self, "") if isinstance(node, OptimizerPlace) and node is not self]

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.postpone(Order.OPTIMIZER + bool(self._outer), partial(self._match, stored, key, plan))

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        if plan.is_partial:  # its variables have their keys only in the whole state
            return plan.needs_whole_state()
        if foreign.match(self, stored, key, plan):
            return None
        with self.built_for(stored, key, plan):
            pass
        if not self._suits(stored, key, plan):
            return None
        offered = plan.offered(self, stored, key)
        self._report_rate(offered.get("learning_rate"), join(key, "learning_rate"), plan)
        self._starts_again = self._is_newer(stored)
        for name, child in self.children.items():
            if name == _STATE and not self._starts_again:
                self._match_slots(child, children_of(offered.get(name)), join(key, name), plan)
            elif name in offered or not self._starts_again:
                plan.offer(child, offered.get(name), join(key, name))
        return None

    def _suits(self, stored: Node, key: str, plan: Plan) -> bool:
        notes = stored.notes if isinstance(stored, Branch) else {}
        theirs, ours = (each.get("class", "").rpartition(":")[2] for each in (notes, self.notes))
        if notes.get("role") != ROLE or theirs == ours:
            return True
        if _slot_names(stored) != _slot_names(self) or children_of(stored).keys() != self.children.keys():
            plan.mismatch(key, f"the state of {theirs} is stored, which {ours} cannot use")
            return False
        warn(f"{key!r} was saved from {theirs}, whose state now goes into {ours}.")
        return True

    def _report_rate(self, stored: Node | None, key: str, plan: Plan) -> None:
        live = self.children.get("learning_rate")
        if not isinstance(live, Tensor) or not isinstance(stored, Tensor) or live.shape or stored.shape:
            return
        if not plan.skip.covers(key, live) and not plan.is_spent(live, key):  # type: ignore[arg-type]
            before, after = float(live.read()), float(stored.read())
            if before != after:
                plan.remarks.append(f"{key} was {before:g}, and the checkpoint sets it to {after:g}.")
                plan.surprises.append(f"{plan.remarks[-1]} To keep the live value, pass its key in skip=.")

    def _is_newer(self, stored: Node) -> bool:
        """Whether it was saved before it was built, so that its slots must go back to their first values."""
        was_unbuilt = isinstance(stored, Branch) and stored.notes.get("built") is False
        return was_unbuilt and bool(self.target.built)

    def _match_slots(self, state: Parts, stored: Any, key: str, plan: Plan) -> None:
        pairs = _pair(self._members, list(stored), plan)
        for name, group in state.children.items():
            plan.offer(group, stored.get(pairs.get(name)), join(key, name))

    @contextmanager
    def built_for(self, stored: Node, key: str, plan: Plan) -> Iterator[None]:
        """Within the block it is built, if more is stored than it has. Its new places outlast the block."""
        optimizer, members = self.target, None
        is_wanted = not (optimizer.built or self._built or self._outer)
        if is_wanted and foreign.count_variables(stored) > len(optimizer.variables):
            members = self._variables_to_build_on(stored, key, plan)
        if not members:
            yield
            return
        before, old = building.Snapshot(optimizer), {node for _, node in edges(self, "")}
        try:
            building.build(optimizer, members)
            self._built = building.Snapshot(optimizer)
            for place in (self, *self._inner_places()):
                place.unfold(plan.live)
            self._new_places = [node for _, node in edges(self, "") if node not in old]
            yield
        finally:
            before.apply()

    def _variables_to_build_on(self, stored: Node, key: str, plan: Plan) -> list[Any]:
        walk = plan.live
        targets = (node.target for _, node in edges(walk.root, ""))  # type: ignore[union-attr]
        layers = [target for target in targets if isinstance(target, keras.Layer)]
        for model in layers:
            if isinstance(model, keras.Model) and getattr(model, "optimizer", None) is self.target:
                if model.built:
                    return list(model.trainable_variables)  # as fit() would
                plan.not_ready(key, foreign.unbuilt(model))
                return []
        located = [(*_locate(each, walk), each) for each in list(self._variables)]
        own = {place for _, place, _ in located}
        located += [  # as in a tf.Module
            (name, place, each)
            for each, name, place in walk.tensors()
            if place not in own and anatomy.is_backend_state(each)
        ]
        by_key = {name: variable for name, _, variable in located if name}
        names = stored.notes.get("variables") if isinstance(stored, Branch) else None
        if names:
            pairs = _pair({name: place for name, place, _ in located if name}, names, plan, by_position=False)
            live_names = {theirs: ours for ours, theirs in pairs.items()}
            found = [by_key.get(live_names.get(name)) for name in names]  # type: ignore[arg-type]
        elif nodes := children_of(children_of(stored).get("_trainable_variables")):  # from TensorFlow
            by_node = {plan.node_for(place): variable for _, place, variable in located}
            found = [by_node.get(node) for node in nodes.values()]
        else:  # an export has no record of their order, and the usual one is their model's
            state_key = join(key, _STATE)
            left = {id(v): v for name, v in by_key.items() if plan.is_stored(join(state_key, name))}
            found = [left.pop(id(each)) for layer in layers for each in layer.weights if id(each) in left]
            found += left.values()
        if not found or any(each is None for each in found):
            plan.not_ready(
                key,
                f"the {type(self.target).__name__} is not built, and the state lacks some of the variables "
                "that it had. Put its model in the state, or call its build(variables) first",
            )
            return []
        return found

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == ROLE

    def result(self, builder: Builder) -> Any:
        if self._built and any(not new.closed and new in builder.plan.taken for new in self._new_places):
            self._built.apply()
        if self._starts_again:
            builder.later(Order.OPTIMIZER, self, self._reset_slots)
        return super().result(builder)

    def _reset_slots(self) -> None:
        optimizer = self.target
        kept = {id(optimizer._iterations), id(optimizer._learning_rate)}
        for variable, first in zip(
            optimizer._variables, building.newly_built(optimizer)._variables, strict=True
        ):
            if id(variable) not in kept:
                variable.assign(first)


def _locate(variable: Any, walk: Walk) -> tuple[str, Place]:
    if isinstance(variable, keras.Variable):
        return variables.locate(variable, walk)
    return walk.locate(variable, None)  # type: ignore[arg-type]  # a tf.Variable


def _slot_names(optimizer: Node) -> set[str]:
    groups = children_of(children_of(optimizer).get(_STATE)).values()
    return {name for group in groups for name in children_of(group)}


def _pair(
    live: dict[Any, Place], stored: list[Any], plan: Plan, *, by_position: bool = True
) -> dict[str | int, str | int]:
    """The stored name of each live variable that has one."""
    nodes = {name: plan.stored.find(name) for name in stored if isinstance(name, str)}
    if by_position and not (nodes and any(isinstance(name, str) for name in live)):  # one side has no keys
        is_guess = plan.patient and nodes  # its variables may yet be attached, in any order
        return {} if is_guess or len(live) != len(stored) else dict(zip(live, stored, strict=True))
    by_node = {node: name for name, node in nodes.items() if node is not None}
    # Either a view has moved the variables, and their old keys lead nowhere, or they have kept their keys.
    moved = {} if by_node or not nodes else _moved(live, list(nodes))
    names = set(stored)
    pairs: dict[Any, Any] = {
        name: by_node.get(plan.node_for(place), moved.get(name, name))  # type: ignore[arg-type]
        for name, place in live.items()
    }
    return {ours: theirs for ours, theirs in pairs.items() if theirs in names}


def _moved(live: dict[Any, Place], stored: list[str]) -> dict[str, str]:
    """Pairs the keys if another beginning, and only one, makes live keys of all the stored ones."""
    stem = os.path.commonprefix(stored).rpartition("/")[0]  # noqa: RUF071  # keys, and not paths
    tails = [name[len(stem) :].lstrip("/") for name in stored]
    if all(name in live for name in stored):
        return {}
    starts = [
        name.removesuffix(tails[0])
        for name in live
        if isinstance(name, str) and f"/{name}".endswith(f"/{tails[0]}")
    ]
    fitting = [start for start in starts if all(start + tail in live for tail in tails)]
    return dict(zip((fitting[0] + tail for tail in tails), stored, strict=True)) if len(fitting) == 1 else {}


def describe_optimizer(optimizer: Any, key: str, walk: Walk) -> Place:
    place = walk.remember(OptimizerPlace(optimizer, key, walk))
    walk.postpone(partial(_unfold, place, key, walk))  # until every variable has its key
    return place


def _unfold(place: OptimizerPlace, key: str, walk: Walk) -> None:
    try:
        place.unfold(walk)
    except CannotStore as reason:
        raise CannotStore(f"{key!r}: {reason}") from None
