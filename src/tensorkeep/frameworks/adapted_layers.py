"""Keeps TensorFlow and JAX from computing with an adapted layer's old constants after a restore.

`adapt` finds a mean, a vocabulary or bin boundaries, and a traced function keeps the values that it saw. So
such functions are traced again after a restore. A `tf.data` pipeline cannot be, so a restore that would leave
one with the old values is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.contract.places import Builder, Order, Place, Plan
from tensorkeep.errors import first_few
from tensorkeep.frameworks import versions
from tensorkeep.tree.entry import Tensor

_NAMES = ("mean", "variance", "idf_weights_const", "lookup_table", "bin_boundaries")

# Keys of `Plan.shared`.
_CHANGING = "the layers whose constants a plan changes"
_BEFORE = "the constants of each layer before a restore"


def check_pipelines(place: Place, key: str, plan: Plan, will_change: Callable[[], bool]) -> None:
    """Makes the plan fail if it changes constants of this layer that a `tf.data` pipeline uses.

    Call it while the layer is matched. `will_change` is asked later, once its children have been matched.
    """
    if sys.modules.get("tensorflow") and _constants_of(place.target):
        if not plan.shared.get(_CHANGING):
            plan.postpone(Order.GENERATOR, partial(_refuse_pipelines, plan))
        plan.shared.setdefault(_CHANGING, []).append((key, place.target, will_change))


def takes_other_values(place: Any, plan: Plan) -> bool:
    """Says whether a tensor of the layer changes by more than another order of summing would explain."""
    for child in place.children.values():
        stored = plan.taken.get(child)
        if isinstance(child, Tensor) and isinstance(stored, Tensor):
            if child.shape != stored.shape or child.dtype != stored.dtype:
                return True
            live, values = child.read(), stored.read()
            is_float = live.dtype.kind == "f"
            if not (np.allclose(live, values, 1e-5, 1e-7) if is_float else np.array_equal(live, values)):
                return True
    return False


def _refuse_pipelines(plan: Plan) -> None:
    """Reports a mismatch for each changing layer that is in a pipeline."""
    changing = {key: layer for key, layer, will_change in plan.shared.pop(_CHANGING) if will_change()}
    if not changing:
        return
    if reason := versions.why_too_old("tensorflow"):
        plan.messages.warnings.append(
            f"A tf.function or tf.data pipeline that uses {first_few(list(changing))} would keep the old "
            f"values, and cannot be looked for: {reason}. Upgrade it, or make those after the restore."
        )
        return
    from tensorkeep.frameworks.tensorflow import traced_functions

    def are_used(*layers: Any) -> bool:
        return traced_functions.are_in_a_pipeline(
            [each for layer in layers for each in _constants_of(layer).values()]
        )

    # Each search goes through every object of the program, so the first looks for all layers at once.
    if not are_used(*changing.values()):
        return
    for key, layer in changing.items():
        if are_used(layer):
            plan.mismatch(
                key,
                f"a tf.data pipeline has been made with this {type(layer).__name__}, and would keep the "
                "values that the layer has now. Restore before you call the dataset's map()",
            )


def retrace_if_changed(place: Place, builder: Builder) -> None:
    """Arranges that functions are traced again if the restore changes constants of this layer.

    Call it before the layer is handed its state.
    """
    if constants := _constants_of(place.target):
        before = builder.plan.shared.setdefault(_BEFORE, [])
        if not before:
            builder.later(Order.LOADER, place, partial(_retrace, before))
        before.append((place.target, constants))


def _retrace(before: list[tuple[Any, dict[str, Any]]]) -> None:
    """Drops the traces that hold replaced constants. `before` has each layer with its old constants."""
    replaced = []
    for layer, constants in before:
        for name, old in constants.items():
            if _are_equal(old, vars(layer).get(name)):
                # Traces hold the old object, and a later restore can find them only by that.
                vars(layer)[name] = old
            else:
                replaced.append(old)
    if replaced and versions.is_usable("tensorflow"):
        from tensorkeep.frameworks.tensorflow import traced_functions

        traced_functions.clear_traces(replaced)
    if any(hasattr(old, "sharding") for old in replaced):
        sys.modules["jax"].clear_caches()


def _constants_of(layer: Any) -> dict[str, Any]:
    """Returns, by attribute, the constants of a layer that can be adapted."""
    attributes = vars(layer) if hasattr(type(layer), "adapt") else {}
    return {name: attributes[name] for name in _NAMES if _is_constant(attributes.get(name))}


def _is_constant(value: Any) -> bool:
    return value is not None and not hasattr(value, "assign")


def _are_equal(old: Any, new: Any) -> bool:
    """Says whether a constant has kept its values."""
    # A lookup table is replaced only if it differs, so its identity is enough.
    if old is new or new is None or not hasattr(old, "__len__"):
        return old is new
    old, new = (each.tolist() if hasattr(each, "tolist") else np.asarray(each) for each in (old, new))
    return np.array_equal(old, new)
