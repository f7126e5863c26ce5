"""The tensors of an open checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from tensorkeep.native.data_reader import DataFile, Piece
from tensorkeep.storage import Folder
from tensorkeep.tree.derived import respecified
from tensorkeep.tree.dtypes import bytes_of
from tensorkeep.tree.entry import Spec, Store, Tensor
from tensorkeep.tree.layouts import Layout
from tensorkeep.tree.regions import Region
from tensorkeep.tree.tiles import Tile, Tiled


class PieceStore(Store):
    """What a stored tensor needs of the `Reader` that has made it."""

    folder: Folder

    def locate(self, tensor: StoredTensor) -> DataFile:
        """Returns the tensor's first file. This may read its writer's index, and raise `Damage`."""
        raise NotImplementedError

    def reporting(self) -> AbstractContextManager[None]:
        """Returns a context that turns `Damage` into the user's error. Raises if the store is closed."""
        raise NotImplementedError


class StoredTensor(Tensor):
    """A tensor that one writer has stored: either a whole one, or a tile of `whole`."""

    __slots__ = ("file", "further", "number", "store", "whole", "writer")
    store: PieceStore

    def __init__(self, store: PieceStore, spec: Spec, writer: int, whole: Tensor | None = None) -> None:
        self.store = store
        self.spec = spec
        self.writer = writer
        self.whole = whole
        # Its writer's index gives these: the file and number of its first piece, and any further pieces.
        self.file: DataFile | None = None
        self.number = 0
        self.further: tuple[Piece, ...] = ()

    @property
    def pieces(self) -> list[Piece]:
        """Where its bytes are. This may read its writer's index, and raise `Damage`."""
        return [self.store.locate(self).piece(self.number), *self.further]

    @property
    def nbytes(self) -> int:
        """Its size, checked against the files so that nothing is allocated for bytes that are not there."""
        with self.store.reporting():
            pieces = self.pieces
            for piece in pieces:
                piece[2].check_size()
        return pieces[-1][1]

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        step = self.spec.chunk_bytes
        first, last = start // step * step, min(-(-stop // step) * step, self.nbytes)
        data = bytes_of(np.empty(last - first, np.uint8))
        self._read_chunks(first, data)
        yield data[start - first : stop - first]

    def read_range(self, start: int, data: memoryview) -> None:
        """Reads whole chunks straight into `data`. Only a partly wanted chunk at either end is copied."""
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
            for first, last, file, offset, chunk in self.pieces:
                low, high = max(first, start), min(last, start + len(data))
                if low < high:
                    span = (data[low - start : high - start], step)
                    file.read(offset + low - first, chunk + (low - first) // step, [span])


class StoredTiles(Tiled):
    """A tensor that is stored in tiles. The manifest alone says which writers have any part of it."""

    __slots__ = ("_layout", "_reader", "_tiles")

    def __init__(self, reader: PieceStore, spec: Spec, layout: Layout) -> None:
        self.spec = spec
        self._reader = reader
        self._layout = layout
        self._tiles: dict[tuple[Region, int], StoredTensor] = {}

    def tiles_in(self, region: Region) -> Iterable[Tile]:
        return [Tile(each, self.tile(each, writer)) for each, writer in self._layout.tiles_in(region)]

    def all_tiles(self) -> list[StoredTensor]:
        return [self.tile(*each) for each in self._layout.tiles_in(Region.whole(self.shape))]

    def tile(self, region: Region, writer: int) -> StoredTensor:
        """Returns the tile that the writer has of that region. It is the same object every time."""
        if known := self._tiles.get((region, writer)):
            return known
        new = StoredTensor(self._reader, respecified(self.spec, shape=region.shape), writer, self)
        return self._tiles.setdefault((region, writer), new)  # Another thread may have come first.
