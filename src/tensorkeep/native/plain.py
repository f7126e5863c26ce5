"""Encodes plain values as JSON, with their exact types and bits.

A value that JSON holds exactly stands as itself. Any other is an object whose one member names the type.
"""

import math
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.native.checks import require
from tensorkeep.native.standard_values import CODECS, Codec
from tensorkeep.tree.dtypes import describe_dtype, parse_dtype
from tensorkeep.tree.values import Symbol, class_name

_EXACT_IN_JSON = 2**53


def encode(value: Any) -> Any:
    """Returns a plain value as data that `json.dumps` takes."""
    kind = type(value)
    if kind is str:
        if value.isascii() or is_unicode(value):
            return value
        return {"str": value.encode(errors="surrogatepass").hex()}
    if kind is int:
        return value if abs(value) < _EXACT_IN_JSON else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if value is None or kind is bool:
        return value
    if kind is list:
        return list(map(encode, value))
    if kind in (tuple, set, frozenset):
        return {kind.__name__: list(map(encode, value))}
    if kind is dict:
        return {"dict": [[encode(name), encode(item)] for name, item in value.items()]}
    if kind is Symbol:
        return {"symbol": list(map(encode, value))}
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, PurePath):
        flavour = "windows_path" if isinstance(value, PureWindowsPath) else "posix_path"
        return {"path" if isinstance(value, Path) else flavour: encode(str(value))}
    if codec := CODECS.get(class_name(kind)):
        return {codec.tag: encode(codec.parts(value))}
    if kind is np.str_:
        return {"numpy_str": encode(value[:])}
    if kind is np.bytes_:
        return {"numpy_bytes": value[:].hex()}
    if isinstance(value, np.dtype):
        return {"numpy_dtype": describe_dtype(value)}
    return {"numpy": [describe_dtype(value.dtype), value.tobytes().hex()]}


def are_equal(one: Any, other: Any) -> bool:
    """Says whether two values are stored alike. The order of sets, which differs by process, is ignored."""
    return bool(_with_sorted_sets(encode(one)) == _with_sorted_sets(encode(other)))


def _with_sorted_sets(data: Any) -> Any:
    if type(data) is list:
        return list(map(_with_sorted_sets, data))
    if type(data) is not dict:
        return data
    inner = {tag: _with_sorted_sets(content) for tag, content in data.items()}
    return {
        tag: sorted(each, key=repr) if tag in ("set", "frozenset") else each for tag, each in inner.items()
    }


def is_unicode(text: str) -> bool:
    """Says whether the string is free of surrogates, which JSON would refuse or join."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def decode(data: Any) -> Any:
    """Undoes `encode`. Raises `UnsupportedError` for a type that this release does not know."""
    if type(data) is list:
        return [decode(item) if type(item) in (list, dict) else item for item in data]
    if type(data) is not dict:
        return data
    ((tag, content),) = data.items()
    if tag not in _DECODERS:
        raise UnsupportedError(f"values of the type {tag!r} are not known to this release")
    return _DECODERS[tag](content)


def _numpy_scalar(content: Any) -> Any:
    dtype, data = parse_dtype(content[0]), bytes.fromhex(content[1])
    require(len(data) == dtype.itemsize and not dtype.hasobject, "a scalar has the wrong size")
    return np.ndarray((), dtype, data)[()]


def _symbol(content: Any) -> Symbol:
    symbol = Symbol(*decode(content))
    require(type(symbol.class_name) is type(symbol.name) is str, "a symbol has no name")
    return symbol


def _standard(codec: Codec, content: Any) -> Any:
    return codec.made(decode(content))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "str": lambda content: bytes.fromhex(content).decode(errors="surrogatepass"),
    "int": lambda content: int(content, 16),
    "float": lambda content: struct.unpack(">d", int(content, 16).to_bytes(8, "big"))[0],
    "tuple": lambda content: tuple(decode(content)),
    "set": lambda content: set(decode(content)),
    "frozenset": lambda content: frozenset(decode(content)),
    "dict": lambda content: dict(decode(content)),
    "symbol": _symbol,
    "complex": lambda content: complex(*decode(content)),
    "bytes": bytes.fromhex,
    "path": lambda content: Path(decode(content)),
    "posix_path": lambda content: PurePosixPath(decode(content)),
    "windows_path": lambda content: PureWindowsPath(decode(content)),
    "numpy_str": lambda content: np.str_(decode(content)),
    "numpy_bytes": lambda content: np.bytes_(bytes.fromhex(content)),
    "numpy_dtype": parse_dtype,
    "numpy": _numpy_scalar,
    **{codec.tag: partial(_standard, codec) for codec in CODECS.values()},
}
