"""Finds the objects that decide a loader's batches: samplers, datasets and their own generators."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from types import ModuleType
from typing import Any

from tensorkeep.frameworks import active_adapters
from tensorkeep.run.loading.streams import Beginnings, has_shuffle_buffer, is_datasets_stream
from tensorkeep.run.random_state import RandomState

# These attributes lead from a loader to the objects that decide its order.
_LINKS = {
    "loader",
    "dataloader",
    "data_loader",
    "base_dataloader",
    "batch_sampler",
    "sampler",
    "dataset",
    "datasets",
}
_MOST_OBJECTS = 2000  # how many are searched for generators


def is_stateful(obj: Any) -> bool:
    """Says whether an object has a `state_dict` and a `load_state_dict` that work."""
    has_methods = hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
    # accelerate's loader always has the methods, and this attribute says whether they work.
    return has_methods and bool(getattr(obj, "use_stateful_dataloader", True))


def is_data_loader(loader: Any) -> bool:
    """Says whether a loader is built like torch's, with a dataset, a sampler and workers."""
    return hasattr(loader, "dataset") and hasattr(loader, "num_workers")


def state_loses_samples(loader: Any) -> bool:
    """Says whether a loader's own `state_dict()` counts samples as done that have not been handed out."""
    # When accelerate's first rank fetches for all, it takes the state between the parts of the next batch.
    is_dispatched = (
        hasattr(loader, "slice_fn") and loader.state.num_processes > 1 and not loader.split_batches
    )
    return is_dispatched or any(map(has_shuffle_buffer, LoaderParts(loader).streams))


def jumps_exactly(loader: Any) -> bool:
    """Says whether the loader's own `state_dict()` brings back all that a replay would."""
    if not is_stateful(loader) or state_loses_samples(loader):
        return False
    if not is_data_loader(loader):
        return True
    if loader.num_workers:  # The workers' generators are not in its state.
        return False
    if is_stream(loader):
        return is_stateful(loader.dataset)
    # torchdata winds other samplers forward, under whatever random state it finds.
    batcher = loader.batch_sampler
    return (batcher is None or type(batcher).__module__.startswith("torchdata.")) and (
        type(loader.sampler).__module__.startswith("torchdata.")
        or type(loader.sampler).__name__ in ("SequentialSampler", "DistributedSampler")
    )


def is_stream(loader: Any) -> bool:
    """Says whether the order of the samples arises during iteration, and does not come from a sampler."""
    return not is_data_loader(loader) or any(
        cls.__name__ == "IterableDataset" for cls in type(loader.dataset).__mro__
    )


def has_fixed_order(loader: Any) -> bool:
    """Says whether the order comes from samplers that are known to draw only when the epoch begins."""
    return not is_stream(loader) and all(
        type(obj).__module__.partition(".")[0] in ("torch", "torchdata", "accelerate", "builtins")
        for path, obj in _reachable(loader, _is_link).items()
        if path.endswith("sampler")
    )


def common_order(loader: Any) -> tuple[list[Any], int] | None:
    """Returns what decides the order that all ranks share, and how many samples they use together in a step.

    The first is the dataset's size, `shuffle` and the seed. Returns `None` unless the ranks take turns at one
    order, as with `DistributedSampler`.
    """
    sampler, size = getattr(loader, "sampler", None), getattr(loader, "batch_size", None)
    if type(sampler).__name__ not in ("DistributedSampler", "StatefulDistributedSampler") or not size:
        return None
    return [len(sampler.dataset), sampler.shuffle, sampler.seed], size * sampler.num_replicas  # type: ignore[union-attr]


