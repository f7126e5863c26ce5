"""The leaves of a tree: plain values and tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from tensorkeep.source.dtypes import STRING, Array, DType, array_of, bytes_of
from tensorkeep.source.regions import read_selection
from tensorkeep.source.values import thaw
from tensorkeep.threads import Task, run_tasks

CHUNK_BYTES = 1 << 20
"""The unit of checksums. It is hashed while it is still in the CPU's cache."""

WINDOW_CHUNKS = 4
"""How much of a tensor a thread copies at once where its memory cannot be used as it is."""

_UNCHECKED_BYTES = 256 << 20


class Entry:
    """One stored value. For a plain value, `shape` and `dtype` are `None`."""

    __slots__ = ()

    _is_placeholder = False  # it only keeps a position in a list, so an export may leave it out

    @property
    def is_tensor(self) -> bool:
        return False

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None

    @property
    def dtype(self) -> DType | None:
        return None

    def read(self) -> Any:
        """The checked value, as a NumPy array for a tensor. It does not depend on the file afterwards."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        """Part of the value. Of a tensor, only the chunks that hold that part are read."""
        return self.read()[index]


class Value(Entry):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self) -> Any:
        return thaw(self.value)

    def __repr__(self) -> str:
        return f"<Entry {self.read()!r:.60}>"


class Spec:
    """All about a tensor but its values. Tensors that are alike share one, which keeps them cheap.

    `traits` say how to make such a tensor again; docs/format.md lists them.
    """

    __slots__ = ("chunk_bytes", "dtype", "nbytes", "shape", "traits")

    def __init__(self, dtype: DType, shape: tuple[int, ...], traits: Mapping[str, Any] | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.traits = traits or {}
        self.nbytes = math.prod(shape) * dtype.itemsize  # for strings, the least that they take
        itemsize = dtype.itemsize or 1
        self.chunk_bytes = max(1, CHUNK_BYTES // itemsize) * itemsize  # whole elements

    def same_elements(self, other: Spec) -> bool:
        return self.dtype == other.dtype and self.traits.get("element") == other.traits.get("element")

    def __str__(self) -> str:
        element = self.traits.get("element") or ("string" if self.dtype == STRING else self.dtype)
        return f"{element}{list(self.shape)}"


class Sink(Protocol):
    """Takes a tensor's bytes."""

    def memory(self) -> memoryview | None:
        """The memory to fill, if it is laid out as the bytes are."""

    def writing(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        """A buffer for whole elements. They reach the tensor when the block ends without an error."""


class Store:
    """Where tensors' bytes come from. This one copies them; a format's store knows a faster way."""

    time: float | None = None
    """When it was written, in Unix seconds."""

    unchecked: str | None = None
    """Why a flipped bit in a value would go unseen, if it would."""

    save_id: str | None = None
    """What tells this checkpoint from any other, if its format has that."""

    writers = 1
    """How many processes have written it."""

    has_ranks = False
    """Whether processes may have stored anything in it for themselves."""

    def check(self, tensors: Sequence[Any]) -> None:
        """Raises what can be known about damage without reading the tensors."""

    def reads(self, pairs: Sequence[tuple[Any, Sink]]) -> list[Task]:
        """The tasks that fill each sink from its tensor."""

        def copy_all() -> None:
            for tensor, sink in pairs:
                for start, stop in tensor.windows():
                    with tensor.reading(start, stop) as given, sink.writing(start, stop) as taken:
                        taken[:] = given

        return [copy_all]

    def verify(self) -> None:
        """Reads every byte, and raises `CorruptError` for all that is damaged."""

    def close(self) -> None: ...


class Tensor(Entry):
    """Gives a tensor's bytes: its logical values in C order, little-endian."""

    __slots__ = ("spec",)
    spec: Spec
    store = Store()

    @property
    def is_tensor(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def memory(self) -> memoryview | None:
        """All the bytes, if they lie in memory in just that form."""
        return None

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        """The bytes of whole elements, valid until the block ends."""
        raise NotImplementedError

    def read_range(self, start: int, data: memoryview) -> None:
        """Fills `data` with the bytes from `start` on."""
        with self.reading(start, start + len(data)) as given:
            data[:] = given

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """Cuts a range of the bytes into ranges that are small enough to copy."""
        stop = self.nbytes if stop is None else stop
        size = WINDOW_CHUNKS * self.spec.chunk_bytes
        return [(at, min(at + size, stop)) for at in range(start, stop, size)]

    def read(self) -> Array:
        copy = Buffer.empty(self.spec, self.nbytes)
        run_tasks(self.store.reads([(self, copy)]))
        return array_of(copy.data, self.dtype, self.shape)

    def __getitem__(self, index: Any) -> Any:
        if self.dtype == STRING or not self.spec.nbytes:
            return self.read()[index]
        return read_selection(self._read_chunk, self.spec.chunk_bytes, self._new_slice, self.shape, index)

    def _new_slice(self, shape: list[int]) -> Array:
        """A shape is only a claim. A small slice, though, should look at no file that it does not need."""
        if math.prod(shape) * self.dtype.itemsize > _UNCHECKED_BYTES:
            self.store.check([self])
        return np.empty(shape, self.dtype)

    def _read_chunk(self, number: int) -> bytes:
        start = number * self.spec.chunk_bytes
        with self.reading(start, min(start + self.spec.chunk_bytes, self.nbytes)) as data:
            return bytes(data)

    def __repr__(self) -> str:
        return f"<Entry {self.spec}>"


class Buffer(Tensor):
    """A tensor whose bytes are in host memory. It is a sink too."""

    __slots__ = ("data",)

    def __init__(self, spec: Spec, data: memoryview) -> None:
        self.spec = spec
        self.data = data

    @classmethod
    def empty(cls, spec: Spec, nbytes: int) -> Buffer:
        return cls(spec, bytes_of(np.empty(nbytes, np.uint8)))

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def memory(self) -> memoryview:
        return self.data

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        return nullcontext(self.data[start:stop])

    writing = reading
