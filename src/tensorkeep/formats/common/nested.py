"""Files that lie inside other files, or in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkeep.formats.common.archive import Member
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import File
from tensorkeep.storage import FileReader


class _Reader(FileReader):
    def __init__(self, read_into: Callable[[int, memoryview], None], size: int) -> None:
        self._read_into = read_into
        self.size = size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            self._read_into(offset, buffer)
            offset += len(buffer)

    def close(self) -> None:
        """Does nothing, since the outer file is closed by its owner."""


def file_in(member: Member, name: str) -> File:
    """Returns an archive's member as a file. Reads of it do not check the member's checksum."""
    return File(member.file.at.inside(name), _Reader(member.unchecked().read_into, member.size))


def blob_of(data: bytes, origin: File) -> Blob:
    """Returns a blob of bytes that have been parsed out of `origin`, which its errors then name."""

    def read_into(offset: int, buffer: memoryview) -> None:
        buffer[:] = data[offset : offset + len(buffer)]

    file = File(origin.at, _Reader(read_into, len(data)))
    file.name = origin.name
    return Blob(file, 0, len(data))
