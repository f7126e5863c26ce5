"""Limits on what a file may ask for. They are far above real files; docs/guide/formats.md lists them."""

import math
from collections.abc import Iterable
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.tree.dtypes import DType

HEADER_BYTES = 256 << 20
"""The most that is parsed to list a file: a header, an index or a pickle, after any decompression."""

NESTING = 100
AXES = 64
ENTRIES = 10_000_000

_FREE_EXPANSION_BYTES = 256 << 20
_EXPANSION_RATIO = 1100  # deflate, the best of the usual codecs on zeros, reaches 1,032


def check_header(size: int, what: str) -> None:
    """Raises `UnsupportedError` if a header is too large to parse. `what` reads as in "its index"."""
    if size > HEADER_BYTES:
        raise UnsupportedError(f"{what} takes {size:,} bytes, and the limit is {HEADER_BYTES:,}")


def check_nesting(depth: int) -> None:
    """Raises `UnsupportedError` if containers are nested too deeply."""
    if depth > NESTING:
        raise UnsupportedError(f"it is nested over {NESTING} deep, which is the limit")


def check_entries(count: int) -> None:
    """Raises `UnsupportedError` if a file has too many entries."""
    if count > ENTRIES:
        raise UnsupportedError(f"it has over {ENTRIES:,} entries, which is the limit")


def check_expansion(size: int, stored_size: int, what: str) -> None:
    """Raises `UnsupportedError` if compressed, broadcast or unwritten values would grow too much."""
    if size > _FREE_EXPANSION_BYTES + _EXPANSION_RATIO * stored_size:
        raise UnsupportedError(f"{what} would expand from {stored_size:,} to {size:,} bytes, past the limit")


def checked_shape(lengths: Iterable[Any], dtype: DType) -> tuple[int, ...]:
    """Returns the lengths as a shape. Raises `ValueError` unless NumPy could have such an array."""
    shape = tuple(lengths)
    if len(shape) > AXES or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"the shape {shape!r:.80} is impossible")
    if math.prod(filter(None, shape)) * (dtype.itemsize or 1) >= 2**63:
        raise ValueError(f"the shape {shape!r:.80} is too large")
    return shape
