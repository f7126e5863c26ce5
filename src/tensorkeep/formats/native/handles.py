"""For a checkpoint of more files than a process may hold open."""

from collections.abc import Sequence
from contextlib import closing

from tensorkeep.storage import FileReader, Folder


class Reopening(FileReader):
    """Closes an open file, and opens it again for each read. It is for files that are never rewritten."""

    def __init__(self, folder: Folder, name: str, file: FileReader) -> None:
        self._folder, self._name = folder, name
        self.size, self.time = file.size, file.time
        file.close()

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with closing(self._folder.open(self._name)) as file:
            file.read_into(offset, buffers)

    def close(self) -> None: ...
