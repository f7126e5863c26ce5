"""Builds an optimizer on trial: a plan needs its slots, but may yet be refused, and must change nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import keras

from tensorkeep.frameworks.keras import anatomy


def family_of(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and those that it wraps."""
    yield optimizer
    for value in anatomy.named_parts(optimizer, _is_optimizer).values():
        for inner in anatomy.leaves_of(value, _is_optimizer):
            yield from family_of(inner)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, keras.Optimizer)


class Snapshot:
    """The attributes of an optimizer and its family, and the items of their containers."""

    def __init__(self, optimizer: Any) -> None:
        self._contents: list[tuple[Any, Any]] = []
        for member in family_of(optimizer):
            for container in (vars(member), *vars(member).values(), *member._tracker.stored_ids.values()):
                if kind := next((cls for cls in (list, dict, set) if isinstance(container, cls)), None):
                    self._contents.append((container, kind(container)))

    def apply(self) -> None:
        for container, items in self._contents:
            anatomy.replace_items(container, items)


def build(optimizer: Any, variables: list[Any]) -> None:
    strategy = getattr(optimizer, "_distribution_strategy", None)  # TensorFlow's
    with strategy.scope() if strategy else nullcontext():
        optimizer.build(list(variables))


def newly_built(optimizer: Any) -> Any:
    """Another like it, whose variables have their first values."""
    twin = type(optimizer).from_config(optimizer.get_config())
    build(twin, optimizer._trainable_variables)
    return twin
