"""TensorFlow's dtypes, and the stored ones that they correspond to."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkeep.source.dtypes import Array, DType, describe_dtype, parse_dtype
from tensorkeep.source.entry import Spec
from tensorkeep.state.places import CannotStore

FRAMEWORK = "tensorflow"


@lru_cache(maxsize=4096)
def spec_of(dtype: Any, shape: tuple[int, ...], trainable: bool | None = None) -> Spec:
    """`trainable` is `None` unless it is of a variable."""
    if dtype in (tf.variant, tf.resource):
        raise CannotStore(f"a {dtype.name} is only a handle. Put the object that owns it in the state.")
    traits = {
        "framework": FRAMEWORK,
        "tensorflow_dtype": dtype.is_quantized and dtype.name,
        "variable": trainable is not None,
        "trainable": trainable,
    }
    stored = parse_dtype(dtype.name.removeprefix("q"))
    return Spec(stored, shape, {name: trait for name, trait in traits.items() if trait})


def tensorflow_dtype(spec: Spec) -> Any | None:
    """`None` if TensorFlow has no tensor of such elements."""
    if "element" in spec.traits:
        return None
    return _usable(spec.dtype, spec.traits.get("tensorflow_dtype") == f"q{spec.dtype.name}")


@cache
def _usable(stored: DType, is_quantized: bool) -> Any | None:
    try:
        dtype = tf.as_dtype(f"{'q' * is_quantized}{describe_dtype(stored)}")
        from_array(np.empty(0, stored), dtype)  # some dtypes have only a name
    except (TypeError, ValueError, tf.errors.OpError):
        return None
    return dtype


def from_array(array: Array, dtype: Any) -> Any:
    return tf.bitcast(array, dtype) if dtype.is_quantized else tf.constant(array, dtype)
