"""What belongs to no framework: the standard library's random generators, `Shard` and `PerRank`."""

import random
from typing import Any

from tensorkeep.state.adapter import Adapter, Describe
from tensorkeep.state.by_rank import PerRank, Shard, describe_per_rank, describe_shard
from tensorkeep.state.places import CannotStore
from tensorkeep.state.stateful import Order, Recipe


def _get(generator: Any) -> dict[str, Any]:
    if isinstance(generator, random.SystemRandom):
        raise CannotStore("a SystemRandom has no state. Leave it out, or use random.Random.")
    return dict(zip(("version", "words", "gauss_next"), generator.getstate(), strict=True))


def _put(generator: Any, state: dict[str, Any]) -> Any:
    generator.setstate((state["version"], state["words"], state["gauss_next"]))
    return generator


_RANDOM = Recipe("python.Random", _get, _put, Order.GENERATOR)


class PythonAdapter(Adapter):
    name = "python"

    def __init__(self) -> None:
        self.generators = {random.Random: _RANDOM}
        self.rebuilders = {_RANDOM.role: lambda state: _put(random.Random(), state)}

    def describer(self, cls: type) -> Describe | None:
        if issubclass(cls, Shard):
            return describe_shard
        return describe_per_rank if issubclass(cls, PerRank) else None

    def random_state(self) -> Any:
        return _get(random)

    def set_random_state(self, state: Any) -> None:
        _put(random, state)

    def seed_random_state(self, seed: int) -> None:
        random.seed(seed)
