"""The places of NumPy arrays of any dtype, order, stride or byte order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkeep.contract.places import Builder, CannotStore, Plan, TensorPlace, Walk
from tensorkeep.errors import UnsupportedError
from tensorkeep.tree.dtypes import (
    STRING,
    Array,
    DType,
    array_of,
    bytes_of,
    describe_dtype,
    little_endian,
    pack_strings,
    parse_dtype,
)
from tensorkeep.tree.entry import Buffer, Sink, Spec, Tensor
from tensorkeep.tree.regions import paired_views


@contextmanager
def gathering(array: Array, dtype: DType, start: int, stop: int) -> Iterator[memoryview]:
    """Yields a contiguous copy of the bytes from `start` to `stop` of a strided array."""
    # It starts as zeros, or the padding in records would be stored as garbage.
    flat = np.zeros((stop - start) // dtype.itemsize, dtype)
    for part, copy in paired_views(array, flat, start // dtype.itemsize):
        copy[...] = part
    yield bytes_of(flat)


@contextmanager
def scattering(array: Array, dtype: DType, start: int, stop: int) -> Iterator[memoryview]:
    """Yields a buffer, and afterwards copies it into the bytes from `start` to `stop` of a strided array."""
    flat = np.empty((stop - start) // dtype.itemsize, dtype)
    yield bytes_of(flat)
    for part, copy in paired_views(array, flat, start // dtype.itemsize):
        part[...] = copy


class _ArrayPlace(TensorPlace):
    """The place of an array with elements of a fixed size.

    `array` is what gets filled: the target, or a new array if the target cannot be written.
    """

    __slots__ = ("address", "array")

    def __init__(self, target: Array, spec: Spec) -> None:
        self.target = target
        self.array = np.asarray(target)
        self.spec = spec
        self.address: int | None = None  # It is kept because NumPy is slow to tell it.

    def _is_writable(self) -> bool:
        array = self.target
        return bool(
            array.flags.writeable and (array.flags.forc or not is_broadcast(array.shape, array.strides))
        )

    @property
    def keeps_identity(self) -> bool:  # type: ignore[override]
        return self._is_writable()

    def rebinds(self, plan: Plan) -> bool:
        return self in plan.taken and not self._is_writable()

    def prepare(self, stored: Tensor) -> Sink:
        if not self._is_writable():
            self.array = np.empty(self.shape, self.target.dtype)
        return self

    def blank(self, original: Any) -> Any:
        return np.empty_like(original, subok=not isinstance(original, np.memmap))

    def result(self, builder: Builder) -> Any:
        return self.array if self.rebinds(builder.plan) else self.target

    def memory(self) -> memoryview | None:
        array = self.array
        # Records are never used in place, since their gaps may be other fields of the array that this one is
        # a view of.
        is_flat = array.flags.c_contiguous and array.dtype == self.spec.dtype and array.dtype.names is None
        return bytes_of(array) if is_flat else None

    def extent(self) -> tuple[int, int] | None:
        array = self.array
        if not array.size or array.dtype.hasobject:
            return None
        if self.address and array.flags.forc:
            return self.address, self.address + array.nbytes
        return extent_of(array.__array_interface__["data"][0], array.shape, array.strides, array.itemsize)

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        if (memory := self.memory()) is not None:
            return nullcontext(memory[start:stop])
        return gathering(self.array, self.dtype, start, stop)

    def writing(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        return scattering(self.array, self.dtype, start, stop)


class _StringsPlace(_ArrayPlace):
    """The place of an array of strings of any length, which pass through one packed buffer."""

    __slots__ = ("packed",)

    def __init__(self, target: Array, spec: Spec, packed: Buffer | None = None) -> None:
        super().__init__(target, spec)
        self.packed = packed

    @property
    def nbytes(self) -> int:
        return len(self.memory())

    def memory(self) -> memoryview:
        return self.packed.data if self.packed else memoryview(b"")

    def accepts(self, spec: Spec) -> bool:
        # Stored bytes need not be valid text, so an array of text refuses them. Strings from other formats
        # have no traits to say which they are, and are accepted.
        holds_bytes = "framework" in spec.traits and "text" not in spec.traits
        return super().accepts(spec) and not (holds_bytes and self.array.dtype != STRING)

    def prepare(self, stored: Tensor) -> Sink:
        super().prepare(stored)
        self.packed = Buffer.empty(stored.spec, stored.nbytes)
        return self.packed

    def result(self, builder: Builder) -> Any:
        if self.packed:
            strings = array_of(self.packed.data, STRING, self.shape)
            if "text" in self.packed.spec.traits or self.array.dtype != STRING:
                strings.flat[:] = [string.decode(errors="surrogatepass") for string in strings.flat]
            self.array[...] = strings
        return super().result(builder)


def extent_of(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Returns the lowest address of a strided array's memory, and the address after the highest."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = sum(min(0, each) for each in reaches)
    above = sum(max(0, each) for each in reaches)
    return address + below, address + above + itemsize


def is_broadcast(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Says whether several elements share one address, so that they cannot take different values."""
    return 0 not in shape and any(
        stride == 0 and length > 1 for length, stride in zip(shape, strides, strict=True)
    )


