"""The optimizers of tf-keras and of `tf.compat.v1`, which make their variables on their first step.

They are stored as TensorFlow stores them. Each is matched last, once its parameters have been.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.frameworks.tensorflow.objects import (
    MODULES,
    NOTE,
    ObjectPlace,
    Trackable,
    Tracker,
    describe_object,
)
from tensorkeep.frameworks.tensorflow.rehearsal import Rehearsal
from tensorkeep.frameworks.tensorflow.variables import ShardedVariable, shards_of, unwrapped
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Branch, Node, Spellings, children_of, join
from tensorkeep.source.values import class_name
from tensorkeep.state.places import Place
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_VARIABLES = "_variables"
_UNNAMED = "unnamed_slots"
_ALWAYS_STORED = ("_iterations", "_learning_rate", "_current_learning_rate")
_MOST_SLOTS = 8  # for one parameter. It spares a rehearsal for each small part of a model.


class _Parameters:
    """The variables of a state. An optimizer knows its parameters only by their `_unique_id`."""

    def __init__(self, walk: Walk) -> None:
        self.tensors = [each for each in walk.tensors() if hasattr(each[0], "_unique_id")]
        self.keys = {variable._unique_id: key for variable, key, _ in reversed(self.tensors)}


class _StoredParameters(_Parameters):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.live)
        self._plan = plan
        self._by_key = {key: variable for variable, key, _ in self.tensors}
        self._by_node = {plan.node_for(place): variable for variable, _, place in reversed(self.tensors)}
        self._by_node.pop(None, None)

    def find(self, stored_key: Any) -> Any | None:
        """The live variable of a stored key. A tied one may have been saved under another of its keys."""
        if type(stored_key) is not str:
            return None
        return self._by_key.get(stored_key, self._by_node.get(self._plan.stored.find(stored_key)))


class _Optimizer(ObjectPlace):
    _rehearsal: Rehearsal | None = None

    def unfold(self, key: str, walk: Walk) -> None:
        super().unfold(key, walk)
        self.is_hollow = False
        self.notes["class"] = class_name(type(self.target))
        walk.postpone(partial(self._add_state, key, walk))

    def _add_state(self, key: str, walk: Walk) -> None:
        """For when the parameters have their keys."""
        raise NotImplementedError

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        raise NotImplementedError

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if plan.is_partial:  # its parameters have their keys only in the whole state
            plan.needs_whole_state()
        else:
            plan.postpone(Order.OPTIMIZER, partial(self._match, stored, key, plan))
            self._compare_classes(stored, key, plan)

    def _compare_classes(self, stored: Node, key: str, plan: Plan) -> None:
        """Adam's variables fit Adamax, though they mean something else there."""
        noted = stored.notes.get("class", "") if isinstance(stored, Branch) else ""
        saved, ours = str(noted).rpartition(":")[2], type(self.target).__qualname__
        if saved and saved != ours:
            plan.surprises.append(f"{key or 'The optimizer'!r} was saved from {saved}, and is now {ours}.")

    def check_copy(self) -> None:
        if getattr(self.target, "_index_dict", None) or getattr(self.target, "_slots", None):
            raise UnsupportedError(
                f"`like` has a built {type(self.target).__name__}, whose copy would still train the original "
                "variables. Give it a fresh optimizer, or use restore()."
            )

    def _understudy(self, rehearsal: Rehearsal, key: str, plan: Plan) -> Any:
        """The place that this one would be, once the optimizer is built."""
        self._rehearsal = rehearsal
        twin = type(self)(rehearsal.twin)
        ObjectPlace.unfold(twin, key, plan.live)
        twin._add_state(key, plan.live)
        return twin

    def _offer(self, place: Any, stored: Node | None, key: str, plan: Plan) -> None:
        is_new = self._rehearsal is not None and self._rehearsal.has_made(place.target)
        if is_new and plan.is_spent(place, key):
            plan.pass_over(place, key)
        else:
            plan.offer(place, stored, key)

    def _offer_optional(self, place: Any, stored: Node | None, key: str, plan: Plan) -> None:
        if stored is not None or _is_stored(plan, key):
            self._offer(place, stored, key, plan)
        elif not plan.skip.covers(key, place):
            plan.surprises.append(f"{key} is not in the checkpoint, and keeps its value.")

    def finish(self, builder: Builder) -> None:
        super().finish(builder)
        rehearsal = self._rehearsal
        if rehearsal and any(rehearsal.has_made(place.target) for _, place in builder.plan.fills):
            builder.later(Order.OPTIMIZER, self, rehearsal.perform)


