"""Which writer has which tile of a tensor, in a form whose size does not grow with an even split."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorkeep.source.regions import Region

_MOST_CUT_AXES = 12


class Row(NamedTuple):
    """`length` tiles of one shape, side by side along `axis`. Each has a writer `stride` above the last."""

    writer: int
    first: Region
    length: int = 1
    axis: int = 0
    stride: int = 1

    @property
    def span(self) -> Region:
        shape = tuple(n * self.length if axis == self.axis else n for axis, n in enumerate(self.first.shape))
        return Region(self.first.offset, shape)

    def tiles_in(self, region: Region) -> Iterator[tuple[Region, int]]:
        """With their writers."""
        common = self.span.meet(region)
        if common and self.length == 1:
            yield self.first, self.writer
        elif common:
            axis, offset = self.axis, self.first.offset
            start, step = offset[axis], self.first.shape[axis]
            for number in range((common.offset[axis] - start) // step, -((start - common.end[axis]) // step)):
                moved = (*offset[:axis], start + number * step, *offset[axis + 1 :])
                yield Region(moved, self.first.shape), self.writer + number * self.stride


class Layout:
    """Tensors that are split alike share one."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = tuple(rows)
        self._last: tuple[Region | None, list[tuple[Region, int]]] = (None, [])

    @classmethod
    def of(cls, writers: Mapping[Region, int]) -> Layout:
        """In as few rows as any one axis allows."""
        offsets = zip(*(region.offset for region in writers), strict=True)
        choices = [_rows_along(axis, writers) for axis, starts in enumerate(offsets) if any(starts)]
        return cls(min(choices, key=len) if choices else [Row(w, region) for region, w in writers.items()])

    def tiles_in(self, region: Region) -> list[tuple[Region, int]]:
        """With their writers. A process asks the same of each tensor."""
        last = self._last
        if last[0] != region:
            last = self._last = region, [tile for row in self.rows for tile in row.tiles_in(region)]
        return last[1]


def _rows_along(axis: int, writers: Mapping[Region, int]) -> list[Row]:
    def line_of(region: Region) -> tuple[int, ...]:
        return region.offset[:axis] + region.offset[axis + 1 :]

    rows: list[Row] = []
    for region in sorted(writers, key=lambda each: (line_of(each), each.offset[axis])):
        writer = writers[region]
        if rows and (last := rows[-1]).first.shape == region.shape and line_of(last.first) == line_of(region):
            stride = writer - last.writer if last.length == 1 else last.stride
            follows = region.offset[axis] == last.first.offset[axis] + last.length * region.shape[axis]
            if follows and writer == last.writer + last.length * stride:
                rows[-1] = Row(last.writer, last.first, last.length + 1, axis, stride)
                continue
        rows.append(Row(writer, region))
    return rows


def fault_in_tiling(shape: Sequence[int], regions: Iterable[Region]) -> str | None:
    """Why the regions do not have each element exactly once, if they do not.

    Each box adds 1 and -1 in turn at its corners. Where boxes tile, all that cancels but the whole's own
    corners. So the time is linear in their number, and the first corner that is left is a witness.
    """
    regions, whole = [each for each in regions if each.size], Region.whole(shape)
    for region in regions:
        if len(region.shape) != len(shape) or region.meet(whole) != region:
            return f"the region {region} lies outside the shape {list(shape)}"
    axes = [axis for axis, length in enumerate(shape) if any(each.shape[axis] != length for each in regions)]
    if len(axes) > _MOST_CUT_AXES:
        return f"it is cut along more than {_MOST_CUT_AXES} axes"
    signs = [math.prod(each) for each in itertools.product((1, -1), repeat=len(axes))]
    corners: dict[tuple[int, ...], int] = defaultdict(int)
    for region, weight in [*zip(regions, itertools.repeat(1)), (whole, -1 if whole.size else 0)]:
        bounds = [(region.offset[axis], region.offset[axis] + region.shape[axis]) for axis in axes]
        for corner, sign in zip(itertools.product(*bounds), signs, strict=True):
            corners[corner] += sign * weight
    first = min((corner for corner, excess in corners.items() if excess), default=None)
    if first is None:
        return None
    element = [dict(zip(axes, first, strict=True)).get(axis, 0) for axis in range(len(shape))]
    return f"there is {'a gap' if corners[first] < 0 else 'an overlap'} at the element {element}"
