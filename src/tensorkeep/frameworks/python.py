"""The adapter for what is no framework's: Python's generators, `Shard`, `PerRank` and prepared loaders."""

import importlib
import random
from typing import Any

from tensorkeep.contract.places import CannotStore, Describe, Order
from tensorkeep.frameworks.base import FrameworkAdapter
from tensorkeep.objects.by_rank import PerRank, Shard, describe_per_rank, describe_shard
from tensorkeep.objects.stateful import Recipe
from tensorkeep.tree import roles


def _get_state(generator: Any) -> dict[str, Any]:
    if isinstance(generator, random.SystemRandom):
        raise CannotStore("a SystemRandom has no state. Leave it out, or use random.Random.")
    return dict(zip(("version", "words", "gauss_next"), generator.getstate(), strict=True))


def _set_state(generator: Any, state: dict[str, Any]) -> Any:
    generator.setstate((state["version"], state["words"], state["gauss_next"]))
    return generator


_RANDOM = Recipe(roles.PYTHON_RANDOM, _get_state, _set_state, Order.GENERATOR)


class PythonAdapter(FrameworkAdapter):
    """The adapter that is always active. Its global generator is that of the `random` module."""

    name = "python"

    def __init__(self) -> None:
        self.generators = {random.Random: _RANDOM}
        self.rebuilders = {_RANDOM.role: lambda state: _set_state(random.Random(), state)}

    def class_describer(self, cls: type) -> Describe | None:
        if issubclass(cls, Shard):
            return describe_shard
        if any(
            each.__module__ == "accelerate.data_loader" and each.__name__ == "DataLoaderAdapter"
            for each in cls.__mro__
        ):
            # It is stored as a `ResumableLoader`, which is above the adapters and is loaded only when needed.
            return importlib.import_module("tensorkeep.run.prepared").describe_prepared  # type: ignore[no-any-return]
        return describe_per_rank if issubclass(cls, PerRank) else None

    def random_state(self) -> Any:
        return _get_state(random)

    def set_random_state(self, state: Any) -> None:
        _set_state(random, state)

    def seed_random_state(self, seed: int) -> None:
        random.seed(seed)
