"""Reads one data file, checking every chunk."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from tensorkeep.native.checks import CHECKSUM_BYTES, checksum
from tensorkeep.native.chunks import Span, batches
from tensorkeep.storage import FileReader
from tensorkeep.storage.litter import size_finding
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import CHUNK_BYTES, Tensor

Piece = tuple[int, int, "DataFile", int, int]
"""A run of a tensor's bytes: its start and stop, its file, and its offset and first chunk in that file."""

_REQUEST_BYTES = 8 << 20


class DataFile:
    """One data file of an open checkpoint. `record` is what its writer's index says of it.

    Its methods raise `Damage`, which `Reader.reporting` turns into the user's error.
    """

    def __init__(self, name: str, record: Any, handle: FileReader | None) -> None:
        self.name = name
        self.header_size: int = record["header_size"]
        self.checksums = bytes.fromhex(record["checksums"])
        # The reader fills these in: the file's size, and each piece's tensor, offset and first chunk.
        self.size = 0
        self.tensors: Sequence[Tensor] = []
        self.starts: list[int] = record["starts"]
        self.sizes: list[int] = record["sizes"]
        self.offsets = array("q")  # They count from the end of the header.
        self.first_chunks = array("q")
        self.header_checksum = bytes.fromhex(record["header_checksum"])
        self._is_checked = False
        self.handle = handle  # `None` if the file is missing

    def piece(self, number: int) -> Piece:
        """Returns one of its pieces. They are kept as columns, since tuples would outweigh small tensors."""
        start, offset = self.starts[number], self.header_size + self.offsets[number]
        return start, start + self.sizes[number], self, offset, self.first_chunks[number]

    def check_size(self) -> FileReader:
        """Returns the open file. Raises if it is missing, or has another size than the index says."""
        if self.handle is None:
            raise Damage(f"{self.name} is missing", self.tensors)
        if self.handle.size != self.size:
            raise Damage(size_finding(self.name, self.handle, self.size), self.tensors)
        return self.handle

    def check_once(self) -> None:
        """Checks the size and the header, but only once, since one source may serve many small restores."""
        if not self._is_checked:
            self.check_header()
            self._is_checked = True

    def check_header(self) -> bytearray:
        """Returns the safetensors header. Raises if it fails its checksum."""
        file = self.check_size()
        try:
            header = file.read(0, self.header_size)
        except Damage:
            header = bytearray()
        if checksum(header) != self.header_checksum:
            raise Damage(f"the header of {self.name} fails its checksum")
        return header

    def contents(self) -> Iterator[memoryview]:
        """Yields the whole file, checked, front to back. Each part has memory of its own."""
        self.check_size().expect([(0, self.size)])
        yield memoryview(self.check_header())
        offset, chunk = self.header_size, 0
        for sizes in self._chunk_sizes():
            data = memoryview(bytearray(sum(sizes)))
            stops = accumulate(sizes)
            self.read(
                offset, chunk, [(data[stop - n : stop], n) for n, stop in zip(sizes, stops, strict=True)]
            )
            yield data
            offset, chunk = offset + len(data), chunk + len(sizes)

    def _chunk_sizes(self) -> Iterator[list[int]]:
        """Yields the sizes of the file's chunks, in lists that add up to about `CHUNK_BYTES`."""
        sizes, total = [], 0
        for tensor, size in zip(self.tensors, self.sizes, strict=True):
            step = tensor.spec.chunk_bytes
            for at in range(0, size, step):
                sizes.append(min(step, size - at))
                total += sizes[-1]
                if total >= CHUNK_BYTES:
                    yield sizes
                    sizes, total = [], 0
        if sizes:
            yield sizes

    def read(self, offset: int, chunk: int, spans: Iterable[Span]) -> None:
        """Fills the spans from consecutive chunks, the first of which has this offset and number."""
        file = self.check_size()
        for batch in batches(spans, _REQUEST_BYTES if file.is_remote else CHUNK_BYTES):
            try:
                file.read_into(offset, batch)
            except Damage as damage:
                raise Damage(damage.finding, self.tensors) from None
            if b"".join(map(checksum, batch)) != self.expected(chunk, len(batch)):
                bad = [at for at, data in enumerate(batch, chunk) if checksum(data) != self.expected(at, 1)]
                owners = [self.tensors[bisect_right(self.first_chunks, at) - 1] for at in bad]
                raise Damage(f"{self.name} fails its checksum", owners)
            offset += sum(map(len, batch))
            chunk += len(batch)

    def expected(self, chunk: int, count: int) -> bytes:
        """Returns the checksums of consecutive chunks, joined."""
        return self.checksums[chunk * CHECKSUM_BYTES : (chunk + count) * CHECKSUM_BYTES]
