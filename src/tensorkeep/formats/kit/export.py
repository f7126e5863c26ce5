"""Writes files of other programs' formats so that a crash leaves the old checkpoint or the new one."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.kit.location import Location
from tensorkeep.storage import FileWriter, Folder

_BUFFER_BYTES = 256 << 10


class Output:
    """A new file under a temporary `name`. It is written front to back, as a Python file that cannot seek."""

    def __init__(self, name: str, file: FileWriter) -> None:
        self.name = name
        self._file = file
        self._buffer = bytearray()
        self._size = 0

    def write(self, data: Any) -> int:
        self._size += len(data)
        if len(self._buffer) + len(data) < _BUFFER_BYTES:
            self._buffer += data
        else:
            self._file.write([memoryview(self._buffer), memoryview(data)])
            self._buffer = bytearray()
        return len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        self._file.write([memoryview(self._buffer)])
        self._buffer = bytearray()


class Export:
    """A context. What was there is not touched before a commit, and a failure leaves nothing behind."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._id = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._unnamed: list[str] = []  # by any index

    def __enter__(self) -> Export:
        self._existed = self.folder.exists()
        try:
            self.folder.make()
        except (FileExistsError, NotADirectoryError):
            raise UnsupportedError(
                f"Cannot save into {self.folder}: a file is in the way of that folder. Choose another path."
            ) from None
        return self

    def __exit__(self, failure: object, *rest: object) -> None:
        with suppress(OSError):
            for name in self._unnamed:
                self.folder.remove(name)
            if failure and not self._existed:
                self.folder.remove_if_empty()

    @contextmanager
    def create(self, size: int = 0) -> Iterator[Output]:
        """A file that is durable when the block ends. Give its `size` if that is known exactly."""
        name = f".tensorkeep-{self._id}-{next(self._numbers)}.tmp"
        self._unnamed.append(name)
        with _finishing(name, self.folder.create(name, size)) as output:
            yield output

    def commit(self, output: Output, name: str) -> None:
        self.folder.replace(output.name, name)
        self.folder.sync()

    def commit_bytes(self, data: bytes, name: str) -> None:
        with self.create(len(data)) as output:
            output.write(data)
        self.commit(output, name)

    def commit_set(
        self,
        outputs: Sequence[Output],
        index_name: str,
        names_of: Callable[[int], Sequence[str]],
        index_for: Callable[[Sequence[str]], bytes],
    ) -> Sequence[str]:
        """Commits data files through the index that names them, and returns their names.

        `names_of(0)` are the usual names. If the old index may be using one of those, the save is first
        committed under `names_of(1)` or later ones, whose surplus names get empty files.
        """
        choices = map(names_of, itertools.count())
        names = next(names for names in choices if not any(map(self.folder.has, names)))
        for number, name in enumerate(names):
            if number < len(outputs):
                self.folder.replace(outputs[number].name, name)
            else:
                self.folder.write(name, b"")
            self._unnamed.append(name)
        self._commit_index(index_for(names), index_name, names)
        usual = names_of(0)
        if names == usual:
            return names
        self.remove(usual)
        if not all(self.folder.link(*pair) for pair in zip(names, usual, strict=False)):
            return names
        self._commit_index(index_for(usual), index_name, usual)
        self.remove(names)
        return usual

    def _commit_index(self, index: bytes, index_name: str, names: Sequence[str]) -> None:
        with self.create(len(index)) as output:
            output.write(index)
        self.folder.sync()  # or a power cut could keep the index, and lose the names of its files
        self._unnamed = [name for name in self._unnamed if name not in names]  # they stay if it is in doubt
        self.commit(output, index_name)

    def remove(self, names: Iterable[str]) -> None:
        """For the files of an earlier export, after the commit."""
        if present := [name for name in names if self.folder.has(name)]:
            for name in present:
                self.folder.remove(name)
            self.folder.sync()


@contextmanager
def _finishing(name: str, file: FileWriter) -> Iterator[Output]:
    with closing(file):
        yield (output := Output(name, file))
        output.flush()
        file.finish()


@contextmanager
def single_file(at: Location, size: int = 0) -> Iterator[Output]:
    if at.names is not None:
        raise UnsupportedError(f"Cannot save to {at}: it is a folder, and this format is one file.")
    if file := at.parent.create_in_place(at.name, size):
        with _finishing(at.name, file) as output:
            yield output
        return
    with Export(at.parent) as export:
        with export.create(size) as output:
            yield output
        export.commit(output, at.name)
