"""A callback that saves and resumes Keras's `fit` through a manager."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from tensorkeep import api
from tensorkeep.arguments import whole_number
from tensorkeep.errors import MismatchError, warn
from tensorkeep.run.manager import CheckpointManager
from tensorkeep.run.random_state import RandomState
from tensorkeep.source.source import Source
from tensorkeep.storage import PathLike


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from the manager's latest checkpoint, and saves as it goes. A step is a batch.

    It saves when the manager is due, after every `every_epochs` epochs, and after the last epoch. It stores
    the model with its optimizer, the global generators, the place in the run, and any `extra` state.
    A new run's model is warm started from `init_from`: a source, or a function that is given the model.
    """

    def __init__(
        self,
        manager: CheckpointManager,
        *,
        every_epochs: int | None = 1,
        extra: Any = None,
        init_from: PathLike | Source | Callable[[Any], object] | None = None,
        skip: str | re.Pattern[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(manager, CheckpointManager):
            raise TypeError(f"KerasCallback takes a CheckpointManager, not a {type(manager).__name__}.")
        self.manager = manager
        self._every_epochs = (
            every_epochs if every_epochs is None else whole_number("every_epochs", every_epochs, least=1)
        )
        self._extra = {} if extra is None else {"extra": extra}
        self._init_from = init_from
        self._skip = skip

    def on_train_begin(self, logs: Any = None) -> None:
        # Kept, since on JAX each look at `self.model` copies the values back into all of its variables.
        model = self.model
        self._batches = _batches_of_fit()
        self._progress = progress = _Progress(model, self._batches)
        self._state = {"model": model, **self._extra, "progress": progress, "rng": RandomState()}
        warm_start = None if self._init_from is None else lambda state: self._warm_start(model)
        self._step = self.manager.resume(self._state, init_from=warm_start, skip=self._skip)
        if progress.batch >= (self.params.get("steps") or 1):
            raise MismatchError(
                f"Step {self._step} was saved after batch {progress.batch} of an epoch, which now has "
                f"{self.params.get('steps')}. Use the same batches, or pass skip='progress/batch'."
            )
        model._initial_epoch = progress.epoch or None
        if self._step and self._batches is None:
            warn("The batches of this fit() are out of reach, and may differ from an unbroken run's.")
        elif self._step:
            _go_on(self._batches, progress)

    def _warm_start(self, model: Any) -> None:
        source = self._init_from
        if callable(source):
            source(model)
            return
        with ExitStack() as stack:
            opened = source if isinstance(source, Source) else stack.enter_context(api.open(source))  # type: ignore[arg-type]
            is_of_a_state = any(key.startswith("model/") for key in opened)
            api.warm_start(opened, {"model": model} if is_of_a_state else model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._progress.begin(epoch)
        self._first_step = self._step - self._progress.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        length = self.params.get("steps")
        self._progress.batch = min(batch + 1, length or batch + 1)
        self._step = self._first_step + self._progress.batch
        # The last batch is saved with the epoch's end, which has the validation's metrics.
        if length and self._progress.batch < length:
            self.manager.maybe_save(self._step, self._state)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._progress.epoch, self._progress.batch = epoch + 1, 0
        is_last = epoch + 1 >= self.params["epochs"] or self.model.stop_training
        is_due = self._every_epochs is not None and (epoch + 1) % self._every_epochs == 0
        metrics = {name: value for name, value in (logs or {}).items() if isinstance(value, Real)}
        self.manager.maybe_save(self._step, self._state, metrics=metrics, force=is_last or is_due)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        self.manager.wait()


class _Progress:
    """`epoch` and `batch` count those that are done."""

    def __init__(self, model: Any, batches: Any) -> None:
        self._model = model
        self._feeder = getattr(batches, "data_adapter", None)
        self._metrics: list[Any] = []
        self.epoch = self.batch = 0

    def state_dict(self) -> dict[str, Any]:
        running = self._model.metrics_variables if self.batch else []
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            "shuffles": getattr(
                self._feeder, "_epoch", None
            ),  # seeds the order, and starts again in each fit()
            "metrics": [variable.numpy() for variable in running],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.batch, self._metrics = state["epoch"], state["batch"], state["metrics"]
        if state["shuffles"] is not None and hasattr(self._feeder, "_epoch"):
            self._feeder._epoch = state["shuffles"]  # type: ignore[union-attr]

    def begin(self, epoch: int) -> None:
        """Keras has just reset the metrics, also for an epoch that is resumed in the middle."""
        values, self._metrics = self._metrics, []
        self.epoch, variables = epoch, self._model.metrics_variables
        if [value.shape for value in values] == [tuple(variable.shape) for variable in variables]:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)


def _batches_of_fit() -> Any:
    """Keras shows callbacks nothing of the data, so the iterator is taken from the `fit` that is calling."""
    frame: Any = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("epoch_iterator"), EpochIterator):
        frame = frame.f_back
    return frame.f_locals["epoch_iterator"] if frame else None


def _go_on(batches: Any, progress: _Progress) -> None:
    """Makes the next epoch leave out the batches that are done."""
    if progress.batch or batches.steps_per_epoch:
        batches._enumerate_iterator = partial(_rest_of_epoch, batches, progress.batch)


def _rest_of_epoch(batches: Any, done: int) -> Iterator[Any]:
    del batches._enumerate_iterator
    generators = RandomState()
    restored = generators.state_dict()
    # JAX's iterator gives the batches of one execution at once. A stream goes on from wherever it is.
    is_grouped = keras.backend.backend() == "jax"
    reads = 0 if batches.steps_per_epoch else 1 if is_grouped else batches.steps_per_execution
    for first, last, iterator in batches._enumerate_iterator():
        if first < done:
            for _ in range(reads):
                next(iterator)
            continue
        if restored:  # starting the iterator, and reading, have drawn from them
            generators.load_state_dict(restored)
            restored = {}
        yield first, last, iterator
