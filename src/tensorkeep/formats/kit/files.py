"""The open files of a checkpoint in another program's format, and the errors for bad ones."""

from __future__ import annotations

import io
import struct
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import RLock
from typing import Any

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, UnsupportedError, warn
from tensorkeep.formats.kit.location import Location
from tensorkeep.source.entry import Entry, Sink, Store, Tensor
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Node, Tree
from tensorkeep.storage import FileReader
from tensorkeep.threads import Task, run_tasks

LFS_POINTER = b"version https://git-lfs"
_TASK_BYTES = 8 << 20
MOST_OPEN_FILES = 128  # a process may have only 256 on macOS
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(EOFError, struct.error, zlib.error),
)


class Damage(Exception):
    """What is wrong with a file, as a clause. `Files` adds the checkpoint and the key."""


class File:
    """An open file whose reads are checked against its size before anything is allocated."""

    def __init__(self, at: Location, reader: FileReader) -> None:
        self.at = at
        self.name = at.name
        self.size = reader.size
        self._reader = reader

    def let_go(self) -> None:
        """From now on it is open only while it is being read."""
        if not self._reader.is_remote:  # which holds nothing open
            self._reader.close()
            self._reader = _Reopening(self.at, self._reader)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._reader.expect(ranges)

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0:
            raise Damage(f"{self.name} has an impossible offset or size")
        if offset + size > self.size:
            raise Damage(f"{self.name} is cut short: it has {self.size:,} bytes, and needs {offset + size:,}")

    def read(self, offset: int, size: int) -> bytearray:
        self.require(offset, size)
        self.read_into(offset, memoryview(data := bytearray(size)))
        return data

    def read_into(self, offset: int, data: memoryview) -> None:
        self.require(offset, len(data))
        try:
            self._reader.read_into(offset, [data])
        except EOFError:
            raise Damage(f"{self.name} was cut short while it was open") from None


class _Reopening(FileReader):
    def __init__(self, at: Location, first: FileReader) -> None:
        self._at = at
        self.size, self.time = first.size, first.time

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with suppress(FileNotFoundError), closing(self._at.open()) as reader:
            if (reader.size, reader.time) == (self.size, self.time):
                return reader.read_into(offset, buffers)
        raise NotFoundError(f"{self._at} has been replaced or removed since it was opened. Open it again.")

    def close(self) -> None: ...


class Stream(io.RawIOBase):
    """Bytes that can be read at any offset, as a Python file for other libraries to parse."""

    def __init__(self, read_into: Callable[[int, memoryview], None], size: int) -> None:
        self._read_into = read_into
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:  # the inherited one allocates whatever size a header claims
        left = max(0, self._size - self._position)
        self.readinto(data := bytearray(left if size is None or size < 0 else min(size, left)))
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if data:
            self._read_into(self._position, data)
        self._position += len(data)
        return len(data)


