"""Stands between `fit` and its data, to bring a resumed run to the batch that an unbroken one would get.

A *pass* reads each sample once. Without `steps_per_epoch`, each epoch is a pass, and the data begins anew
with it. With `steps_per_epoch` the data is a *stream*, which begins once and runs on across epochs.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import keras

from tensorkeep.errors import MismatchError, warn
from tensorkeep.frameworks.keras import private
from tensorkeep.integrations.keras_data import Arrays, data_of
from tensorkeep.run.fingerprints import fingerprint
from tensorkeep.run.loading.sketches import Sketch, has_same_samples, is_same_batch, sketch
from tensorkeep.run.random_state import RandomState

BATCH_KEY = "progress/batch"
BEGIN_ANEW = f'pass skip="{BATCH_KEY}" to begin the epoch and its data anew'
_READER_GENERATORS = {"python", "numpy", "torch"}
_READ_AHEAD_SECONDS = 1.0
_READ_AHEAD_BATCHES = 32

Execution = tuple[Any, ...]
"""One call of the training function: its first batch, in newer releases also its last, and their iterator."""


class EpochStart(RandomState):
    """The global generators as they were when the data began, since they may decide its order.

    Manifests record this class's path, so it must keep its name and this module.
    """

    def __init__(self) -> None:
        self.note()

    def note(self) -> None:
        """Remembers the generators as they are now."""
        self._noted = super().state_dict()

    def rewind(self) -> None:
        """Sets the generators to the remembered state."""
        super().load_state_dict(self._noted)

    def state_dict(self) -> dict[str, Any]:
        return self._noted

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noted = state


class Feed:
    """Records where `fit` is in its data, and brings a resumed run there again.

    `batches` is the epoch iterator of `fit`, whose executions it hands out. A resumed run reads the
    data again from where it began, and compares a few batches with the saved run's.
    """

    def __init__(self, batches: Any) -> None:
        self.start = EpochStart()
        self._batches, self._data = batches, data_of(batches.data_adapter)
        self._is_stream = bool(batches.steps_per_epoch)
        self._launch = RandomState().state_dict()
        self._enumerate = private.replace_executions(batches, self._executions)
        self._execution_items = private.items_in_execution(batches)
        self._data_start: dict[str, Any] = {}
        self._shuffles: int | None = None  # the adapter's count of epochs when the data began
        self._history: list[list[int]] = []  # of a stream: an epoch's length, and how many in a row had it
        self._read = 0  # the batches read in this epoch
        self._sketches: dict[str, Sketch] = {}  # of the first batch of the "data" and of the "epoch"
        self._peeked: tuple[Any, deque[Any]] = None, deque()  # an iterator, and batches taken from it early
        self._resumed: tuple[dict[str, Any] | None, int] | None = None  # set until the data has caught up
        self._is_finished = False

    def done_after(self, batch: int) -> int:
        """Returns how many of the epoch's batches are done when the execution with this one has ended."""
        # Older releases of Keras tell a callback an execution's first batch, and newer ones its last.
        size: int = self._batches.steps_per_execution
        return (batch // size + 1) * size

    def end_epoch(self, *, is_last: bool) -> None:
        """Records that an epoch has ended. `is_last` says that `fit` ends with it."""
        self._data.count_epoch()
        if self._is_stream and self._history and self._history[-1][0] == self._read:
            self._history[-1][1] += 1
        elif self._is_stream and self._read:
            self._history.append([self._read, 1])
        self._read, self._is_finished = 0, is_last

    def data_state(self) -> dict[str, Any]:
        """Returns the data's own state as of the point from which a resumed run would read it again."""
        return self._data_start if self._is_stream or self._read else self._data.state_dict()

    def position(self) -> dict[str, Any]:
        """Returns the position in the data as plain values, which `resume_at` takes."""
        batches, iterator = self._batches, private.current_iterator(self._batches)
        can_look = self._is_stream and self._data.can_look_ahead and private.steps_seen(batches)
        following = self._peek(iterator) if can_look and iterator is not None else None
        return {
            "at": self._point_in_pass(),
            "finished": self._is_finished,
            "backend": keras.backend.backend(),
            "length": batches.data_adapter.num_batches,
            "seeds": self._data.seeds(),
            "sketches": self._sketches | ({"next": following} if following else {}),
            "epochs": self._data.epochs_read,
            "history": self._history if self._is_stream else None,
            "read": self._read,
            "shuffles": self._shuffles,
        }

    def _point_in_pass(self) -> str:
        """Returns where the data is in a pass, which decides how much a change of its order matters.

        "pass" is the end of one, after which any order will do. "inside" is the middle of one. "epoch" is the
        end of an epoch at which it is not known whether a pass is in progress.
        """
        if not self._is_stream:
            return "inside" if self._read else "pass"
        length, steps = self._data.pass_length(), self._batches.steps_per_epoch
        read = self._read + sum(size * count for size, count in self._history)
        if length and (read % length == 0 or not private.steps_seen(self._batches)):
            return "pass"
        # A `steps_per_epoch` that was rounded from the length of a pass counts as that length.
        is_about_a_pass = not length or abs(steps - length) <= min(1, length / 20)
        return "epoch" if not self._read and (is_about_a_pass or self._is_finished) else "inside"

    def why_not_resumable(self, position: dict[str, Any]) -> str | None:
        """Returns why the run cannot go on at `position`, if that can be told before any batch is read."""
        if position["at"] != "inside":
            return None
        length = self._batches.data_adapter.num_batches
        if self._is_stream != (position["history"] is not None):
            reason = "steps_per_epoch has been added or removed since. Undo that"
        elif not self._is_stream and position["length"] != length:
            reason = f"its {position['length']} batches are now {length}. Use the same data and batch size"
        elif not self._has_same_seeds(position):
            reason = f"it is now shuffled into another order. {self._data.advice}"
        else:
            return None
        return f"it was saved in the middle of its data, and {reason}, or {BEGIN_ANEW}"

    def _has_same_seeds(self, position: dict[str, Any]) -> bool:
        return not self._data.is_unseeded and position["seeds"] == self._data.seeds()

    def resume_at(self, position: dict[str, Any] | None, data_state: dict[str, Any], done: int) -> None:
        """Makes the next epoch leave out its first `done` batches. A checkpoint may have no `position`."""
        self._resumed, self._data_start = (position, done), data_state

    def _executions(self) -> Iterator[Execution]:
        """Yields one epoch's executions to `fit`, in place of the epoch iterator's own method."""
        resumed, self._resumed, self._is_finished = self._resumed, None, False
        if resumed is None and not self._history:
            self._begin()
        executions = self._catch_up(*resumed) if resumed else self._enumerate()
        for *steps, iterator in executions:
            self._note_first_batch(iterator)
            self._read += self._batches.steps_per_execution
            yield *steps, self._with_peeked(iterator)

    def _begin(self) -> None:
        """Records that the data begins here, with all that decides its order."""
        self.start.note()
        self._data_start = self._data.state_dict()
        self._shuffles = private.epoch_count(self._batches.data_adapter)
        self._history, self._sketches = [], {}

    def _note_first_batch(self, iterator: Iterator[Any]) -> None:
        """Records a sketch of an epoch's first batch, unless the order is certain without one."""
        is_certain = self._data.is_certain and not self._is_stream
        if not self._read and not is_certain and (found := self._peek(iterator)):
            self._sketches = {"data": found} | self._sketches | {"epoch": found}

    def _peek(self, iterator: Iterator[Any]) -> Sketch | None:
        """Returns a sketch of the next batch, and keeps the batch for `_with_peeked` to give back."""
        if not (held := self._taken_from(iterator)):
            held.extend(islice(iterator, 1))
        return sketch(held[0]) if held else None

    def _taken_from(self, iterator: Iterator[Any]) -> deque[Any]:
        """Returns the batches that were taken from the iterator early, and have yet to be handed out."""
        if self._peeked[0] is not iterator:
            self._peeked = iterator, deque()
        return self._peeked[1]

    def _with_peeked(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Returns the iterator, with the batches that were taken from it early back in front."""
        if not (held := self._taken_from(iterator)):
            return iterator
        return chain((held.popleft() for _ in range(len(held))), iterator)

    def _discard_execution(self, iterator: Iterator[Any]) -> bool:
        """Reads one execution's batches without training on them. Returns whether there were any."""
        return bool(sum(1 for _ in islice(self._with_peeked(iterator), self._execution_items)))

    def _catch_up(self, position: dict[str, Any] | None, done: int) -> Iterator[Execution]:
        """Reads the data up to where the saved run was, and returns the epoch's remaining executions."""
        generators = RandomState()
        restored = generators.state_dict()
        if position and self._is_stream != (position["history"] is not None):
            position = None
        unread = (
            self._rewind_stream(position, done) if self._is_stream else self._rewind_epoch(position, done)
        )
        executions: Iterator[Execution] = self._enumerate()
        for execution in executions:
            first, *_, iterator = execution
            if first >= done:
                if unread is not None and position and "next" in position["sketches"]:
                    self._check(position, "next", self._peek(iterator))
                executions = chain([execution], executions)
                break
            if unread is not None and first >= unread:
                if first == unread and position and "epoch" in position["sketches"]:
                    self._check(position, "epoch", self._peek(iterator))
                self._note_first_batch(iterator)
                self._read += self._batches.steps_per_execution
                self._discard_execution(iterator)
        # Starting the iterator and reading have drawn from the generators, so they are restored again.
        if done or self._is_stream:
            ahead = self._drawn_ahead(restored) if self._is_stream and unread is not None else ()
            generators.load_state_dict({name: state for name, state in restored.items() if name not in ahead})
        return executions

    def _drawn_ahead(self, restored: dict[str, Any]) -> set[str]:
        """Returns the names of the generators that TensorFlow's thread for reading ahead may draw from.

        They were saved at no exact point of the data, so the replay's state of them is kept.
        """
        if keras.backend.backend() != "tensorflow":
            return set()
        then, deadline = self.start.state_dict(), time.monotonic() + _READ_AHEAD_SECONDS
        moved_before = _moved(then, restored)
        # One that the saved run had not moved is right as it is. Setting it could undo a draw of the thread.
        unmoved = _READER_GENERATORS.intersection(then) - moved_before
        # The thread may not yet have come as far as the saved run's had.
        iterator, further = private.current_iterator(self._batches), 0
        while not (moved := _moved(then, RandomState().state_dict())) >= moved_before:
            if time.monotonic() < deadline:
                time.sleep(0.01)
            elif iterator is not None and further < _READ_AHEAD_BATCHES:
                # Its buffer is full, and the saved run's may have grown larger.
                self._taken_from(iterator).extend(islice(iterator, 1))
                further += 1
            else:
                break
        return moved | unmoved

    def _rewind_epoch(self, position: dict[str, Any] | None, done: int) -> int:
        """Brings data that is not a stream to the start of this epoch. Returns 0, the first batch to read."""
        generators = RandomState()
        restored = generators.state_dict()
        if position and self._has_same_seeds(position):
            generators.load_state_dict(self._launch)
            for _ in range(self._data.epochs_read, position["epochs"]):
                self._data.simulate_epoch()
                if self._data.earlier_reads != 0:
                    self._repeat_epoch(self._data.earlier_reads)
                self._data.count_epoch()
            generators.load_state_dict(restored)
        elif done and not position and not isinstance(self._data, Arrays) and self._data.seeds():
            warn("The checkpoint does not record the order of the shuffled data, so this epoch's may differ.")
        self._data.load_state_dict(self._data_start)
        if done:
            self.start.rewind()
        else:
            self._begin()
        return 0

    def _rewind_stream(self, position: dict[str, Any] | None, done: int) -> int | None:
        """Brings a stream to the start of this epoch. Returns the first batch to read again, if any."""
        if not position:
            warn(
                "The checkpoint does not record its position in the data, which with steps_per_epoch is read "
                "from its start. For an exact resume, skip manager.latest_step batches."
            )
        elif self._has_same_seeds(position):
            self._history, self._shuffles = position["history"], position["shuffles"]
            self._sketches = {name: each for name, each in position["sketches"].items() if name != "next"}
            if (replays := self._repeat_history(position)) is not None:
                self._read = 0 if replays else position["read"]
                return done - int(position["read"]) if replays else None
        if position:
            self._report_other_order(position)
        self._begin()
        return None

    def _repeat_history(self, position: dict[str, Any]) -> bool | None:
        """Reads a stream's earlier epochs again, and returns `True` if it has.

        Returns `False` if the program has itself skipped the batches that were done, and `None` if this is
        other data.
        """
        batches, adapter = self._batches, self._batches.data_adapter
        private.set_epoch_count(adapter, self._shuffles)
        self.start.rewind()
        self._data.load_state_dict(self._data_start)
        if self._data.can_look_ahead:
            self._data.prepare()
            found, sketches = self._peek(private.start_iterator(batches)), position["sketches"]
            is_start = found and "data" in sketches and is_same_batch(found, sketches["data"])
            if found and not is_start and has_same_samples(found, sketches.get("next", [])):
                return False
            if not self._begins_alike(position, found):
                return None
        lengths = [size for size, count in self._history for _ in range(count)]
        # A certain order does not depend on what has been read, so whole passes need not be read again.
        needless = 0
        if self._data.is_certain:
            needless = _epochs_in_whole_passes(lengths, adapter.num_batches)
        steps = batches.steps_per_epoch
        try:
            for number, length in enumerate(lengths):
                batches.steps_per_epoch = length
                executions = self._enumerate()
                if not number and not self._data.can_look_ahead:
                    execution = next(executions)
                    if not self._begins_alike(position, self._peek(execution[-1])):
                        batches.reset()
                        return None
                    executions = chain([execution], executions)
                self._repeat_epoch(0 if number < needless else None, executions)
        finally:
            batches.steps_per_epoch = steps
        return True

    def _repeat_epoch(self, reads: int | None, executions: Iterator[Execution] | None = None) -> None:
        """Goes through an epoch without training, and reads its first `reads` executions. `None` is all."""
        with self._batches.catch_stop_iteration():
            for number, (*_, iterator) in enumerate(executions or self._enumerate()):
                if (reads is None or number < reads) and not self._discard_execution(iterator):
                    raise StopIteration  # The saved run's training step ended the epoch in this way.

    def _begins_alike(self, position: dict[str, Any], found: Sketch | None) -> bool:
        """Says whether the data's first batch is that of the saved run."""
        # After a fit() that has ended, the next may well be on other data.
        return self._is_alike(position, "data", found, trusts_order=not position["finished"])

    def _is_alike(
        self, position: dict[str, Any], name: str, found: Sketch | None, *, trusts_order: bool
    ) -> bool:
        """Says whether a batch matches the saved run's sketch `name`. Warns if only its augmentation differs.

        With `trusts_order`, any difference counts as augmentation if the data is known to keep its order.
        """
        known = position["sketches"].get(name)
        if (
            not known or position["backend"] != keras.backend.backend()
            # Each backend converts batches in its own way, so their sketches cannot be compared.
        ):
            return True
        if not found or is_same_batch(known, found):
            return bool(found)
        is_noise = has_same_samples(known, found) or (trusts_order and self._data.only_augments())
        if is_noise:
            warn("The same samples now make another batch, so random augmentation will differ.")
        return is_noise

    def _check(self, position: dict[str, Any], name: str, found: Sketch | None) -> None:
        """Reports another order of the data if a batch does not match the saved run's sketch `name`."""
        if not self._is_alike(position, name, found, trusts_order=True):
            self._report_other_order(position)

    def _report_other_order(self, position: dict[str, Any]) -> None:
        """Raises `MismatchError` in the middle of a pass, and warns where one may be in progress."""
        if position["at"] == "inside":
            raise MismatchError(
                "The run was saved in the middle of its data, which now comes in another order, so it would "
                "repeat some samples and miss others. Use the same data, newly made, with a seed for its "
                f"order, or {BEGIN_ANEW}."
            )
        if position["at"] == "epoch":
            warn(
                "The data is not the saved run's, or comes in another order. This epoch takes it as it comes."
            )


def _epochs_in_whole_passes(lengths: list[int], pass_length: int) -> int:
    """Returns how many of the epochs come before the pass that is in progress."""
    whole = read = 0
    for number, length in enumerate(lengths, 1):
        read += length
        if read >= pass_length:
            whole, read = number, 0
    return whole


def _moved(then: dict[str, Any], now: dict[str, Any]) -> set[str]:
    """Returns the names of the global generators whose state differs between the two."""
    names = then.keys() & now.keys() & _READER_GENERATORS
    return {name for name in names if fingerprint(then[name]) != fingerprint(now[name])}
