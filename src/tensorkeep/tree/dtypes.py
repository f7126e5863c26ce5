"""Element types: their stored names, and how arrays of each turn into bytes and back."""

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkeep.errors import CorruptError, UnsupportedError

DType = np.dtype[Any]
Array = np.ndarray[Any, DType]

STRING: DType = np.dtype(object)
"""Byte strings of any length. Each is stored as an 8-byte length and its bytes."""

_NUMBERS = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# In these names the number counts bits, as on model weights. NumPy would read "f16" as sixteen bytes.
_SHORT_NAMES = {
    **{f"{start}{bits}": f"float{bits}" for start in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
}
_SIZED = re.compile(r"[SUV]\d{1,9}|(datetime64|timedelta64)(\[\d*[a-zA-Z]+\])?")


def describe_dtype(dtype: DType) -> Any:
    """Returns a dtype as JSON data. Raises `UnsupportedError` unless it can be rebuilt from that."""
    described = _describe(dtype)
    if parse_dtype(described) != dtype or (dtype.hasobject and dtype != STRING):
        raise UnsupportedError(f"the dtype {dtype} cannot be stored")
    return described


def _describe(dtype: DType) -> Any:
    if dtype.names is not None and dtype.fields is not None:
        fields = [[name, _describe(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
        return {"fields": fields, "itemsize": dtype.itemsize}
    if dtype.subdtype is not None:
        return {"base": _describe(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
    if dtype == STRING:
        return "string"
    order = ">" if dtype.byteorder == ">" else ""
    if issubclass(dtype.type, np.flexible):
        return order + dtype.str[1:]
    if dtype.type in (np.longdouble, np.clongdouble) and dtype.name not in _NUMBERS:
        # "float128" means different bits on x86 and on Arm; the mantissa tells them apart.
        return f"{order}{dtype.name}/{np.finfo(dtype).nmant}"
    return order + dtype.name


def parse_dtype(described: Any) -> DType:
    """Rebuilds a dtype from what `describe_dtype` returns. Raises `UnsupportedError` if it is unknown."""
    if isinstance(described, dict):
        if "base" in described:
            return np.dtype((parse_dtype(described["base"]), tuple(described["shape"])))
        fields = described["fields"]
        formats = [parse_dtype(field[1]) for field in fields]
        if any(format.hasobject for format in formats):
            raise UnsupportedError("records that hold Python objects cannot be stored")
        names, offsets = [field[0] for field in fields], [field[2] for field in fields]
        return np.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": described["itemsize"]}
        )
    if described.startswith(">"):
        return parse_dtype(described[1:]).newbyteorder(">")
    if described == "string":
        return STRING
    if described in _NUMBERS or _SIZED.fullmatch(described):
        return np.dtype(str(described))
    for extended in (np.dtype(np.longdouble), np.dtype(np.clongdouble)):
        if described == _describe(extended):
            return extended
    import ml_dtypes

    scalar = vars(ml_dtypes).get(described)
    if isinstance(scalar, type) and issubclass(scalar, np.generic):
        return np.dtype(scalar)
    raise UnsupportedError(f"the dtype {described} is not known to NumPy or ml_dtypes on this machine")


def as_dtype(dtype: Any) -> DType:
    """Returns the little-endian NumPy dtype for a dtype, a dtype's name, or another framework's dtype."""
    name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name.lower(), name) if isinstance(dtype, str) else name
    if dtype is not None:  # NumPy would take `None` for float64.
        for parse in (lambda: parse_dtype(name), lambda: np.dtype(dtype)):
            with suppress(TypeError, AttributeError, UnsupportedError):
                return little_endian(parse())
    raise TypeError(
        f"{dtype!r} is no dtype of NumPy or ml_dtypes, nor has it a counterpart there. Give one such as "
        "'float32' or 'bfloat16'."
    )


def is_float(dtype: DType) -> bool:
    """Says whether the dtype is a real float type, those of ml_dtypes included."""
    return dtype.name.startswith(("float", "bfloat"))


def little_endian(dtype: DType) -> DType:
    """Returns the dtype in the byte order in which tensors are stored."""
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("<")


def bytes_of(array: Array) -> memoryview:
    """Returns the memory of a C-contiguous array as flat bytes, without a copy."""
    # The buffer protocol refuses bfloat16, dates and their like, so the array is viewed as uint8.
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(bytearray())


def array_of(data: memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Returns flat bytes as an array. It shares their memory, unless it holds strings."""
    if dtype != STRING:
        return np.ndarray(shape, dtype, data)
    strings = np.empty(math.prod(shape), object)
    position = 0
    for index in range(strings.size):
        start = position + 8
        position = start + int.from_bytes(data[position:start], "little")
        strings[index] = bytes(data[start:position])
    if position != len(data):
        raise CorruptError("The lengths in an array of strings do not add up. Use another checkpoint.")
    return strings.reshape(shape)


def pack_strings(strings: list[bytes]) -> memoryview:
    """Returns the stored form of byte strings: for each, an 8-byte length and its bytes."""
    return memoryview(b"".join(len(string).to_bytes(8, "little") + string for string in strings))
