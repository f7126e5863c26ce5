"""Copies one of our own checkpoints.

A copy is a save like any other: its files have a new id, so it neither meets the remains of an earlier copy
nor harms one that is at work. Its manifest names the `original`, by which a later copy knows it again.
"""

from __future__ import annotations

import time
from contextlib import closing, suppress
from functools import partial
from threading import Event
from typing import Any

from tensorkeep.errors import CorruptError, NotFoundError, first_few, warn
from tensorkeep.formats.copying.outcome import Outcome
from tensorkeep.formats.native import names
from tensorkeep.formats.native.data_reader import DataFile
from tensorkeep.formats.native.manifest import Manifest, manifest_of, peek_id, read_manifest
from tensorkeep.formats.native.reader import Reader, open_checkpoint
from tensorkeep.formats.native.writer import Commit, write_and_commit
from tensorkeep.formats.runs import remains
from tensorkeep.progress import bar
from tensorkeep.storage import Folder
from tensorkeep.threads import run_tasks

_WRITTEN_BY_THE_COMMIT = ("checksum", "format", "version", "id", "time", "run")


class Vanished(NotFoundError):
    """The source was replaced or deleted during its copy."""


def original_of(manifest: Manifest) -> str:
    return str(manifest.get("original", manifest["id"]))


def copy_checkpoint(folder: Folder, target: Folder, recheck: bool, *, is_step: bool) -> Outcome:
    save_id = peek_id(folder)
    try:
        manifest, there = read_manifest(folder), manifest_of(target)
        if there and original_of(there) == original_of(manifest) and _is_whole(target, recheck):
            outcome = Outcome(target.path, "already there")
        else:
            outcome = Outcome(target.path, "copied", _write_copy(folder, manifest, target, is_step))
            warn_of_rest(folder, [name for name in _names_in(folder) if names.is_foreign(name)])
    except (CorruptError, FileNotFoundError):
        if peek_id(folder) == save_id and folder.has(names.MANIFEST):
            raise
        raise Vanished(f"{folder} was replaced or deleted during the copy. Copy it again.") from None
    with suppress(OSError):  # of copies that were killed; at worst, some space is not freed
        for each in remains.remains_in(target):
            if remains.is_deserted(each, time.time(), unmarked_too=False):
                remains.sweep(each)
    return outcome


def warn_of_rest(folder: Folder, rest: list[str]) -> None:
    if rest:
        warn(f"Only checkpoints are copied, and not {first_few(sorted(rest))} in {folder}.")


def _names_in(folder: Folder) -> list[str]:
    with suppress(FileNotFoundError):
        return folder.names()
    return []


def _write_copy(folder: Folder, manifest: Manifest, target: Folder, is_step: bool) -> int:
    """Returns the size of the data files."""
    with open_checkpoint(folder) as source:
        reader = source._store
        assert isinstance(reader, Reader)
        if reader.save_id != manifest["id"]:
            raise FileNotFoundError
        size = sum(file.size for files in _checked_files(reader) for file in files)
        body = {name: value for name, value in manifest.items() if name not in _WRITTEN_BY_THE_COMMIT}
        body["original"] = original_of(manifest)
        save_id = names.new_save_id()
        commit = Commit(save_id, manifest["time"], manifest.get("run"), remains.own_mark(save_id))
        with bar(f"Copying {folder.name}", "write", lambda: size):
            write_and_commit(
                target, partial(_write_files, reader, target), lambda _: body, commit, is_step=is_step
            )
    return size


def _write_files(reader: Reader, target: Folder, save_id: str) -> None:
    stop = Event()

    def copy_data(file: DataFile, name: str) -> None:
        with reader.reporting(), closing(target.create(name, file.size)) as copy:
            for part in file.contents():
                if stop.is_set():
                    raise InterruptedError("The copy was abandoned.")
                copy.lend([part])
            copy.finish()

    def copy_index(writer: int) -> None:
        with reader.reporting():
            target.write(names.index_name(save_id, writer), bytes(reader.index_of(writer)))

    # The indexes first: only the data files are held open against retention.
    run_tasks([partial(copy_index, writer) for writer in range(reader.writers)])
    tasks = [
        partial(target.persistently, partial(copy_data, file, names.data_name(save_id, writer, number)))
        for writer in range(reader.writers)
        for number, file in enumerate(reader.files_of(writer))
    ]
    run_tasks(tasks, stop)


def _checked_files(reader: Reader) -> list[list[DataFile]]:
    """By writer. They are all there, at their full size."""
    with reader.reporting():
        found = [reader.files_of(writer) for writer in range(reader.writers)]
        for files in found:
            for file in files:
                file.check_size()
    return found


def _is_whole(folder: Folder, in_full: bool) -> bool:
    with suppress(CorruptError, NotFoundError), open_checkpoint(folder) as source:
        reader: Any = source._store
        reader.verify() if in_full else _checked_files(reader)
        return True
    return False