def _spellings(plan: Plan, key: str) -> Spellings:
    """Unlike a stored branch, they also serve a format whose keys are flat."""
    return plan.stored.spellings(plan.renamed.apply(key))


def _is_stored(plan: Plan, key: str) -> bool:
    found = _spellings(plan, key)
    return bool(found.nodes or found.passing)


class _SlotOptimizer(_Optimizer):
    """A legacy one. Its slots are stored as `state/PARAMETER/SLOT`."""

    def _slots(self) -> dict[str, dict[str, Any]]:
        """By parameter's id, and then by name."""
        slots: dict[str, dict[str, Any]] = self.target._slots
        if not isinstance(self.target, tf.compat.v1.train.Optimizer):
            return self._with_shards_joined(slots)
        by_parameter: dict[str, dict[str, Any]] = {}
        for name, variables in slots.items():
            for parameter, slot in variables.items():
                by_parameter.setdefault(parameter, {})[name] = slot
        return by_parameter

    def _with_shards_joined(self, slots: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """A sharded parameter stands in for its own slots, which the optimizer keeps by shard."""
        joined = dict(slots)
        for parameter, by_name in slots.items():
            if isinstance(whole := next(iter(by_name.values()), None), ShardedVariable):
                joined[parameter] = {name: self.target.get_slot(whole, name) for name in by_name}
                for shard in whole.variables:
                    del joined[shard._unique_id]
        return joined

    def _add_state(self, key: str, walk: Walk) -> None:
        keys = _Parameters(walk).keys
        self._name = "slots" if "state" in self.children else "state"
        self._of_parameter: dict[str, Tracker] = {}
        named, unnamed = Tracker(None, {NOTE: {"slots": True}}), Tracker(None)
        for parameter, slots in self._slots().items():
            group = Tracker(slots)
            if parameter in keys:
                self._of_parameter[parameter] = named.children[keys[parameter]] = group
                group.adopt(slots.items(), join(join(key, self._name), keys[parameter]), walk)
            else:
                unnamed.children[number := len(unnamed.children)] = group
                group.adopt(slots.items(), join(join(key, _UNNAMED), number), walk)
            for slot in group.children.values():
                slot.waits_for_others = True
        if named.children:
            self.add(self._name, named)
        if unnamed.children:  # TensorFlow drops them, so an export must too
            self.add(_UNNAMED, unnamed)
            self.note("untracked", [_UNNAMED])

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        parameters, offered = _StoredParameters(plan), plan.offered(self, stored, key)
        state_key = join(key, self._name)
        found = list(self._stored_slots(offered.get(self._name), state_key, parameters, plan))
        new = [variable for variable, _ in found if variable._unique_id not in self._of_parameter]
        is_keras = not isinstance(self.target, tf.compat.v1.train.Optimizer)
        place = self
        if new or (is_keras and not (self.target._hypers_created and "iter" in self.children)):
            build = "_create_all_weights" if is_keras else "_create_slots"
            rehearsal = Rehearsal(self.target, lambda optimizer, some: getattr(optimizer, build)(some), new)
            place = self._understudy(rehearsal, key, plan)
        for name, child in place.children.items():
            if name == _UNNAMED:
                self._offer_optional(child, offered.get(name), join(key, name), plan)
            elif name != self._name and (name in self.children or new or _is_stored(plan, join(key, name))):
                self._offer(child, offered.get(name), join(key, name), plan)
        stored_slots = {variable._unique_id: slots for variable, slots in found}
        for parameter, group in place._of_parameter.items():
            slots = children_of(stored_slots.get(parameter))
            for name, slot in group.children.items():
                self._offer(
                    slot, slots.get(name), join(join(state_key, parameters.keys[parameter]), name), plan
                )

    def _stored_slots(
        self, state: Node | None, key: str, parameters: _StoredParameters, plan: Plan
    ) -> Iterator[tuple[Any, Node | None]]:
        """Each live variable that has slots in the checkpoint, and those."""
        if isinstance(state, Branch) and state.notes.get(NOTE, {}).get("slots"):
            for name, slots in state.children.items():
                if (variable := parameters.find(name)) is None:
                    plan.needs_whole_state()  # it may yet be attached
                else:
                    yield variable, slots
        elif _is_stored(plan, key):
            yield from (
                (each, None) for each, name, _ in parameters.tensors if _is_stored(plan, join(key, name))
            )


class _ListOptimizer(_Optimizer):
    """Its state is the list `_variables`. A note says whose each item is, so the order may change.

    tf-keras remembers the children that it had when it was first asked for them. So its checkpoints may
    lack the others that `build` adds: lists with an item for each parameter, and Nadam's `_u_product`.
    """

    @cached_property
    def _parameters(self) -> list[str]:
        return list(getattr(self.target, "_index_dict", ()))

    @cached_property
    def _lists(self) -> dict[str, list[Any]]:
        return {
            name: items
            for name, items in self.tracked().items()
            if isinstance(items, list) and len(items) == len(self._parameters) and name != _VARIABLES
        }

    @cached_property
    def _owners(self) -> list[str | None]:
        """For each item of `_variables`, the id of its parameter."""
        owners = {
            id(variable): parameter
            for items in self._lists.values()
            for variable, parameter in zip(items, self._parameters, strict=True)
        }
        return [owners.get(id(variable)) for variable in self.target._variables]

    def tracked(self) -> dict[str, Any]:
        if getattr(self.target, "_sharded_variable_builders", None):  # only it can join the shards
            return super().tracked()
        children: dict[str, Any] = Trackable._trackable_children(self.target)
        return children | {_VARIABLES: self.target._variables}  # a twin tracks the original's

    def _add_state(self, key: str, walk: Walk) -> None:
        keys = _Parameters(walk).keys
        if any(self._owners) and all(owner is None or owner in keys for owner in self._owners):
            self.notes["parameters"] = [owner and keys[owner] for owner in self._owners]

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        parameters = _StoredParameters(plan)
        noted = stored.notes.get("parameters") if isinstance(stored, Branch) else None
        if not isinstance(noted, list) or all(parameters.find(each) is None for each in noted):
            noted = []
        place = self
        stored_count = len(_spellings(plan, join(key, _VARIABLES)).children)
        if not hasattr(self.target, "_index_dict") and stored_count > len(self.target._variables):
            if rehearsal := self._rehearse(noted, parameters, key, plan):
                place = self._understudy(rehearsal, key, plan)
            else:
                plan.needs_whole_state()
                plan.hints.append(
                    f"{key or 'The optimizer'!r} is not built, and it is not clear which variables it "
                    "trains. Call its build(variables) first."
                )
        # A parameter that the state lacks keeps its key as its id.
        owners = [getattr(parameters.find(each), "_unique_id", each) for each in noted]
        offered = plan.offered(place, stored, key)
        for name, child in place.children.items():
            node, child_key = offered.get(name), join(key, name)
            if name == _VARIABLES:
                sources = _positions(place._owners, owners) if any(place._owners) else None
                self._offer_items(child, node, sources, child_key, plan)
            elif name in place._lists:
                sources = _positions(place._parameters, list(dict.fromkeys(filter(None, owners))))
                if _is_stored(plan, child_key):
                    self._offer_items(child, node, sources, child_key, plan)
            elif isinstance(child, Tensor) and name not in _ALWAYS_STORED:
                self._offer_optional(child, node, child_key, plan)
            else:
                plan.offer(child, node, child_key)

    def _offer_items(
        self, items: Branch, stored: Node | None, sources: list[int | None] | None, key: str, plan: Plan
    ) -> None:
        offered = children_of(stored)
        for position, item in items.children.items():
            item_key = join(key, position)
            if sources is None or not offered:
                self._offer(item, offered.get(position), item_key, plan)
            elif sources[position] in offered:
                self._offer(item, offered[sources[position]], item_key, plan)
            elif not plan.skip.covers(item_key, item):  # what has its key is another parameter's
                plan.pass_over(item, item_key)

    def _rehearse(
        self, noted: list[Any], parameters: _StoredParameters, key: str, plan: Plan
    ) -> Rehearsal | None:
        rehearse = partial(Rehearsal, self.target, lambda optimizer, some: optimizer.build(some))
        modules = plan.live.shared.get(MODULES, [])
        for model in modules:
            if _is_fitted_by(model, self.target) and model.built:
                return rehearse(model.trainable_variables)
        if noted:
            found = [parameters.find(name) for name in dict.fromkeys(noted) if name is not None]
            return None if any(each is None for each in found) else rehearse(found)
        shards = (shard for variable, _, _ in parameters.tensors for shard in shards_of(variable))
        loose = [each for each in shards if getattr(each, "trainable", False)]
        for candidates in ([_trainable_variables(module) for module in modules], [loose]):
            if fitting := self._fitting(candidates, rehearse, key, plan):
                return self._only(fitting, key, plan)
        return None

    def _fitting(
        self, candidates: list[list[Any]], rehearse: Callable[[list[Any]], Rehearsal], key: str, plan: Plan
    ) -> list[Rehearsal]:
        """TensorFlow's files do not say which variables it trains, so their shapes must tell."""
        stored = _spellings(plan, join(key, _VARIABLES)).children
        nodes = [
            stored[name].nodes[0][1]
            for name in map(str, range(len(stored)))
            if name in stored and stored[name].nodes
        ]
        shapes = [node.shape if isinstance(node, Tensor) else None for node in nodes]
        count = len(shapes) - len(self.target._variables)
        distinct = {tuple(id(unwrapped(each)) for each in some): some for some in candidates}
        rehearsals = (rehearse(some) for some in distinct.values() if 0 < count <= _MOST_SLOTS * len(some))
        return [each for each in rehearsals if [tuple(v.shape) for v in each.twin._variables] == shapes]

    def _only(self, fitting: list[Rehearsal], key: str, plan: Plan) -> Rehearsal | None:
        if len(fitting) > 1:
            return None
        shapes = Counter(str(each.shape) for each in fitting[0].parameters)
        if alike := [shape for shape, count in shapes.items() if count > 1]:
            plan.surprises.append(
                f"{key or 'The optimizer'!r} was built for the trainable variables in their usual order, and "
                f"several have the shape {first_few(alike)}. If it was trained in another order, call its "
                "build(variables) before the restore."
            )
        return fitting[0]


def _positions(live: list[Any], stored: list[Any]) -> list[int | None] | None:
    """Where each of the live owners is among the stored ones, if those are known."""
    positions = {label: position for position, label in enumerate(_numbered(stored))}
    return list(map(positions.get, _numbered(live))) if stored else None


def _numbered(owners: list[Any]) -> Iterator[tuple[Any, int]]:
    """Each with the number of times that it has come before."""
    counts: Counter[Any] = Counter()
    for owner in owners:
        yield owner, counts[owner]
        counts[owner] += 1


def _is_fitted_by(model: Any, optimizer: Any) -> bool:
    """Whether `fit` would have it train all of the model."""
    compiled = vars(model).get("optimizer")
    step = getattr(type(model), "train_step", None)
    return _inner(compiled) is optimizer and getattr(step, "__module__", "").startswith("tf_keras.")


def _trainable_variables(module: Any) -> list[Any]:
    try:
        return list(module.trainable_variables)
    except (ValueError, TypeError):  # it is not built, or has a dict that cannot be sorted
        return []


def _inner(optimizer: Any) -> Any:
    """A `LossScaleOptimizer` has the one that it wraps track its own variables too."""
    return optimizer.inner_optimizer if hasattr(type(optimizer), "inner_optimizer") else optimizer


def is_optimizer(cls: type) -> bool:
    """By its methods, so as not to import tf-keras."""
    return issubclass(cls, tf.compat.v1.train.Optimizer) or any(
        hasattr(cls, method) for method in ("_build_index_dict", "_create_all_weights")
    )


def describe_optimizer(optimizer: Any, key: str, walk: Walk) -> Place:
    if (inner := _inner(optimizer)) is not optimizer:
        return walk.visit(inner, key)
    return describe_object(
        optimizer, key, walk, _ListOptimizer if hasattr(optimizer, "_build_index_dict") else _SlotOptimizer
    )
