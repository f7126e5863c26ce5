"""What users wrap around state that is not the same in every process."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensorkeep.source.derived import respecified
from tensorkeep.source.dtypes import STRING
from tensorkeep.source.entry import Sink, Spec, Tensor
from tensorkeep.source.regions import Region
from tensorkeep.source.tiles import Tile, part_of
from tensorkeep.state.containers import Container
from tensorkeep.state.places import CannotStore, Place, TensorPlace, ValuePlace
from tensorkeep.state.sharded import ShardedPlace

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

_Held = TypeVar("_Held")


class PerRank(Generic[_Held]):
    """State that each process saves for itself, and gets back. An immutable value is rebound in `obj`."""

    def __init__(self, obj: _Held) -> None:
        self.obj = obj

    def __repr__(self) -> str:
        return f"PerRank({self.obj!r})"


class Shard(Generic[_Held]):
    """`local` is the part of a tensor of `global_shape` whose first element is at `offset`."""

    def __init__(self, local: _Held, offset: Sequence[int], global_shape: Sequence[int]) -> None:
        self.local = local
        try:
            self.offset = tuple(map(operator.index, offset))
            self.global_shape = tuple(map(operator.index, global_shape))
        except TypeError:
            raise TypeError(
                f"A Shard's offset and global_shape have a whole number for each axis, not {offset!r} and "
                f"{global_shape!r}."
            ) from None

    def __repr__(self) -> str:
        return f"Shard({self.local!r}, {self.offset}, {self.global_shape})"


class _OwnValue(ValuePlace):
    __slots__ = ()
    plain = False  # or a list of them would be refilled with bare values


def describe_per_rank(wrapper: PerRank[Any], key: str, walk: Walk) -> Place:
    """The wrapper adds nothing to a key."""
    place = walk.visit(wrapper.obj, key)
    if type(place) is ValuePlace:
        place = _OwnValue(place.target, place.value)
    elif isinstance(place, Container):
        place.plain = False
    walk.per_rank[place] = wrapper
    return place


class HandMade(ShardedPlace):
    __slots__ = ("_local", "_region")
    is_hand_made = True

    def __init__(self, shard: Shard[Any], local: TensorPlace) -> None:
        self.target = shard
        self.spec = respecified(local.spec, shape=shard.global_shape)
        self._local = local
        self._region = Region(shard.offset, local.shape)

    @property
    def tiles(self) -> Sequence[Tile]:
        return [Tile(self._region, self._local)]

    @property
    def has_values(self) -> bool:
        return self._local.has_values

    def prepare_tiles(self, stored: Tensor) -> Sequence[tuple[Region, Sink]]:
        return [(self._region, self._local.prepare(part_of(stored, self._region)))]

    def result(self, builder: Builder) -> Any:
        self.target.local = builder.result(self._local)
        return self.target

    def blank(self, original: Any) -> Any:
        return Shard(self._local.blank(original.local), original.offset, original.global_shape)

    def twin(self, plan: Plan, spec: Spec) -> TensorPlace:
        framework, shape = self.spec.traits.get("framework"), self._region.shape
        local = plan.new_tensor(framework, respecified(spec, shape=shape), self._local.target)
        return HandMade(Shard(local.target, self._region.offset, self.shape), local)


def describe_shard(shard: Shard[Any], key: str, walk: Walk) -> Place:
    local = walk.visit(shard.local, key)
    if not isinstance(local, TensorPlace) or local.dtype == STRING:
        raise CannotStore(f"a Shard holds a dense tensor of numbers, not a {type(shard.local).__name__}.")
    region, shape = Region(shard.offset, local.shape), shard.global_shape
    if not len(region.offset) == len(region.shape) == len(shape):
        raise CannotStore(
            f"its Shard has the shape {list(local.shape)}, the offset {list(region.offset)} and the global "
            f"shape {list(shape)}. Give all three the same number of axes."
        )
    if min((*region.offset, *shape), default=0) < 0 or (
        region.size and any(map(operator.gt, region.end, shape))
    ):
        raise CannotStore(
            f"its Shard {region} lies outside the global shape {list(shape)}. Check the offset."
        )
    return walk.remember(HandMade(shard, local))
