"""Where a run of Keras's `fit` is: in its data, in the epoch's metrics, and in its other callbacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras

from tensorkeep.errors import warn
from tensorkeep.run.random_state import RandomState
from tensorkeep.state.stateful import STATE_DICT

_WATCHERS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.SwapEMAWeights,
)
_MEMORY = (
    *("best", "best_epoch", "best_weights", "wait", "stopped_epoch", "cooldown_counter"),
    "_ema_weights_in_model",
)


class EpochStart(RandomState):
    """The global generators as they were when the epoch began, since they may decide its order."""

    def __init__(self) -> None:
        self.note()

    def note(self) -> None:
        self._noted = super().state_dict()

    def go_back(self) -> None:
        super().load_state_dict(self._noted)

    def state_dict(self) -> dict[str, Any]:
        return self._noted

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noted = state


def _regroup(_: Any, own: Any, first: Any, rank: int, new_ranks: str) -> tuple[Any, None]:
    return own or first, None


class Progress:
    """`epoch` and `batch` count those that are done. `batches` is the iterator of `fit`."""

    _tensorkeep_recipe = STATE_DICT._replace(regroup=_regroup)  # each rank has its own running metrics

    def __init__(self, model: Any, batches: Any, callbacks: list[Any]) -> None:
        self.epoch = self.batch = 0
        self.epoch_start = EpochStart()
        self._model, self._batches = model, batches
        self._watchers = dict(_named_watchers(callbacks))
        self._metrics: list[Any] = []
        self._memories: dict[str, dict[str, Any]] = {}

    def state_dict(self) -> dict[str, Any]:
        running = self._model.metrics_variables if self.batch else []
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            # It seeds the order, and starts again in each fit().
            "shuffles": getattr(self._batches.data_adapter, "_epoch", None),
            "metrics": [variable.numpy() for variable in running],
            "callbacks": {
                name: {field: getattr(watcher, field) for field in _MEMORY if hasattr(watcher, field)}
                for name, watcher in self._watchers.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.batch = state["epoch"], state["batch"]
        self._metrics, self._memories = state["metrics"], state["callbacks"]
        if state["shuffles"] is not None and hasattr(self._batches.data_adapter, "_epoch"):
            self._batches.data_adapter._epoch = state["shuffles"]

    def remind_callbacks(self) -> None:
        """They forget everything when training begins, so this comes after that."""
        for name in self._memories.keys() & self._watchers.keys():
            vars(self._watchers[name]).update(self._memories[name])

    def has_stopped_early(self) -> bool:
        """Unless the `EarlyStopping` that ended the run has since been removed, or given more patience."""
        return any(
            memory.get("stopped_epoch", 0) == self.epoch - 1 > 0 and memory["wait"] >= watcher.patience
            for name, memory in self._memories.items()
            if (watcher := self._watchers.get(name))
        )

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        if not self.batch:
            self.epoch_start.note()
            return
        variables = self._model.metrics_variables  # which Keras has just reset
        if [value.shape for value in self._metrics] == [tuple(variable.shape) for variable in variables]:
            for variable, value in zip(variables, self._metrics, strict=True):
                variable.assign(value)

    def go_on(self) -> None:
        """Makes the next epoch leave out the batches that are done."""
        batches = self._batches
        if batches.steps_per_epoch:
            warn(
                "With steps_per_epoch the data is a stream, which the resumed run reads from its start. For "
                "an exact resume, leave steps_per_epoch out, or skip manager.latest_step batches."
            )
            batches._enumerate_iterator = partial(self._rest_of_epoch, reads=0)
        elif self.batch:
            # JAX's iterator gives the batches of one execution at once.
            reads = 1 if keras.backend.backend() == "jax" else batches.steps_per_execution
            batches._enumerate_iterator = partial(self._rest_of_epoch, reads=reads)

    def _rest_of_epoch(self, reads: int) -> Iterator[Any]:
        del self._batches._enumerate_iterator
        done, generators = self.batch, RandomState()
        restored = generators.state_dict()
        if reads:
            self.epoch_start.go_back()
        executions = self._batches._enumerate_iterator()
        for first, last, iterator in executions:
            if first >= done:
                generators.load_state_dict(restored)  # starting the iterator, and reading, drew from them
                yield first, last, iterator
                break
            for _ in range(reads):
                next(iterator, None)
        yield from executions


def _named_watchers(callbacks: list[Any]) -> Iterator[tuple[str, Any]]:
    """Keras's callbacks that remember how a metric has gone, or which weights are in the model."""
    counts: Counter[str] = Counter()
    for callback in callbacks:
        if isinstance(callback, _WATCHERS):
            name = f"{type(callback).__name__}:{getattr(callback, 'monitor', '')}"
            yield f"{name}:{counts[name]}", callback
            counts[name] += 1
