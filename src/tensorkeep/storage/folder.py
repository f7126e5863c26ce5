"""The one interface through which all bytes are stored."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from tensorkeep.errors import UnsupportedError

_COPY_BYTES = 8 << 20

_Result = TypeVar("_Result")


class CannotReplace(UnsupportedError):
    """The place has no way to replace a file in one step. Nothing has been changed."""


class FileWriter(ABC):
    """A new file, written once, front to back, by one thread."""

    @abstractmethod
    def write(self, buffers: Sequence[memoryview]) -> None:
        """Appends flat byte buffers. They are free for reuse afterwards."""

    def lend(self, buffers: Sequence[memoryview]) -> None:
        """As `write`, for buffers that stay as they are until the file is closed, and so need no copy."""
        self.write(buffers)

    @abstractmethod
    def finish(self) -> None:
        """Makes the contents durable. The name is durable once the folder has been synced."""

    @abstractmethod
    def close(self) -> None:
        """Releases the file. One that is not finished may be there in part, or not at all."""

    def write_all(self, source: FileReader) -> None:
        """Appends another file, and finishes."""
        scratch = memoryview(bytearray(min(source.size, _COPY_BYTES)))
        source.expect([(0, source.size)])
        for at in range(0, source.size, _COPY_BYTES):
            source.read_into(at, part := [scratch[: source.size - at]])
            self.write(part)
        self.finish()


class FileReader(ABC):
    """An open file, which any number of threads may read at once."""

    size: int
    time: float
    """When it was last written, in Unix seconds."""

    is_remote = False
    """Then a read takes long however small it is, and raises `NotFoundError` once the file is gone."""

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills flat byte buffers from consecutive bytes. Raises `EOFError` if the file ends first."""

    @abstractmethod
    def close(self) -> None: ...

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:  # noqa: B027
        """A hint: the offset and the size of each range that is about to be read, once."""

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, [memoryview(data)])
        return data


class Folder(ABC):
    """A place that holds named files. `str()` gives its path, for messages."""

    path: str
    """`locate` finds the same folder by it, with the same options."""

    is_remote = False

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def address(self) -> Path | str:
        """As users get it: a `Path`, or a URL."""
        return self.path if self.is_remote else Path(self.path)

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What the folder holds, in no order. Raises `FileNotFoundError` or `NotADirectoryError`."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    def holders_of(self, name: str, children: Collection[str]) -> set[str]:
        """Those of the children that have a file of that name."""
        return {child for child in children if self.child(child).has(name)}

    def contents(self, children: Collection[str]) -> dict[str, list[str]]:
        """The names in each of the children. One that is no folder has none."""
        found: dict[str, list[str]] = {child: [] for child in children}
        for child in children:
            with suppress(FileNotFoundError, NotADirectoryError):
                found[child] = self.child(child).names()
        return found

    def exists(self) -> bool:
        return self.has(".")

    @abstractmethod
    def make(self) -> None:
        """Creates the folder and its parents where they are missing, and makes their names durable.

        In a bucket, others see a folder only while it holds something.
        """

    @abstractmethod
    def claim(self) -> bool:
        """Creates the folder unless its name is taken. Of several callers, only one is told that it did."""

    @abstractmethod
    def create(self, name: str, size: int) -> FileWriter:
        """Starts a file that will have `size` bytes. Raises `FileExistsError` if the name is taken.

        A size of 0 is also an unknown one. Create, write and finish a large file within `persistently`.
        """

    def create_in_place(self, name: str, size: int) -> FileWriter | None:
        """A file that replaces any of that name in the step that finishes it, where that is possible."""
        return None

    def persistently(self, write: Callable[[], _Result]) -> _Result:
        """Calls `write`, and again if a passing fault has made it lose a file that it had begun."""
        return write()

    def touch(self, name: str) -> None:
        """Creates an empty file, which need not outlast a power cut."""
        self.create(name, 0).close()

    @abstractmethod
    def open(self, name: str) -> FileReader:
        """Raises `FileNotFoundError` if there is no such file."""

    @abstractmethod
    def replace(self, name: str, final_name: str) -> None:
        """Renames a file in one step, over any file of that name.

        A mount that cannot rename gets a copy if the name is free. Otherwise this raises `CannotReplace`.
        """

    @abstractmethod
    def sync(self) -> None:
        """Makes the names that were created, replaced or removed durable."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""

    def remove_all(self, names: Iterable[str]) -> None:
        """In any order."""
        for name in names:
            self.remove(name)

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    def check_writable(self) -> None:  # noqa: B027
        """Raises `OSError` if a save is sure to fail. It leaves nothing behind, not even the folder."""

    def link(self, name: str, further_name: str) -> bool:
        """Gives a file a further name, and says whether that is possible here."""
        return False

    def is_link(self) -> bool:
        """Whether it only points to a folder that is kept elsewhere."""
        return False

    def read(self, name: str) -> bytearray:
        with closing(self.open(name)) as file:
            return file.read(0, file.size)

    def write(self, name: str, data: bytes) -> None:
        """Writes a small new file, and makes its contents durable."""

        def write() -> None:
            with closing(self.create(name, len(data))) as file:
                file.write([memoryview(data)])
                file.finish()

        self.persistently(write)
