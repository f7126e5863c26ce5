"""Reads zip files as blobs. `zipfile` parses only the directory, since its reads would copy each byte."""

from __future__ import annotations

import struct
import zipfile
from contextlib import closing
from weakref import WeakKeyDictionary

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.blobs import Blob, Crc
from tensorkeep.formats.common.crcs import crc32
from tensorkeep.formats.common.deflated import Deflated
from tensorkeep.formats.common.files import File, Files, Stream
from tensorkeep.formats.common.location import Location
from tensorkeep.storage.open_files import Damage

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<4s6xH10x")
_ENCRYPTED, _UTF8 = 0x1, 0x800
_READABLE_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_MARKS = 256  # points from which a deflated member can be read without going back to its start

# Several formats ask about one location in turn, and a directory may be large or remote.
_member_names: WeakKeyDictionary[Location, list[str]] = WeakKeyDictionary()


def is_zip(at: Location) -> bool:
    """Says whether a file begins as a zip file does."""
    return at.starts_with(b"PK\x03\x04", b"PK\x05\x06")


def member_names(at: Location) -> list[str]:
    """Returns the names in a file for which `is_zip` holds. Raises `CorruptError` if it is cut short."""
    if at not in _member_names:
        with closing(Files(at, "zip")) as files, files.parsing():
            _member_names[at] = list(Archive(files.open(at)).members)
    return _member_names[at]


class Member(Blob):
    """One file in an archive. Its offset is looked up on first use, so that a listing is one read."""

    __slots__ = ("_deflated", "_info")

    def __init__(self, file: File, info: zipfile.ZipInfo) -> None:
        super().__init__(file, -1, info.file_size, Crc(crc32, info.CRC))
        self._info = info
        self._deflated: Deflated | None = None

    @property
    def is_compressed(self) -> bool:
        return self._info.compress_type != zipfile.ZIP_STORED

    def check(self) -> None:
        if self.offset >= 0:
            return
        info, name = self._info, f"{self._info.filename!r} in {self.file.name}"
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _READABLE_COMPRESSIONS:
            raise UnsupportedError(
                f"{name} is encrypted, or compressed otherwise than by deflate. Unpack it, and zip it again "
                "without a password"
            )
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(self.file.read(info.header_offset, 30))
        local_name = self.file.read(info.header_offset + 30, name_size)
        encoding = "utf-8" if info.flag_bits & _UTF8 else "cp437"
        # No checksum covers a name, but it is stored twice.
        if magic != b"PK\x03\x04" or local_name != info.orig_filename.encode(encoding):
            raise Damage(f"the header of {name} disagrees with the directory")
        offset = info.header_offset + 30 + name_size + extra_size
        self.file.require(offset, info.compress_size if self.is_compressed else self.size)
        limits.check_expansion(self.size, info.compress_size, name)
        self.offset = offset

    def unchecked(self) -> Blob:
        """Returns the member's bytes without their checksum, for reads in any order."""
        self.check()
        if self.is_compressed:
            return Deflated(self.file, self.offset, self._info.compress_size, self.size, _MARKS)
        return Blob(self.file, self.offset, self.size)

    def _fetch(self, start: int, data: memoryview) -> None:
        self.check()
        if not self.is_compressed:
            return super()._fetch(start, data)
        deflated = self._deflated or Deflated(self.file, self.offset, self._info.compress_size, self.size)
        deflated.read_into(start, data)
        # An inflater holds a chunk, and there may be thousands of members. So it is dropped at the member's
        # end, and after a look at a header.
        self._deflated = deflated if 1 << 16 < start + len(data) < self.size else None
        return None


class Archive:
    """The checked directory of a zip file. `members` has its files by name, without the folders."""

    def __init__(self, file: File) -> None:
        try:
            with zipfile.ZipFile(_Directory(file.read_into, file.size)) as archive:
                infos = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError) as error:
            if isinstance(error.__context__, OSError):  # zipfile takes a failed read for a bad file.
                raise error.__context__ from None
            raise Damage(
                f"{file.name} begins as a zip file, but its directory is cut off or unreadable ({error})"
            ) from None
        self.members = {info.filename: Member(file, info) for info in infos}
        magic, count = _END.unpack(file.read(file.size - _END.size, _END.size))
        if len(self.members) != len(infos) or (magic == b"PK\x05\x06" and count not in (len(infos), 0xFFFF)):
            raise Damage(f"the directory of {file.name} lacks a member, or has one twice")
        for info in infos:
            if info.filename.endswith("/") and not info.file_size:
                del self.members[info.filename]


class _Directory(Stream):
    """A stream that keeps `zipfile` from reading a directory of an absurd size."""

    def read(self, size: int = -1) -> bytes:
        limits.check_header(size, "its zip directory")
        return super().read(size)
