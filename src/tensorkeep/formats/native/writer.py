"""Commits and deletes checkpoints. The order of the steps here is what survives a crash."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.native import names, plain
from tensorkeep.formats.native.checks import checksum
from tensorkeep.formats.native.data_writer import share_out, write_data_file
from tensorkeep.formats.native.manifest import encode_tree, read_manifest, seal, to_json
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Node, Tree
from tensorkeep.storage import CannotReplace, Folder
from tensorkeep.threads import run_tasks, thread_count


class Commit(NamedTuple):
    """What a run adds to a save."""

    save_id: str
    time: float
    run: dict[str, Any] | None = None
    mark: str | None = None  # the name of an empty file that is there for as long as the save is at work
    check: Callable[[], None] | None = None  # may raise, at the last moment before the commit


def write_checkpoint(
    folder: Folder, tree: Tree, metadata: dict[Any, Any], commit: Commit | None = None
) -> None:
    """Stores `tree` durably in place of any checkpoint in `folder`."""
    existed = _check_target(folder, is_step=commit is not None)
    commit = commit or Commit(names.new_save_id(), time.time())
    save_id = commit.save_id
    described, numbers = encode_tree(tree.root)
    manifest = {"id": save_id, "time": commit.time, "run": commit.run, "metadata": plain.encode(metadata)}
    pending = names.pending_manifest_name(save_id)
    try:
        folder.make()
        if commit.mark:
            folder.touch(commit.mark)
        writer = _write_tensors(folder, save_id, tree, numbers)
        folder.write(pending, seal({**manifest, "writers": [writer], **described}))
        folder.sync()  # or a power cut could keep the manifest, and lose the names of its files
        if commit.check:
            commit.check()
        replaced = committed_id(folder)
    except BaseException:
        with suppress(OSError):
            _remove_files(folder, save_id)
            if not existed:
                folder.remove_if_empty()
        raise
    # If either of these fails, nobody knows which manifest the disk has, so both saves' files stay.
    try:
        folder.replace(pending, names.MANIFEST)
    except CannotReplace:  # which leaves no doubt
        with suppress(OSError):
            _remove_files(folder, save_id)
        raise
    folder.sync()
    with suppress(OSError):  # the save has succeeded; at worst some space is not freed
        if replaced:
            _remove_files(folder, replaced)
        if commit.mark:
            folder.remove(commit.mark)


def delete_checkpoint(folder: Folder) -> str | None:
    """Removes what the manifest names, and returns its id. A link or an unreadable manifest is left alone."""
    if not folder.is_link() and (save_id := committed_id(folder)):
        with suppress(FileNotFoundError):  # another job is deleting it too, and has finished
            folder.remove(names.MANIFEST)
            folder.sync()  # or a power cut could bring back a manifest without its files
            with suppress(PermissionError):  # Windows keeps a file that is open; a later sweep takes it
                _remove_files(folder, save_id)
            folder.remove_if_empty()
        return save_id
    return None


def _write_tensors(folder: Folder, save_id: str, tree: Tree, numbers: dict[Node, int]) -> dict[str, Any]:
    """Writes one writer's data files and their index, and returns what the manifest says of them."""
    files = share_out((entry for entry in tree.keys if isinstance(entry, Tensor)), thread_count())
    records: list[Any] = [None] * len(files)
    stop = Event()

    def write(number: int) -> None:
        pieces = files[number]
        records[number] = {
            "nodes": [numbers[tensor] for tensor, _, _ in pieces],
            "starts": [start for _, start, _ in pieces],
            "sizes": [end - start for _, start, end in pieces],
            **write_data_file(folder, names.data_name(save_id, 0, number), pieces, tree.keys, stop),
        }

    run_tasks([partial(write, number) for number in range(len(files))], stop=stop)
    index = to_json({"files": records})
    folder.write(names.index_name(save_id, 0), index)
    return {"size": len(index), "checksum": checksum(index).hex()}


def _check_target(folder: Folder, *, is_step: bool) -> bool:
    """Refuses a place that holds anything but a checkpoint or its remains. Returns whether it exists."""
    if folder.is_link():  # only a run's step can be one here
        raise UnsupportedError(f"Cannot save to {folder}: it links to another checkpoint. Remove the link.")
    try:
        present = folder.names()
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        raise UnsupportedError(
            f"Cannot save to {folder}: a checkpoint is a folder, and a file is in the way. "
            "Choose another path."
        ) from None
    foreign = [] if is_step else sorted(filter(names.is_foreign, present))  # a listener may add to a step
    if names.MANIFEST in present:
        try:
            with suppress(CorruptError):
                read_manifest(folder)  # also refuses a newer format
        except NotFoundError:
            foreign.append(names.MANIFEST)
    if foreign:
        raise UnsupportedError(
            f"Cannot save to {folder}: it holds {first_few(foreign)}, which no checkpoint has. "
            "Choose a new or empty folder."
        )
    return True


def committed_id(folder: Folder) -> str | None:
    try:
        return str(read_manifest(folder)["id"])
    except (NotFoundError, CorruptError):
        return None


def _remove_files(folder: Folder, save_id: str) -> None:
    """Only by id: the files of any other save may belong to a writer that is still at work."""
    for name in folder.names():
        if names.save_id_of(name) == save_id:
            folder.remove(name)
