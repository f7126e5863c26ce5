"""Makes the lazy tensors that views return. Each function checks the shapes at once, and reads nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.errors import MismatchError
from tensorkeep.tree.derived import Computed, respecified
from tensorkeep.tree.dtypes import Array, DType
from tensorkeep.tree.entry import Spec, Tensor


def transposed(axes: Sequence[int] | None, tensor: Tensor, key: str) -> Tensor:
    """Returns the tensor with its axes in the order `axes`, or reversed if that is `None`."""
    rank = len(tensor.shape)
    order = list(range(rank))[::-1] if axes is None else [_axis(axis, tensor, key) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise MismatchError(
            f"{key!r} is {tensor.spec}, so {tuple(axes or ())} is no order of its axes. Name each axis once."
        )
    spec = respecified(tensor.spec, shape=[tensor.shape[axis] for axis in order])
    return _Transposed(spec, tensor, order)


class _Transposed(Computed):
    def __init__(self, spec: Spec, tensor: Tensor, order: list[int]) -> None:
        super().__init__(spec, [tensor], lambda: tensor.read().transpose(order))
        self._order = order

    def __getitem__(self, index: Any) -> Any:
        """Reads only what the same part of the stored tensor needs."""
        items = list(index) if isinstance(index, tuple) else [index]
        if len(items) > len(self.shape) or not all(type(item) in (int, slice) for item in items):
            return super().__getitem__(index)
        by_axis = dict(zip(self._order, items, strict=False))
        part = self.parents[0][tuple(by_axis.get(axis, slice(None)) for axis in range(len(self.shape)))]
        left = [axis for axis in self._order if type(by_axis.get(axis)) is not int]
        return part.transpose([sorted(left).index(axis) for axis in left]).copy() if left else part


def mapped(
    function: Callable[[Array], Any], shape: Any, dtype: DType | None, tensor: Tensor, key: str
) -> Tensor:
    """Returns a tensor that is `function` of the stored one. Reading checks its shape and dtype."""
    if shape is not None:
        shape = [operator.index(length) for length in ([shape] if isinstance(shape, int) else shape)]
        if min(shape, default=0) < 0:
            raise ValueError(
                f"map() needs each length of the shape, and {tuple(shape)} lacks one. Give a number instead "
                "of -1."
            )
    spec = respecified(tensor.spec, dtype, shape)

    def compute() -> Array:
        result = np.asarray(function(tensor.read()))
        if (result.shape, result.dtype) != (spec.shape, spec.dtype):
            raise MismatchError(
                f"The function gave {result.dtype}{list(result.shape)} for {key!r}, which is declared as "
                f"{spec}. Pass shape= and dtype= to map()."
            )
        return result

    return Computed(spec, [tensor], compute)


def parts_of(
    tensor: Tensor, key: str, count: int, axis: int, sizes: Sequence[int] | None, groups: int
) -> list[Tensor]:
    """Cuts a tensor into `count` parts. Each of the `groups` along the axis has a slice of every part."""
    axis = _axis(axis, tensor, key)
    length = tensor.shape[axis]
    sizes = [length // count] * count if sizes is None else [operator.index(size) for size in sizes]
    if len(sizes) != count or sum(sizes) != length or min(sizes) < 0:
        raise MismatchError(
            f"{key!r} is {tensor.spec}, whose axis {axis} is not {count} parts of {sizes}. Pass sizes= that "
            "add up to its length."
        )
    _check_groups(sizes, groups, key)

    def compute(start: int, stop: int) -> Array:
        before = (slice(None),) * axis
        if groups == 1:
            return tensor[(*before, slice(start, stop))]  # type: ignore[no-any-return]
        part = _grouped(tensor.read(), axis, groups)[(*before, slice(None), slice(start, stop))]
        return part.reshape(_with_length(tensor.shape, axis, groups * (stop - start)))

    starts = [sum(sizes[:number]) // groups for number in range(count + 1)]
    return [
        Computed(
            respecified(tensor.spec, shape=_with_length(tensor.shape, axis, size)),
            [tensor],
            partial(compute, starts[number], starts[number + 1]),
        )
        for number, size in enumerate(sizes)
    ]


def joined(parts: Sequence[Tensor], key: str, axis: int, groups: int) -> Tensor:
    """Returns the tensor that `parts_of` would cut into these parts."""
    first = parts[0]
    axis = _axis(axis, first, key)
    for part in parts:
        is_alike = len(part.shape) == len(first.shape) and part.spec.same_elements(first.spec)
        if not is_alike or _with_length(part.shape, axis, 0) != _with_length(first.shape, axis, 0):
            raise MismatchError(
                f"{key!r} cannot be fused on axis {axis} from {first.spec} and {part.spec}. Their dtypes and "
                "other axes must agree."
            )
    sizes = [part.shape[axis] for part in parts]
    _check_groups(sizes, groups, key)
    shape = _with_length(first.shape, axis, sum(sizes))

    def compute() -> Array:
        whole = np.concatenate([_grouped(part.read(), axis, groups) for part in parts], axis + 1)
        return whole.reshape(shape)

    return Computed(respecified(first.spec, shape=shape), parts, compute)


def overlaid(base: Array, like: Tensor, stored: Tensor) -> Tensor:
    """Returns a tensor like `like`: `base`, with the corner that it shares with `stored` taken from that.

    Reading it writes into `base`.
    """
    corner = tuple(slice(min(lengths)) for lengths in zip(base.shape, stored.shape, strict=True))

    def compute() -> Array:
        base[corner] = stored[corner]
        return base

    return Computed(like.spec, [stored], compute)


def _axis(axis: int, tensor: Tensor, key: str) -> int:
    """Returns an axis counted from the front, or raises if the tensor has no such axis."""
    if not -len(tensor.shape) <= operator.index(axis) < len(tensor.shape):
        raise MismatchError(f"{key!r} is {tensor.spec}, which has no axis {axis}. Make the pattern narrower.")
    return operator.index(axis) % len(tensor.shape)


def _check_groups(sizes: Sequence[int], groups: int, key: str) -> None:
    if operator.index(groups) < 1 or any(size % groups for size in sizes):
        raise MismatchError(
            f"The parts of {key!r} have the sizes {list(sizes)}, which are not {groups} groups. Pass groups= "
            "that divides each size."
        )


def _grouped(array: Array, axis: int, groups: int) -> Array:
    """Reshapes one axis into two: the groups, and the positions within a group."""
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
