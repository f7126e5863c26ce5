"""A zarr array as a tiled tensor, whose tiles are its chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import documents, limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.tiles import ForeignTiles
from tensorkeep.formats.orbax import zarr
from tensorkeep.formats.orbax.chunks import ZSTD_GAIN, Chunk, ShardIndex
from tensorkeep.formats.orbax.stores import MOST_KEYS, Store
from tensorkeep.formats.orbax.zarr import Header, Shape
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import CHUNK_BYTES, WINDOW_CHUNKS, Spec
from tensorkeep.tree.regions import Region
from tensorkeep.tree.tiles import Tile

_MOST_OMITTED_CHUNKS = 100_000


def array_named(files: Files, store: Store, name: str, traits: dict[str, Any], keeps_all: bool) -> Array:
    """Returns an array of a store. `keeps_all` says that its writer has left out no chunk of zeros."""
    for file, parse in [(".zarray", zarr.of_version_2), ("zarr.json", zarr.of_version_3)]:
        if blob := store.find(name, file):
            header = parse(documents.parsed(blob, f"{name:.200}/{file}"))
            return Array(files, store, name, header._replace(fill=None) if keeps_all else header, traits)
    raise Damage(f"the array {name!r:.200} is missing")


class _Grid(Sequence[Region]):
    """The regions of equal cells that cover a shape, in C order. Those at its far edges are cut."""

    def __init__(self, shape: Shape, cell: Shape) -> None:
        self._shape, self._cell = shape, cell
        self._counts = [-(-length // step) for length, step in zip(shape, cell, strict=True)]

    def __len__(self) -> int:
        return math.prod(self._counts)

    def position(self, number: int) -> Shape:
        return tuple(map(int, np.unravel_index(number, self._counts))) if self._counts else ()

    def __getitem__(self, number: Any) -> Any:
        offset = tuple(at * step for at, step in zip(self.position(number), self._cell, strict=True))
        ends = zip(self._cell, self._shape, offset, strict=True)
        return Region(offset, tuple(min(step, length - start) for step, length, start in ends))

    def numbers_in(self, region: Region, axis: int = 0, outer: int = 0) -> Iterator[int]:
        """Yields the cells that touch a region. It is lazy, since a damaged file may claim any number."""
        if axis == len(self._shape):
            yield outer
            return
        step = self._cell[axis]
        for at in range(region.offset[axis] // step, -(-region.end[axis] // step)):
            yield from self.numbers_in(region, axis + 1, outer * self._counts[axis] + at)


class Array(ForeignTiles):
    """An array whose chunks are each read and decoded as a whole."""

    def __init__(self, files: Files, store: Store, name: str, header: Header, traits: dict[str, Any]) -> None:
        self._grid = _Grid(header.shape, header.chunk)
        super().__init__(files, Spec(header.dtype, header.shape, traits), self._grid, self._chunk)
        self._store, self._name, self._header = store, name, header
        self._indexes: dict[str, ShardIndex] = {}
        self._omitted = self._decoded_bytes = self._stored_bytes = 0

    def hold_files(self) -> None:
        """Opens its files, so that a checkpoint that replaces this one cannot be mixed into it."""
        keys = _Grid(self.shape, self._header.shard or self._header.chunk)
        with suppress(Damage):  # It is raised again by a read that needs the file.
            for number in range(min(len(keys), MOST_KEYS)):
                if not self._store.find(self._name, self._header.key(keys.position(number))):
                    return

    def tiles_in(self, region: Region) -> list[Tile]:
        numbers = self._grid.numbers_in(region) if region.size else ()
        return [Tile(self._grid[number], self._tile(number)) for number in numbers]

    def suits_windows(self, region: Region) -> bool:
        """Says whether a row of chunks fits in a window, so that few are decoded for several windows."""
        rows = math.prod(self._header.chunk[:1]) * math.prod(self.shape[1:])
        return rows * self.dtype.itemsize <= WINDOW_CHUNKS * CHUNK_BYTES

    def _chunk(self, number: int) -> Chunk:
        if len(self._tiles) >= MOST_KEYS:
            raise UnsupportedError(f"it has over {MOST_KEYS:,} chunks, which is the limit")
        key, blob, is_sure = self._find(self._grid.position(number))
        spec = Spec(self.dtype, self._grid[number].shape)
        if blob is None:
            self._require_zeros(key, is_sure)
        else:  # Each chunk may be within the limit, and the whole array still far past it.
            self._decoded_bytes += spec.nbytes
            self._stored_bytes += blob.size
            limits.check_expansion(self._decoded_bytes, ZSTD_GAIN * self._stored_bytes, "it")
        return Chunk(self._files, spec, self._header, blob, key)

    def _find(self, position: Shape) -> tuple[str, Blob | None, bool]:
        """Returns a chunk's name and bytes, and whether its absence would prove that it was never written."""
        header, inner = self._header, ()
        if header.shard is not None:
            axes = zip(position, header.shard, header.chunk, strict=True)
            pairs = [divmod(at, shard // chunk) for at, shard, chunk in axes]
            position, inner = (tuple(pair[side] for pair in pairs) for side in (0, 1))  # type: ignore[assignment]
        key = f"{self._name:.200}/{header.key(position)}"
        blob = self._store.find(self._name, header.key(position))
        if blob is None or header.shard is None:
            return key, blob, self._store.is_listed
        if key not in self._indexes:
            self._indexes[key] = ShardIndex(header, blob, key)
        return key, self._indexes[key].find(inner), header.index_has_checksum

    def _require_zeros(self, key: str, is_sure: bool) -> None:
        """Raises unless an absent chunk is known to be one of zeros, which early releases left out."""
        fill = self._header.fill
        if fill is None:
            raise Damage(f"the chunk {key} is missing")
        if not is_sure or repr(fill) not in ("0", "0.0", "False", "[0.0, 0.0]"):
            raise UnsupportedError(
                f"the chunk {key} is missing. The Orbax that wrote it left out chunks of zeros, and nothing "
                "tells such a chunk from a lost one. If none is lost, restore it with Orbax and save it again"
            )
        self._omitted += 1
        limits.check_expansion(
            self._omitted * math.prod(self._header.chunk) * self.dtype.itemsize, 0, "its zeros"
        )
        if self._omitted > _MOST_OMITTED_CHUNKS:
            raise UnsupportedError(
                f"over {_MOST_OMITTED_CHUNKS:,} of its chunks are left out, past the limit"
            )
