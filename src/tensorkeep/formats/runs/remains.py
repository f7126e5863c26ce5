"""The files of saves that never committed, or whose deletion never ended, and when they may go.

No lock is trusted. A save leaves a mark that names its process, which the same machine can look for.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import closing, suppress
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.native import names
from tensorkeep.formats.native.writer import committed_id
from tensorkeep.formats.runs.steps import step_folders
from tensorkeep.storage import Folder

_PATIENCE_SECONDS = 24 * 3600


class Remains(NamedTuple):
    folder: Folder
    save_id: str
    files: list[str]


def own_mark(save_id: str) -> str:
    return names.mark_name(save_id, _machine() or names.new_save_id(), os.getpid())


def _machine() -> str | None:
    """The same only for processes that can see each other's ids."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return xxh3_64_hexdigest(f"{file.read()} {os.readlink('/proc/self/ns/pid')}".encode())
    return None


def _is_running(mark: tuple[str, int]) -> bool | None:
    """`None` if that cannot be told from here."""
    if sys.platform != "linux" or mark[0] != _machine():
        return None
    try:
        os.kill(mark[1], 0)  # which sends nothing
    except ProcessLookupError:
        return False
    except PermissionError:  # it is another user's
        pass
    return True


def suspects_in(run_folder: Folder) -> dict[str, Folder]:
    """The steps' folders that may have remains: all but those with a manifest and the files of one save."""
    contents = run_folder.contents([folder.name for _, folder in step_folders(run_folder)])
    return {
        name: run_folder.child(name)
        for name, held in contents.items()
        if names.MANIFEST not in held or len({*map(names.save_id_of, held)} - {None}) > 1
    }


def remains_in(folder: Folder, *, with_manifest: bool = False) -> list[Remains]:
    """Beside a manifest that cannot be read nothing counts as such, unless that is to go too."""
    by_id: dict[str, list[str]] = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in () if folder.is_link() else folder.names():
            if save_id := names.save_id_of(name):
                by_id.setdefault(save_id, []).append(name)
    # Only after the listing, since a save may commit and remove its mark in between.
    if by_id and not with_manifest and folder.has(names.MANIFEST):
        committed = _committed(folder) if len(by_id) > 1 else None
        by_id = {save_id: files for save_id, files in by_id.items() if committed not in (None, save_id)}
    return [Remains(folder, save_id, files) for save_id, files in by_id.items()]


def _committed(folder: Folder) -> str | None:
    with suppress(UnsupportedError):
        return committed_id(folder)
    return None


def is_deserted(remains: Remains, now: float, *, unmarked_too: bool) -> bool:
    """Whether nobody can still be writing them. `now` may be a clock that runs ahead of the system's."""
    mark = next(filter(None, map(names.writer_of, remains.files)), None)
    is_running = _is_running(mark) if mark else None
    if is_running is False or (mark is None and unmarked_too):
        return True
    now = time.time() if is_running else max(now, time.time())
    try:
        return all(now - _time_of(remains.folder, name) > _PATIENCE_SECONDS for name in remains.files)
    except FileNotFoundError:
        return False


def _time_of(folder: Folder, name: str) -> float:
    with closing(folder.open(name)) as file:
        return file.time


def sweep(remains: Remains) -> None:
    """Even if its writer wakes up, nothing is damaged: without its pending manifest it cannot commit."""
    folder = remains.folder
    folder.remove(names.pending_manifest_name(remains.save_id))
    if not folder.has(names.MANIFEST) or _committed(folder) not in (None, remains.save_id):
        for name in sorted(
            remains.files, key=lambda name: names.writer_of(name) is not None
        ):  # the mark last
            folder.remove(name)
        folder.remove_if_empty()
