"""Finds what decides a loader's batches, beyond the global generators."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from tensorkeep.frameworks import active_adapters
from tensorkeep.run.random_state import RandomState

# The attributes that lead from a loader to the objects that decide its order.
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
_MOST_OBJECTS = 2000  # that are searched for generators


def is_stateful(obj: Any) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def is_data_loader(loader: Any) -> bool:
    """Whether it is built like torch's: a dataset, a sampler and workers."""
    return hasattr(loader, "dataset") and hasattr(loader, "num_workers")


def jumps_exactly(loader: Any) -> bool:
    """Whether the loader's own `state_dict()` brings back all that a replay would."""
    if not is_stateful(loader) or not is_data_loader(loader):
        return is_stateful(loader)
    if loader.num_workers:  # whose generators are not in it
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
    """Whether the order is made up along the way, rather than by a sampler."""
    return not is_data_loader(loader) or any(
        cls.__name__ == "IterableDataset" for cls in type(loader.dataset).__mro__
    )


def common_order(loader: Any) -> tuple[list[Any], int] | None:
    """If the ranks take turns at one order of samples: what decides it, and how many they use a step."""
    sampler, size = getattr(loader, "sampler", None), getattr(loader, "batch_size", None)
    if type(sampler).__name__ not in ("DistributedSampler", "StatefulDistributedSampler") or not size:
        return None
    return [len(sampler.dataset), sampler.shuffle, sampler.seed], size * sampler.num_replicas  # type: ignore[union-attr]


class LoaderParts:
    def __init__(self, loader: Any) -> None:
        self.objects = _reachable(loader, lambda name, obj: name in _LINKS)
        """The loader and all that decides its order, by a path of attributes."""
        recipes = {cls: recipe for adapter in active_adapters() for cls, recipe in adapter.generators.items()}
        self._generators = {
            f"{path}.{name}": (value, recipes[type(value)])
            for path, obj in _reachable(loader, _may_hold_generators).items()
            for name, value in _attributes(obj).items()
            if type(value) in recipes
        }
        # Samplers and streams may carry something from one epoch to the next, such as a count.
        self._carriers = {
            path: obj
            for path, obj in self.objects.items()
            if is_stateful(obj) and hasattr(obj, "__iter__") and not is_data_loader(obj)
        }

    def own_generators(self) -> dict[str, Any]:
        return {path: recipe.get(generator) for path, (generator, recipe) in self._generators.items()}

    def set_own_generators(self, states: dict[str, Any]) -> None:
        for path, (generator, recipe) in self._generators.items():
            if path in states:
                recipe.put(generator, states[path])

    def snapshot(self) -> dict[str, Any]:
        """All that decides an epoch which begins now."""
        return {
            "global": RandomState().state_dict(),
            "generators": self.own_generators(),
            "carriers": self.carried(),
        }

    def rewind(self, snapshot: dict[str, Any]) -> None:
        self.set_carried(snapshot["carriers"])
        self.set_generators(snapshot)

    def set_generators(self, snapshot: dict[str, Any]) -> None:
        self.set_own_generators(snapshot["generators"])
        RandomState().load_state_dict(snapshot["global"])

    def carried(self) -> dict[str, Any]:
        return {path: copy.deepcopy(obj.state_dict()) for path, obj in self._carriers.items()}

    def set_carried(self, states: dict[str, Any]) -> None:
        for path, obj in self._carriers.items():
            if path in states:
                obj.load_state_dict(copy.deepcopy(states[path]))

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Whatever the block draws, every generator is as before when it ends."""
        before = {"global": RandomState().state_dict(), "generators": self.own_generators()}
        try:
            yield
        finally:
            self.set_generators(before)


def _reachable(loader: Any, follows: Callable[[str, Any], bool]) -> dict[str, Any]:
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


def _may_hold_generators(name: str, obj: Any) -> bool:
    is_passing = isinstance(obj, Iterator) and name not in _LINKS  # an epoch's iterator, gone after a restart
    return hasattr(obj, "__dict__") and not isinstance(obj, type | ModuleType) and not is_passing


def _attributes(obj: Any) -> dict[str, Any]:
    return dict(getattr(obj, "__dict__", {}))
