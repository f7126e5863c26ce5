"""The open files of a checkpoint in another program's format, and the errors for bad ones."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from threading import RLock
from typing import Any

from tensorkeep.errors import CorruptError, UnsupportedError, warn
from tensorkeep.formats.common.location import Location
from tensorkeep.storage import FileReader
from tensorkeep.storage.litter import is_lfs_pointer
from tensorkeep.storage.open_files import Damage, Extent, OpenFiles, announce
from tensorkeep.tree.entry import Entry, Sink, Store, Tensor
from tensorkeep.tree.nodes import Node, Tree
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.tree.tiles import Tiled
from tensorkeep.util.threads import Task, run_tasks

_TASK_BYTES = 8 << 20
_LARGE_COPY_BYTES = 4 << 20
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(EOFError, struct.error, zlib.error),
)


class File:
    """An open file whose reads are checked against its size before anything is allocated."""

    def __init__(self, at: Location, reader: FileReader) -> None:
        self.at = at
        self.name = at.name
        self.size = reader.size
        self._reader = reader

    def extent(self, offset: int, size: int) -> Extent:
        """Returns where a range of it is stored, for `announce`."""
        return self._reader, offset, size

    def require(self, offset: int, size: int) -> None:
        """Raises `Damage` unless the range lies within the file."""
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
        self._reader.read_into(offset, [data])


class Stream(io.RawIOBase):
    """A Python file over bytes that can be read at any offset, for other libraries to parse."""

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

    # The inherited `read` would allocate whatever size a header claims.
    def read(self, size: int = -1) -> bytes:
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
    """The store of a checkpoint in another program's format.

    Within `parsing()`, a reader opens its files with `open`, makes tensors that refer to this store, and
    returns `source(...)`.
    """

    def __init__(self, at: Location, format: str) -> None:
        self.at = at
        self.format = format
        # A reader that checks every value sets this to `None`.
        self.unchecked = f"the {format} format has no checksums"
        self.further_checks: list[Task] = []
        """The reads that `verify` also makes, of whatever has a checksum but belongs to no tensor."""
        self._large_copy = RLock()
        self._tree: Tree | None = None
        self._locations: list[Location] = []
        self._open_files = OpenFiles(str(at), may_be_rewritten=True)

    def open(self, at: Location) -> File:
        """Opens a file and keeps it open, so that its values outlive its replacement or deletion."""
        try:
            reader = self._open_files.open(at.parent, at.name)
        except (FileNotFoundError, NotADirectoryError):
            raise Damage(f"{at.name} is missing") from None
        self.time = max(self.time or 0, reader.time)
        self._locations.append(at)
        file = File(at, reader)
        if is_lfs_pointer(reader):
            raise lfs_error(at)
        return file

    def locations(self) -> list[Location]:
        """Returns the locations of the files that the checkpoint consists of."""
        return list(self._locations)

    def let_go(self) -> None:
        """Frees the descriptors of all the files, which can still be read."""
        self._open_files.let_go()

    def on_close(self, close: Callable[[], object]) -> None:
        """Calls `close` when the files close. It must not refer to this object, or that is never freed."""
        self._open_files.on_close(close)

    def room_for(self, size: int) -> AbstractContextManager[object]:
        """Returns a context to hold around a copy of `size` bytes. It admits one large copy at a time."""
        return self._large_copy if size > _LARGE_COPY_BYTES else nullcontext()

    def source(
        self,
        root: Node,
        metadata: Mapping[Any, Any] | None = None,
        aliases: Mapping[str, Entry] | None = None,
    ) -> StoredCheckpoint:
        """Returns the open checkpoint. `aliases` are further spellings of keys, which are not listed."""
        self._tree = Tree(root, aliases, omits_empty=self.format not in ("torch", "flax", "pickle"))
        return StoredCheckpoint(
            self._tree, self, format=self.format, path=str(self.at), metadata=dict(metadata or {})
        )

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Reports errors as `reporting` does, and closes the files if there is one."""
        try:
            with self.reporting():
                yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reporting(self, tensor: Tensor | None = None) -> Iterator[None]:
        """Turns `Damage` and a parser's errors into ours, which name the checkpoint and the tensor."""
        self._open_files.check_open()
        try:
            yield
        except UnsupportedError as error:
            if str(error).endswith("."):  # It is a whole message already, and not just a clause.
                raise
            raise UnsupportedError(f"Cannot read {self._subject(tensor)}{self.at}: {error}.") from None
        except MemoryError:
            raise UnsupportedError(
                f"Cannot read {self._subject(tensor)}{self.at}: it does not fit in memory. Free some, or use "
                "a larger machine."
            ) from None
        except RecursionError:
            raise UnsupportedError(f"Cannot read {self.at}: it is nested too deeply.") from None
        except Damage as error:
            raise self._damaged(str(error), tensor) from None
        except _MALFORMED as error:
            raise self._damaged(
                f"it is malformed ({type(error).__name__}: {error!s:.200})", tensor
            ) from error

    def _key_of(self, tensor: Tensor | None) -> str | None:
        """Returns the quoted key of a tensor, or of the tensor that it is a tile of."""
        if tensor is None or self._tree is None:
            return None
        return repr(self._tree.keys.get(getattr(tensor, "whole", None) or tensor, "?"))

    def _subject(self, tensor: Tensor | None) -> str:
        return f"{key} of " if (key := self._key_of(tensor)) else ""

    def _damaged(self, finding: str, tensor: Tensor | None) -> CorruptError:
        affects = f", which affects {key}" if (key := self._key_of(tensor)) else ""
        return CorruptError(
            f"The {self.format} checkpoint {self.at} is damaged: {finding}{affects}. "
            "Copy or download it again."
        )

    def check(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            with self.reporting(tensor):
                tensor.check()

    def reads(self, pairs: Sequence[tuple[Any, Sink]]) -> list[Task]:
        if self.at.parent.is_remote:
            announce(extent for tensor, _ in pairs for extent in tensor.extents())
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
        """Verifies every tensor, without the warning for a format that has no checksums."""
        with self.reporting():
            entries: Any = self._tree.keys if self._tree else ()
            # A tiled tensor has a store of its own, but its tiles lie in these files. Any other tensor
            # of another store is a shard's, which `further_checks` covers.
            tiled: list[Any] = [entry for entry in entries if isinstance(entry, Tiled)]
            own = [entry for entry in entries if entry.is_tensor and entry.store is self]
        damage: list[str] = []

        def attempt(check: Task) -> None:
            try:
                with self.reporting():
                    check()
            except CorruptError as error:
                damage.append(str(error))

        checks = [tensor.verify for tensor in own + tiled] + self.further_checks
        run_tasks([partial(attempt, check) for check in checks])
        if damage:
            raise CorruptError("\n".join(sorted(set(damage))))

    def close(self) -> None:
        self._open_files.close()
        self._tree, self.further_checks = None, []  # Tensors refer to their store, so this breaks a cycle.


def lfs_error(at: Location) -> CorruptError:
    """Returns the error for a file that is only a Git LFS pointer."""
    return CorruptError(f"{at} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def _call_all(functions: Sequence[Callable[[], object]]) -> None:
    for function in functions:
        function()
