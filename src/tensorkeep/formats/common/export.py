"""Writes files of other programs' formats so that a crash leaves the old checkpoint or the new one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.storage import FileWriter, Folder, owners

_BUFFER_BYTES = 256 << 10


class Output:
    """A file that is being exported, under the temporary `name`. It acts as a Python file without seek."""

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
            self._file.write([self._take_buffer(), memoryview(data)])
        return len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        self._file.write([self._take_buffer()])

    def _take_buffer(self) -> memoryview:
        """Replaces the buffer before it is written, since an error would keep it from growing again."""
        taken, self._buffer = self._buffer, bytearray()
        return memoryview(taken)


class Export:
    """A context for writing files into a folder, and committing them.

    What was there is not touched before a commit, and a failure leaves nothing behind. `replaces` says
    whether a name is that of an earlier export's file, whose permissions the new files get.
    """

    def __init__(self, folder: Folder, replaces: Callable[[str], object]) -> None:
        self.folder = folder
        self._replaces = replaces
        self._unnamed: list[str] = []  # the files that no index names yet, which are removed on exit

    def __enter__(self) -> Export:
        self._existed = self.folder.exists()
        try:
            self.folder.make()
        except (FileExistsError, NotADirectoryError):
            raise UnsupportedError(
                f"Cannot save into {self.folder}: a file is in the way of that folder. Choose another path."
            ) from None
        with suppress(FileNotFoundError, PermissionError):  # A folder may allow writing, but not listing.
            present = self.folder.names()
            owners.sweep_temporary_files(self.folder, present)
            self.folder = self.folder.with_access(self.folder.access_to(filter(self._replaces, present)))
        return self

    def __exit__(self, failure: object, *rest: object) -> None:
        with suppress(OSError):
            for name in self._unnamed:
                self.folder.remove(name)
            if failure and not self._existed:
                self.folder.remove_if_empty()

    @contextmanager
    def create(self, size: int = 0) -> Iterator[Output]:
        """Gives a temporary file that is durable when the block ends. Pass `size` if it is known exactly."""
        name = owners.temporary_name()
        self._unnamed.append(name)
        with _finishing(name, self.folder.create(name, size)) as output:
            yield output

    def commit(self, output: Output, name: str) -> None:
        """Gives a finished file its name, durably, over any file of that name."""
        self.folder.replace(output.name, name)
        self.folder.sync()

    def commit_bytes(self, data: bytes, name: str) -> None:
        """Writes and commits a small file."""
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
        self.folder.sync()  # Without this, a power cut could keep the index and lose the names of its files.
        # The commit may take effect even if it raises, so its data files must stay from here on.
        self._unnamed = [name for name in self._unnamed if name not in names]
        self.commit(output, index_name)

    def remove(self, names: Iterable[str]) -> None:
        """Removes files of an earlier export, durably. Call it only after the commit."""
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
    """Gives the output for a format of one file, which replaces any file at `at` when the block ends."""
    if at.names is not None:
        raise UnsupportedError(
            f"Cannot save to {at}: it is a folder, and this format is one file. Give the path of a file."
        )
    if file := at.parent.create_in_place(at.name, size):
        with _finishing(at.name, file) as output:
            yield output
        return
    with Export(at.parent, at.name.__eq__) as export:
        with export.create(size) as output:
            yield output
        export.commit(output, at.name)
