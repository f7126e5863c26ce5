"""Keeps the place in the training data of a Lightning `Trainer`, without changing a batch or a draw.

It watches the `CombinedLoader` that Lightning puts around one loader or several. A resume replays the epoch,
as `ResumableLoader` does, unless every loader can jump to its place.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from tensorkeep.errors import MismatchError, warn
from tensorkeep.integrations import lightning_private as private
from tensorkeep.run.loader import ResumableLoader
from tensorkeep.run.loading.draws import SharedDraws, global_states, repeat_draws
from tensorkeep.run.loading.options import (
    has_persistent_workers,
    is_in_order,
    length_of,
    sizes_of,
    worker_count,
)
from tensorkeep.run.loading.parts import LoaderParts, has_fixed_order, is_stateful, is_stream, jumps_exactly
from tensorkeep.run.loading.replay import Replay
from tensorkeep.run.loading.sketches import Sketch, sketch
from tensorkeep.run.loading.streams import Beginnings
from tensorkeep.run.random_state import RandomState

logger = logging.getLogger("tensorkeep")

_MOST_RESTARTS = 16  # of a short loader that is cycled; only its latest one decides the order


def parts_of(loaders: list[Any]) -> LoaderParts:
    """Returns the samplers, datasets and generators of several loaders together."""
    return LoaderParts(SimpleNamespace(datasets=list(loaders)))


def doubt(reason: str) -> None:
    """Warns that the run goes on, but not as the saved one would have."""
    warn(f"This run may not go on exactly as the saved one: {reason}.")


class TrainingData:
    """The place in one `CombinedLoader`. With `is_waiting`, it gives no batch before `resume`."""

    def __init__(self, combined: Any, *, is_waiting: bool) -> None:
        self._combined, self._class = combined, type(combined)
        self._loaders = list(combined.flattened)
        self.parts = parts_of(self._loaders)
        self._jumps = all(map(_jumps, self._loaders))
        self._has_fixed_order = all(map(has_fixed_order, self._loaders))
        self._is_waiting = is_waiting
        self._is_placed = False  # whether the next `iter()` is to keep the place that `resume` has found
        self._start: dict[str, Any] = {}  # the snapshot from which this epoch began
        self._first: Sketch | None = None
        self._fetched = 0
        self._restarts: dict[int, Any] = {}  # the global generators before each fetch that began a pass
        self._latest: dict[int, Any] = {}  # and before the last two fetches
        self._draws: SharedDraws | None = None
        self._before_prefetch: list[Any] | None = None
        self._beginnings = Beginnings()
        # Python looks these two methods up on the class, so the loader gets a class of its own.
        methods = {"__iter__": lambda _: self._begin(), "__next__": lambda _: self._fetch()}
        combined.__class__ = type(self._class.__name__, (self._class,), methods)

    def close(self) -> None:
        """Stops watching the loader."""
        self._combined.__class__ = self._class

    @property
    def _is_fetched_ahead(self) -> bool:
        """Whether Lightning holds one batch ahead, to learn which is the last."""
        return length_of(self._combined) is None

    def _begin(self) -> Any:
        if self._is_placed:
            self._is_placed = False
            return self._combined
        self._beginnings.put_back()
        self._before_prefetch = None
        self.parts = parts_of(self._loaders)
        had_workers = list(map(private.has_started_workers, self._loaders))
        self._start = {
            "global": RandomState().state_dict(),
            "generators": self.parts.own_generators(),
            "carriers": self._carried(),
            "epochs": self.parts.epochs(),
            "had_workers": had_workers,
        }
        self._first, self._fetched, self._restarts, self._latest, self._draws = None, 0, {}, {}, None
        return self._class.__iter__(self._combined)

    def _carried(self) -> dict[str, Any]:
        """Returns the states of samplers and datasets, which a replay starts from."""
        if not self._jumps:
            # Lightning never asks for these, so they need not work. A replay then notices other batches.
            with suppress(Exception):
                return self.parts.carried()
        return {}

    def _fetch(self) -> Any:
        if self._is_waiting:
            raise StopIteration
        number, before, iterators = self._fetched + 1, global_states(), private.iterators_of(self._combined)
        if number == 1:
            self._start["first_epochs"] = self.parts.epochs()
        if self._jumps and number > 1 and self._is_fetched_ahead:
            self._before_prefetch = [
                None if isinstance(each, ResumableLoader) else copy.deepcopy(each.state_dict())
                for each in self._loaders
            ]
        if not self._draws and not self._jumps and not self._has_fixed_order:
            self._draws = SharedDraws(self._start)
        if self._draws:
            self._draws.before_fetch()
        fetched = self._class.__next__(self._combined)
        self._fetched = number
        self._beginnings.put_back(only_if_begun=True)
        self._latest = {**dict([*self._latest.items()][-1:]), number: before}
        if number == 1:
            self._first, self._start["first_draws"] = sketch(fetched[0]), before
        elif list(map(id, iterators)) != list(map(id, private.iterators_of(self._combined))):
            self._restarts = dict([*self._restarts.items(), (number, before)][-_MOST_RESTARTS:])
        if self._draws:
            self._draws.after_fetch(number, fetched[0])
        return fetched

    def state(self, batches: int, *, is_over: bool) -> dict[str, Any]:
        """Returns the place after that many batches of the epoch. With `is_over`, no more are to come."""
        is_ahead = self._is_fetched_ahead and not is_over
        positions = None
        if self._jumps:
            held = (is_ahead and self._before_prefetch) or [None] * len(self._loaders)
            positions = [
                copy.deepcopy(loader.state_dict()) if state is None else state
                for loader, state in zip(self._loaders, held, strict=True)
            ]
        return {
            "sizes": self._sizes(),
            "workers": list(map(worker_count, self._loaders)),
            "start": dict(self._start),
            "first": self._first,
            "restarts": self._restarts,
            "latest": self._latest,
            "positions": positions,
            "has_unused_batch": self._jumps and self._fetched > batches + is_ahead,
            "began_late": not self._jumps and self._fetched < batches,
            "carried": self._carried() if is_over else {},
            "epochs": self.parts.epochs(),
        }

    def _sizes(self) -> list[Any]:
        return [sizes_of(each) for each in self._loaders]

    def resume(
        self, stored: dict[str, Any], batches: int, fetcher: Any, *, is_over: bool, needs_batch: bool
    ) -> list[Any]:
        """Brings the fetcher to a place from `state`. It leaves the generators anywhere.

        Returns a list with the last batch that was done, or an empty one if that was not loaded again.
        """
        self._is_waiting, last = False, []
        self._warn(stored, is_over=is_over)
        fits = stored["sizes"] == self._sizes()
        has_positions = self._jumps and len(stored["positions"] or ()) == len(self._loaders)
        if has_positions and (fits or not is_over):
            self._jump(stored)
        elif fits and (needs_batch or not is_over):
            last = self._replay(stored, batches)
        elif not is_over:
            doubt("the loaders' sizes have changed in mid-epoch, so the rest of it is taken from its start")
            self._begin()
        if is_over and not last:
            self.parts.set_carried(stored["carried"])
        self.parts.set_epochs(stored["epochs"])
        self._fetched = batches
        for each in self._loaders:
            if isinstance(each, ResumableLoader):
                each._loop_prefetches = self._is_fetched_ahead
        if not is_over:
            repeat_draws({"draws": stored["latest"]}, batches + 1)
            self._is_placed = True
            iter(fetcher)
        return last

    def _take_over(self, stored: dict[str, Any]) -> None:
        """Takes over the record of the epoch so far, which a second resume within it will need."""
        self._start, self._first = dict(stored["start"]), stored["first"]
        self._restarts, self._latest = stored["restarts"], stored["latest"]

    def _jump(self, stored: dict[str, Any]) -> None:
        self._take_over(stored)
        self.parts.drop_early_iterators()
        self._beginnings = Beginnings(self.parts.streams)
        self.parts.set_generators(self._start)
        for loader, position in zip(self._loaders, stored["positions"], strict=True):
            loader.load_state_dict(position)
        self.parts.set_epochs(stored["epochs"])
        self._class.__iter__(self._combined)

    def _replay(self, stored: dict[str, Any], batches: int) -> list[Any]:
        self._take_over(stored)
        start, last = self._start, list[Any]()
        draws = start.get("draws", {}) | stored["restarts"] | stored["latest"]
        draws |= {1: start["first_draws"]} if "first_draws" in start else {}

        def begin() -> Iterator[Any]:
            if not any(start["had_workers"]):
                self._combined.reset()  # Persistent workers draw their seed when they start.
            self.parts.rewind(start)
            self.parts.set_epochs(start["epochs"])
            self._class.__iter__(self._combined)
            self.parts.set_epochs(start.get("first_epochs", {}))
            repeat_draws({"draws": draws}, 1)
            return _batches_of(lambda: self._class.__next__(self._combined), last)

        logger.info("Loading the %d batches that this epoch has done, to go on behind them.", batches)
        replay = Replay(
            begin,
            start | {"draws": draws},
            self._first,
            epoch=0,
            has_fixed_order=self._has_fixed_order,
            expects_noise=any(start["had_workers"])
            or stored["workers"] != [*map(worker_count, self._loaders)],
        )
        try:
            replay.past(batches, checks=True)
        except MismatchError:
            doubt(
                "the epoch's batches are not those that were done, so some samples will come twice and "
                "others not at all. Use the same data, with a seeded split and a generator for its order"
            )
            try:
                replay.past(batches, checks=False)
            except MismatchError:  # The stream has become shorter, so its epoch is over.
                return []
        return last

    def _warn(self, stored: dict[str, Any], *, is_over: bool) -> None:
        """Warns of each thing about the loaders that keeps a resume from being exact."""
        own = [each for each in self._loaders if not isinstance(each, ResumableLoader)]  # It warns itself.
        if any(map(has_persistent_workers, own)) and (is_over or any(stored["start"].get("had_workers", ()))):
            doubt("persistent workers keep their generators across epochs, so augmentation will differ")
        if stored["workers"] != list(map(worker_count, self._loaders)):
            doubt("the number of workers has changed, which changes random augmentation and a stream's order")
        if is_over:
            return
        if not all(map(is_in_order, own)):
            doubt("with in_order=False, timing decides the order of the batches")
        if stored["began_late"]:
            doubt("that run had itself begun its data anew in the middle of this epoch")
        if stored["has_unused_batch"]:
            doubt("it was saved with a batch in hand, which the loader's own state counts as done")
        if self._jumps and any(_is_of_torchdata(each) and not jumps_exactly(each) for each in own):
            doubt(
                "the stream's own state lacks its workers' generators or its shuffle buffer. "
                "Wrap the loader in ResumableLoader"
            )


def _batches_of(fetch: Callable[[], Any], last: list[Any]) -> Iterator[Any]:
    """Yields each fetched batch without its indexes, and keeps the latest in `last`."""
    for batch, *_ in iter(fetch, None):
        last[:] = [batch]
        yield batch


def _is_of_torchdata(loader: Any) -> bool:
    return type(loader).__module__.startswith("torchdata.")


def _jumps(loader: Any) -> bool:
    """Says whether a loader is left to find its place itself. A stream may be too long to replay."""
    return is_stateful(loader) and (
        not _is_of_torchdata(loader) or is_stream(loader) or jumps_exactly(loader)
    )
