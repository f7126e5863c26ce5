"""The tensors of an open checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from tensorkeep.formats.native.data_reader import DataFile
from tensorkeep.source.dtypes import bytes_of
from tensorkeep.source.entry import Spec, Tensor
from tensorkeep.source.layouts import Layout
from tensorkeep.source.regions import Region
from tensorkeep.source.tiles import Tile, Tiled

if TYPE_CHECKING:
    from tensorkeep.formats.native.reader import Reader

Piece = tuple[int, int, DataFile, int, int]
"""Start and stop in the tensor's bytes; the file, the offset there, and the first chunk's number."""


class StoredTensor(Tensor):
    """What one writer has: a whole tensor, or a tile of `whole`."""

    __slots__ = ("pieces", "store", "whole", "writer")
    store: Reader

    def __init__(self, store: Reader, spec: Spec, writer: int, whole: Tensor | None = None) -> None:
        self.store = store
        self.spec = spec
        self.writer = writer
        self.whole = whole
        self.pieces: list[Piece] = []

    @property
    def nbytes(self) -> int:
        """Checked against the files, so that nothing is allocated for a size that is not there."""
        with self.store.reporting():
            for piece in self.store.pieces(self):
                piece[2].check_size()
        return self.pieces[-1][1]

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        step = self.spec.chunk_bytes
        first, last = start // step * step, min(-(-stop // step) * step, self.nbytes)
        data = bytes_of(np.empty(last - first, np.uint8))
        self._read_chunks(first, data)
        yield data[start - first : stop - first]

    def read_range(self, start: int, data: memoryview) -> None:
        """Only a chunk of which a part is wanted is copied."""
        step, stop = self.spec.chunk_bytes, start + len(data)
        first = min(-(-start // step) * step, stop)
        last = stop if stop == self.nbytes else max(stop // step * step, first)
        self._read_chunks(first, data[first - start : last - start])
        for low, high in ((start, first), (last, stop)):
            if low < high:
                super().read_range(low, data[low - start : high - start])

    def _read_chunks(self, start: int, data: memoryview) -> None:
        """Fills `data` from the chunks that begin at `start`."""
        step = self.spec.chunk_bytes
        with self.store.reporting():
            for first, last, file, offset, chunk in self.store.pieces(self):
                low, high = max(first, start), min(last, start + len(data))
                if low < high:
                    span = (data[low - start : high - start], step)
                    file.read(offset + low - first, chunk + (low - first) // step, [span])


class StoredTiles(Tiled):
    """A tensor that was split. The manifest alone says which writers have any given part of it."""

    __slots__ = ("_layout", "_reader", "_tiles")

    def __init__(self, reader: Reader, spec: Spec, layout: Layout) -> None:
        self.spec = spec
        self._reader = reader
        self._layout = layout
        self._tiles: dict[tuple[Region, int], StoredTensor] = {}

    def tiles_in(self, region: Region) -> Iterable[Tile]:
        return [Tile(each, self.tile(each, writer)) for each, writer in self._layout.tiles_in(region)]

    def tile(self, region: Region, writer: int) -> StoredTensor:
        return self._tiles.get((region, writer)) or self._tiles.setdefault(
            (region, writer), StoredTensor(self._reader, _reshaped(self.spec, region.shape), writer, self)
        )


@lru_cache(maxsize=4096)
def _reshaped(spec: Spec, shape: tuple[int, ...]) -> Spec:
    return Spec(spec.dtype, shape, spec.traits)
