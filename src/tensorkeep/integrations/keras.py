"""A callback that saves and resumes Keras's `fit` through a manager."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from tensorkeep import api
from tensorkeep.arguments import whole_number
from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.integrations.keras_progress import Progress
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
        batches, callbacks = _parts_of_fit()
        if self._init_from is not None or self.manager.steps:
            _build(model, batches)
        self._progress = progress = Progress(model, batches, callbacks.callbacks)
        generators = {"rng": RandomState(), "epoch_rng": progress.epoch_start}
        self._state = {"model": model, **self._extra, "progress": progress, **generators}
        warm_start = None if self._init_from is None else lambda state: self._warm_start(model)
        self._step = self.manager.resume(self._state, init_from=warm_start, skip=self._skip)
        if (length := self.params.get("steps")) and progress.batch >= length:
            raise MismatchError(
                f"Step {self._step} was saved after batch {progress.batch} of an epoch, which now has "
                f"{length}. Use the same data and batch size."
            )
        model._initial_epoch = (
            self.params["epochs"] if progress.has_stopped_early() else progress.epoch or None
        )
        if self._step:
            progress.go_on()
        # From now on it runs last, so that it saves what the others have changed, such as the learning rate.
        # Keras is still going through the old list.
        beginning = callbacks.callbacks
        callbacks.callbacks = [*(each for each in beginning if each is not self), self]
        beginning.append(keras.callbacks.LambdaCallback(on_train_begin=lambda _: progress.remind_callbacks()))

    def _warm_start(self, model: Any) -> None:
        source = self._init_from
        if callable(source):
            source(model)
            return
        with ExitStack() as stack:
            opened = source if isinstance(source, Source) else stack.enter_context(api.open(source))  # type: ignore[arg-type]
            is_of_a_state = opened.format != "keras" and any(key.startswith("model/") for key in opened)
            api.warm_start(opened, {"model": model} if is_of_a_state else model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model._initial_epoch = None  # it has been read, and must not outlast a fit() that fails
        self._progress.begin(epoch)
        self._first_step = self._step - self._progress.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        length = self.params.get("steps")
        self._progress.batch = min(batch + 1, length or batch + 1)
        self._step = self._first_step + self._progress.batch
        # The last batch is saved with the epoch's end, which has the validation's metrics.
        if not length or self._progress.batch < length:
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


def _build(model: Any, batches: Any) -> None:
    """On TensorFlow, `fit` builds the model and its metrics only in its first step."""
    if keras.backend.backend() == "tensorflow":
        # One with a train_step of its own may have no call(). If it lacks variables, the restore says so.
        with suppress(Exception):
            model._symbolic_build(data_batch=batches._distributed_dataset.element_spec)


def _parts_of_fit() -> tuple[Any, Any]:
    """Its batches and its callbacks. Keras shows a callback neither, so they are taken from the caller."""
    frame: Any = sys._getframe()
    while frame:
        batches, callbacks = (frame.f_locals.get(name) for name in ("epoch_iterator", "callbacks"))
        if isinstance(batches, EpochIterator) and isinstance(callbacks, keras.callbacks.CallbackList):
            return batches, callbacks
        frame = frame.f_back
    raise UnsupportedError(
        "KerasCallback works only in Keras's own fit(). In a loop of your own, call the manager's resume() "
        "and maybe_save()."
    )
