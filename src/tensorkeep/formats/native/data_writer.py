"""Writes tensors into data files: one file a thread, front to back, straight from their memory."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import lru_cache
from itertools import groupby
from json.encoder import encode_basestring_ascii as quote
from threading import Event
from typing import Any

from tensorkeep.formats.native.checks import checksum
from tensorkeep.formats.native.chunks import Span, batches
from tensorkeep.formats.native.plain import is_unicode
from tensorkeep.source.entry import Entry, Spec, Tensor
from tensorkeep.storage import Folder

Piece = tuple[Tensor, int, int]
"""A tensor, and the start and stop of some of its bytes."""

_LEAST_FILE_BYTES = 8 << 20  # below this, one more file to sync costs more than its thread gains
_LEAST_SPLIT_BYTES = 64 << 20  # smaller tensors stay whole, which other tools find easier
_MOST_FILE_BYTES = 64 << 30  # so that an upload's parts stay small, and Mountpoint for S3 takes the file
_HEADER_ALIGNMENT = 64
_LONGEST_NAME = 1024

_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def share_out(tensors: Iterable[Tensor], most_files: int) -> list[list[Piece]]:
    """The pieces of each file, in order, with about as many bytes in each file."""
    sizes = [(tensor, tensor.nbytes) for tensor in tensors]
    total = sum(size for _, size in sizes)
    count = max(1, min(most_files, total // _LEAST_FILE_BYTES), -(-total // _MOST_FILE_BYTES))
    share = -(-total // count)
    files: list[list[Piece]] = [[]]
    room = share
    for tensor, size in sizes:
        start = 0
        while size - start > room and len(files) < count:
            step = tensor.spec.chunk_bytes
            if size >= _LEAST_SPLIT_BYTES and room >= step:
                files[-1].append((tensor, start, start + room // step * step))
                start, room = start + room // step * step, room % step
            elif room > (size - start) // 2:
                break
            files.append([])
            room += share
        files[-1].append((tensor, start, size))
        room -= size - start
    # safetensors allows no gaps, so only the order can keep every tensor aligned.
    return [sorted(pieces, key=lambda piece: -_element(piece[0].spec)[1]) for pieces in files if pieces]


def write_data_file(
    folder: Folder, name: str, pieces: list[Piece], keys: Mapping[Entry, str], stop: Event
) -> dict[str, Any]:
    """Writes one file durably, unless `stop` is set, and returns its checksums for the index."""
    return folder.persistently(lambda: _write_data_file(folder, name, pieces, keys, stop))


def _write_data_file(
    folder: Folder, name: str, pieces: list[Piece], keys: Mapping[Entry, str], stop: Event
) -> dict[str, Any]:
    header = _header(pieces, keys)
    checksums: list[bytes] = []
    with closing(folder.create(name, len(header) + sum(end - start for _, start, end in pieces))) as file:

        def write(spans: Iterable[Span], append: Callable[[list[memoryview]], None] = file.write) -> None:
            for batch in batches(spans):
                if stop.is_set():
                    raise InterruptedError("The save was abandoned.")
                append(batch)
                checksums.extend(map(checksum, batch))

        file.write([memoryview(header)])
        located = ((tensor, tensor.memory(), start, end) for tensor, start, end in pieces if end > start)
        for in_memory, run in groupby(located, lambda item: item[1] is not None):
            if in_memory:
                spans = ((data[start:end], each.spec.chunk_bytes) for each, data, start, end in run if data)
                write(spans, file.lend)
                continue
            for tensor, _, start, end in run:
                for window in tensor.windows(start, end):
                    with tensor.reading(*window) as data:
                        write([(data, tensor.spec.chunk_bytes)])
        file.finish()
    return {
        "header_size": len(header),
        "header_checksum": checksum(header).hex(),
        "checksums": b"".join(checksums).hex(),
    }


def _header(pieces: list[Piece], keys: Mapping[Entry, str]) -> bytes:
    """The safetensors header. It serves other tools; our reader goes by the index."""
    members = {"__metadata__": '"__metadata__":{"format":"pt"}'}
    offset = 0
    for tensor, start, stop in pieces:
        name, size = keys[tensor], stop - start
        if not name.isascii() and not is_unicode(name):
            name = ascii(name)
        if len(name) > _LONGEST_NAME:  # safetensors refuses a header of over 100 MB
            name = f"...{name[-_LONGEST_NAME // 4 :]}#{len(members)}"
        dtype, itemsize, shape = _element(tensor.spec)
        if size != tensor.nbytes:
            name, shape = f"{name}[{start // itemsize}:{stop // itemsize}]", None
        while name in members:
            name += "'"
        members[name] = (
            f'{quote(name)}:{{"dtype":"{dtype}","shape":{shape or [size // itemsize]},'
            f'"data_offsets":[{offset},{offset + size}]}}'
        )
        offset += size
    text = ("{" + ",".join(members.values()) + "}").encode()
    text = text.ljust(math.ceil((len(text) + 8) / _HEADER_ALIGNMENT) * _HEADER_ALIGNMENT - 8)
    return len(text).to_bytes(8, "little") + text


@lru_cache(maxsize=4096)
def _element(spec: Spec) -> tuple[str, int, str | None]:
    """The dtype, element size and shape in the header. A dtype that safetensors lacks is flat bytes."""
    if name := _SAFETENSORS_DTYPES.get(spec.dtype.name):
        return name, spec.dtype.itemsize, str(list(spec.shape))
    return "U8", 1, None
