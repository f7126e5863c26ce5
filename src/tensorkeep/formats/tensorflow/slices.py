"""Tensors that are stored in parts: the key of each part, and whether the parts make a whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkeep.formats.kit.files import Damage
from tensorkeep.formats.tensorflow.names import text
from tensorkeep.source.dtypes import Array
from tensorkeep.source.layouts import fault_in_tiling
from tensorkeep.source.regions import Region

Box = tuple[slice, ...]

_WHOLE_AXIS = -1


def key_of(name: bytes, part: Any) -> bytes:
    """`part` is a `Slice` message."""
    escaped = b"\xff\0".join(piece.replace(b"\0", b"\0\xff") for piece in name.split(b"\xff"))
    rank = len(part.extents)
    numbers = [number for extent in part.extents for number in _start_and_length(extent)]
    return b"".join([b"\0", escaped, b"\0\1", bytes([1, rank] if rank else [0]), *map(_ordered, numbers)])


def _start_and_length(extent: Any) -> tuple[int, int]:
    return (extent.start, extent.length) if extent.HasField("length") else (0, _WHOLE_AXIS)


def _ordered(number: int) -> bytes:
    """A number that sorts as bytes: its leading ones count its bytes."""
    if number == _WHOLE_AXIS:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << 7 * size | number).to_bytes(size, "big")


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def view_of(array: Array, box: Box) -> Array:
    return array[box] if box else array  # NumPy would give a scalar, which is no view


def boxes_of(name: bytes, shape: tuple[int, ...], parts: Sequence[Any]) -> list[Box]:
    """Where each part goes. Raises unless every element is in exactly one."""
    boxes = [_box(name, shape, part) for part in parts]
    if fault := fault_in_tiling(shape, [Region.sliced(shape, box) for box in boxes]):
        raise Damage(f"the slices of {text(name)!r} do not make a whole: {fault}")
    return boxes


def _box(name: bytes, shape: tuple[int, ...], part: Any) -> Box:
    if len(part.extents) != len(shape):
        raise Damage(f"a slice of {text(name)!r} has the wrong number of axes")
    box = []
    for (start, length), whole in zip(map(_start_and_length, part.extents), shape, strict=True):
        stop = whole if (start, length) == (0, _WHOLE_AXIS) else start + length
        if not 0 <= start <= stop <= whole:
            raise Damage(f"a slice of {text(name)!r} reaches outside it")
        box.append(slice(start, stop))
    return tuple(box)


def join_strings(shape: tuple[int, ...], parts: Sequence[tuple[Box, list[bytes]]]) -> list[bytes]:
    whole = np.empty(shape, object)
    for box, strings in parts:
        view_of(whole, box)[...] = np.array(strings, object).reshape(shape_of(box))
    return list(whole.reshape(-1))
