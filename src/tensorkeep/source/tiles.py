"""Tensors that are made of tiles, and parts of tensors. Resharding is a part of a tiled tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.source.derived import Elementwise, is_read_whole, respecified
from tensorkeep.source.dtypes import Array, bytes_of
from tensorkeep.source.entry import Sink, Store, Tensor
from tensorkeep.source.regions import Region, boxes
from tensorkeep.threads import Task

_TASK_CHUNKS = 8


class Tile(NamedTuple):
    region: Region
    tensor: Tensor


class _Assembly(Store):
    def check(self, tensors: Sequence[Any]) -> None:
        by_store = defaultdict(list)
        for tensor in tensors:
            for _, tile in tensor.tiles_in(Region.whole(tensor.shape)):
                by_store[tile.store].append(tile)
        for store, tiles in by_store.items():
            store.check(tiles)

    def reads(self, pairs: Sequence[tuple[Any, Sink]]) -> list[Task]:
        tasks: list[Task] = []
        for tensor, sink in pairs:
            if (memory := sink.memory()) is None:
                tasks += [partial(_fill_window, tensor, sink, *window) for window in tensor.windows()]
            else:
                tasks += _copies(
                    tensor, Region.whole(tensor.shape), np.ndarray(tensor.shape, tensor.dtype, memory)
                )
        return tasks


class Tiled(Tensor):
    """Its elements are those of other tensors, which do not overlap."""

    __slots__ = ()
    store: Store = _Assembly()

    def tiles_in(self, region: Region) -> Iterable[Tile]:
        """Those that have elements of the region. They may reach beyond it, and beyond the tensor."""
        raise NotImplementedError

    def read(self) -> Array:
        self.store.check([self])  # before anything is allocated for its shape
        return super().read()

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        data = bytes_of(np.empty(stop - start, np.uint8))
        self.read_range(start, data)
        yield data

    def read_range(self, start: int, data: memoryview) -> None:
        size, at = self.dtype.itemsize, 0
        for box in boxes(self.shape, start // size, (start + len(data)) // size) if data else ():
            region = Region.sliced(self.shape, box)
            for copy in _copies(self, region, np.ndarray(region.shape, self.dtype, data, at)):
                copy()
            at += region.size * size


class _Part(Tiled):
    """Its one tile is the larger tensor, or its tiles are that tensor's."""

    __slots__ = ("_region", "_whole")

    def __init__(self, whole: Tensor, region: Region) -> None:
        self.spec = respecified(whole.spec, shape=region.shape)
        self._whole = whole
        self._region = region

    def tiles_in(self, region: Region) -> Iterable[Tile]:
        whole = self._whole
        tiles = (
            whole.tiles_in(region.beyond(self._region))
            if isinstance(whole, Tiled)
            else [Tile(Region.whole(whole.shape), whole)]
        )
        return [Tile(each.within(self._region), tensor) for each, tensor in tiles]

    def memory(self) -> memoryview | None:
        memory, first = self._whole.memory(), self._region.first_in(self._whole.shape)
        return (
            None if memory is None or first is None else memory[first * self.dtype.itemsize :][: self.nbytes]
        )

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        windows = super().windows(start, stop)
        return [(start, windows[-1][1])] if windows and is_read_whole([self._whole]) else windows


def part_of(tensor: Tensor, region: Region) -> Tensor:
    """A lazy tensor of the region's elements, which reads no more than the chunks that hold them."""
    if isinstance(tensor, Tiled):
        for each, tile in tensor.tiles_in(region):
            if each == region:
                return tile
    if region.shape == tensor.shape:
        return tensor
    if isinstance(tensor, Elementwise):
        return tensor.over([part_of(each, region) for each in tensor.parents])
    return _Part(tensor, region)


def is_tiled(tensor: Tensor) -> bool:
    return isinstance(tensor, Tiled) or (
        isinstance(tensor, Elementwise) and any(map(is_tiled, tensor.parents))
    )


def _fill_window(tensor: Tensor, sink: Sink, start: int, stop: int) -> None:
    with sink.writing(start, stop) as data:
        tensor.read_range(start, data)


def _copies(tensor: Tensor, region: Region, out: Array) -> Iterator[Task]:
    """Calls, each of a bounded size, that together copy a region of the tensor into `out`."""
    if not out.nbytes:
        return
    if isinstance(tensor, Tiled):
        for each, tile in tensor.tiles_in(region):
            if common := each.meet(region):
                yield from _copies(tile, common.within(each), out[common.within(region).slices])
        return
    first, step = region.first_in(tensor.shape), _TASK_CHUNKS * tensor.spec.chunk_bytes
    if is_read_whole([tensor]):
        step = tensor.spec.nbytes
    if first is not None and out.flags.c_contiguous:
        start, data = first * out.itemsize, bytes_of(out)
        # Cut where the tensor's chunks end, so that none is read twice.
        for at in range(start // step * step, start + len(data), step):
            low = max(at, start)
            yield partial(tensor.read_range, low, data[low - start : at + step - start])
        return
    count = step // out.itemsize
    for at in range(0, out.size, count):
        for box in boxes(region.shape, at, min(at + count, out.size)):
            some = Region.sliced(region.shape, box)
            yield partial(_copy_strided, tensor, some.beyond(region), out[some.slices])


def _copy_strided(tensor: Tensor, region: Region, out: Array) -> None:
    memory = tensor.memory()
    whole = tensor if memory is None else np.ndarray(tensor.shape, tensor.dtype, memory)
    out[...] = whole[region.slices]
