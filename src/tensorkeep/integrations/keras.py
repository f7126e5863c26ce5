"""A callback that saves and resumes Keras's `fit` through a manager."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any

import keras

from tensorkeep import api
from tensorkeep.contract.places import Choice
from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks.keras import private
from tensorkeep.integrations.keras_feed import BATCH_KEY
from tensorkeep.integrations.keras_progress import Progress
from tensorkeep.objects.settings import checked_choice
from tensorkeep.run.manager import CheckpointManager, init_from_options
from tensorkeep.run.random_state import RandomState
from tensorkeep.run.resuming import require_filled
from tensorkeep.source.source import Source
from tensorkeep.storage import PathLike
from tensorkeep.util.arguments import whole_number
from tensorkeep.util.introspection import calling_frames


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes Keras's `fit` from the manager's latest checkpoint, and saves as training goes on.

    A step is a batch. The callback saves when the manager is due, and at the end of an epoch, whose logs
    become the step's metrics. It stores the model with its optimizer, the global generators, the position in
    the data, the running metrics, and what callbacks such as `EarlyStopping` remember. It moves itself behind
    the other callbacks, so that it saves what they have changed. The manual's recipe for Keras says which
    kinds of data resume exactly.

    Args:
        manager: The `CheckpointManager` of the run.
        every_epochs: Saves after every so many epochs. With `None`, an epoch's end is saved only if the
            manager is due. The last epoch is always saved.
        extra: Any further state, such as that of your own callbacks. It is stored under the key `extra`.
        init_from: For a run that has no checkpoint yet, a path or a `Source` to warm start the model from,
            or a function that is given the model.
        skip: A regular expression for the keys that keep their live values, such as `"model/layers/3/"`. It
            applies to a resume, and to a warm start from a path or a `Source`. `"progress/batch"` begins the
            interrupted epoch and its data anew.
        settings: `"saved"` or `"live"`: which side wins where the program has changed a setting, such as the
            learning rate. By default, such a change raises.

    Raises:
        TypeError: If `manager` is not a `CheckpointManager`, or `every_epochs` is not an integer.
        ValueError: If `every_epochs` is less than 1, or `settings` is not one of its choices.
        MismatchError: From `fit`, if the checkpoint does not fit the model, a setting has changed, or the run
            was saved in the middle of data that now comes in another order.
        UnsupportedError: If training begins outside Keras's own `fit`.

    Example:
        >>> import keras
        >>> from tensorkeep.integrations import KerasCallback
        >>> x, y = np.ones((8, 3), "float32"), np.ones((8, 1), "float32")
        >>> def train(epochs):
        ...     model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     with tk.CheckpointManager("run") as manager:
        ...         callbacks = [KerasCallback(manager)]
        ...         return model.fit(x, y, batch_size=4, epochs=epochs, callbacks=callbacks, verbose=0).epoch
        >>> train(2)
        [0, 1]
        >>> train(3)  # A new model goes on where the first has stopped.
        [2]
    """

    def __init__(
        self,
        manager: CheckpointManager,
        *,
        every_epochs: int | None = 1,
        extra: Any = None,
        init_from: PathLike | Source | Callable[[Any], object] | None = None,
        skip: str | re.Pattern[str] | None = None,
        settings: Choice = None,
    ) -> None:
        super().__init__()
        if not isinstance(manager, CheckpointManager):
            raise TypeError(f"KerasCallback takes a CheckpointManager, not a {type(manager).__name__}.")
        self.manager = manager
        if every_epochs is not None:
            every_epochs = whole_number("every_epochs", every_epochs, least=1)
        self._every_epochs = every_epochs
        self._extra = {} if extra is None else {"extra": extra}
        self._init_from = init_from
        self._skip, self._settings = skip, checked_choice(settings)

    def on_train_begin(self, logs: Any = None) -> None:
        """Resumes from the latest checkpoint, or else warm starts from `init_from`. Keras calls it."""
        # On JAX, each read of `self.model` copies the values back into all its variables, so it is read once.
        model = self.model
        batches, callbacks = _parts_of_fit()
        if self._init_from is not None or self.manager.steps:
            _build(model, batches)
        begins_anew = self._skip is not None and bool(re.search(self._skip, BATCH_KEY))
        self._progress = progress = Progress(model, batches, callbacks.callbacks, begins_anew=begins_anew)
        generators = {"rng": RandomState(), "epoch_rng": progress.feed.start}
        self._state = {"model": model, **self._extra, "progress": progress, **generators}
        warm_start = None if self._init_from is None else lambda state: self._warm_start(model)
        self._step = self.manager.resume(
            self._state, init_from=warm_start, skip=self._skip, settings=self._settings
        )
        if progress.has_stopped_early():
            private.set_initial_epoch(model, self.params["epochs"])
        else:
            private.set_initial_epoch(model, progress.epoch or None)
        # From now on this callback runs last, so that it saves what the others have changed, such as the
        # learning rate.
        beginning = callbacks.callbacks
        callbacks.callbacks = [*(each for each in beginning if each is not self), self]
        # Keras is still going through the old list, so this runs after the others have reset themselves.
        beginning.append(
            keras.callbacks.LambdaCallback(on_train_begin=lambda _: progress.restore_callbacks())
        )

    def _warm_start(self, model: Any) -> None:
        """Warm starts the model from `init_from`, which may hold a whole training state or only a model."""
        source = self._init_from
        if callable(source):
            require_filled(model, source(model))
            return
        storage_options, together = init_from_options(self.manager)
        with ExitStack() as stack:
            if not isinstance(source, Source):
                source = stack.enter_context(api.open(source, storage_options=storage_options))  # type: ignore[arg-type]
            is_of_a_state = source.format != "keras" and any(key.startswith("model/") for key in source)
            # With `skip`, the model goes under "model" in either case, so that it means the same keys as on a
            # resume.
            state, skip = {"model": model}, self._skip
            if is_of_a_state:
                api.warm_start(source, state, skip=skip, **together)
            elif skip is None:
                api.warm_start(source, model, **together)
            else:
                api.warm_start(source.rename("^", "model/"), state, skip=skip, **together)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Brings back the running metrics of an interrupted epoch. Keras calls it."""
        # Keras has read this by now, and it must not outlast a fit() that fails.
        private.set_initial_epoch(self.model, None)
        self._progress.begin(epoch)
        self._first_step = self._step - self._progress.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Counts the step, and saves if the manager is due. Keras calls it."""
        length, done = self.params.get("steps"), self._progress.feed.done_after(batch)
        self._progress.batch = min(done, length or done)
        self._step = self._first_step + self._progress.batch
        # The last batch is saved with the epoch's end, which has the validation's metrics.
        if not length or self._progress.batch < length:
            self.manager.maybe_save(self._step, self._state)
        self.model.stop_training |= self.manager.should_stop

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Saves if that is due, with the epoch's logs as the step's metrics. Keras calls it."""
        self._progress.epoch, self._progress.batch = epoch + 1, 0
        is_last = epoch + 1 >= self.params["epochs"] or self.model.stop_training
        self._progress.feed.end_epoch(is_last=bool(is_last))
        is_due = self._every_epochs is not None and (epoch + 1) % self._every_epochs == 0
        metrics = {name: value for name, value in (logs or {}).items() if isinstance(value, Real)}
        self.manager.maybe_save(self._step, self._state, metrics=metrics, force=is_last or is_due)
        self.model.stop_training |= self.manager.should_stop

    def on_train_end(self, logs: Any = None) -> None:
        """Waits for the last save to finish. Keras calls it."""
        private.set_initial_epoch(self.model, None)
        self.manager.wait()


def _build(model: Any, batches: Any) -> None:
    """Builds the model and its metrics, which on TensorFlow `fit` does only in its first step."""
    if keras.backend.backend() == "tensorflow":
        # A model with its own train_step may have no call(). If it then lacks variables, the restore says so.
        with suppress(Exception):
            private.build_for(model, batches)


def _parts_of_fit() -> tuple[Any, Any]:
    """Returns the epoch iterator and the callback list of the running `fit`.

    Keras shows a callback neither, so they are taken from the caller's frame.
    """
    for frame in calling_frames():
        if parts := private.parts_of_fit(frame):
            return parts
    raise UnsupportedError(
        "KerasCallback works only in Keras's own fit(). In a loop of your own, call the manager's resume() "
        "and maybe_save()."
    )
