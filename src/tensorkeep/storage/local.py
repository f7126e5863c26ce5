"""Folders on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from tensorkeep import progress
from tensorkeep.storage import direct, hints
from tensorkeep.storage.folder import CannotReplace, FileReader, FileWriter, Folder

_MOST_BUFFERS = 1024  # IOV_MAX
_WRITE_BACK_BYTES = 2 << 20
_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOTTY, errno.EOPNOTSUPP}
_REFUSED = {*_NOT_OFFERED, errno.EPERM, errno.EXDEV}  # how mounts say that they do not rename, or link
_WINDOWS_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2)


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.path = path

    def child(self, name: str) -> LocalFolder:
        return type(self)(self._join(name))

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def has(self, name: str) -> bool:
        # Not os.path.exists, which takes an I/O error or a refusal for absence.
        try:
            os.lstat(self._join(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def make(self) -> None:
        parent = type(self)(os.path.dirname(self.path))
        if not _is_folder(self.path):
            if not _is_folder(parent.path) and parent.path != self.path:
                parent.make()
            try:
                os.mkdir(self.path)
            except OSError:
                if not _is_folder(self.path):  # else another process has just made it
                    raise
        # Also for a folder that was there: whoever made it may have died before this sync.
        with suppress(PermissionError):  # a parent that may be entered but not read
            parent.sync()

    def check_writable(self) -> None:
        nearest = self.path
        while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        probe = os.path.join(nearest, f".tensorkeep-{os.urandom(8).hex()}.tmp")
        try:
            open(probe, "xb").close()
        except OSError as error:
            raise OSError(
                error.errno, f"Checkpoints cannot be written here: {error.strerror}", self.path
            ) from None
        with suppress(OSError):  # new checkpoints need no right to delete
            os.unlink(probe)

    def claim(self) -> bool:
        type(self)(os.path.dirname(self.path)).make()
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        return True

    def create(self, name: str, size: int) -> FileWriter:
        return _Writer(self._join(name), size)

    def open(self, name: str) -> FileReader:
        return _Reader(self._join(name))

    def replace(self, name: str, final_name: str) -> None:
        source, target = self._join(name), self._join(final_name)
        before = os.lstat(source)
        try:
            _despite_scanners(os.replace, source, target)
        except OSError as error:
            if _is_at(target, before) and not self.has(name):  # NFS may report a failure after succeeding
                return
            if error.errno not in _REFUSED:
                raise
            self._copy_instead(name, final_name)

    def _copy_instead(self, name: str, final_name: str) -> None:
        """Mounts of object stores show a file only once it is closed. On others, a crash may cut it short."""
        with closing(self.open(name)) as file:
            try:
                copy = self.create(final_name, file.size)
            except FileExistsError:
                raise CannotReplace(
                    f"Cannot overwrite {self._join(final_name)}: this file system cannot rename, so a crash "
                    "could lose both the old checkpoint and the new one. Save to a new path."
                ) from None
            try:
                with closing(copy):
                    copy.write_all(file)
            except BaseException:
                with suppress(OSError):
                    self.remove(final_name)
                raise
        with suppress(OSError):
            self.remove(name)

    def link(self, name: str, further_name: str) -> bool:
        try:
            os.link(self._join(name), self._join(further_name))
        except OSError as error:
            if _is_at(self._join(further_name), os.lstat(self._join(name))):  # as for a rename
                return True
            if error.errno not in {*_REFUSED, errno.EMLINK}:
                raise
            return False
        return True

    def sync(self) -> None:
        if sys.platform == "win32":  # a folder cannot be opened there
            return
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                _flush(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in {*_NOT_OFFERED, errno.EPERM, errno.EACCES, errno.EBADF, errno.EISDIR}:
                raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            _despite_scanners(os.unlink, self._join(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def _join(self, name: str) -> str:
        return os.path.join(self.path, name)


class _Writer(FileWriter):
    def __init__(self, path: str, size: int) -> None:
        self._file = open(path, "xb", buffering=0)  # noqa: SIM115
        self._written = self._handed_to_disk = 0
        if size >= _WRITE_BACK_BYTES:
            hints.reserve(self._file.fileno(), size)
        self._blocks = direct.Blocks() if direct.begin(self._file.fileno(), size) else None

    def write(self, buffers: Sequence[memoryview]) -> None:
        if self._blocks:
            self._blocks.add(buffers, self._append)
        else:
            self._append(buffers)

    def _append(self, buffers: Sequence[memoryview]) -> None:
        size = _move_all(self._write_some, buffers)
        self._written += size
        progress.count("write", size)
        # Whole blocks only: a page that is on its way to the disk would stall the next write.
        ready = self._written - self._written % _WRITE_BACK_BYTES
        if ready > self._handed_to_disk:
            hints.start_write_back(self._file.fileno(), self._handed_to_disk, ready - self._handed_to_disk)
            self._handed_to_disk = ready

    def _write_some(self, buffers: Sequence[memoryview], moved: int) -> int:
        if not hasattr(os, "writev"):
            return os.write(self._file.fileno(), buffers[0])
        try:
            return os.writev(self._file.fileno(), buffers)
        except OSError as error:
            if not self._blocks or error.errno != errno.EINVAL:
                raise
        direct.end(self._file.fileno())  # this disk takes no direct write of that size or at that offset
        return os.writev(self._file.fileno(), buffers)

    def finish(self) -> None:
        if self._blocks:
            direct.end(self._file.fileno())
            self._append([self._blocks.rest()])
        try:
            _flush(self._file.fileno())
        except OSError as error:
            if error.errno not in _NOT_OFFERED:  # where it is not, closing is all that there is
                raise
        self._file.close()  # network mounts may report a failed write only here

    def close(self) -> None:
        with suppress(OSError):  # only an abandoned file is still open
            self._file.close()


class _Reader(FileReader):
    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._seeking = threading.Lock()
        try:
            status = os.fstat(self._file.fileno())
        except OSError:
            self._file.close()
            raise
        self.size, self.time = status.st_size, status.st_mtime
        hints.read_far_ahead(self._file.fileno())

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        progress.count("read", _move_all(lambda some, moved: self._read_some(some, offset + moved), buffers))

    def _read_some(self, buffers: Sequence[memoryview], offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), buffers, offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffers[0])

    def close(self) -> None:
        self._file.close()


def _is_folder(path: str) -> bool:
    """Not os.path.isdir, which takes an I/O error for a no."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return stat.S_ISDIR(os.stat(path).st_mode)
    return False


def _is_at(path: str, file: os.stat_result) -> bool:
    with suppress(OSError):
        return bool(file.st_ino) and os.path.samestat(os.lstat(path), file)
    return False


def _despite_scanners(call: Callable[..., None], *paths: str) -> None:
    """Windows refuses to rename or remove a file for as long as a virus scanner or a reader has it open."""
    for pause in _WINDOWS_PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return call(*paths)
        time.sleep(pause)
    return call(*paths)


def _move_all(move: Callable[[Sequence[memoryview], int], int], buffers: Sequence[memoryview]) -> int:
    """Repeats a vectored call, which may stop anywhere, until every byte has been moved."""
    total, moved = sum(map(len, buffers)), 0
    pending = list(filter(None, buffers))
    while moved < total:
        count = move(pending[:_MOST_BUFFERS], moved)
        if count == 0:
            raise EOFError
        moved += count
        if moved < total:
            done = 0
            while count >= len(pending[done]):
                count -= len(pending[done])
                done += 1
            pending[: done + 1] = [pending[done][count:]]
    return total


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # fsync there stops at the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise
    os.fsync(descriptor)
