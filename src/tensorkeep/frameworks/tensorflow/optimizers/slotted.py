"""The legacy optimizers, which keep named slots for each parameter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensorkeep.frameworks.tensorflow.objects import NOTE, Tracker
from tensorkeep.frameworks.tensorflow.optimizers.common import Optimizer, Parameters, StoredParameters
from tensorkeep.frameworks.tensorflow.rehearsal import Rehearsal
from tensorkeep.frameworks.tensorflow.variables import ShardedVariable
from tensorkeep.source.tree import Branch, Node, children_of, join

if TYPE_CHECKING:
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_UNNAMED = "unnamed_slots"


class SlotOptimizer(Optimizer):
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
        keys = Parameters(walk).keys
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
        parameters, offered = StoredParameters(plan), plan.offered(self, stored, key)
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
            elif name != self._name and (name in self.children or new or plan.is_stored(join(key, name))):
                self._offer(child, offered.get(name), join(key, name), plan)
        stored_slots = {variable._unique_id: slots for variable, slots in found}
        for parameter, group in place._of_parameter.items():
            slots = children_of(stored_slots.get(parameter))
            for name, slot in group.children.items():
                self._offer(
                    slot, slots.get(name), join(join(state_key, parameters.keys[parameter]), name), plan
                )

    def _stored_slots(
        self, state: Node | None, key: str, parameters: StoredParameters, plan: Plan
    ) -> Iterator[tuple[Any, Node | None]]:
        """Each live variable that has slots in the checkpoint, and those."""
        if isinstance(state, Branch) and state.notes.get(NOTE, {}).get("slots"):
            for name, slots in state.children.items():
                if (variable := parameters.find(name)) is None:
                    plan.needs_whole_state()  # it may yet be attached
                else:
                    yield variable, slots
        elif plan.is_stored(key):
            yield from (
                (each, None) for each, name, _ in parameters.tensors if plan.is_stored(join(key, name))
            )
