"""Tensors whose values are worked out from others when they are read."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.errors import warn
from tensorkeep.source.dtypes import STRING, Array, DType, bytes_of, is_float, pack_strings
from tensorkeep.source.entry import CHUNK_BYTES, WINDOW_CHUNKS, Sink, Spec, Store, Tensor
from tensorkeep.threads import Task

_WINDOW_BYTES = WINDOW_CHUNKS * CHUNK_BYTES
_LARGE_COPY = threading.Lock()  # so that several threads do not each hold a large tensor
_HOLDS_LARGE_COPY = ContextVar("holds_large_copy", default=False)


class _Derivations(Store):
    def check(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            for parent in tensor.parents:
                parent.store.check([parent])

    def reads(self, pairs: Sequence[tuple[Any, Sink]]) -> list[Task]:
        return [
            partial(_copy, tensor, sink, *window) for tensor, sink in pairs for window in tensor.windows()
        ]


def _copy(tensor: Tensor, sink: Sink, start: int, stop: int) -> None:
    with tensor.reading(start, stop) as given:
        if (memory := sink.memory()) is not None:
            memory[start:stop] = given
        else:
            with sink.writing(start, stop) as taken:
                taken[:] = given


class _Derived(Tensor):
    store = _Derivations()

    def __init__(self, spec: Spec, parents: Sequence[Tensor]) -> None:
        self.spec = spec
        self.parents = parents


class Computed(_Derived):
    """`compute` gives the whole array, of any strides."""

    def __init__(self, spec: Spec, parents: Sequence[Tensor], compute: Callable[[], Array]) -> None:
        super().__init__(spec, parents)
        self._compute = compute

    @property
    def nbytes(self) -> int:
        return len(self._bytes()) if self.dtype == STRING else self.spec.nbytes

    def read(self) -> Array:
        return np.require(self._compute(), requirements=["C", "W"])

    def __getitem__(self, index: Any) -> Any:
        return np.copy(self._compute()[index])[()]

    def _bytes(self) -> memoryview:
        array = self.read()
        return pack_strings(list(array.flat)) if self.dtype == STRING else bytes_of(array)

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        stop = self.nbytes if stop is None else stop
        return [(start, stop)] if stop > start else []

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        with _one_at_a_time(self.spec.nbytes), self._bytes()[start:stop] as data:
            yield data


class Elementwise(_Derived):
    """Each element depends on the same one of each parent, so only what is asked for is read.

    `combine` takes the parents' elements as vectors, one after the other.
    """

    def __init__(
        self, spec: Spec, parents: Sequence[Tensor], combine: Callable[[Iterator[Array]], Array]
    ) -> None:
        super().__init__(spec, parents)
        self._combine = combine

    def over(self, parents: Sequence[Tensor]) -> Elementwise:
        """The same function of other tensors."""
        return Elementwise(respecified(self.spec, shape=parents[0].shape), parents, self._combine)

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        size, stop = self.dtype.itemsize, self.nbytes if stop is None else stop
        if stop <= start:
            return []
        if is_read_whole(self.parents):
            return [(start, stop)]
        step = self.spec.chunk_bytes * (1 if size < 4 else 2)  # sums are wider than what they give
        return [(at, min(at + step, stop)) for at in range(start, stop, step)]

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        first, last = start // self.dtype.itemsize, stop // self.dtype.itemsize
        parts = (elements(each, first, last) for each in self.parents)
        with _one_at_a_time(stop - start), bytes_of(self._combine(parts)) as data:
            yield data

    def __getitem__(self, index: Any) -> Any:
        return np.copy(self.read()[index])[()] if is_read_whole(self.parents) else super().__getitem__(index)


@contextmanager
def _one_at_a_time(size: int) -> Iterator[None]:
    """The threads that work for the holder inherit its context, and so need not wait for it."""
    if size <= _WINDOW_BYTES or _HOLDS_LARGE_COPY.get():
        yield
        return
    with _LARGE_COPY:
        token = _HOLDS_LARGE_COPY.set(True)
        try:
            yield
        finally:
            _HOLDS_LARGE_COPY.reset(token)


def is_read_whole(tensors: Sequence[Tensor]) -> bool:
    """Whether reading a part of any of them costs as much as reading all of it."""
    return any(each.spec.nbytes > _WINDOW_BYTES and len(each.windows()) == 1 for each in tensors)


def elements(tensor: Tensor, first: int, last: int) -> Array:
    """A copy of some of its elements, in C order."""
    size = tensor.dtype.itemsize
    with tensor.reading(first * size, last * size) as data:
        return np.frombuffer(data, tensor.dtype).copy()


def in_step(*tensors: Tensor) -> Iterator[list[Array]]:
    """The elements of tensors of one shape, as vectors of a bounded size."""
    count, step = math.prod(tensors[0].shape), 1 << 19
    if is_read_whole(tensors) or any(each.dtype == STRING or not each.dtype.itemsize for each in tensors):
        wholes = [each.read().reshape(-1) for each in tensors]
        yield from ([whole[at : at + step] for whole in wholes] for at in range(0, count, step))
        return
    for at in range(0, count, step):
        yield [elements(each, at, min(at + step, count)) for each in tensors]


def holds_floats(node: object) -> bool:
    return isinstance(node, Tensor) and is_float(node.dtype) and "element" not in node.spec.traits


def respecified(spec: Spec, dtype: DType | None = None, shape: Sequence[int] | None = None) -> Spec:
    dtype = spec.dtype if dtype is None else dtype
    kept = ("framework", "device", *(("parameter", "requires_grad") if is_float(dtype) else ()))
    traits = spec.traits if dtype == spec.dtype else {n: t for n, t in spec.traits.items() if n in kept}
    return Spec(dtype, spec.shape if shape is None else tuple(shape), traits)


def cast_floats(values: Array, dtype: DType, key: str) -> Array:
    with np.errstate(all="ignore"):
        # The narrow types convert to and from float32, but not always to each other.
        cast = (values if values.dtype.itemsize >= 4 else values.astype(np.float32)).astype(dtype)
        if not np.isfinite(cast).all() and (np.isfinite(values) & ~np.isfinite(cast)).any():
            warn(f"Some values of {key!r} are beyond the range of {dtype}, and have become infinite or NaN.")
    return cast


def cast(tensor: Tensor, dtype: DType, key: str) -> Tensor:
    """A new entry, even for the same dtype."""
    if dtype == tensor.dtype and (dtype == STRING or not dtype.itemsize):
        return Computed(tensor.spec, [tensor], tensor.read)
    if dtype == tensor.dtype:
        return Elementwise(tensor.spec, [tensor], next)
    return Elementwise(
        respecified(tensor.spec, dtype), [tensor], lambda each: cast_floats(next(each), dtype, key)
    )
