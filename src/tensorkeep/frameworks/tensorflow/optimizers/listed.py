"""The newer optimizers of tf-keras, which keep all their state in one list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import first_few
from tensorkeep.frameworks.tensorflow.objects import MODULES, Trackable
from tensorkeep.frameworks.tensorflow.optimizers.common import (
    Optimizer,
    Parameters,
    StoredParameters,
    inner_of,
)
from tensorkeep.frameworks.tensorflow.rehearsal import Rehearsal
from tensorkeep.frameworks.tensorflow.variables import shards_of, unwrapped
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Branch, Node, children_of, join

if TYPE_CHECKING:
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_VARIABLES = "_variables"
_ALWAYS_STORED = ("_iterations", "_learning_rate", "_current_learning_rate")
_MOST_SLOTS = 8  # for one parameter. It spares a rehearsal for each small part of a model.


class ListOptimizer(Optimizer):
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
        keys = Parameters(walk).keys
        if any(self._owners) and all(owner is None or owner in keys for owner in self._owners):
            self.notes["parameters"] = [owner and keys[owner] for owner in self._owners]

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        parameters = StoredParameters(plan)
        noted = stored.notes.get("parameters") if isinstance(stored, Branch) else None
        if not isinstance(noted, list) or all(parameters.find(each) is None for each in noted):
            noted = []
        place = self
        stored_count = len(plan.spellings(join(key, _VARIABLES)).children)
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
                if plan.is_stored(child_key):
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
        self, noted: list[Any], parameters: StoredParameters, key: str, plan: Plan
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
        stored = plan.spellings(join(key, _VARIABLES)).children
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
    return inner_of(compiled) is optimizer and getattr(step, "__module__", "").startswith("tf_keras.")


def _trainable_variables(module: Any) -> list[Any]:
    try:
        return list(module.trainable_variables)
    except (ValueError, TypeError):  # it is not built, or has a dict that cannot be sorted
        return []
