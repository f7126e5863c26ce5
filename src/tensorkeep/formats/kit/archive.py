"""Zip files, whose members are blobs. `zipfile` reads the directory; its own reads would copy each byte."""

from __future__ import annotations

import struct
import zipfile

from fastcrc import crc32

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.kit import limits
from tensorkeep.formats.kit.blobs import Blob, Crc
from tensorkeep.formats.kit.deflated import Deflated
from tensorkeep.formats.kit.files import Damage, File, Stream

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<4s6xH10x")
_ENCRYPTED, _UTF8 = 0x1, 0x800
_MARKS = 256


class Member(Blob):
    """Its place in the file is looked up on first use, so that listing an archive is one read."""

    __slots__ = ("_deflated", "_info")

    def __init__(self, file: File, info: zipfile.ZipInfo) -> None:
        super().__init__(file, -1, info.file_size, Crc(crc32.iso_hdlc, info.CRC))
        self._info = info
        self._deflated: Deflated | None = None

    @property
    def is_compressed(self) -> bool:
        return self._info.compress_type != zipfile.ZIP_STORED

    def check(self) -> None:
        if self.offset >= 0:
            return
        info, name = self._info, f"{self._info.filename!r} in {self.file.name}"
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise UnsupportedError(f"{name} is encrypted, or compressed otherwise than by deflate")
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(self.file.read(info.header_offset, 30))
        local_name = self.file.read(info.header_offset + 30, name_size)
        # No checksum covers a name, but it is stored twice.
        if magic != b"PK\x03\x04" or local_name != info.orig_filename.encode(
            "utf-8" if info.flag_bits & _UTF8 else "cp437"
        ):
            raise Damage(f"the header of {name} disagrees with the directory")
        offset = info.header_offset + 30 + name_size + extra_size
        self.file.require(offset, info.compress_size if self.is_compressed else self.size)
        limits.check_expansion(self.size, info.compress_size, name)
        self.offset = offset

    def unchecked(self) -> Blob:
        """Its bytes without their checksum, for reads in any order."""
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
        # Dropped at the end, and after a look at a header: each holds a chunk, and there may be thousands.
        self._deflated = deflated if 1 << 16 < start + len(data) < self.size else None
        return None


class Archive:
    def __init__(self, file: File) -> None:
        try:
            with zipfile.ZipFile(_Directory(file.read_into, file.size)) as archive:
                infos = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError) as error:
            if isinstance(error.__context__, OSError):  # zipfile takes a failed read for a bad file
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
    def read(self, size: int = -1) -> bytes:
        limits.check_header(size, "its zip directory")
        return super().read(size)
