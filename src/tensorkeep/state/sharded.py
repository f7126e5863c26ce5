"""Live tensors whose values lie on several devices, or in several processes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorkeep.source.entry import Sink, Tensor
from tensorkeep.source.regions import Region
from tensorkeep.source.tiles import Tile, Tiled, part_of
from tensorkeep.state.places import TensorPlace


class ShardedPlace(Tiled, TensorPlace):
    """Its spec is that of the whole tensor. It is saved and filled tile by tile."""

    __slots__ = ()

    @property
    def tiles(self) -> Sequence[Tile]:
        """What this process holds. A region that several of its devices have is listed once."""
        raise NotImplementedError

    @property
    def is_local(self) -> bool:
        """Whether its tiles are the whole tensor, and no other process has a share in it."""
        raise NotImplementedError

    def prepare_tiles(self, stored: Tensor) -> Sequence[tuple[Region, Sink]]:
        """Gets ready to be filled. It is the first step that may change the target."""
        raise NotImplementedError

    def prepare(self, stored: Tensor) -> Any:
        return self  # which `in_parts` takes apart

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