def describe_array(array: Array, key: str, walk: Walk) -> TensorPlace:
    """Returns the place of an array, which all identical writable views of its memory share."""
    if type(array) not in (np.ndarray, np.memmap, np.recarray, np.matrix):
        raise CannotStore(
            f"a {type(array).__name__} may hold more than its values, such as a mask or a unit. "
            "Store those as plain arrays."
        )
    if array.dtype.kind in "OT":
        return walk.share(id(array), _describe_strings(array, walk), key)
    place = _ArrayPlace(array, _spec(array.dtype, array.shape))
    if not array.size or not place._is_writable():
        return walk.share(id(array), place, key)
    address = place.address = array.__array_interface__["data"][0]
    return walk.share((place.spec, array.strides), place, key, address)


@lru_cache(maxsize=4096)
def _spec(dtype: DType, shape: tuple[int, ...]) -> Spec:
    try:
        described = describe_dtype(dtype)
    except UnsupportedError as error:
        raise CannotStore(f"{error}. Convert the array to another dtype.") from None
    stored = little_endian(dtype)
    traits = {"framework": "numpy"} | ({} if stored == dtype else {"byte_order": described})
    return Spec(stored, shape, traits)


def _describe_strings(array: Array, walk: Walk) -> TensorPlace:
    if not walk.saving:
        # An array that is about to be filled may hold anything, so its items are not checked.
        return _StringsPlace(array, Spec(STRING, array.shape))
    items = np.asarray(array).astype(object).ravel().tolist()
    traits = {"framework": "numpy"}
    if array.dtype.kind == "T" or (items and all(isinstance(item, str) for item in items)):
        traits["text"] = "object" if array.dtype == STRING else "StringDType"
        items = [item.encode(errors="surrogatepass") if isinstance(item, str) else None for item in items]
    if not all(isinstance(item, bytes) for item in items):
        raise CannotStore("an array of objects must hold only str or only bytes. Use a list instead.")
    spec = Spec(STRING, array.shape, traits)
    return _StringsPlace(array, spec, Buffer(spec, pack_strings(items)))


def new_array(spec: Spec) -> TensorPlace:
    """Allocates an array for a stored tensor, with the byte order or the type of string that was saved."""
    if spec.dtype == STRING:
        is_supported = hasattr(getattr(np, "dtypes", None), "StringDType")
        has_own_dtype = is_supported and spec.traits.get("text") == "StringDType"
        return _StringsPlace(np.empty(spec.shape, "T" if has_own_dtype else STRING), spec)
    dtype = parse_dtype(spec.traits["byte_order"]) if "byte_order" in spec.traits else spec.dtype
    return _ArrayPlace(np.ndarray(spec.shape, dtype), spec)
