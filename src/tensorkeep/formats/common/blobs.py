"""Runs of bytes in a file, which may have one checksum over them all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from tensorkeep.formats.common.files import File
from tensorkeep.storage.open_files import Damage

_ONES = 0xFFFFFFFF
_CHUNK_BYTES = 256 << 10  # A chunk stays in the CPU's cache between the read and the checksum.


class Crc(NamedTuple):
    """A 32-bit CRC: how to compute it, and the value that the file says it has."""

    update: Callable[[memoryview, int], int]  # takes more bytes, and the value so far, which starts at 0
    expected: int

    def joined(self, parts: Iterable[tuple[int, int]]) -> int:
        """Returns the CRC of consecutive parts, from the CRC and the size of each."""
        polynomial = self.update(memoryview(b"\x80"), _ONES) ^ _ONES
        total = 0
        for value, size in parts:
            total = _times(total, _shift_by(size, polynomial), polynomial) ^ value
        return total


def _times(a: int, b: int, polynomial: int) -> int:
    """Multiplies two polynomials over GF(2), modulo a third. The highest bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b if a >> bit & 1 else 0
        b = b >> 1 ^ (polynomial if b & 1 else 0)
    return product


@lru_cache(maxsize=64)
def _shift_by(size: int, polynomial: int) -> int:
    """Returns x to the power of 8 * size, which is what appending that many bytes multiplies a CRC by."""
    if size <= 1:
        return 1 << 31 - 8 * size
    half = _shift_by(size // 2, polynomial)
    return _times(_times(half, half, polynomial), _shift_by(size % 2, polynomial), polynomial)


class Blob:
    """A run of bytes in a file. Any thread can read any part of it, and each read checks what it returns.

    With a `crc`, the first read passes over the whole blob to check it. If only a part was wanted, it notes a
    checksum for each chunk, so that later reads need only their own chunks.
    """

    __slots__ = ("_chunk_sums", "_lock", "crc", "file", "offset", "size")

    def __init__(self, file: File, offset: int, size: int, crc: Crc | None = None) -> None:
        self.file = file
        self.offset = offset
        self.size = size
        self.crc = crc
        self._chunk_sums: list[int] | None = None
        self._lock = threading.Lock()

    @property
    def is_compressed(self) -> bool:
        return False

    def check(self) -> None:
        """Raises any damage that can be found without reading it."""
        self.file.require(self.offset, self.size)

    def read(self, start: int = 0, size: int | None = None) -> bytearray:
        """Returns `size` bytes from `start` on, or all the rest."""
        self.check()
        size = self.size - start if size is None else size
        self._require(start, size)
        self.read_into(start, memoryview(data := bytearray(size)))
        return data

    def peek(self, size: int) -> bytearray:
        """Returns its first bytes unchecked, for a header that a later read of the rest will check."""
        self.check()
        self._fetch(0, memoryview(data := bytearray(min(size, self.size))))
        return data

    def read_into(self, start: int, data: memoryview) -> None:
        """Fills `data` with the bytes from `start` on. Raises `Damage` if they fail the checksum."""
        self._require(start, len(data))
        if self.crc is None:
            return self._fetch(start, data)
        with self._lock:
            if self._chunk_sums is None:
                return self._read_through(self.crc, start, data)
        for at in range(start - start % _CHUNK_BYTES, start + len(data), _CHUNK_BYTES):
            if xxh3_64_intdigest(self._fetch_chunk(at, start, data)) != self._chunk_sums[at // _CHUNK_BYTES]:
                raise Damage(f"{self.file.name} changed while it was open")
        return None

    def reads_in_parts(self, start: int, data: memoryview, most: int) -> list[Callable[[], None]]:
        """Splits a `read_into` into calls of about `most` bytes. The last one to end checks the CRC."""
        crc = self.crc
        if self.is_compressed or (crc and not self.is_checked_by_reading(len(data))):
            return [partial(self.read_into, start, data)]
        if crc is None:
            return [
                partial(self.read_into, start + at, data[at : at + most]) for at in range(0, len(data), most)
            ]
        firsts = range(0, self.size, -(-most // _CHUNK_BYTES) * _CHUNK_BYTES)
        found: dict[int, tuple[int, int]] = {}

        def read_part(first: int) -> None:
            value, last = 0, min(first + firsts.step, self.size)
            for at in range(first, last, _CHUNK_BYTES):
                value = crc.update(self._fetch_chunk(at, start, data), value)
            found[first] = value, last - first
            if len(found) == len(firsts) and crc.joined(map(found.__getitem__, firsts)) != crc.expected:
                raise Damage(f"{self.file.name} fails its checksum")

        return [partial(read_part, first) for first in firsts]

    def pass_through(self, start: int, windows: Iterable[AbstractContextManager[memoryview]]) -> None:
        """Fills consecutive windows from `start` on, and reads no byte twice. The CRC is checked last."""
        assert self.crc
        value = self.crc.update(memoryview(self.peek(start)), 0)
        for window in windows:
            with window as data:
                self._require(start, len(data))
                self._fetch(start, data)
                start, value = start + len(data), self.crc.update(data, value)
        self._fetch(start, rest := memoryview(bytearray(self.size - start)))
        if self.crc.update(rest, value) != self.crc.expected:
            raise Damage(f"{self.file.name} fails its checksum")

    def is_checked_by_reading(self, size: int) -> bool:
        """Says whether it has a CRC, and `size` bytes are all of it but for a header or padding."""
        return self.crc is not None and self.size - size <= _CHUNK_BYTES

    def _require(self, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > self.size:
            raise Damage(f"a record in {self.file.name} has {self.size:,} bytes, and needs {start + size:,}")

    def _read_through(self, crc: Crc, start: int, data: memoryview) -> None:
        """Reads the whole blob to check its CRC, and fills `data` on the way."""
        is_partial = not self.is_checked_by_reading(len(data))
        value, sums = 0, []
        for at in range(0, self.size, _CHUNK_BYTES):
            chunk = self._fetch_chunk(at, start, data)
            value = crc.update(chunk, value)
            if is_partial:
                sums.append(xxh3_64_intdigest(chunk))
        if value != crc.expected:
            raise Damage(f"{self.file.name} fails its checksum")
        self._chunk_sums = sums or None

    def _fetch_chunk(self, at: int, start: int, data: memoryview) -> memoryview:
        """Returns the chunk at `at`, unchecked, and fills its part of `data`, which begins at `start`."""
        end, stop = min(at + _CHUNK_BYTES, self.size), start + len(data)
        if start <= at and end <= stop:
            self._fetch(at, chunk := data[at - start : end - start])
            return chunk
        self._fetch(at, chunk := memoryview(bytearray(end - at)))
        if (low := max(at, start)) < (high := min(end, stop)):
            data[low - start : high - start] = chunk[low - at : high - at]
        return chunk

    def _fetch(self, start: int, data: memoryview) -> None:
        """Reads bytes without checking them. A subclass overrides it, for example to decompress."""
        self.file.read_into(self.offset + start, data)
