"""Live tensors whose values lie on several devices, or in several processes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.source.entry import Sink, Spec, Tensor
from tensorkeep.source.regions import Region
from tensorkeep.source.tiles import Tile, Tiled, part_of
from tensorkeep.state.places import TensorPlace

if TYPE_CHECKING:
    from tensorkeep.state.plan import Plan


class ShardedPlace(Tiled, TensorPlace):
    """Its spec is that of the whole tensor. It is saved and filled tile by tile."""

    __slots__ = ()

    is_hand_made = False
    """Whether the user, and no framework, says where its tiles are."""

    @property
    def spans_job(self) -> bool:
        """Whether its framework lays it out over every process. If not, one key may name several tensors."""
        return False

    @property
    def tiles(self) -> Sequence[Tile]:
        """What this process holds. A region that several of its devices have is listed once."""
        raise NotImplementedError

    @property
    def is_whole(self) -> bool:
        """Whether this process has all of it."""
        return sum(tile.region.size for tile in self.tiles) == math.prod(self.shape)

    def prepare_tiles(self, stored: Tensor) -> Sequence[tuple[Region, Sink]]:
        """Gets ready to be filled. It is the first step that may change the target."""
        raise NotImplementedError

    def prepare(self, stored: Tensor) -> Any:
        return self  # which `in_parts` takes apart

    def twin(self, plan: Plan, spec: Spec) -> TensorPlace:
        """A new tensor of its shape, split as it is."""
        return plan.new_tensor(self.spec.traits.get("framework"), spec, self.target)

    def tiles_in(self, region: Region) -> Iterable[Tile]:
        return [tile for tile in self.tiles if tile.region.meet(region)]


def in_parts(pairs: Iterable[tuple[Tensor, Sink]]) -> Iterator[tuple[Tensor, Sink]]:
    """Gives each tile of a sharded place its own part of the stored tensor."""
    for pair in pairs:
        stored, place = pair
        if isinstance(place, ShardedPlace):
            yield from ((part_of(stored, region), sink) for region, sink in place.prepare_tiles(stored))
        else:
            yield pair


def sharded_in(plan: Plan) -> list[tuple[Tensor, ShardedPlace]]:
    """The sharded places that a plan fills or replaces, each after what is stored for it."""
    claimed = [(stored, live) for stored, (_, _, live) in plan.claims.tensors.items()]
    return [(stored, place) for stored, place in (*plan.fills, *claimed) if isinstance(place, ShardedPlace)]


def check_local(places: Iterable[tuple[str, Any]]) -> None:
    """Raises if a call of one process cannot do for these places, which come with their keys."""
    for key, place in places:
        if isinstance(place, ShardedPlace) and not place.is_whole:
            raise UnsupportedError(
                f"{key!r} is sharded across processes, and this one has only a part of it. "
                "Make the call on every rank, with distributed=True."
            )
