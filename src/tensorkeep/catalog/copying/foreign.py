"""Copies a checkpoint of another format: one file, the files of a prefix, or a folder with all it holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

from xxhash import xxh3_128

from tensorkeep.catalog.checking import verify_all
from tensorkeep.catalog.copying.outcome import Outcome
from tensorkeep.catalog.opening import open_stored, own_checkpoints, steps_of
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.common.export import single_file
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.tensorflow.names import META, STATE_FILE
from tensorkeep.storage import FileReader, PathLike, locate_parent
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.progress import bar
from tensorkeep.util.threads import run_tasks

_INDEX = re.compile(r".*\.index(\.\w+)*|\.metadata|.*\.weights\.json|_METADATA|manifest\.ocdbt")
_PART_BYTES = 8 << 20

_Pair = tuple[Location, Location]
"""A file and its copy."""


def copy_foreign(path: PathLike, step: int | str | None, to: PathLike, overwrite: bool) -> Outcome:
    """Verifies a checkpoint or run of another format, and copies those of its files that the target lacks."""
    target = Location(*locate_parent(to))
    with open_stored(path, step) as stored:
        at = Location(*locate_parent(path)) if step is None else _files_of(stored).at
        pairs = list(_beneath(at, target)) if at.names is not None else _pairs(stored, at, target)
    _refuse_another_checkpoint(target, pairs)
    if not (lacking := [(file, copy) for file, copy in pairs if not _are_equal(file, copy)]):
        return Outcome(str(target), "already there")
    replaced = [copy.name for _, copy in lacking if copy.head is not None and copy.name != STATE_FILE]
    if replaced and len(pairs) > 1 and not overwrite:
        raise UnsupportedError(
            f"Cannot copy to {target}: it has other files named {first_few(replaced)}, and several cannot be "
            "replaced in one step. Choose another destination, or pass --overwrite."
        )
    if len(lacking) == len(pairs) and not overwrite and steps_of(at.folder.path) and steps_of(to):
        raise UnsupportedError(
            f"Cannot copy to {target}: it holds a run that has no file in common with {at}, so it may be "
            "another. Choose another destination, or pass --overwrite."
        )
    versions = {file: _version_of(file) for file, _ in lacking}
    verify_all(at.folder.path)
    size = sum(size for size, _ in versions.values())
    with bar(f"Copying {at.name}", "write", lambda: size):
        for number in sorted({_round_of(file) for file in versions}):
            due = [(file, copy) for file, copy in lacking if _round_of(file) == number]
            copies = (partial(_copy_file, file, versions[file], copy) for file, copy in due)
            run_tasks([partial(target.parent.persistently, each) for each in copies])
    return Outcome(str(target), "copied", size)


def _files_of(stored: StoredCheckpoint) -> Files:
    assert isinstance(stored.store, Files)
    return stored.store


def _beneath(at: Location, target: Location) -> Iterator[_Pair]:
    """Yields every file in a folder, at any depth, with the location of its copy."""
    for name in at.names or ():
        if (inner := at.inside(name)).head is None:
            yield from _beneath(inner, target.inside(name))
        else:
            yield inner, target.inside(name)


def _pairs(stored: StoredCheckpoint, at: Location, target: Location) -> list[_Pair]:
    """Returns the files of a checkpoint that is not a folder, each with the location of its copy."""
    files = {str(each): each for each in _files_of(stored).locations()}
    if list(files) == [str(at)]:
        return [(at, target)]
    if (graph := at.beside(at.name + META)).head is not None:
        files[str(graph)] = graph
    if target.names is None and all(each.parent.path == at.parent.path for each in files.values()):
        is_prefix = at.head is None and all(each.name.startswith(at.name) for each in files.values())
        if is_prefix or target.name == at.name:
            return [
                (each, target.beside(each.name.replace(at.name, target.name, 1))) for each in files.values()
            ]
    raise UnsupportedError(
        f"Cannot copy {at} to {target}: the checkpoint has several files. Give two folders or two prefixes, "
        "or keep its name."
    )


def _refuse_another_checkpoint(target: Location, pairs: list[_Pair]) -> None:
    """Raises if the target holds a checkpoint that would stay, and might be opened in place of the copy.

    A run is not refused, since it may well have other steps.
    """
    is_taken = bool(own_checkpoints(target.folder))
    if not is_taken and target.names and not steps_of(target.folder.path):
        with (
            suppress(CorruptError, NotFoundError, UnsupportedError),
            open_stored(target.folder.path) as there,
        ):
            is_taken = {str(copy) for _, copy in pairs}.isdisjoint(map(str, _files_of(there).locations()))
    if is_taken:
        raise UnsupportedError(f"Cannot copy to {target}: it holds another checkpoint. Choose a new path.")


def _round_of(file: Location) -> int:
    """Returns the round in which a file is copied.

    A file that names others comes after them, so that an interrupted copy does not open.
    """
    if file.name in (STATE_FILE, "commit_success.txt"):
        return 2
    return 1 if _INDEX.fullmatch(file.name) else 0


def _version_of(file: Location) -> tuple[int, float]:
    """Returns a file's size and time, by which a change is noticed."""
    with closing(file.open()) as reader:
        return reader.size, reader.time


def _copy_file(file: Location, verified: tuple[int, float], copy: Location) -> None:
    """Copies a file atomically. Raises if it is no longer the version that was verified."""
    with closing(file.open()) as reader, single_file(copy, reader.size) as output:
        with suppress(EOFError):
            for part in _parts(reader):
                output.write(part)
        if output.tell() != verified[0] or _version_of(file) != verified:
            raise NotFoundError(f"{file} has changed during the copy. Copy it again.")


def _are_equal(file: Location, copy: Location) -> bool:
    if copy.head != file.head or _version_of(copy)[0] != _version_of(file)[0]:
        return False
    return _digest(file) == _digest(copy)


def _digest(at: Location) -> bytes:
    state = xxh3_128()
    with closing(at.open()) as file:
        for part in _parts(file):
            state.update(part)
    return state.digest()


def _parts(file: FileReader) -> Iterator[bytearray]:
    file.expect([(0, file.size)])
    return (file.read(at, min(_PART_BYTES, file.size - at)) for at in range(0, file.size, _PART_BYTES))
