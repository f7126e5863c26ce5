"""The leaves of a tree: plain values and tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np

from tensorkeep.tree.dtypes import STRING, Array, DType, array_of, bytes_of
from tensorkeep.tree.regions import Selection, fill_selection, parse_index
from tensorkeep.tree.values import thaw
from tensorkeep.util.threads import Task, run_tasks

CHUNK_BYTES = 1 << 20
"""How many bytes one checksum covers. A chunk is hashed while it is still in the CPU's cache."""

WINDOW_CHUNKS = 4
"""How many chunks make a window: what a thread copies at once if it cannot use a tensor's own memory."""

_UNCHECKED_BYTES = 256 << 20


class Entry:
    """One value of an open checkpoint: a tensor, or a plain value such as a number or a string.

    A `Source` gives an entry for each of its keys; do not make one yourself. A tensor's values are read only
    by `read()` or by indexing, and the source must still be open then.

    Example:
        >>> tk.save("ckpt", {"w": np.zeros((2, 3), np.float32), "step": 7})
        >>> with tk.open("ckpt") as source:
        ...     for key, entry in source.items():
        ...         print(key, entry.is_tensor, entry.shape, entry.dtype)
        w True (2, 3) float32
        step False None None
    """

    __slots__ = ()

    is_placeholder = False  # A placeholder only keeps a position in a list, so an export may leave it out.

    @property
    def is_tensor(self) -> bool:
        """Whether it is a tensor, as opposed to a plain value such as a number or a string."""
        return False

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The tensor's shape, or `None` for a plain value."""
        return None

    @property
    def dtype(self) -> DType | None:
        """The tensor's NumPy dtype, or `None` for a plain value. A tensor of byte strings has `object`."""
        return None

    def read(self) -> Any:
        """Reads the whole value, and checks it against the format's checksums, if there are any.

        Returns:
            A NumPy array for a tensor, whichever framework has saved it, or else the plain value. It is a
            copy, which you may change, and keep after the source is closed.

        Raises:
            CorruptError: A file that holds the tensor is damaged, cut short or missing.
            NotFoundError: The checkpoint was replaced or deleted, and the tensor's file was not held open.
            UnsupportedError: The entry is of a kind that tensorkeep lists, but cannot read.
            CheckpointError: The entry is a tensor, and its source has been closed.

        Example:
            >>> tk.save("ckpt", {"w": np.arange(3), "step": 7})
            >>> with tk.open("ckpt") as source:
            ...     source["w"].read().tolist(), source["step"].read()
            ([0, 1, 2], 7)
        """
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        """Reads a part of the value.

        Of a tensor, only the chunks that hold that part are read. In a format where one checksum covers a
        whole tensor, though, the first slice reads all of it.

        Args:
            index: For a tensor: integers, slices, `...` and `None`, as in NumPy. For a plain value: whatever
                that value takes.

        Returns:
            For a tensor, a new NumPy array, or a NumPy scalar for a single element.

        Raises:
            IndexError: An integer is out of range, or there are too many indices.
            TypeError: The index has a list, an array or a boolean. Call `read()` first, and index that.
            CheckpointError: The value cannot be read, as for `read()`.

        Example:
            >>> tk.save("ckpt", {"w": np.arange(6).reshape(2, 3)})
            >>> with tk.open("ckpt") as source:
            ...     source["w"][1, ::2].tolist()
            [3, 5]
        """
        return self.read()[index]


