"""Finds out which variables an optimizer would make, without changing it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from tensorkeep.frameworks.tensorflow.variables import shards_of


class Rehearsal:
    """Builds a twin, whose new variables a plan can check and fill. The optimizer gets those very ones."""

    def __init__(
        self, optimizer: Any, build: Callable[[Any, list[Any]], object], parameters: list[Any]
    ) -> None:
        self.twin = object.__new__(type(optimizer))
        vars(self.twin).update(_with_new_containers(vars(optimizer)))
        self._made: dict[int, Any] = {}
        self._optimizer = optimizer
        self._build = build
        self.parameters = [shard for each in parameters for shard in shards_of(each)]
        self._run(self.twin, self._record)

    def has_made(self, variable: Any) -> bool:
        return id(shards_of(variable)[0]) in self._made

    def perform(self) -> None:
        waiting = iter(self._made.values())
        self._run(self._optimizer, lambda make, **options: next(waiting))

    def _record(self, make: Callable[..., Any], **options: Any) -> Any:
        variable = make(**options)
        return self._made.setdefault(id(variable), variable)

    def _run(self, optimizer: Any, creator: Callable[..., Any]) -> None:
        strategies = (getattr(each, "distribute_strategy", None) for each in self.parameters)
        strategy = next(filter(None, strategies), None)
        with strategy.scope() if strategy else nullcontext(), tf.variable_creator_scope(creator):
            self._build(optimizer, self.parameters)


def _with_new_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_new_containers(item) for name, item in value.items()}
    return list(map(_with_new_containers, value)) if isinstance(value, list) else value
