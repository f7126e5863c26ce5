"""Reads one data file, checking every chunk."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from tensorkeep.formats.native.checks import CHECKSUM_BYTES, checksum
from tensorkeep.formats.native.chunks import Span, batches
from tensorkeep.source.entry import CHUNK_BYTES, Tensor
from tensorkeep.storage import FileReader, Folder

_REQUEST_BYTES = 8 << 20


class BadFile(Exception):
    """What is wrong with one file. The reader adds the keys, and makes a `CorruptError` of it."""

    def __init__(self, finding: str, tensors: Sequence[Tensor] = ()) -> None:
        self.finding = finding
        self.tensors = tensors


class DataFile:
    def __init__(self, folder: Folder, name: str, record: Any) -> None:
        self.name = name
        self.header_size: int = record["header_size"]
        self.checksums = bytes.fromhex(record["checksums"])
        # Filled in from the index: the file's size, and each piece's tensor, size and first chunk.
        self.size = 0
        self.tensors: Sequence[Tensor] = []
        self.sizes: list[int] = record["sizes"]
        self.first_chunks: list[int] = []
        self._header_checksum = bytes.fromhex(record["header_checksum"])
        self._is_checked = False
        # Opened at once, so that the values outlive the checkpoint's replacement or deletion.
        self.handle: FileReader | None
        try:
            self.handle = folder.open(name)
        except FileNotFoundError:
            self.handle = None

    def check_size(self) -> FileReader:
        if self.handle is None:
            raise BadFile(f"{self.name} is missing", self.tensors)
        if self.handle.size != self.size:
            raise BadFile(f"{self.name} has {self.handle.size} bytes instead of {self.size}", self.tensors)
        return self.handle

    def check_once(self) -> None:
        """For restores, of which many small ones may come from one source."""
        if not self._is_checked:
            self.check_header()
            self._is_checked = True

    def check_header(self) -> bytearray:
        try:
            header = self.check_size().read(0, self.header_size)
        except EOFError:
            header = bytearray()
        if checksum(header) != self._header_checksum:
            raise BadFile(f"the header of {self.name} fails its checksum")
        return header

    def contents(self) -> Iterator[memoryview]:
        """The whole file, checked, front to back. Each part has memory of its own."""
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
        """In lists of about one chunk's worth."""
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
            except EOFError:
                raise BadFile(f"{self.name} was cut short while it was open", self.tensors) from None
            if b"".join(map(checksum, batch)) != self._expected(chunk, len(batch)):
                bad = [at for at, data in enumerate(batch, chunk) if checksum(data) != self._expected(at, 1)]
                owners = [self.tensors[bisect_right(self.first_chunks, at) - 1] for at in bad]
                raise BadFile(f"{self.name} fails its checksum", owners)
            offset += sum(map(len, batch))
            chunk += len(batch)

    def _expected(self, chunk: int, count: int) -> bytes:
        return self.checksums[chunk * CHECKSUM_BYTES : (chunk + count) * CHECKSUM_BYTES]


def announce(pieces: Iterable[tuple[int, int, DataFile, int, int]]) -> None:
    """Tells each file which pieces are about to be read, so that it can join its requests."""
    ranges: dict[DataFile, list[tuple[int, int]]] = defaultdict(list)
    for start, stop, file, offset, _ in pieces:
        ranges[file].append((offset, stop - start))
    for file, some in ranges.items():
        file.check_size().expect(some)
