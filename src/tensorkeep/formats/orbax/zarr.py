"""Parses the metadata of an array in zarr's format, of version 2 or 3."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.dtypes import DType, little_endian, parse_dtype

_COMPRESSORS = ("zstd", "gzip", "zlib", "blosc", "bz2")
_CODECS = (*_COMPRESSORS, "bytes", "transpose", "crc32c")
_NUMBER = re.compile(r"bool|(u?int|b?float|complex)\d\w*")

Shape = tuple[int, ...]


class Header(NamedTuple):
    """What is needed to find an array's chunks and decode them."""

    dtype: DType
    shape: Shape
    chunk: Shape
    decoding: dict[str, Any]
    """The metadata of an array of one such chunk."""
    compression: str | None
    """The name of the last codec that a chunk has passed through, unless it is stored as it is."""
    fill: Any
    """What a chunk that was left out is full of. If it is `None`, no chunk is ever left out."""
    key_start: tuple[str, ...]
    separator: str
    shard: Shape | None = None
    """In version 3, the shape of the group of chunks that one key holds, along with their index."""
    index_is_first: bool = False
    index_has_checksum: bool = False

    def key(self, position: Shape) -> str:
        """Returns the key of the chunk or shard at a position in their grid."""
        return self.separator.join([*self.key_start, *map(str, position)]) or "0"


def of_version_2(record: dict[str, Any]) -> Header:
    """Parses a `.zarray`."""
    code, compressor = record["dtype"], record["compressor"]
    if type(code) is str and re.fullmatch(r"[<>|][biufc]\d\d?", code):
        dtype = little_endian(np.dtype(code))
    else:
        dtype = _named_dtype(code)
    compression = compressor and compressor["id"]
    if record.get("filters") or compression not in (None, *_COMPRESSORS):
        raise UnsupportedError(f"it is encoded by {record.get('filters') or compression!r:.80}")
    shape = limits.checked_shape(record["shape"], dtype)
    chunk = _cell(record["chunks"], shape, dtype)
    decoding = {name: record[name] for name in ("dtype", "compressor", "order", "chunks")}
    decoding |= {"shape": chunk, "fill_value": None, "filters": None, "zarr_format": 2}
    separator = _separator(record.get("dimension_separator", "."))
    return Header(dtype, shape, chunk, decoding, compression, record["fill_value"], (), separator)


def of_version_3(record: dict[str, Any]) -> Header:
    """Parses a `zarr.json`."""
    dtype = _named_dtype(record["data_type"])
    shape = limits.checked_shape(record["shape"], dtype)
    if record["chunk_grid"]["name"] != "regular" or record.get("storage_transformers"):
        raise UnsupportedError("its chunks do not lie on a regular grid")
    chunk = _cell(record["chunk_grid"]["configuration"]["chunk_shape"], shape, dtype)
    codecs, sharding = record["codecs"], {}
    if _names(codecs) == ["sharding_indexed"]:
        options = codecs[0]["configuration"]
        shard, chunk, codecs = chunk, _cell(options["chunk_shape"], shape, dtype), options["codecs"]
        index = options["index_codecs"]
        if any(outer % inner for outer, inner in zip(shard, chunk, strict=True)):
            raise Damage("an array's chunks do not divide its shards")
        if _names(index) not in (["bytes"], ["bytes", "crc32c"]) or "big" in str(index):
            raise UnsupportedError(f"the index of its shards is encoded by {index!r:.80}")
        sharding = {
            "shard": shard,
            "index_is_first": options.get("index_location") == "start",
            "index_has_checksum": len(index) == 2,
        }
    if unknown := [name for name in _names(codecs) if name not in _CODECS]:
        raise UnsupportedError(f"it is encoded by {unknown[0]!r:.80}")
    last = _names(codecs)[-1]
    grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
    decoding = {"shape": chunk, "chunk_grid": grid, "codecs": codecs, "data_type": record["data_type"]}
    keys = record["chunk_key_encoding"]
    start, separator = {"default": (("c",), "/"), "v2": ((), ".")}[keys["name"]]
    separator = _separator(keys.get("configuration", {}).get("separator", separator))
    compression = None if last == "bytes" else last
    return Header(
        dtype, shape, chunk, decoding, compression, record["fill_value"], start, separator, **sharding
    )


def _names(codecs: list[Any]) -> list[str]:
    return [codec if type(codec) is str else codec["name"] for codec in codecs]


def _named_dtype(name: Any) -> DType:
    if type(name) is not str or not _NUMBER.fullmatch(name):
        raise UnsupportedError(f"its dtype {name!r:.40} is not a number's")
    return parse_dtype(name)


def _cell(lengths: Any, shape: Shape, dtype: DType) -> Shape:
    """Returns the checked shape of a chunk or a shard."""
    cell = limits.checked_shape(lengths, dtype)
    if len(cell) != len(shape) or 0 in cell:
        raise Damage(f"an array of the shape {list(shape)} cannot have chunks of {list(cell)}")
    return cell


def _separator(text: Any) -> str:
    if text not in (".", "/"):
        raise Damage(f"an array's keys cannot be parted by {text!r:.20}")
    return str(text)
