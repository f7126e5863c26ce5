"""Makes the lazy, weighted mean of several checkpoints."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.source.routes import Route
from tensorkeep.source.scales import scaled_weights
from tensorkeep.source.views import Table, refuse_compounds
from tensorkeep.tree import roles
from tensorkeep.tree.casts import cast_floats
from tensorkeep.tree.derived import Elementwise, holds_floats
from tensorkeep.tree.dtypes import Array, DType
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node, Tree
from tensorkeep.tree.stored import StoredCheckpoint


def checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    """Returns one weight for each of `count` sources, scaled to a sum below 1, or raises `ValueError`."""
    if not count:
        raise ValueError("average() needs at least one source.")
    given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"There are {count} sources, but {len(given)} weights.")
    if not all(map(math.isfinite, given)) or min(given) < 0 or not any(given):
        raise ValueError(f"The weights must be finite, not negative and not all zero, and are {given}.")
    # Scaling keeps the weighted sums from overflowing, and is exact because it is by a power of two.
    exponent = math.frexp(max(given))[1] + count.bit_length()
    return [math.ldexp(weight, -exponent) for weight in given]


def averaged(sources: Sequence[StoredCheckpoint], weights: list[float]) -> Tree:
    """Returns the last source's tree, with each float or complex tensor replaced by its weighted mean.

    A quantized torch tensor holds integers, so it comes from the last source, together with its scales.
    """
    tables = [Table(source.tree) for source in sources]
    last, table = sources[-1], tables[-1]
    for source, each in zip(sources, tables, strict=True):
        kinds = roles.TORCH_SPARSE, roles.TORCH_SUBCLASS
        refuse_compounds(route for route in each.routes if route.holder_role in kinds)
        _refuse_scaled(source, each)
        for route in filter(_is_averaged, each.routes):
            _counterpart(last, route.key, route.node, source)
    means: dict[tuple[Tensor, ...], Tensor] = {}  # This keeps what is tied in all sources tied.
    new: dict[Node, Tensor] = {}

    def mean_of(key: str, tensor: Any) -> Tensor:
        inputs = tuple(_counterpart(each, key, tensor, last) for each in sources)
        if inputs not in means:
            tensors = tuple(each for each, weight in zip(inputs, weights, strict=True) if weight)
            nonzero = tuple(weight for weight in weights if weight)
            means[inputs] = Elementwise(tensor.spec, tensors, partial(_mean, nonzero, tensor.dtype, key))
        new.setdefault(tensor, means[inputs])
        return means[inputs]

    routes = [
        each.to(node=mean_of(each.key, each.node)) if _is_averaged(each) else each for each in table.routes
    ]
    return table.tree(routes, [each.to(node=new.get(each.node)) for each in table.hidden])


def _refuse_scaled(source: StoredCheckpoint, table: Table) -> None:
    """Raises if a quantized weight's scale would be averaged, which would give wrong values."""
    inexact = {route.node for route in table.routes if _is_averaged(route)}
    for each in scaled_weights(source.tree):
        if each.scale in inexact:
            raise UnsupportedError(
                f"{each.key!r} cannot be averaged apart from its scale {each.scale_key!r}. Multiply the two "
                "with map() and drop the scale, or drop both from the sources."
            )


def _is_averaged(route: Route) -> bool:
    return _is_inexact(route.node) and not route.is_in_compound


def _is_inexact(node: object) -> bool:
    return holds_floats(node) or (isinstance(node, Tensor) and node.dtype.kind == "c")


def _counterpart(source: StoredCheckpoint, key: str, tensor: Any, owner: StoredCheckpoint) -> Tensor:
    """Returns the tensor of `source` that is to be averaged with `owner`'s, or raises if none fits."""
    found: Any = source.find_loosely(key)
    if not _is_inexact(found) or (found.shape, holds_floats(found)) != (tensor.shape, holds_floats(tensor)):
        has = "nothing" if found is None else found.spec if isinstance(found, Tensor) else "no tensor"
        raise MismatchError(
            f"{key!r} cannot be averaged: it is {tensor.spec} in {owner.path}, and {has} in {source.path}. "
            "Drop it from the sources."
        )
    return found  # type: ignore[no-any-return]


def _mean(weights: Sequence[float], dtype: DType, key: str, inputs: Iterator[Array]) -> Array:
    wide = np.promote_types(np.float64, dtype) if dtype.itemsize >= 8 else np.float64
    total: Any = None
    with np.errstate(invalid="ignore"):  # Infinities of both signs give NaN, which needs no warning.
        for weight in weights:
            term = next(inputs).astype(wide)
            term *= weight
            total = term if total is None else np.add(total, term, out=total)
            del term
    total /= math.fsum(weights)
    return cast_floats(total, dtype, key)
