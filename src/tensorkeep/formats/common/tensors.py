"""The tensors of other programs' formats. Each gives its logical values in C order, little-endian."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import Files
from tensorkeep.storage.open_files import Damage, Extent
from tensorkeep.tree.dtypes import STRING, Array, DType, bytes_of, pack_strings
from tensorkeep.tree.entry import Sink, Spec, Tensor, copy_by_windows
from tensorkeep.tree.regions import Selection, index_of
from tensorkeep.util.threads import Task

_SMALL_BYTES = 4 << 20


class ForeignTensor(Tensor):
    """A tensor in another program's files. A subclass defines `_fill`.

    A `piecewise` tensor can read any range of its bytes. Any other is only ever asked for all of them.
    """

    __slots__ = ("store", "whole")
    store: Files
    piecewise = False

    def __init__(self, store: Files, spec: Spec) -> None:
        self.store = store
        self.spec = spec
        self.whole: Tensor | None = None  # the tensor that it is a tile of

    def check(self) -> None:
        """Raises any damage that can be found without reading the values."""

    def extents(self) -> list[Extent]:
        """Returns the ranges of files that reading it will go through, as far as they are known."""
        return []

    def _fill(self, start: int, data: memoryview) -> None:
        """Fills `data` with the bytes from `start` on. It may raise `Damage`."""
        raise NotImplementedError

    def _read_into(self, start: int, data: memoryview) -> None:
        with self.store.reporting(self):
            self._fill(start, data)

    def copy_to(self, array: Array) -> None:
        """Fills a C-contiguous array of its shape and dtype, for the `decode` of a `DecodedTensor`.

        Damage is left for that outer tensor to report, since only that has a key.
        """
        assert array.flags.c_contiguous
        self._fill(0, bytes_of(array))

    def room_for(self, size: int) -> AbstractContextManager[object]:
        return self.store.room_for(size)

    def read_range(self, start: int, data: memoryview) -> None:
        if self.piecewise or len(data) == self.nbytes:
            self._read_into(start, data)
        else:
            super().read_range(start, data)

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        stop = self.nbytes if stop is None else stop
        return super().windows(start, stop) if self.piecewise or start >= stop else [(start, stop)]

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        self.store.check([self])
        first, size = (start, stop - start) if self.piecewise else (0, self.nbytes)
        with self.room_for(size):
            data = bytes_of(np.empty(size, np.uint8))
            self._read_into(first, data)
            # Releasing the view frees the memory before the next large copy is admitted.
            with data[start - first : stop - first] as wanted:
                del data
                yield wanted

    def reads_into(self, sink: Sink, most: int) -> Iterator[tuple[int, Task]]:
        """Yields the tasks that fill the sink, each with its size. `most` is the size to aim for."""
        memory = sink.memory()
        if memory is None:
            yield self.nbytes, partial(copy_by_windows, self, sink)
        else:
            yield len(memory), partial(self._read_into, 0, memory)

    def verify(self) -> None:
        """Reads all of it, and raises `CorruptError` if it is damaged."""
        for window in self.windows() or [(0, 0)]:
            with self.reading(*window):
                pass

    def read(self) -> Array:
        self.store.check([self])
        return super().read()

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if self.piecewise else np.copy(self.read()[index])[()]

    def read_selection(self, selection: Selection, out: Array) -> None:
        if self.piecewise:
            super().read_selection(selection, out)
        else:
            out[...] = self.read()[index_of(selection)]


class BlobTensor(ForeignTensor):
    """A tensor whose elements lie in a blob from `offset` on, in C order or by `strides` in bytes.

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

    def extents(self) -> list[Extent]:
        blob = self.blob
        if blob.offset < 0 or blob.is_compressed or self._strides is not None:
            return []
        start, size = (0, blob.size) if blob.crc else (self.offset, self.nbytes)
        return [blob.file.extent(blob.offset + start, size)]

    def reads_into(self, sink: Sink, most: int) -> Iterator[tuple[int, Task]]:
        is_large = self.nbytes > most and self._strides is None and self._stored is None
        if is_large and (memory := sink.memory()) is not None:
            for read in self.blob.reads_in_parts(self.offset, memory, most):
                yield most, partial(self._run, read)
        elif is_large and self.blob.is_checked_by_reading(self.nbytes):
            windows = (sink.writing(*window) for window in self.windows())
            yield self.nbytes, partial(self._run, partial(self.blob.pass_through, self.offset, windows))
        else:
            yield from super().reads_into(sink, most)

    def _run(self, read: Task) -> None:
        with self.store.reporting(self):
            read()

    def _fill(self, start: int, data: memoryview) -> None:
        stored = self._stored or self.dtype
        if self._strides is not None:
            self._gather(np.ndarray(self.shape, stored, data), self.offset, self._strides)
        else:  # Even an empty read has the blob checked.
            self.blob.read_into(self.offset + start if data else 0, data)
        if self._stored is not None and data:
            values = np.frombuffer(data, self._stored)
            # A plain byte swap would not do, since records may have fields of both orders.
            for at in range(0, len(values), _SMALL_BYTES):
                part = values[at : at + _SMALL_BYTES]
                part.view(self.dtype)[...] = part.astype(self.dtype)

    def _gather(self, part: Array, offset: int, strides: tuple[int, ...]) -> None:
        """Reads strided elements, halving the part until those of one read lie close together."""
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
    """Returns the number of bytes from the first strided element to the end of the last."""
    return sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) + itemsize


def _is_c_order(spec: Spec, strides: Sequence[int]) -> bool:
    return not spec.nbytes or all(
        length == 1 or stride == math.prod(spec.shape[axis + 1 :]) * spec.dtype.itemsize
        for axis, (length, stride) in enumerate(zip(spec.shape, strides, strict=True))
    )


class JoinedTensor(ForeignTensor):
    """A tensor whose bytes are those of its parts, one after the other. `part` gives one by number.

    A part may end anywhere in a row. For parts that are boxes, there is `ForeignTiles`.
    """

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
    """A tensor that `decode` writes into an array, all at once, from the blobs and tensors in `parts`."""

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
    """A tensor of byte strings, which `decode` returns in C order. Only a read tells their size."""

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
        # Decoding the strings proves the shape, before anything is allocated for it.
        self.nbytes  # noqa: B018

    def _fill(self, start: int, data: memoryview) -> None:
        data[:] = self._packed()


class Unreadable(ForeignTensor):
    """A tensor that is listed but raises when read, so that the rest of its file can be used.

    `reason` is a clause that says why.
    """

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
        """Does nothing, because an unknown kind of tensor is no sign of damage."""
