"""`ResumableLoader`, which counts epochs and batches, and goes on from there after a restore.

Manifests record this class's path, so it must stay in this module. Its tools are in loading/.
"""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from tensorkeep.contract.places import Order
from tensorkeep.errors import MismatchError, warn
from tensorkeep.objects.stateful import STATE_DICT
from tensorkeep.run import workers
from tensorkeep.run.loading import fit
from tensorkeep.run.loading.draws import SharedDraws
from tensorkeep.run.loading.noted import PLACE, NotedRecipe
from tensorkeep.run.loading.options import (
    has_persistent_workers,
    is_in_order,
    length_of,
    sizes_of,
    worker_count,
)
from tensorkeep.run.loading.parts import (
    LoaderParts,
    common_order,
    has_fixed_order,
    is_stateful,
    is_stream,
    jumps_exactly,
)
from tensorkeep.run.loading.replay import Replay
from tensorkeep.run.loading.sketches import Sketch, sketch
from tensorkeep.run.loading.streams import Beginnings
from tensorkeep.tree import roles

Batch = TypeVar("Batch")


class ResumableLoader(Generic[Batch]):
    """Wraps any iterable of batches, so that a resumed run gets the batches that an unbroken run would.

    Put it into the state that you save. It notes the random state at the start of each epoch. After a restore
    it *replays*: it begins that epoch again from that state, and loads and discards the batches that were
    done. A loader whose own `state_dict()` is exact is asked to jump there instead.

    A batch counts as done once it is handed out, so do not save while your loop holds one that it has not
    trained on.

    Args:
        loader: Any iterable that can be iterated once for each epoch, such as a torch `DataLoader`.
        replay: `True` always replays. `False` always uses the loader's own state, which is quicker but may
            not be exact. `None` uses that state only where it is known to be exact.

    Raises:
        TypeError: If `replay` is `False` and the loader lacks `state_dict` or `load_state_dict`.
        MismatchError: In a restore or at the first batch after it, if going on in mid-epoch would repeat some
            samples and miss others, as with another batch size or changed data.

    Example:
        >>> data = tk.ResumableLoader([10, 20, 30])
        >>> batches = iter(data)
        >>> next(batches)
        10
        >>> tk.save("checkpoint", {"data": data})
        >>> resumed = tk.ResumableLoader([10, 20, 30])
        >>> _ = tk.restore("checkpoint", {"data": resumed})
        >>> list(resumed), list(resumed)
        ([20, 30], [10, 20, 30])
    """

    _tensorkeep_recipe = NotedRecipe(
        *STATE_DICT._replace(
            role=roles.LOADER,
            order=Order.LOADER,
            check=lambda data, stored: fit.mismatch(data.loader, stored),
            regroup=lambda data, own, first, *_: fit.regrouped(data.loader, first),
        )
    )

    def __init__(self, loader: Iterable[Batch], *, replay: bool | None = None) -> None:
        if replay is False and not is_stateful(loader):
            raise TypeError("replay=False needs a loader with state_dict() and load_state_dict().")
        self.loader = loader
        self._replays = not jumps_exactly(loader) if replay is None else replay
        self._may_replay = replay is not False
        self._epoch = 0
        self._batches = 0  # how many have been handed out in this epoch
        self._start: dict[str, Any] = {}  # the snapshot from which this epoch began
        self._first: Sketch | None = None  # the sketch of this epoch's first batch
        self._part_epochs: dict[str, int] = {}  # the epoch numbers of samplers and datasets as this one began
        self._iterator: Iterator[Batch] | None = None
        self._draws: SharedDraws | None = None
        self._beginnings = Beginnings()
        self._reader: object = None  # a token for the `for` loop that took the latest batch
        self._was_left = False  # whether that loop has stopped early, and so will never reach the epoch's end
        self._loop_is_ahead = False  # whether the trainer has announced another epoch than this one
        self._loop_prefetches: bool | None = None  # whether it holds a batch ahead; known at its first epoch
        self._before_prefetch: dict[str, Any] | None = None  # the state in which that batch is still to come
        self._restored = False  # whether it has been restored, and not iterated since
        self._warned = False  # whether the restore has warned that it may not be exact
        self._position: Any = None  # the wrapped loader's own stored state, until it is used

    @property
    def epoch(self) -> int:
        """The number of epochs that have been iterated to their end, or left after their last batch."""
        return self._epoch + (self._was_left and self._is_used_up())

    @property
    def sampler(self) -> Any:
        """A stand-in that has only `set_epoch`, through which Lightning announces each epoch."""
        return SimpleNamespace(set_epoch=partial(self._announce, only_samplers=True))

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch. Raises `TypeError` if the loader has no length."""
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        """Iterates over the rest of this epoch, or over the next if an earlier loop took all its batches.

        A checkpoint from an epoch's last batch is still in that epoch. So the first iteration after its
        restore is empty, and whatever your loop does at the end of an epoch is not skipped.
        """
        self._was_left |= not self._restored
        return self._rest_of_epoch(sets_epoch=False)

    def forever(self) -> Iterator[Batch]:
        """Iterates over epoch after epoch, for a loop that counts steps.

        Before each epoch, it calls `set_epoch` on the sampler and the dataset, if they have it.

        Yields:
            Each batch, from the current position on.

        Raises:
            ValueError: If an epoch has no batches.

        Example:
            >>> data = tk.ResumableLoader(["a", "b"])
            >>> batches = data.forever()
            >>> [next(batches) for _ in range(5)], data.epoch
            (['a', 'b', 'a', 'b', 'a'], 2)
        """
        while True:
            length = yield from self._rest_of_epoch(sets_epoch=True)
            if not length:
                raise ValueError(
                    f"The loader has no batches in epoch {self._epoch - 1}, so it cannot go on. Check that "
                    "it has data, and can be iterated more than once."
                )

    def set_epoch(self, epoch: int) -> None:
        """Goes on to `epoch` if that is a later one, and gives the sampler and the dataset the number.

        It never goes back, because a trainer that resumes a stream counts from 0 again.

        Args:
            epoch: The epoch that the loop is about to run, counted from 0.

        Example:
            >>> data = tk.ResumableLoader([10, 20, 30])
            >>> data.set_epoch(2)
            >>> data.set_epoch(1)
            >>> data.epoch
            2
        """
        self._announce(epoch, only_samplers=False)

    def _announce(self, epoch: int, *, only_samplers: bool) -> None:
        """Implements `set_epoch`. `only_samplers` marks Lightning's call, which is not for datasets."""
        # Lightning cuts a stream into epochs of `limit_train_batches`, and the stream runs on through them.
        runs_on = only_samplers and length_of(self.loader) is None
        # Lightning fetches one batch ahead from a stream, and has done so before its first announcement.
        if self._loop_prefetches is None:
            self._loop_prefetches = runs_on and self._iterator is not None
        if epoch > self._epoch and not runs_on:
            if self._batches:
                iterator = self._current_iterator(sets_epoch=False)
                if self._is_used_up():
                    next(iterator, None)  # A sampler may count or draw once more when it ends.
                self._end_epoch()
            self._epoch = int(epoch)
        self._loop_is_ahead, self._was_left = epoch != self._epoch, False
        if self._iterator is None:
            LoaderParts(self.loader).tell_epoch(self._epoch, only_samplers=only_samplers)

    def _is_used_up(self) -> bool:
        """Says whether all the batches of this epoch have been handed out, as far as its length tells."""
        return self._batches > 0 and self._batches == length_of(self.loader)

    def _rest_of_epoch(self, *, sets_epoch: bool) -> Generator[Batch, None, int]:
        """Yields the remaining batches, and returns the epoch's length.

        If the loop is already in the next epoch and none remain, it yields that epoch instead.
        """
        reader = object()
        wants_next = self._batches > 0 and (self._loop_is_ahead or self.epoch > self._epoch)
        while True:
            try:
                batch = self._fetch(sets_epoch)
            except StopIteration:
                length = self._batches
                self._end_epoch()
                if not wants_next:
                    return length
                wants_next = False
                continue
            self._reader, self._was_left, self._loop_is_ahead, wants_next = reader, False, False, False
            try:
                yield batch
            except GeneratorExit:
                self._was_left |= self._reader is reader
                raise

    def _fetch(self, sets_epoch: bool) -> Batch:
        """Returns the next batch and counts it. Raises `StopIteration` at the end of the epoch."""
        if self._loop_prefetches:
            state = self._state_now()
            self._before_prefetch = state | {"position": copy.deepcopy(state["position"])}
        has_new_workers = False
        while True:
            iterator = self._current_iterator(sets_epoch=sets_epoch)
            if self._draws:
                self._draws.before_fetch()
            try:
                batch = next(iterator)
                break
            except StopIteration:
                raise
            except Exception:
                if workers.is_stopping() and worker_count(self.loader) and not has_new_workers:
                    has_new_workers = True
                    self._replace_workers()
                    continue
                # A loop that catches this error goes on with the next batch, and so must a replay.
                self._batches += 1
                self._start.setdefault("failed", []).append(self._batches)
                raise
        self._batches += 1
        self._beginnings.put_back(only_if_begun=True)
        if self._batches == 1:
            self._first = sketch(batch)
        if self._draws:
            self._draws.after_fetch(self._batches, batch)
        return batch

    def _end_epoch(self) -> None:
        self._epoch, self._batches, self._start, self._first = self._epoch + 1, 0, {}, None
        self._iterator, self._draws, self._before_prefetch, self._was_left = None, None, None, False
        self._beginnings.put_back()

    def _replace_workers(self) -> None:
        """Makes the next fetch start new workers and replay the epoch up to here.

        A signal to the whole job has killed the old ones, and the loop needs one more batch before it saves.
        """
        self._iterator, self._restored = None, True
        if has_persistent_workers(self.loader):
            self.loader._iterator = None  # type: ignore[attr-defined]
        if not self._batches:
            LoaderParts(self.loader).rewind(self._start)

    def _current_iterator(self, *, sets_epoch: bool) -> Iterator[Batch]:
        # There is no iterator at the start of an epoch, or after a restore in the middle of the loop.
        if self._iterator is None:
            self._iterator = self._open(sets_epoch)
            self._restored = False
        return self._iterator

    def _open(self, sets_epoch: bool) -> Iterator[Batch]:
        """Returns an iterator of the wrapped loader that is at the current position."""
        parts = LoaderParts(self.loader)
        if sets_epoch:
            parts.tell_epoch(self._epoch)
        if self._restored and self._epoch:
            parts.drop_early_iterators()
        self._start_workers(parts)
        # A restore on another number of ranks brings no snapshot, so one is taken here even in mid-epoch.
        if not self._batches or "global" not in self._start:
            self._start, self._part_epochs = parts.snapshot(), parts.epochs()
        if not self._batches:
            iterator = self._iterate(parts)
            self._watch_draws()
            return iterator
        with parts.undisturbed():
            iterator = self._replay(parts) if self._position is None else self._jump(parts)
            self._watch_draws()
            return iterator

    def _jump(self, parts: LoaderParts) -> Iterator[Batch]:
        """Returns an iterator at the stored position, by the wrapped loader's own `load_state_dict`."""
        self._set_part_epochs(parts)
        parts.set_generators(self._start)
        self._beginnings = Beginnings(parts.streams)
        self.loader.load_state_dict(self._position)  # type: ignore[attr-defined]
        self._position = None
        if hasattr(self.loader, "base_dataloader"):
            # This makes the inner iterator now. accelerate would make it later, and draw from the restored
            # generators.
            self.loader.base_dataloader.state_dict()
        return self._new_iterator()

    def _replay(self, parts: LoaderParts) -> Iterator[Batch]:
        """Returns an iterator at the stored position, by running the epoch again up to there."""

        def begin() -> Iterator[Batch]:
            self._set_part_epochs(parts)
            parts.rewind(self._start)
            return self._iterate(parts)

        replay = Replay(
            begin,
            self._start,
            self._first,
            epoch=self._epoch,
            has_fixed_order=has_fixed_order(self.loader),
            expects_noise=self._warned,
        )
        # The order of an epoch that is over does not matter.
        return replay.past(self._batches, checks=not self._is_used_up())

    def _set_part_epochs(self, parts: LoaderParts) -> None:
        # After the last batch, the loop may already have told the parts of the next epoch.
        if not self._is_used_up():
            parts.set_epochs(self._part_epochs)

    def _watch_draws(self) -> None:
        """Starts recording draws from the global generators, where a replay will need them.

        It does if they may decide the order, or are made for a batch that accelerate holds back.
        """
        holds_a_batch = hasattr(self.loader, "base_dataloader") and not worker_count(self.loader)
        is_ordered_in_workers = is_stream(self.loader) and worker_count(self.loader) > 0
        is_open_order = not has_fixed_order(self.loader) and not is_ordered_in_workers
        is_needed = (holds_a_batch and self._may_replay) or (self._replays and is_open_order)
        self._draws = SharedDraws(self._start) if is_needed else None

    def _iterate(self, parts: LoaderParts) -> Iterator[Batch]:
        """Returns an iterator from the beginning of the epoch."""
        iterator = self._new_iterator()
        if not (self._restored and self._start["carriers"]):
            return iterator
        for first in iterator:
            return chain([first], iterator)
        # A sampler that was given the state at an epoch's end first finishes that epoch.
        parts.set_generators(self._start)
        return self._new_iterator()

    def _new_iterator(self) -> Iterator[Batch]:
        return iter(self.loader)

    def _start_workers(self, parts: LoaderParts) -> None:
        """Starts persistent workers after a restore at the moment that keeps the random stream the same.

        They draw their seed when they start, which in the saved run was in epoch 0 and in no later one.
        """
        if self._restored and has_persistent_workers(self.loader):
            if self._epoch:
                with parts.undisturbed():  # accelerate's own iterator would start nothing before a fetch.
                    iter(getattr(self.loader, "base_dataloader", self.loader))
            elif getattr(self.loader, "_iterator", None) is not None:
                self.loader._iterator = None  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        """Returns the position in the data, and the random state that is needed to get there again.

        A save calls this. Call it yourself only to keep the position elsewhere.

        Returns:
            A dict for `load_state_dict`.
        """
        return dict(self._before_prefetch or self._state_now())

    def _state_now(self) -> dict[str, Any]:
        parts = LoaderParts(self.loader)
        position = self._position
        # A jump would make the batch that accelerate holds back again, with other random numbers.
        must_replay = self._replays or bool(self._draws and self._draws.has_drawn)
        if self._batches and self._iterator is not None and not must_replay:
            position = self.loader.state_dict()  # type: ignore[attr-defined]
        order = common_order(self.loader)
        start = dict(self._start)
        if not self._batches:
            start = {"carriers": parts.carried() if self._epoch else {}}
        return {
            "epoch": self._epoch,
            "batches": self._batches,
            **sizes_of(self.loader),
            **({"order": order[0], "samples": self._batches * order[1]} if order else {}),
            "workers": worker_count(self.loader),
            "generators": parts.own_generators(),
            "start": start,
            "position": position,
            PLACE: {
                "first_batch": self._first,
                "epochs": self._part_epochs if self._batches else parts.epochs(),
                "in_order": is_in_order(self.loader),
                "left": self._was_left and self._is_used_up(),
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Sets the position in the data. Any replay happens when the next batch is asked for.

        A restore calls this. It warns if the samples will be the same but their augmentation may differ.

        Args:
            state: A result of `state_dict`.

        Raises:
            MismatchError: If the state is from mid-epoch, and the loader's sizes or order have changed.

        Example:
            >>> data, other = tk.ResumableLoader([10, 20, 30]), tk.ResumableLoader([10, 20, 30])
            >>> next(iter(data))
            10
            >>> other.load_state_dict(data.state_dict())
            >>> list(other)
            [20, 30]
        """
        # A restore has checked this already, but a trainer may call this method itself.
        if "passed" not in state and (mismatch := fit.mismatch(self.loader, state)):
            raise MismatchError(f"The loader cannot go on: {mismatch}.")
        self._beginnings.put_back()
        self._iterator, self._draws, self._reader, self._position = None, None, None, None
        self._restored, self._loop_is_ahead, self._warned, self._before_prefetch = True, False, False, None
        place = {} if "passed" in state else state.get(PLACE, {})
        self._first, self._part_epochs = place.get("first_batch"), place.get("epochs", {})
        self._was_left = place.get("left", False)
        # On another number of ranks, `fit.regrouped` has left only the epoch and the batches to pass over.
        if "passed" in state:
            self._epoch, self._batches, self._start = state["epoch"], state["passed"], {"carriers": {}}
            return
        self._epoch, self._batches, self._start = state["epoch"], state["batches"], dict(state["start"])
        # accelerate marks the last batch as the end, from which a jump would go on into the next epoch.
        is_finished = isinstance(state["position"], dict) and state["position"].get("_iterator_finished")
        if (not self._replays or "unseen" in self._start) and not is_finished:
            self._position = state["position"]
        parts = LoaderParts(self.loader)
        parts.set_epochs(self._part_epochs)
        if not self._batches:
            parts.set_carried(state["start"]["carriers"])
        parts.set_own_generators(state["generators"])
        is_mid_epoch = self._batches > 0 and not self._is_used_up()
        if doubt := fit.inexactness(self.loader, state, is_mid_epoch=is_mid_epoch):
            self._warned = True
            warn(f"The loader may not resume exactly: {doubt}.")
