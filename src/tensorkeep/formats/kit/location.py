"""What is at a path, as far as telling formats apart needs."""

from __future__ import annotations

import re
from contextlib import closing, suppress
from functools import cached_property

from tensorkeep.errors import CorruptError
from tensorkeep.storage import FileReader, Folder

HEAD_BYTES = 1024
_NAME_BYTES = 255  # the most that file systems take


class Location:
    """A file, a folder or neither, as a prefix is. If it is a link, its neighbours are those of the link."""

    def __init__(self, parent: Folder, name: str) -> None:
        self.parent = parent
        self.name = name
        self.folder = parent.child(name) if name else parent

    def __str__(self) -> str:
        return self.folder.path

    @cached_property
    def names(self) -> list[str] | None:
        """What it holds, if it is a folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(self.folder.names())
        return None

    @cached_property
    def head(self) -> bytes | None:
        """Its first bytes, if it is a file."""
        with suppress(FileNotFoundError, NotADirectoryError), closing(self.open()) as file:
            return bytes(file.read(0, min(file.size, HEAD_BYTES)))
        return None

    @cached_property
    def members(self) -> list[str] | None:
        """The names in it, if it is a zip file. Raises `CorruptError` for one that is cut short."""
        if not self.starts_with(b"PK\x03\x04", b"PK\x05\x06"):
            return None
        from tensorkeep.formats.kit.archive import Archive
        from tensorkeep.formats.kit.files import Files

        with closing(Files(self, "zip")) as files, files.parsing():
            return list(Archive(files.open(self)).members)

    def starts_with(self, *magics: bytes) -> bool:
        return self.head is not None and self.head.startswith(magics)

    def open(self) -> FileReader:
        return self.parent.open(self.name)

    def beside(self, name: str) -> Location:
        return Location(self.parent, name)

    def inside(self, name: str) -> Location:
        return Location(self.folder, name)

    def named(self, relative: object) -> Location:
        """The file that this one, an index, names. It is beside this one, or in a folder beside it."""
        steps = re.split(r"[/\\]", relative) if isinstance(relative, str) else [""]
        steps = [step for step in steps[:-1] if step != "."] + steps[-1:]
        if any(step in ("", ".", "..") or "\0" in step for step in steps) or re.match(r"[A-Za-z]:", steps[0]):
            raise CorruptError(
                f"{self} names the file {relative!r:.200}, which is not inside its folder. Do not trust it."
            )
        if len("/".join(steps).encode(errors="replace")) > _NAME_BYTES:
            raise CorruptError(f"{self} names the file {relative!r:.80}, which is too long. Do not trust it.")
        found = self.beside(steps[0])
        for step in steps[1:]:
            found = found.inside(step)
        return found
