"""Keras layers and models: closed places, whose keys follow their attributes."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import keras

from tensorkeep.frameworks.keras import anatomy, extras, foreign
from tensorkeep.frameworks.keras.owners import Owner
from tensorkeep.source.tree import Branch, Node, children_of, edges, join
from tensorkeep.state.holders import holder_within, hosts_trackables
from tensorkeep.state.places import CannotStore, Place
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_NESTING = "how many Keras layers the walk is inside"


class LayerPlace(Owner):
    __slots__ = ("_extras", "_guests", "_is_hollow", "_names_beside")

    def __init__(self, layer: Any, walk: Walk, *, is_outermost: bool) -> None:
        super().__init__(layer, "module", walk)
        # A model inside another may be one that is never called.
        self._is_hollow = (
            is_outermost and isinstance(layer, keras.Model) and not layer.built and not layer.weights
        )
        self._extras: dict[str, Any] = {}
        self._guests: Place | None = None
        self._names_beside: set[str] = set()  # of the other layers of its sequential or functional model
        if anatomy.is_named_by_user(layer):
            self.notes["name"] = layer.name

    def is_state(self, value: Any, walk: Walk) -> bool:
        if isinstance(self.target, extras.LOOKUPS):  # whose tables and counters only serve adapt()
            return anatomy.is_own(value)
        return super().is_state(value, walk)

    def unfold(self, key: str, walk: Walk) -> None:
        layer = self.target
        if self._is_hollow and walk.saving:
            raise CannotStore(f"{foreign.unbuilt(layer)}.")
        parts = self.named_parts(walk)
        if not isinstance(layer, keras.layers.TorchModuleWrapper):  # whose variables are its module's
            anatomy.add_the_rest(parts, layer)
        self._extras = extras.extras_of(layer)
        self.adopt_parts(parts, key, walk)
        if anatomy.is_graph(layer):
            names = {each.name for each in layer.layers}
            for place in children_of(self.children["layers"]).values():
                if isinstance(place, LayerPlace):
                    place._names_beside = names
        for name, extra in self._extras.items():
            self.add(name, walk.visit(extra, join(key, name)))
        taken = set(map(id, parts.values()))
        inner = {
            name for name, value in vars(layer).items() if anatomy.is_internal(name) or id(value) in taken
        }
        if hosts_trackables(layer, inner):
            self._guests = guests = holder_within(layer, inner, key, walk)
            for name, child in guests.children.items():
                self.add(name, child)

    def renews(self, name: Any) -> bool:
        return name in self._extras

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if self._is_hollow:
            plan.not_ready(key, foreign.unbuilt(self.target))
        theirs, ours = stored.notes.get("name") if isinstance(stored, Branch) else None, self.target.name
        if theirs != ours and theirs in self._names_beside and foreign.count_tensors(stored):
            return plan.mismatch(
                key,
                f"the layer {theirs!r} is stored here, but the model has {ours!r} here and {theirs!r} at "
                "another position. Give the layers their old order, or rename the stored keys",
            )
        if plan.is_warm and isinstance(self.target, keras.Model):
            # Or a fine-tune would take the other run's learning rate, though nobody asked for its optimizer.
            self.children.pop("optimizer", None)
        if foreign.match(self, stored, key, plan):
            return None
        if not self.target.built:
            known = {join("", name) for name in self.children}
            for name, node in plan.offered(self, stored, key).items():
                if foreign.first_step(name) not in known and foreign.count_tensors(node):
                    plan.not_ready(key, foreign.unbuilt(self.target))
                    break
        return super().match(stored, key, plan)

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == "module"

    def result(self, builder: Builder) -> Any:
        super().result(builder)
        if self._guests:
            builder.result(self._guests)
        is_filled = any(child in builder.plan.taken for child in self.children.values())
        if is_filled and extras.needs_refresh(self.target) and "own_variables" not in self._extras:
            builder.later(Order.MODULE, self, partial(extras.refresh, self.target))
        if isinstance(self.target, keras.Model) and self._changes_constants(builder.plan):
            builder.later(Order.LOADER, self, partial(extras.retrace, self.target))
        return self.target

    def _changes_constants(self, plan: Plan) -> bool:
        inner = (node for _, node in edges(self, "") if isinstance(node, LayerPlace))
        return any(
            child in plan.taken
            for place in inner
            if place._extras or extras.needs_refresh(place.target)
            for child in place.children.values()
        )


def describe_layer(layer: Any, key: str, walk: Walk) -> Place:
    if keras.backend.backend() == "jax" and isinstance(layer, keras.Model):
        # During fit() the values are not in the variables. The second name is that of older versions.
        (getattr(layer, "state_sync", None) or layer.jax_state_sync)()
    nesting = walk.shared.get(_NESTING, 0)
    place = walk.remember(LayerPlace(layer, walk, is_outermost=not nesting))
    walk.shared[_NESTING] = nesting + 1
    try:
        place.unfold(key, walk)
    finally:
        walk.shared[_NESTING] = nesting
    return place


def describe_owner(owner: Any, key: str, walk: Walk) -> Place:
    """For a metric or a seed generator."""
    place = walk.remember(Owner(owner, "module", walk))
    parts = place.named_parts(walk)
    anatomy.add_the_rest(parts, owner)
    place.adopt_parts(parts, key, walk)
    return place