class Files(Store):
    """A reader opens its files through this, makes tensors that refer to it, and returns `source(...)`."""

    def __init__(self, at: Location, format: str) -> None:
        self.at = at
        self.format = format
        self.unchecked = f"the {format} format has no checksums"  # a reader that checks them all clears it
        self.further_checks: list[Task] = []
        """For `verify`: reads of what is checksummed, but belongs to no tensor."""
        self.large_copy = RLock()
        """Held while a large tensor is in memory whole, so that there is one at a time."""
        self._tree: Tree | None = None
        self._opened: list[File] = []
        self._closers: list[Callable[[], object]] = []
        self._close = weakref.finalize(self, _call_all, self._closers)

    def open(self, at: Location) -> File:
        """Opened at once and kept open, so that the values outlive the file's replacement or deletion."""
        try:
            reader = at.open()
        except (FileNotFoundError, NotADirectoryError):
            raise Damage(f"{at.name} is missing") from None
        self.on_close(reader.close)
        self.time = max(self.time or 0, reader.time)
        self._opened.append(file := File(at, reader))
        if len(self._opened) > MOST_OPEN_FILES:
            file.let_go()
        if len(LFS_POINTER) < file.size < 1024 and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
            raise lfs_error(at)
        return file

    def locations(self) -> list[Location]:
        """Of the files that the checkpoint consists of."""
        return [file.at for file in self._opened]

    def let_go(self) -> None:
        for file in self._opened:
            file.let_go()

    def on_close(self, close: Callable[[], object]) -> None:
        """`close` must not refer to this object."""
        self._closers.append(close)

    def source(
        self,
        root: Node,
        metadata: Mapping[Any, Any] | None = None,
        aliases: Mapping[str, Entry] | None = None,
    ) -> Source:
        """`aliases` are further spellings of keys, which only a lookup finds."""
        self._tree = Tree(root, aliases, omits_empty=self.format not in ("torch", "flax"))
        return Source(self._tree, self, format=self.format, path=str(self.at), metadata=dict(metadata or {}))

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Around a reader's work: turns what a parser raises into our errors, and closes the files then."""
        try:
            with self.reporting():
                yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reporting(self, tensor: Tensor | None = None) -> Iterator[None]:
        if not self._close.alive:
            raise CheckpointError(f"The source {self.at} has been closed. Open it again.")
        try:
            yield
        except UnsupportedError as error:
            if str(error).endswith("."):  # a whole message, not a clause
                raise
            raise UnsupportedError(f"Cannot read {self._subject(tensor)}{self.at}: {error}.") from None
        except RecursionError:
            raise UnsupportedError(f"Cannot read {self.at}: it is nested too deeply.") from None
        except Damage as error:
            raise self._damaged(str(error), tensor) from None
        except _MALFORMED as error:
            raise self._damaged(
                f"it is malformed ({type(error).__name__}: {error!s:.200})", tensor
            ) from error

    def _subject(self, tensor: Tensor | None) -> str:
        return f"{self._tree.keys.get(tensor, '?')!r} of " if tensor and self._tree else ""

    def _damaged(self, finding: str, tensor: Tensor | None) -> CorruptError:
        affects = f", which affects {self._tree.keys.get(tensor, '?')!r}" if tensor and self._tree else ""
        return CorruptError(
            f"The {self.format} checkpoint {self.at} is damaged: {finding}{affects}. "
            "Copy or download it again."
        )

    def check(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            with self.reporting(tensor):
                tensor.check()

    def _announce(self, tensors: Iterable[Any]) -> None:
        """Tells each file what is about to be read, so that it can join its requests."""
        ranges: dict[File, list[tuple[int, int]]] = defaultdict(list)
        for tensor in tensors:
            for file, offset, size in tensor.extents():
                ranges[file].append((offset, size))
        for file, some in ranges.items():
            file.expect(some)

    def reads(self, pairs: Sequence[tuple[Any, Sink]]) -> list[Task]:
        if self.at.parent.is_remote:
            self._announce(tensor for tensor, _ in pairs)
        batches: list[list[Task]] = []
        room = 0
        for tensor, sink in pairs:
            for size, read in tensor.reads_into(sink, _TASK_BYTES):
                if room <= 0:
                    batches.append([])
                    room = _TASK_BYTES
                batches[-1].append(read)
                room -= size
        return [partial(_call_all, batch) for batch in batches]

    def verify(self) -> None:
        self.verify_quietly()
        if self.unchecked:
            warn(f"{self.at} is complete and well formed, but its values were not checked: {self.unchecked}.")

    def verify_quietly(self) -> None:
        with self.reporting():
            entries: Any = self._tree.keys if self._tree else ()
            tensors = [entry for entry in entries if entry.is_tensor and entry.store is self]
        damage: list[str] = []

        def attempt(check: Task) -> None:
            try:
                with self.reporting():
                    check()
            except CorruptError as error:
                damage.append(str(error))

        run_tasks([partial(attempt, check) for check in (*(t.verify for t in tensors), *self.further_checks)])
        if damage:
            raise CorruptError("\n".join(sorted(set(damage))))

    def close(self) -> None:
        self._close()
        self._tree, self.further_checks = None, []  # tensors refer to their store


def lfs_error(at: Location) -> CorruptError:
    return CorruptError(f"{at} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def _call_all(functions: Sequence[Callable[[], object]]) -> None:
    for function in functions:
        function()
