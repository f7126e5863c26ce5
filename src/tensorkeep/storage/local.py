"""Folders on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress

from tensorkeep.errors import NotFoundError
from tensorkeep.storage import direct, hints, owners
from tensorkeep.storage.access import Access
from tensorkeep.storage.folder import CannotReplace, FileReader, FileStatus, FileWriter, Folder
from tensorkeep.util import progress

_MOST_BUFFERS = 1024  # IOV_MAX
_WRITE_BACK_BYTES = 2 << 20
_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOTTY, errno.EOPNOTSUPP}
REFUSED = {*_NOT_OFFERED, errno.EPERM, errno.EXDEV}  # how mounts say that they do not rename, or link
_WINDOWS_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2)


class LocalFolder(Folder):
    """A directory. With `access`, its new files get those permissions."""

    def __init__(self, path: str, access: Access | None = None) -> None:
        self.path = path
        self._access = access

    def child(self, name: str) -> LocalFolder:
        return type(self)(self._join(name))

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def has(self, name: str) -> bool:
        # os.path.exists would take an I/O error or a refusal for absence.
        try:
            os.lstat(self._join(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def make(self, *, durably: bool = True) -> None:
        parent = type(self)(os.path.dirname(self.path))
        if not _is_folder(self.path):
            if not _is_folder(parent.path) and parent.path != self.path:
                parent.make()
            try:
                os.mkdir(self.path)
            except OSError:
                if not _is_folder(self.path):  # If it is one, another process has just made it.
                    raise
        # The parent is synced even if the folder was there, since its maker may have died before this sync.
        if durably:
            with suppress(PermissionError):  # A parent may allow entering, but not reading.
                parent.sync()

    def check_writable(self) -> None:
        nearest = self.path
        while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        probe = os.path.join(nearest, owners.temporary_name())
        try:
            open(probe, "xb").close()
        except OSError as error:
            raise OSError(
                error.errno, f"Checkpoints cannot be written here: {error.strerror}", self.path
            ) from None
        with suppress(OSError):  # New checkpoints need no right to delete.
            os.unlink(probe)

    def claim(self) -> bool:
        type(self)(os.path.dirname(self.path)).make()
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        return True

    def create(self, name: str, size: int) -> FileWriter:
        return _Writer(self._join(name), size, self._access)

    def access_to(self, names: Iterable[str]) -> Access | None:
        return None if sys.platform == "win32" else Access.common_to(map(self._join, names))

    def with_access(self, access: Access | None) -> LocalFolder:
        return type(self)(self.path, access)

    def time_of(self, name: str) -> float:
        return os.lstat(self._join(name)).st_mtime

    def open(self, name: str) -> FileReader:
        return _Reader(self._join(name))

    def replace(self, name: str, final_name: str) -> None:
        source, target = self._join(name), self._join(final_name)
        before = os.lstat(source)
        try:
            _retry_on_windows(os.replace, source, target)
        except OSError as error:
            if _is_at(target, before) and not self.has(name):  # NFS may report a failure after succeeding.
                return
            if error.errno not in REFUSED:
                raise
            self._copy_instead(name, final_name)

    def _copy_instead(self, name: str, final_name: str) -> None:
        """Stands in for a rename on a mount that has none, if the final name is free.

        Mounts of object stores show a file only once it is closed. On others, a crash may cut it short.
        """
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
        return _link(self._join(name), self._join(further_name))

    def share(self, source: Folder, name: str, own_name: str) -> bool:
        return _link(os.path.join(source.path, name), self._join(own_name))

    def status(self, name: str) -> FileStatus:
        found = os.lstat(self._join(name))
        return FileStatus(found.st_size, _identity_of(found), links=found.st_nlink)

    def sync(self) -> None:
        if sys.platform == "win32":  # A folder cannot be opened there.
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
            _retry_on_windows(os.unlink, self._join(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def _join(self, name: str) -> str:
        return os.path.join(self.path, name)


class _Writer(FileWriter):
    """A new local file. The disk is set to work as it grows, so that the final sync is short."""

    def __init__(self, path: str, size: int, access: Access | None) -> None:
        self._file = open(path, "xb", buffering=0, opener=access.create if access else None)  # noqa: SIM115
        _OPEN_FILES.add(self)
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
        # Only whole blocks are handed over: a page on its way to the disk would stall the next write.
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
        direct.end(self._file.fileno())  # This disk takes no direct write of that size or at that offset.
        return os.writev(self._file.fileno(), buffers)

    def finish(self) -> None:
        if self._blocks:
            direct.end(self._file.fileno())
            self._append([self._blocks.rest()])
        try:
            _flush(self._file.fileno())
        except OSError as error:
            # Where there is no sync, closing the file is all that can be done.
            if error.errno not in _NOT_OFFERED:
                raise
        self._file.close()  # Network mounts may report a failed write only here.

    def close(self) -> None:
        with suppress(OSError):  # Only an abandoned file is still open.
            self._file.close()

    def leave_to_parent(self) -> None:
        """Closes the file in a forked child."""
        self.close()


class _Reader(FileReader):
    """An open local file. A forked child closes it, and opens it again only if it reads."""

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        try:
            status = os.fstat(self._file.fileno())
        except OSError:
            self._file.close()
            raise
        self.size, self.time = status.st_size, status.st_mtime
        self._path, self._identity = path, _identity_of(status)
        self._paths_to_reopen: list[str] = []
        _OPEN_FILES.add(self)
        hints.read_far_ahead(self._file.fileno())

    def leave_to_parent(self) -> None:
        """Closes the file in a forked child, which opens it again if it ever reads."""
        if not self._file.closed:
            # Linux reaches the parent's open file even after its name has gone.
            self._paths_to_reopen = [f"/proc/{os.getppid()}/fd/{self._file.fileno()}", self._path]
            self._file.close()
        self._lock = threading.Lock()  # Another thread of the parent may have held the old lock.

    def _reopen(self) -> None:
        """Opens the very same file again after a fork. Raises `NotFoundError` if it is gone."""
        for path in self._paths_to_reopen:
            with suppress(FileNotFoundError, PermissionError):
                if _identity_of(os.stat(path)) == self._identity:
                    file = open(path, "rb", buffering=0)  # noqa: SIM115
                    if _identity_of(os.fstat(file.fileno())) == self._identity:
                        self._file, self._paths_to_reopen = file, []
                        return
                    file.close()
        if self._paths_to_reopen:
            raise NotFoundError(f"{self._path} was replaced or deleted after the fork. Open it again.")

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._paths_to_reopen:
            with self._lock:
                self._reopen()
        progress.count("read", _move_all(lambda some, moved: self._read_some(some, offset + moved), buffers))

    def _read_some(self, buffers: Sequence[memoryview], offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), buffers, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffers[0])

    def flush(self) -> None:
        try:
            _flush(self._file.fileno())
        except OSError as error:
            if error.errno not in {*_NOT_OFFERED, errno.EBADF}:  # Windows syncs only what it may write to.
                raise

    def drop_from_cache(self) -> None:
        hints.drop_from_cache(self._file.fileno())

    def close(self) -> None:
        self._paths_to_reopen = []
        self._file.close()


_OPEN_FILES: weakref.WeakSet[_Writer | _Reader] = weakref.WeakSet()


def _leave_files_to_parent() -> None:
    """Closes all our files in a forked child.

    A data worker that kept them open would keep their disk space after they have been deleted.
    """
    for file in list(_OPEN_FILES):
        file.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_files_to_parent)


def _identity_of(status: os.stat_result) -> tuple[int, ...]:
    """Returns what tells one file from another. The inode alone does not, since inodes are reused."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _link(path: str, further_path: str) -> bool:
    """Makes a hard link, and says whether the file system allows it."""
    try:
        os.link(path, further_path)
    except OSError as error:
        # As for a rename, NFS may report a failure after succeeding.
        if _is_at(further_path, os.lstat(path)):
            return True
        if error.errno not in {*REFUSED, errno.EMLINK}:
            raise
        return False
    return True


def _is_folder(path: str) -> bool:
    """Says whether the path is a folder. Unlike os.path.isdir, it does not take an I/O error for a no."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return stat.S_ISDIR(os.stat(path).st_mode)
    return False


def _is_at(path: str, file: os.stat_result) -> bool:
    """Says whether the path now leads to that file."""
    with suppress(OSError):
        return bool(file.st_ino) and os.path.samestat(os.lstat(path), file)
    return False


def _retry_on_windows(call: Callable[..., None], *paths: str) -> None:
    """Renames or removes a file, and on Windows tries again for a few seconds.

    Windows refuses both for as long as a virus scanner or a reader has the file open.
    """
    if sys.platform == "win32":
        for pause in _WINDOWS_PAUSES:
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
    """Makes an open file or folder durable."""
    if sys.platform == "darwin":  # On macOS, fsync stops at the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise
    os.fsync(descriptor)
