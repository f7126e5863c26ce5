"""A loader that goes on in mid-epoch with the very batches that an unbroken run would see."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, TypeVar

from tensorkeep.errors import CheckpointError
from tensorkeep.run.fingerprints import fingerprint
from tensorkeep.run.loader_parts import LoaderParts, common_order, is_stateful, is_stream, jumps_exactly
from tensorkeep.run.random_state import RandomState
from tensorkeep.source.entry import Value
from tensorkeep.source.tree import Branch, Node
from tensorkeep.state.stateful import STATE_DICT, Order

Batch = TypeVar("Batch")


def _objection(data: ResumableLoader[Any], stored: dict[Any, Any]) -> str | None:
    if stored.get("batches"):
        for name, live in data._shape().items():
            if stored.get(name) != live:
                return f"it was saved in mid-epoch with the {name} {stored.get(name)}, and now has {live}"
    return None


def _regroup(data: ResumableLoader[Any], own: Any, first: Branch, *_: object) -> tuple[Node, str]:
    """Each rank now has other samples. No sample is passed over unless some rank has had it."""
    stored: Any = {name: node.read() for name, node in first.children.items() if isinstance(node, Value)}
    epoch, samples, passed = stored["epoch"], stored.get("samples"), 0
    order = common_order(data.loader)
    if not stored["batches"]:
        line = f"it begins epoch {epoch}, without its generators"
    elif order and order[0] == stored.get("order"):
        passed = len(data) if stored["batches"] == stored["length"] else min(samples // order[1], len(data))
        again = max(0, min(samples, order[0][0]) - passed * order[1]) if passed < len(data) else 0
        line = f"it goes on in epoch {epoch}, without its generators, and {again} samples come again"
    else:
        line = f"it begins epoch {epoch} again, in which {stored['batches']} batches a rank had been done"
    return Branch("dict", {"epoch": Value(epoch), "passed": Value(passed)}, first.notes), line


class ResumableLoader(Generic[Batch]):
    """Wraps any iterable of batches, and remembers how far it has come.

    It notes the random state at the start of each epoch. After a restore it begins that epoch again
    from that state, and passes over the batches that were done. A loader whose own `state_dict()` is
    exact is asked to jump there instead; `replay` overrides that choice.
    """

    _tensorkeep_recipe = STATE_DICT._replace(
        role="loader", order=Order.LOADER, check=_objection, regroup=_regroup
    )

    def __init__(self, loader: Iterable[Batch], *, replay: bool | None = None) -> None:
        if replay is False and not is_stateful(loader):
            raise TypeError("replay=False needs a loader with state_dict() and load_state_dict().")
        self.loader = loader
        self._replays = not jumps_exactly(loader) if replay is None else replay
        self._epoch = 0
        self._batches = 0  # handed out in this epoch
        self._start: dict[str, Any] = {}  # the snapshot from which this epoch began
        self._iterator: Iterator[Batch] | None = None
        self._restored = False  # and not iterated since
        self._warned = False
        self._position: Any = None  # the loader's own stored state, until it is used

    @property
    def epoch(self) -> int:
        """The number of epochs that have been iterated to their end."""
        return self._epoch

    def __len__(self) -> int:
        """The length of a whole epoch."""
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the current epoch."""
        return self._rest_of_epoch(sets_epoch=False)

    def forever(self) -> Iterator[Batch]:
        """Epoch after epoch. Before each, it calls any `set_epoch` of the sampler and the dataset."""
        while True:
            length = yield from self._rest_of_epoch(sets_epoch=True)
            if not length:
                raise ValueError(f"The loader has no batches in epoch {self._epoch - 1}, so it cannot go on.")

    def _rest_of_epoch(self, *, sets_epoch: bool) -> Generator[Batch, None, int]:
        while True:
            if self._iterator is None:  # at an epoch's start, or after a restore in the middle of the loop
                self._iterator = self._open(sets_epoch)
                self._restored = False
            try:
                batch = next(self._iterator)
            except StopIteration:
                length = self._batches
                self._epoch, self._batches, self._start, self._iterator = self._epoch + 1, 0, {}, None
                return length
            except Exception:  # a loop that survives this goes on with the next batch, and so must a replay
                self._batches += 1
                self._start.setdefault("failed", []).append(self._batches)
                raise
            self._batches += 1
            if self._batches == 1:
                self._start["first_batch"] = fingerprint(batch)
            yield batch

    def _open(self, sets_epoch: bool) -> Iterator[Batch]:
        parts = LoaderParts(self.loader)
        for part in parts.objects.values():
            if sets_epoch and hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)
        self._start_workers(parts)
        if not self._batches:
            self._start = parts.snapshot()
            return self._iterate(parts)
        if "global" not in self._start:  # the ranks have changed, and this epoch never began on this one
            self._start = parts.snapshot()
        with parts.undisturbed():
            if self._position is None:
                parts.rewind(self._start)
                return self._replay(self._iterate(parts))
            parts.set_generators(self._start)
            self.loader.load_state_dict(self._position)  # type: ignore[attr-defined]
            self._position = None
            return iter(self.loader)

    def _replay(self, iterator: Iterator[Batch]) -> Iterator[Batch]:
        after_first = None
        for number in range(1, self._batches + 1):
            try:
                batch = next(iterator)
            except StopIteration:
                raise CheckpointError(
                    f"The run had done {self._batches} batches of epoch {self._epoch}, but the loader has "
                    f"only {number - 1}. Use the data that it was saved with, or skip= the loader."
                ) from None
            except Exception:
                if number not in self._start.get("failed", ()):
                    raise
                continue
            if number == 1:
                after_first = fingerprint(RandomState().state_dict())
                first = fingerprint(batch)
                if first != self._start.setdefault("first_batch", first) and not self._warned:
                    self._warn(
                        "the epoch now begins with another batch; the data has changed, or has hidden state"
                    )
        drew = after_first != fingerprint(RandomState().state_dict())
        if drew and is_stream(self.loader) and not self._workers():
            self._warn("if the stream takes its order from a global generator, give it one of its own")
        return iterator

    def _iterate(self, parts: LoaderParts) -> Iterator[Batch]:
        iterator = iter(self.loader)
        if not (self._restored and self._start["carriers"]):
            return iterator
        for first in iterator:
            return chain([first], iterator)
        # A sampler that was given the state at an epoch's end first finishes that epoch.
        parts.set_generators(self._start)
        return iter(self.loader)

    def _start_workers(self, parts: LoaderParts) -> None:
        """Persistent workers draw their seed when they start, which in the saved run was in epoch 0."""
        if self._restored and self._keeps_workers():
            if self._epoch:
                with parts.undisturbed():
                    iter(self.loader)
            elif getattr(self.loader, "_iterator", None) is not None:
                self.loader._iterator = None  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        parts = LoaderParts(self.loader)
        position = self._position
        if self._batches and self._iterator is not None and not self._replays:
            position = self.loader.state_dict()  # type: ignore[attr-defined]
        order = common_order(self.loader)
        return {
            "epoch": self._epoch,
            "batches": self._batches,
            **self._shape(),
            **({"order": order[0], "samples": self._batches * order[1]} if order else {}),
            "workers": self._workers(),
            "generators": parts.own_generators(),
            "start": self._start if self._batches else {"carriers": parts.carried() if self._epoch else {}},
            "position": position,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "passed" in state:  # all that is left on another number of ranks
            self._epoch, self._batches, self._start = state["epoch"], state["passed"], {"carriers": {}}
            self._position, self._iterator, self._restored = None, None, True
            return
        self._epoch, self._batches, self._start = state["epoch"], state["batches"], state["start"]
        self._position = None if self._replays else state["position"]
        self._iterator, self._restored = None, True
        parts = LoaderParts(self.loader)
        if not self._batches:
            parts.set_carried(state["start"]["carriers"])
        parts.set_own_generators(state["generators"])
        self._warned = False
        if doubt := self._doubt(state):
            self._warn(doubt)

    def _warn(self, doubt: str) -> None:
        self._warned = True
        warnings.warn(f"The loader may not resume exactly: {doubt}.", stacklevel=2)

    def _doubt(self, state: dict[str, Any]) -> str | None:
        if self._workers() and not getattr(self.loader, "in_order", True):
            return "with in_order=False, timing decides the order of the batches"
        if state["workers"] != self._workers():
            return f"its {state['workers']} workers are now {self._workers()}, so augmentation will differ"
        if self._keeps_workers() and self._epoch:
            return (
                "persistent workers carry their generators across epochs, so random augmentation will differ"
            )
        return None

    def _shape(self) -> dict[str, int | None]:
        return {
            "length": _length(self.loader),
            "dataset_size": _length(getattr(self.loader, "dataset", None)),
            "batch_size": getattr(self.loader, "batch_size", None),
        }

    def _workers(self) -> int:
        return int(getattr(self.loader, "num_workers", 0) or 0)

    def _keeps_workers(self) -> bool:
        return self._workers() > 0 and bool(getattr(self.loader, "persistent_workers", False))


def _length(obj: Any) -> int | None:
    try:
        return len(obj)
    except (TypeError, NotImplementedError):
        return None
