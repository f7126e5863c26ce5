"""Turns a dict of values into the points of a summary: scalars, text, histograms and images."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.errors import UnsupportedError
from tensorkeep.run.log import png
from tensorkeep.run.log.arrays import as_array, is_array
from tensorkeep.run.log.messages import Point

_STRING_DTYPE = 7
_BUCKETS = 30
_LARGEST = float(np.finfo(np.float32).max)  # TensorBoard holds a histogram's edges as float32


def points_of(values: Mapping[Any, Any]) -> list[Any]:
    """Returns one `Point` message for each value, or raises if any cannot be logged."""
    if not isinstance(values, Mapping):
        raise TypeError(f"A summary must be a dict from tag to value, not a {type(values).__name__}.")
    points = {}
    for tag, value in _flatten(values, ""):
        if not tag:
            raise ValueError("A tag is empty. Give each value a name.")
        if tag in points:
            raise ValueError(f"Two values have the tag {tag!r}. Rename one of them.")
        try:
            points[tag] = Point(tag=_utf8(tag), **_fields(value))
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UnsupportedError(
                f"Cannot log {tag!r}: {error}. Give a real number, a str, an array of numbers or an image."
            ) from error
    return list(points.values())


def _flatten(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _fields(value: Any) -> dict[str, Any]:
    """Returns the fields of the `Point` for one value."""
    if isinstance(value, str):
        text = {"dtype": _STRING_DTYPE, "shape": {}, "strings": [_utf8(value)]}
        return {"tensor": text, "metadata": {"plugin": {"name": "text"}}}
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(value, pillow.Image):
        return {"image": _image(np.asarray(value if value.mode in ("L", "RGB") else value.convert("RGBA")))}
    array = _numbers(value)
    if array.ndim == 0:
        return {"scalar": float(array)}
    return {"image": _image(array)} if _is_image(array) else {"histogram": _histogram(array)}


def _numbers(value: Any) -> NDArray[Any]:
    if isinstance(value, numbers.Real):
        return np.asarray(float(value))
    if isinstance(value, list | tuple):
        return np.asarray([_numbers(each) for each in value], np.float64)
    if not is_array(value):
        raise TypeError(f"a {type(value).__name__} cannot be part of a summary")
    array = as_array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"its dtype is {array.dtype}")
    return array


def _is_image(array: NDArray[Any]) -> bool:
    has_pixels = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in png.COLOR_TYPES)
    return array.dtype == np.uint8 and has_pixels and array.size > 0


def _image(array: NDArray[np.uint8]) -> dict[str, Any]:
    pixels = np.atleast_3d(array)
    height, width, channels = pixels.shape
    return {"height": height, "width": width, "channels": channels, "png": png.encode(pixels)}


def _histogram(array: NDArray[Any]) -> dict[str, Any]:
    values = array[np.isfinite(array)].astype(np.float64, copy=False)
    if values.size == 0:
        return {"count": 0}
    values.clip(-_LARGEST, _LARGEST, out=values)
    low, high = values.min(), values.max()
    # A range too narrow for so many buckets repeats its edges.
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1).clip(low, high)) if low < high else [low, high]
    return {
        "min": low,
        "max": high,
        "count": values.size,
        "sum": values.sum(),
        "sum_of_squares": values @ values,
        "right_edges": list(edges[1:]),
        "counts": np.histogram(values, edges)[0].tolist(),
    }


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
