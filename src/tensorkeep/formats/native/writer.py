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
from tensorkeep.formats.native.manifest import manifest_of, read_manifest, seal, to_json
from tensorkeep.formats.native.share import Share
from tensorkeep.source.entry import Tensor
from tensorkeep.storage import CannotReplace, Folder
from tensorkeep.team import Call
from tensorkeep.threads import run_tasks, thread_count

_ALONE = Call()


class Commit(NamedTuple):
    """What a run adds to a save."""

    save_id: str
    time: float
    run: dict[str, Any] | None = None
    mark: str | None = None  # the name of an empty file that is there for as long as the save is at work
    check: Callable[[], None] | None = None  # may raise, at the last moment before the commit


def write_checkpoint(
    folder: Folder, share: Share, metadata: dict[Any, Any], commit: Commit | None = None, call: Call = _ALONE
) -> None:
    """Replaces any checkpoint in `folder`, durably. Each rank writes its share, and rank 0 commits."""

    def describe(writers: list[Any]) -> dict[str, Any]:
        return {"metadata": plain.encode(metadata), "writers": writers, **share.described}

    write = partial(_write_share, folder, writer=call.rank, share=share)
    new = commit or Commit(names.new_save_id(), time.time())
    write_and_commit(folder, write, describe, new, call, is_step=commit is not None)


def write_and_commit(
    folder: Folder,
    write: Callable[[str], Any],
    describe: Callable[[list[Any]], dict[str, Any]],
    commit: Commit,
    call: Call = _ALONE,
    *,
    is_step: bool,
) -> None:
    """`write(save_id)` makes a rank's files. `describe` makes the manifest's body of what they all return."""
    existed, save_id = call.led(lambda: (_check_target(folder, is_step=is_step), commit.save_id))
    pending = names.pending_manifest_name(save_id)
    replaced: list[str | None] = []

    def begin() -> None:
        folder.make()
        if commit.mark:
            folder.touch(commit.mark)

    def write_manifest(writers: list[Any]) -> None:
        _check_shared(folder, save_id, len(writers))
        head = {"id": save_id, "time": commit.time, "run": commit.run}
        folder.write(pending, seal({**head, **describe(writers)}))
        folder.sync()  # or a power cut could keep the manifest, and lose the names of its files

    def put_in_place() -> None:
        if commit.check:
            commit.check()
        replaced.append(committed_id(folder))
        # If either of these fails, nobody knows which manifest the disk has, so both saves' files stay.
        try:
            folder.replace(pending, names.MANIFEST)
        except CannotReplace:  # which leaves no doubt
            replaced.clear()
            raise
        folder.sync()

    is_in_doubt = False
    try:
        call.led(begin)
        with call.guarded():
            writer = write(save_id)
        call.meet(writer, write_manifest)
        is_in_doubt = call.rank > 0  # from its next word on, a rank cannot know what rank 0 has done
        call.led(put_in_place)
    except BaseException:
        if not is_in_doubt and not replaced:
            with suppress(OSError):
                _remove_files(folder, save_id, call.rank or None)
                if not existed:
                    folder.remove_if_empty()
        raise
    with suppress(OSError):  # the save has succeeded; at worst some space is not freed
        if replaced and replaced[0]:
            _remove_files(folder, replaced[0])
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


def _write_share(folder: Folder, save_id: str, writer: int, share: Share) -> dict[str, Any]:
    """Writes one writer's data files and their index, and returns what the manifest says of them."""
    files = share_out((entry for entry in share.keys if isinstance(entry, Tensor)), thread_count())
    records: list[Any] = [None] * len(files)
    stop = Event()

    def write(number: int) -> None:
        pieces = files[number]
        records[number] = {
            "nodes": [share.numbers[tensor] for tensor, _, _ in pieces],
            **({"tiles": [share.regions.get(tensor) for tensor, _, _ in pieces]} if share.regions else {}),
            "starts": [start for _, start, _ in pieces],
            "sizes": [end - start for _, start, end in pieces],
            **write_data_file(folder, names.data_name(save_id, writer, number), pieces, share.keys, stop),
        }

    if writer:
        folder.make()
    run_tasks([partial(write, number) for number in range(len(files))], stop=stop)
    index = to_json({"files": records, **({"own": share.own} if share.own else {})})
    folder.write(names.index_name(save_id, writer), index)
    if writer:  # rank 0's sync may not reach the names that another machine has made
        folder.sync()
    return {"size": len(index), "checksum": checksum(index).hex()}


def _check_shared(folder: Folder, save_id: str, writers: int) -> None:
    # In a bucket, one listing is quicker than a request for each rank. NFS's listings may be stale.
    has = set(folder.names()).__contains__ if folder.is_remote and writers > 2 else folder.has
    if unseen := [rank for rank in range(1, writers) if not has(names.index_name(save_id, rank))]:
        raise UnsupportedError(
            f"{folder} is not shared: it lacks the files that rank{'s' * (len(unseen) > 1)} "
            f"{first_few(unseen)} wrote. Give every rank the same folder, on storage that they all see."
        )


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
    manifest = manifest_of(folder)
    return None if manifest is None else str(manifest["id"])


def _remove_files(folder: Folder, save_id: str, writer: int | None = None) -> None:
    """Only by id: the files of any other save may belong to a writer that is still at work."""
    prefixes = (save_id,) if writer is None else (f"{save_id}-{writer}-", names.index_name(save_id, writer))
    own = (name for name in folder.names() if names.save_id_of(name) == save_id)
    folder.remove_all(name for name in own if name.startswith(prefixes))
