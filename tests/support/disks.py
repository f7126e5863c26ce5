"""Stand-ins for a disk that fails, and for one that loses power."""

import builtins
import contextvars
import errno
import os
import random
import stat
import threading
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tensorkeep.storage import local

CHANGING = ("open", "mkdir", "writev", "fsync", "rename", "replace", "link", "unlink", "rmdir")
LOOKING = ("listdir", "lstat", "stat", "fstat", "preadv")

MACHINE = contextvars.ContextVar("machine", default=0)
"""On a network file system, a machine's sync of a folder covers only its own changes."""


@contextmanager
def intercepted(names, wrapper):
    """Each of those system calls becomes `wrapper(name, real, *arguments)`."""
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            real = getattr(builtins if name == "open" else os, name)
            patch.setattr(local if name == "open" else os, name, partial(wrapper, name, real), raising=False)
        yield


class Failing:
    """Fails the call of that number, and with `goes_on` all later ones."""

    def __init__(self, number, goes_on):
        self._number, self._goes_on = number, goes_on
        self._lock = threading.Lock()
        self.failed = []

    def __call__(self, name, real, *arguments, **options):
        with self._lock:
            self._number -= 1
            if self._number == -1 or (self._goes_on and self._number < 0):
                self.failed.append(name)
                raise OSError(errno.EIO, "Input/output error")
        return real(*arguments, **options)


class Forgetful:
    """After each call, notes what a power cut could leave of `root`, which begins empty.

    A name may have any value that it has had since its folder was synced, whatever becomes of the others.
    Bytes that were not synced may be lost, cut short, zeros, or there.
    """

    def __init__(self, root, tries):
        self._root, self._tries = root, tries
        self._lock, self._rng = threading.RLock(), random.Random(0)
        self._held = {}  # open files, so that no inode's number is used twice
        self._names = defaultdict(dict)  # by folder and name: the inodes since the last sync
        self._makers = {}
        self._synced = {}
        self.promised = 0
        self.images = {}
        """Each is a tree of tuples, and has the most that had been promised when it was possible."""

    def __call__(self, name, real, *arguments, **options):
        with self._lock:
            result = real(*arguments, **options)
            self._observe(self._root)
            if name == "fsync":
                self._sync(os.fstat(arguments[0]).st_ino)
            self.cut()
            return result

    def promise(self):
        self.promised += 1
        self.cut()

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _observe(self, folder):
        present = {each.name: each.stat().st_ino for each in folder.iterdir()}
        names = self._names[folder.stat().st_ino]
        for name in {*present, *names}:
            inode, history = present.get(name), names.setdefault(name, [None])
            if inode != history[-1]:
                history.append(inode)
                self._makers[id(history)] = MACHINE.get()
            if inode and inode not in self._held:
                self._held[inode] = os.open(folder / name, os.O_RDONLY)
            if inode and self._is_folder(inode):
                self._observe(folder / name)

    def _is_folder(self, inode):
        return inode not in self._held or stat.S_ISDIR(os.fstat(self._held[inode]).st_mode)

    def _contents(self, inode):
        return os.pread(self._held[inode], 1 << 24, 0)

    def _sync(self, inode):
        if not self._is_folder(inode):
            self._synced[inode] = self._contents(inode)
        for history in self._names.get(inode, {}).values():
            if self._makers[id(history)] == MACHINE.get():
                del history[:-1]

    def cut(self):
        open_questions = [each for names in self._names.values() for each in names.values() if len(each) > 1]
        choices = [lambda _: 0, lambda _: -1]
        for one in open_questions:
            choices += [lambda each, one=one: -(each is one), lambda each, one=one: -(each is not one)]
        if any(len(each) > 2 for each in open_questions):  # A name that has changed twice may be in between.
            choices += [
                lambda each, one=one: int(each is not one and len(each) > 1) for one in open_questions
            ]
        choices += [lambda each: self._rng.randrange(len(each))] * self._tries
        for choose in choices:
            self.images[self._image(self._root.stat().st_ino, choose)] = self.promised

    def _image(self, inode, choose):
        if self._is_folder(inode):
            chosen = [(name, each[choose(each)]) for name, each in sorted(self._names[inode].items())]
            return tuple((name, self._image(child, choose)) for name, child in chosen if child)
        data, synced = self._contents(inode), self._synced.get(inode, b"")
        torn = [synced, data[: len(data) // 2], bytes(len(data)), data]
        return data if data == synced else self._rng.choice(torn)


def lay_out(image, folder: Path):
    folder.mkdir()
    for name, contents in image:
        (folder / name).write_bytes(contents) if type(contents) is bytes else lay_out(contents, folder / name)
