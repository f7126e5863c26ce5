"""The JSON files of our format: how they get their checksum, and how they are read back."""

from __future__ import annotations

import json
from contextlib import closing, suppress
from typing import Any

from xxhash import xxh3_128

from tensorkeep.native.checks import checksum
from tensorkeep.storage import FileReader, Folder, litter

SEAL = b'{"checksum":"%s",'
_SEAL_BYTES = len(SEAL % (b"0" * 32))
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
MOST_UNCHECKED_BYTES = 16 << 20
"""A larger file is held in memory only once its checksum has shown that it is ours."""


def to_json(data: Any) -> bytes:
    """Returns compact JSON, and refuses NaN, which other parsers do not take."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


def sealed(members: dict[str, Any]) -> bytes:
    """Returns JSON whose first member is the checksum of every byte that follows it."""
    rest = to_json(members)[1:]
    return SEAL % checksum(rest).hex().encode() + rest


def is_sealed(data: bytes | bytearray) -> bool:
    """Says whether the bytes match the checksum at their start."""
    return data[:_SEAL_BYTES] == SEAL % checksum(memoryview(data)[_SEAL_BYTES:]).hex().encode()


def as_written(data: bytearray) -> bytearray:
    """Undoes what an editor or a commit hook may have done to our JSON, which is one line of ASCII.

    That is a last line end, a byte order mark, or indentation. The checksum then shows if it was all.
    """
    if b"\n" not in data and not data.startswith(_BYTE_ORDER_MARK):
        return data
    trimmed = data.removeprefix(_BYTE_ORDER_MARK).strip()
    if b"\n" in trimmed and len(trimmed) <= MOST_UNCHECKED_BYTES:
        with suppress(ValueError, RecursionError):
            return bytearray(to_json(json.loads(trimmed)))
    return trimmed


def read_sealed(folder: Folder, name: str) -> bytearray:
    """Returns a file's bytes as they were written, for `is_sealed`. Of a large bad one, only its start."""
    with closing(folder.open(name)) as file:
        if file.size > MOST_UNCHECKED_BYTES and not _is_large_and_sealed(file):
            return file.read(0, 4096)
        return as_written(file.read(0, file.size))


def _is_large_and_sealed(file: FileReader) -> bool:
    head, tail = file.read(0, 64), file.read(file.size - 64, 64)
    start = len(_BYTE_ORDER_MARK) if head.startswith(_BYTE_ORDER_MARK) else 0
    if not head.startswith(SEAL.partition(b"%")[0], start):
        return False
    state, end = xxh3_128(), file.size - len(tail) + len(tail.rstrip())
    for at in range(start + _SEAL_BYTES, end, MOST_UNCHECKED_BYTES):
        state.update(file.read(at, min(MOST_UNCHECKED_BYTES, end - at)))
    return head.startswith(SEAL % state.hexdigest().encode(), start)


def finding(name: str, data: bytes | bytearray) -> str:
    """Returns a clause that says why a file that `read_sealed` has returned is not as it was written."""
    if data.startswith(litter.LFS_POINTER):
        return f"{name} {litter.LFS_FINDING}"
    is_cut = not data.endswith(b"}") and len(data) != 4096
    return f"{name} fails its checksum{', and seems to be cut short' if is_cut else ''}"
