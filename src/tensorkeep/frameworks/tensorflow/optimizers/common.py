"""What both kinds of optimizer do: find their parameters, and match as they would once built."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks.tensorflow.objects import ObjectPlace
from tensorkeep.frameworks.tensorflow.rehearsal import Rehearsal
from tensorkeep.source.tree import Branch, Node
from tensorkeep.source.values import class_name
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk


class Parameters:
    """The variables of a state. An optimizer knows its parameters only by their `_unique_id`."""

    def __init__(self, walk: Walk) -> None:
        self.tensors = [each for each in walk.tensors() if hasattr(each[0], "_unique_id")]
        self.keys = {variable._unique_id: key for variable, key, _ in reversed(self.tensors)}


class StoredParameters(Parameters):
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


class Optimizer(ObjectPlace):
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
        if stored is not None or plan.is_stored(key):
            self._offer(place, stored, key, plan)
        elif not plan.skip.covers(key, place):
            plan.surprises.append(f"{key} is not in the checkpoint, and keeps its value.")

    def finish(self, builder: Builder) -> None:
        super().finish(builder)
        rehearsal = self._rehearsal
        if rehearsal and any(rehearsal.has_made(place.target) for _, place in builder.plan.fills):
            builder.later(Order.OPTIMIZER, self, rehearsal.perform)


def inner_of(optimizer: Any) -> Any:
    """A `LossScaleOptimizer` has the one that it wraps track its own variables too."""
    return optimizer.inner_optimizer if hasattr(type(optimizer), "inner_optimizer") else optimizer
