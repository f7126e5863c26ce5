"""Copies one of our own checkpoints.

A copy is a save like any other. Its files have a new id, so it neither clashes with the leftovers of an
earlier copy nor harms one that is under way. Its manifest names the `original`, by which a later copy
recognises it.
"""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial
from threading import Event
from typing import Any

from tensorkeep.catalog.copying.outcome import Outcome
from tensorkeep.catalog.copying.shared_files import SharedFiles
from tensorkeep.errors import CorruptError, NotFoundError, first_few, warn
from tensorkeep.native import leftovers, names
from tensorkeep.native.data_reader import DataFile
from tensorkeep.native.manifest import Manifest, manifest_of, original_of, peek_id, read_manifest
from tensorkeep.native.reader import Reader, open_checkpoint
from tensorkeep.native.writer import Commit, Save
from tensorkeep.storage import Folder
from tensorkeep.util import progress
from tensorkeep.util.threads import run_tasks

_WRITTEN_BY_THE_COMMIT = ("checksum", "format", "version", "id", "time")


class Vanished(NotFoundError):
    """Says that the source was replaced or deleted while it was being copied."""


def copy_checkpoint(folder: Folder, target: Folder, recheck: bool, run: SharedFiles | None = None) -> Outcome:
    """Copies a checkpoint, unless the target already has it whole. `run` is given if it joins one."""
    save_id = peek_id(folder)
    try:
        manifest, there = read_manifest(folder), manifest_of(target)
        if there and original_of(there) == original_of(manifest) and _is_whole(target, recheck):
            outcome = Outcome(target.path, "already there")
        else:
            outcome = Outcome(target.path, "copied", _write_copy(folder, manifest, target, run))
            warn_of_rest(folder, [name for name in _names_in(folder) if names.is_foreign(name)])
    except (CorruptError, FileNotFoundError):
        if peek_id(folder) == save_id and folder.has(names.MANIFEST):
            raise
        raise Vanished(f"{folder} was replaced or deleted during the copy. Copy it again.") from None
    # This removes the leftovers of killed copies. If it fails, some space is merely not freed.
    with suppress(OSError):
        leftovers.sweep(target, is_step=run is not None)
    return outcome


def warn_of_rest(folder: Folder, rest: list[str]) -> None:
    """Warns that the files `rest` of a folder, if there are any, are not copied."""
    if rest:
        warn(
            f"Only checkpoints are copied, and not {first_few(sorted(rest))} in {folder}. Copy those "
            "yourself."
        )


def _names_in(folder: Folder) -> list[str]:
    with suppress(FileNotFoundError):
        return folder.names()
    return []


def _write_copy(folder: Folder, manifest: Manifest, target: Folder, run: SharedFiles | None) -> int:
    """Writes and commits the copy, and returns the size of the data files that it has not shared."""
    with open_checkpoint(folder) as stored:
        reader = stored.store
        assert isinstance(reader, Reader)
        if reader.save_id != manifest["id"]:
            raise FileNotFoundError
        size = sum(file.size for files in _checked_files(reader) for file in files)
        body = {name: value for name, value in manifest.items() if name not in _WRITTEN_BY_THE_COMMIT}
        body["original"] = original_of(manifest)
        commit, written = Commit(names.new_save_id(), manifest["time"], run is not None), list[int]()
        if run:
            run.begin(target)
        with progress.bar(f"Copying {folder.name}", "write", lambda: size):
            Save(target, commit).write_and_commit(partial(_write_files, reader, run, written), lambda _: body)
        if run:
            run.committed(target)
    return sum(written)


def _write_files(
    reader: Reader, run: SharedFiles | None, written: list[int], target: Folder, save_id: str
) -> None:
    """Copies the indexes and the data files under the names of a new save id, and notes their sizes."""
    stop = Event()

    def copy_bytes(file: DataFile, name: str) -> None:
        with reader.reporting(), closing(target.create(name, file.size)) as copy:
            for part in file.contents():
                if stop.is_set():
                    raise InterruptedError("The copy was abandoned.")
                copy.lend([part])
            copy.finish()

    def copy_data(writer: int, file: DataFile, name: str) -> None:
        if run and run.link(writer, file, target, name):
            progress.count("write", file.size)
            return
        target.persistently(partial(copy_bytes, file, name))
        written.append(file.size)
        if run:
            run.note_written(writer, file, target, name)

    def copy_index(writer: int) -> None:
        with reader.reporting():
            target.write(names.index_name(save_id, writer), bytes(reader.index_of(writer)))

    # The indexes go first, because only the data files are held open, and retention may delete the rest.
    run_tasks([partial(copy_index, writer) for writer in range(reader.writers)])
    tasks = [
        partial(copy_data, writer, file, names.data_name(save_id, writer, number))
        for writer in range(reader.writers)
        for number, file in enumerate(reader.files_of(writer))
    ]
    run_tasks(tasks, stop)


def _checked_files(reader: Reader) -> list[list[DataFile]]:
    """Returns each writer's data files, after checking that they are all there at their full size."""
    with reader.reporting():
        found = [reader.files_of(writer) for writer in range(reader.writers)]
        for files in found:
            for file in files:
                file.check_size()
    return found


def _is_whole(folder: Folder, in_full: bool) -> bool:
    """Says whether a checkpoint is undamaged, by its files' sizes or, with `in_full`, by every byte."""
    with suppress(CorruptError, NotFoundError), open_checkpoint(folder) as stored:
        reader: Any = stored.store
        if in_full:
            reader.verify()
        else:
            _checked_files(reader)
        return True
    return False
