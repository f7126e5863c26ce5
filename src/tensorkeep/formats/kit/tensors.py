"""The tensors of other programs' formats. Each gives its logical values in C order, little-endian."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.kit import limits
from tensorkeep.formats.kit.blobs import Blob
from tensorkeep.formats.kit.files import Damage, File, Files
from tensorkeep.source.dtypes import STRING, Array, DType, bytes_of, pack_strings
from tensorkeep.source.entry import Sink, Spec, Tensor
from tensorkeep.source.regions import paired_views
from tensorkeep.threads import Task

_SMALL_BYTES = 4 << 20


class ForeignTensor(Tensor):
    """A subclass has `_fill`. Unless it is `piecewise`, that is only ever asked for the whole tensor."""

    __slots__ = ("store",)
    store: Files
    piecewise = False

    def __init__(self, store: Files, spec: Spec) -> None:
        self.store = store
        self.spec = spec

    def check(self) -> None:
        """Raises what can be known about damage without reading the values."""

    def extents(self) -> list[tuple[File, int, int]]:
        """The offsets and sizes in files that reading it will go through, as far as they are known."""
        return []

    def _fill(self, start: int, data: memoryview) -> None:
        raise NotImplementedError

    def _read_into(self, start: int, data: memoryview) -> None:
        with self.store.reporting(self):
            self._fill(start, data)

    def copy_to(self, array: Array) -> None:
        """Fills an array of its shape and dtype, of any strides. For a tensor that is part of another."""
        if array.flags.c_contiguous:
            return self._fill(0, bytes_of(array))
        for start, stop in self.windows():
            flat = np.empty((stop - start) // self.dtype.itemsize, self.dtype)
            self._fill(start, bytes_of(flat))
            for part, values in paired_views(array, flat, start // self.dtype.itemsize):
                part[...] = values
        return None

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        stop = self.nbytes if stop is None else stop
        return super().windows(start, stop) if self.piecewise or start >= stop else [(start, stop)]

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        self.store.check([self])
        first, size = (start, stop - start) if self.piecewise else (0, self.nbytes)
        with self.store.large_copy if size > _SMALL_BYTES else nullcontext():
            data = bytes_of(np.empty(size, np.uint8))
            self._read_into(first, data)
            with data[start - first : stop - first] as wanted:  # released, so that the next copy has its room
                del data
                yield wanted

    def reads_into(self, sink: Sink, most: int) -> Iterator[tuple[int, Task]]:
        """The calls that fill the sink, each with its size."""
        memory = sink.memory()
        if memory is None:
            yield self.nbytes, partial(self._read_windows, sink)
        else:
            yield len(memory), partial(self._read_into, 0, memory)

    def _read_windows(self, sink: Sink) -> None:
        for start, stop in self.windows():
            with self.store.large_copy if stop - start > _SMALL_BYTES else nullcontext():  # noqa: SIM117
                with sink.writing(start, stop) as data:
                    self._read_into(start, data)

    def verify(self) -> None:
        for window in self.windows() or [(0, 0)]:
            with self.reading(*window):
                pass

    def read(self) -> Array:
        self.store.check([self])
        return super().read()

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if self.piecewise else np.copy(self.read()[index])[()]


class BlobTensor(ForeignTensor):
    """Elements that lie in a blob from `offset` on: in C order, or else by `strides`, which are in bytes.

    `stored` is their dtype there, if it has another byte order than the spec's.
    """

    __slots__ = ("_stored", "_strides", "blob", "offset")

    def __init__(
        self,
        store: Files,
        spec: Spec,
        blob: Blob,
        offset: int = 0,
        strides: Sequence[int] | None = None,
        stored: DType | None = None,
    ) -> None:
        super().__init__(store, spec)
        self.blob = blob
        self.offset = offset
        self._stored = None if stored is None or stored == spec.dtype else stored
        self._strides = None if strides is None or _is_c_order(spec, strides) else tuple(strides)
        span = spec.nbytes
        if self._strides is not None:
            if min(self._strides) < 0:
                raise Damage("a tensor has a negative stride")
            span = _span(spec.shape, self._strides, spec.dtype.itemsize)
            limits.check_expansion(spec.nbytes, span, "a broadcast tensor")
        if spec.nbytes and (offset < 0 or offset + span > blob.size):
            raise Damage(f"a tensor of {spec} reaches outside its {blob.size:,} bytes in {blob.file.name}")

    @property
    def piecewise(self) -> bool:  # type: ignore[override]
        return self._strides is None

    def check(self) -> None:
        self.blob.check()

    def extents(self) -> list[tuple[File, int, int]]:
        blob = self.blob
        if blob.offset < 0 or blob.is_compressed or self._strides is not None:
            return []
        start, size = (0, blob.size) if blob.crc else (self.offset, self.nbytes)
        return [(blob.file, blob.offset + start, size)]

    def reads_into(self, sink: Sink, most: int) -> Iterator[tuple[int, Task]]:
        is_as_stored = self._strides is None and self._stored is None
        memory = sink.memory() if self.nbytes > most and is_as_stored else None
        if memory is None:
            yield from super().reads_into(sink, most)
        else:
            yield from (
                (most, partial(self._run, read))
                for read in self.blob.reads_in_parts(self.offset, memory, most)
            )

    def _run(self, read: Task) -> None:
        with self.store.reporting(self):
            read()

    def _fill(self, start: int, data: memoryview) -> None:
        stored = self._stored or self.dtype
        if self._strides is not None:
            self._gather(np.ndarray(self.shape, stored, data), self.offset, self._strides)
        else:  # an empty read too has its blob checked
            self.blob.read_into(self.offset + start if data else 0, data)
        if self._stored is not None and data:
            values = np.frombuffer(data, self._stored)
            for at in range(0, len(values), _SMALL_BYTES):  # records may have fields of both orders
                part = values[at : at + _SMALL_BYTES]
                part.view(self.dtype)[...] = part.astype(self.dtype)

    def _gather(self, part: Array, offset: int, strides: tuple[int, ...]) -> None:
        """Halves the part until its elements lie close together."""
        span = _span(part.shape, strides, part.itemsize)
        if span <= max(_SMALL_BYTES, part.itemsize):
            part[...] = np.ndarray(part.shape, part.dtype, self.blob.read(offset, span), strides=strides)
            return
        axis = max(range(part.ndim), key=lambda axis: strides[axis] * (part.shape[axis] > 1))
        middle = part.shape[axis] // 2
        first, second = np.split(part, [middle], axis)
        self._gather(first, offset, strides)
        self._gather(second, offset + middle * strides[axis], strides)


def _span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) + itemsize


def _is_c_order(spec: Spec, strides: Sequence[int]) -> bool:
    return not spec.nbytes or all(
        length == 1 or stride == math.prod(spec.shape[axis + 1 :]) * spec.dtype.itemsize
        for axis, (length, stride) in enumerate(zip(spec.shape, strides, strict=True))
    )


class JoinedTensor(ForeignTensor):
    """Its bytes are those of its parts, one after the other. `part` gives one by its number."""

    __slots__ = ("_part", "_starts")
    piecewise = True

    def __init__(
        self, store: Files, spec: Spec, sizes: list[int], part: Callable[[int], ForeignTensor]
    ) -> None:
        super().__init__(store, spec)
        self._starts = [0, *accumulate(sizes)]
        self._part = part

    def _fill(self, start: int, data: memoryview) -> None:
        while data:
            number = bisect_right(self._starts, start) - 1
            size = min(len(data), self._starts[number + 1] - start)
            self._part(number)._fill(start - self._starts[number], data[:size])
            start, data = start + size, data[size:]


class DecodedTensor(ForeignTensor):
    """`decode` fills an array of the whole tensor. `parts` are the blobs and tensors that it reads."""

    __slots__ = ("_decode", "_parts")

    def __init__(
        self,
        store: Files,
        spec: Spec,
        decode: Callable[[Array], object],
        parts: Sequence[Blob | ForeignTensor] = (),
    ) -> None:
        super().__init__(store, spec)
        self._decode = decode
        self._parts = parts

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def _fill(self, start: int, data: memoryview) -> None:
        self._decode(np.ndarray(self.shape, self.dtype, data))


class StringTensor(ForeignTensor):
    """`decode` gives the elements in C order. Even their size is known only by reading them."""

    def __init__(
        self,
        store: Files,
        shape: tuple[int, ...],
        decode: Callable[[], list[bytes]],
        traits: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(store, Spec(STRING, shape, traits))
        self._decode = decode

    def _packed(self) -> memoryview:
        strings = self._decode()
        if len(strings) != math.prod(self.shape):
            raise Damage(f"a tensor of {self.spec} has {len(strings)} strings")
        return pack_strings(strings)

    @cached_property
    def nbytes(self) -> int:
        with self.store.reporting(self):
            return len(self._packed())

    def check(self) -> None:
        self.nbytes  # noqa: B018  # before anything is allocated for its shape

    def _fill(self, start: int, data: memoryview) -> None:
        data[:] = self._packed()


class Unreadable(ForeignTensor):
    """Is listed, so that the rest of its file can be used. `reason` is a clause."""

    __slots__ = ("_reason",)

    def __init__(self, store: Files, reason: str, shape: tuple[int, ...] = ()) -> None:
        super().__init__(store, Spec(np.dtype(np.uint8), shape, {"element": "unreadable"}))
        self._reason = reason

    @property
    def nbytes(self) -> int:
        self.store.check([self])
        return 0

    def check(self) -> None:
        raise UnsupportedError(self._reason)

    def verify(self) -> None:
        """Nothing is known against it."""
