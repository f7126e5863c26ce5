"""The record of a Trainer's checkpoint: the checksums of its files, and what else it consists of."""

from __future__ import annotations

import json
from bisect import bisect_right
from contextlib import closing
from itertools import accumulate
from typing import Any, NamedTuple

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.files import File
from tensorkeep.formats.common.location import Location
from tensorkeep.native import documents, manifest
from tensorkeep.native.checks import CHECKSUM_BYTES, checksum, damaged, parsing, require
from tensorkeep.storage import FileReader, Folder
from tensorkeep.storage.litter import size_finding
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import CHUNK_BYTES

NAME = "tensorkeep.json"
STATE = "tensorkeep"
"""The subfolder with the checkpoint in our own format."""


class Chunks:
    """The sizes and checksums of the consecutive chunks of one file."""

    def __init__(self, sizes: list[int] | None = None, checksums: str = "") -> None:
        self.sizes, self.checksums = sizes or [], bytearray.fromhex(checksums)
        require(len(self.sizes) * CHECKSUM_BYTES == len(self.checksums), "the checksums do not cover a file")
        require(all(type(size) is int and size > 0 for size in self.sizes), "a size is impossible")

    def add(self, data: bytes | bytearray | memoryview) -> None:
        """Notes further bytes of the file. They begin a chunk, so no two tensors share one."""
        view = memoryview(data)
        for at in range(0, len(view), CHUNK_BYTES):
            self.sizes.append(len(chunk := view[at : at + CHUNK_BYTES]))
            self.checksums += checksum(chunk)

    @classmethod
    def of_synced(cls, at: Location) -> Chunks:
        """Makes a file that another library has written durable, and returns its checksums."""
        chunks = cls()
        with closing(at.open()) as file:
            file.flush()
            for offset in range(0, file.size, CHUNK_BYTES):
                chunks.add(file.read(offset, min(CHUNK_BYTES, file.size - offset)))
        return chunks


class Record(NamedTuple):
    """The contents of `tensorkeep.json`."""

    save_id: str  # that of the checkpoint in the subfolder
    files: dict[str, Chunks]  # by their paths in the folder, with "/"
    abandons: dict[str, str]  # the later checkpoints that were there when it was saved, with their identities

    def encoded(self) -> bytes:
        files = {
            name: {"sizes": chunks.sizes, "checksums": chunks.checksums.hex()}
            for name, chunks in sorted(self.files.items())
        }
        return manifest.seal({"id": self.save_id, "abandons": self.abandons, "files": files})


def read_record(folder: Folder) -> Record:
    """Returns a checkpoint's record. Raises `CorruptError` if it is missing or damaged."""
    try:
        data = documents.read_sealed(folder, NAME)
    except (FileNotFoundError, NotADirectoryError):
        raise damaged(folder, f"{NAME} is missing") from None
    if not documents.is_sealed(data):
        raise damaged(folder, documents.finding(NAME, data))
    with parsing(folder, NAME):
        found: Any = json.loads(data)
        if found["version"] != manifest.VERSION:
            raise UnsupportedError(f"it has format version {found['version']!r:.20}")
        files = {name: Chunks(each["sizes"], each["checksums"]) for name, each in found["files"].items()}
        return Record(found["id"], files, dict(found["abandons"]))


class CheckedFile(File):
    """An open file whose every read is checked against the record."""

    def __init__(self, file: File, chunks: Chunks) -> None:
        reader: FileReader = file.extent(0, 0)[0]
        super().__init__(file.at, reader)
        self._starts, self._checksums = [0, *accumulate(chunks.sizes)], chunks.checksums
        if self.size != self._starts[-1]:
            raise Damage(size_finding(self.name, reader, self._starts[-1]))

    def read_into(self, offset: int, data: memoryview) -> None:
        self.require(offset, len(data))
        at, end = offset, offset + len(data)
        while at < end:
            number = bisect_right(self._starts, at) - 1
            start, stop = self._starts[number : number + 2]
            is_inside = offset <= start and stop <= end
            chunk = data[start - offset : stop - offset] if is_inside else memoryview(bytearray(stop - start))
            super().read_into(start, chunk)
            if checksum(chunk) != self._checksums[number * CHECKSUM_BYTES : (number + 1) * CHECKSUM_BYTES]:
                raise Damage(f"{self.name} fails its checksum")
            if not is_inside:
                data[at - offset : min(stop, end) - offset] = chunk[at - start : end - start]
            at = stop

    def verify(self) -> None:
        """Reads all of it."""
        scratch = memoryview(bytearray(max(map(int.__sub__, self._starts[1:], self._starts), default=0)))
        for start, stop in zip(self._starts, self._starts[1:], strict=False):
            self.read_into(start, scratch[: stop - start])