class Value(Entry):
    """A plain value, such as a number, a string or a list of them."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self) -> Any:
        return thaw(self.value)

    def __repr__(self) -> str:
        return f"<Entry {self.read()!r:.60}>"


class Spec:
    """A tensor's dtype, shape and traits. Tensors that are alike share one, which keeps them cheap.

    `traits` say how to make such a tensor again; docs/format.md lists them.
    """

    __slots__ = ("chunk_bytes", "dtype", "nbytes", "shape", "traits")

    def __init__(self, dtype: DType, shape: tuple[int, ...], traits: Mapping[str, Any] | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.traits = traits or {}
        self.nbytes = math.prod(shape) * dtype.itemsize  # Strings may take more than this.
        itemsize = dtype.itemsize or 1
        self.chunk_bytes = max(1, CHUNK_BYTES // itemsize) * itemsize  # A chunk holds whole elements.

    def same_elements(self, other: Spec) -> bool:
        """Says whether the two have the same dtype, and the same packed or opaque element type, if any."""
        return self.dtype == other.dtype and self.traits.get("element") == other.traits.get("element")

    def __str__(self) -> str:
        element = self.traits.get("element") or ("string" if self.dtype == STRING else self.dtype)
        return f"{element}{list(self.shape)}"


class Sink(Protocol):
    """The destination of a tensor's bytes."""

    def memory(self) -> memoryview | None:
        """Returns the memory to fill, or `None` unless it is laid out as the stored bytes are."""

    def writing(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        """Gives a buffer for a range of whole elements, which reach the tensor unless the block raises."""


class Store:
    """The source of tensors' bytes. This base class copies them; a format's store knows a faster way."""

    time: float | None = None
    """When it was written, in Unix seconds."""

    unchecked: str | None = None
    """Why a flipped bit in a value would go unseen, if it would."""

    save_id: str | None = None
    """An id that no other checkpoint has, if its format has ids."""

    writers = 1
    """How many processes have written it."""

    has_ranks = False
    """Whether processes may have stored anything in it for themselves."""

    def check(self, tensors: Sequence[Any]) -> None:
        """Raises any damage to these tensors that can be found without reading their values."""

    def check_other_files(self) -> None:
        """Raises if a file that holds no tensor, but belongs to the checkpoint, is missing or truncated."""

    def reads(self, pairs: Sequence[tuple[Any, Sink]]) -> list[Task]:
        """Returns tasks that fill each sink from its tensor. They may run at once, in any order."""

        def copy_all() -> None:
            for tensor, sink in pairs:
                copy_by_windows(tensor, sink)

        return [copy_all]

    def verify(self) -> None:
        """Reads every byte, and raises `CorruptError` for all that is damaged."""

    def close(self) -> None:
        """Releases the files. The tensors cannot be read afterwards."""


class Tensor(Entry):
    """An entry that gives a tensor's bytes: its logical values in C order, little-endian.

    A subclass sets `spec` and defines `reading`. It overrides other methods where it knows a faster way.
    """

    __slots__ = ("spec",)
    spec: Spec
    store = Store()
    has_tiles = False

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
        """Returns all the bytes without a copy, or `None` unless they lie in memory in just that form."""
        return None

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        """Gives the bytes of a range of whole elements. They are valid until the block ends."""
        raise NotImplementedError

    def read_range(self, start: int, data: memoryview) -> None:
        """Fills `data` with the bytes from `start` on."""
        with self.reading(start, start + len(data)) as given:
            np.frombuffer(data, np.uint8)[:] = np.frombuffer(given, np.uint8)  # NumPy releases the GIL.

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """Cuts a range of the bytes into windows, which are ranges that are small enough to copy.

        A tensor that can only be read as a whole returns a single window.
        """
        stop = self.nbytes if stop is None else stop
        size = WINDOW_CHUNKS * self.spec.chunk_bytes
        return [(at, min(at + size, stop)) for at in range(start, stop, size)]

    def room_for(self, size: int) -> AbstractContextManager[object]:
        """Returns a context to hold while a copy of `size` of its bytes is in memory.

        A tensor whose windows can be large waits here, so that several threads do not each hold one.
        """
        return nullcontext()

    def read(self) -> Array:
        copy = Buffer.empty(self.spec, self.nbytes)
        run_tasks(self.store.reads([(self, copy)]))
        return array_of(copy.data, self.dtype, self.shape)

    def __getitem__(self, index: Any) -> Any:
        if self.dtype == STRING or not self.spec.nbytes:
            return self.read()[index]
        selection, arrangement = parse_index(self.shape, index)
        shape = [len(axis) for axis in selection]
        # A damaged file may claim any shape, so it is checked before a large allocation. A small slice
        # is not, because it should touch no file that it does not need.
        if math.prod(shape) * self.dtype.itemsize > _UNCHECKED_BYTES:
            self.store.check([self])
        result = np.empty(shape, self.dtype)
        if result.size:
            self.read_selection(selection, result)
        return result[arrangement]

    def read_selection(self, selection: Selection, out: Array) -> None:
        """Fills `out`, an array of any strides, with the selected elements."""
        fill_selection(self._read_chunk, self.spec.chunk_bytes, self.shape, selection, out)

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


def window_copies(tensor: Tensor, sink: Sink) -> list[Task]:
    """Returns a task for each window of the tensor, which copies it into the sink. They may run at once."""
    return [partial(_copy_window, tensor, sink, *window) for window in tensor.windows()]


def copy_by_windows(tensor: Tensor, sink: Sink) -> None:
    """Copies the tensor into the sink on this thread, one window after the other."""
    for copy in window_copies(tensor, sink):
        copy()


def _copy_window(tensor: Tensor, sink: Sink, start: int, stop: int) -> None:
    if (memory := sink.memory()) is not None:
        tensor.read_range(start, memory[start:stop])
        return
    with tensor.room_for(stop - start), sink.writing(start, stop) as data:
        tensor.read_range(start, data)