class LoaderParts:
    """The objects that can be reached from a loader now, with ways to get and set their state.

    Each is known by its path of attributes, such as "loader.sampler". Checkpoints store those paths. A
    *carrier* is a stateful part that may carry something from one epoch to the next.
    """

    def __init__(self, loader: Any) -> None:
        self.objects = _reachable(loader, _is_link)
        """The loader and all that decides its order, by a path of attributes."""
        holders = _reachable(loader, _may_hold_generators)
        self.streams = [obj for obj in holders.values() if is_datasets_stream(obj)]
        recipes = {cls: recipe for adapter in active_adapters() for cls, recipe in adapter.generators.items()}
        self._generators = {
            f"{path}.{name}": (value, recipes[type(value)])
            for path, obj in holders.items()
            for name, value in _attributes(obj).items()
            if type(value) in recipes
        }
        # Samplers and streams may carry something from one epoch to the next, such as a count. The state
        # of one from `datasets` only says where its last iteration ended.
        self._carriers = {
            path: obj
            for path, obj in self.objects.items()
            if is_stateful(obj)
            and hasattr(obj, "__iter__")
            and not is_data_loader(obj)
            and not is_datasets_stream(obj)
        }

    def epochs(self) -> dict[str, int]:
        """Returns the number that each part was last given by `set_epoch`, or has counted up to since."""
        numbers = {path: _epoch_of(obj) for path, obj in self.objects.items() if hasattr(obj, "set_epoch")}
        return {path: int(number) for path, number in numbers.items() if isinstance(number, Integral)}

    def set_epochs(self, numbers: dict[str, int]) -> None:
        """Gives each part its number from `epochs` again."""
        # Outer parts come first, since a part may pass its number on to those within it.
        for path, obj in self.objects.items():
            if path in numbers and hasattr(obj, "set_epoch") and _epoch_of(obj) != numbers[path]:
                obj.set_epoch(numbers[path])

    def tell_epoch(self, number: int, *, only_samplers: bool = False) -> None:
        """Calls `set_epoch(number)` on every part that has it, or only on the samplers."""
        for path, obj in self.objects.items():
            if hasattr(obj, "set_epoch") and (path.endswith("sampler") or not only_samplers):
                obj.set_epoch(number)

    def drop_early_iterators(self) -> None:
        """Discards the iterator that torchdata makes when it is asked for its state, as accelerate does.

        torchdata would use it for the next iteration, which is right only in epoch 0.
        """
        for obj in self.objects.values():
            if _attributes(obj).get("_initial_iter_for_state_dict"):
                obj.load_state_dict({})

    def own_generators(self) -> dict[str, Any]:
        """Returns the states of the generators that the parts hold, by path."""
        return {path: recipe.get(generator) for path, (generator, recipe) in self._generators.items()}

    def set_own_generators(self, states: dict[str, Any]) -> None:
        """Sets those of the parts' generators that have a state in `states`."""
        for path, (generator, recipe) in self._generators.items():
            if path in states:
                recipe.put(generator, states[path])

    def snapshot(self) -> dict[str, Any]:
        """Returns all the state that decides an epoch which begins now."""
        return {
            "global": RandomState().state_dict(),
            "generators": self.own_generators(),
            "carriers": self.carried(),
        }

    def rewind(self, snapshot: dict[str, Any]) -> None:
        """Sets the carriers and all generators to a snapshot."""
        self.set_carried(snapshot["carriers"])
        self.set_generators(snapshot)

    def set_generators(self, snapshot: dict[str, Any]) -> None:
        """Sets the parts' generators and the global ones to a snapshot."""
        self.set_own_generators(snapshot["generators"])
        RandomState().load_state_dict(snapshot["global"])

    def carried(self) -> dict[str, Any]:
        """Returns copies of the carriers' states, by path."""
        return {path: copy.deepcopy(obj.state_dict()) for path, obj in self._carriers.items()}

    def set_carried(self, states: dict[str, Any]) -> None:
        """Gives the carriers their states from `carried` again."""
        # A carrier may pass a stream the state in which it last ended, and the stream must not begin there.
        beginnings = Beginnings(self.streams)
        for path, obj in self._carriers.items():
            if path in states:
                obj.load_state_dict(copy.deepcopy(states[path]))
        beginnings.put_back()

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Puts every generator back when the block ends, whatever was drawn in it."""
        before = {"global": RandomState().state_dict(), "generators": self.own_generators()}
        try:
            yield
        finally:
            self.set_generators(before)


def _reachable(loader: Any, follows: Callable[[str, Any], bool]) -> dict[str, Any]:
    """Returns the objects that are reached through the attributes which `follows` accepts, by path."""
    found: dict[str, Any] = {}
    waiting, seen = [("loader", loader)], set()
    for path, obj in waiting:
        if obj is not None and id(obj) not in seen and len(found) < _MOST_OBJECTS:
            seen.add(id(obj))
            found[path] = obj
            for name, linked in _attributes(obj).items():
                if name in ("datasets", "transforms") and isinstance(linked, list | tuple):
                    waiting += [
                        (f"{path}.{name}.{n}", each) for n, each in enumerate(linked) if follows(name, each)
                    ]
                elif follows(name, linked):
                    waiting.append((f"{path}.{name}", linked))
    return found


def _epoch_of(part: Any) -> Any:
    return _attributes(part).get("iteration", getattr(part, "epoch", None))  # accelerate says "iteration".


def _is_link(name: str, obj: Any) -> bool:
    return name in _LINKS


def _may_hold_generators(name: str, obj: Any) -> bool:
    # An iterator belongs to one epoch, and is gone after a restart.
    is_temporary = isinstance(obj, Iterator) and name not in _LINKS
    return hasattr(obj, "__dict__") and not isinstance(obj, type | ModuleType) and not is_temporary


def _attributes(obj: Any) -> dict[str, Any]:
    return dict(getattr(obj, "__dict__", {}))
