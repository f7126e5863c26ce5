"""Commits and deletes checkpoints. The order of the steps here is what survives a crash."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from tensorkeep.distributed import Call
from tensorkeep.errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    UnsupportedError,
    first_few,
    named_ranks,
)
from tensorkeep.native import leftovers, names, plain
from tensorkeep.native.checks import checksum
from tensorkeep.native.data_writer import FilePlan, write_data_file
from tensorkeep.native.documents import to_json
from tensorkeep.native.manifest import committed_id, read_manifest, seal
from tensorkeep.native.packing import pack_for_speed
from tensorkeep.native.rank_writes import RankWrites
from tensorkeep.storage import Access, CannotReplace, Folder, litter, owners
from tensorkeep.tree.entry import Tensor
from tensorkeep.util.threads import run_tasks

_ALONE = Call()


class Written(NamedTuple):
    """What the ranks have written, just before the manifest is."""

    folder: Folder
    save_id: str
    writers: list[dict[str, Any]]  # the size and the checksum of each rank's index
    not_finite: set[str]  # the keys of the tensors with a NaN or an infinity


class Commit(NamedTuple):
    """The settings of one save. On ranks other than 0, only `is_step` counts."""

    save_id: str
    time: float
    is_step: bool = False
    is_first_step: bool = False
    check: Callable[[], None] | None = None  # called just before the commit, which it can stop by raising


def write_checkpoint(
    folder: Folder, writes: RankWrites, metadata: dict[Any, Any], call: Call = _ALONE
) -> None:
    """Replaces any checkpoint in `folder`, durably. Each rank writes its own files, and rank 0 commits."""
    Save(folder, Commit(names.new_save_id(), time.time()), call).write_tree(writes, metadata)


class Save:
    """One rank's part in a save. Every rank calls every step, and rank 0 does what is done only once."""

    def __init__(self, folder: Folder, commit: Commit, call: Call = _ALONE) -> None:
        """Has rank 0 check the folder, and tell the others the save's id and the access of its files."""
        self._existed, access, self.id = call.on_rank_zero(
            lambda: (*_prepare_target(folder, commit.is_step), commit.save_id)
        )
        self.folder = folder.with_access(access and Access(*access))
        self._commit, self._call = commit, call
        self._pending, self._mark = names.pending_manifest_name(self.id), names.mark_name(self.id)
        self._replaced_ids: list[str] = []
        self._is_marked = self._may_be_committed = False
        self._at_work = ExitStack()

    def begin(self) -> None:
        """Makes the folder ahead of the writing, for links. Call `abandon` if the writing does not follow."""
        self._call.on_rank_zero(lambda: self._mark_folder(durably=False))

    def write_tree(
        self,
        writes: RankWrites,
        metadata: dict[Any, Any],
        files: list[FilePlan] | None = None,
        run_record: Callable[[Written], dict[str, Any]] | None = None,
    ) -> None:
        """Writes this rank's tensors, into `files` if those are given, and commits.

        For a step of a run, `run_record` returns the manifest's member `run`.
        """

        def write(folder: Folder, save_id: str) -> Any:
            tensors = (entry for entry in writes.keys if isinstance(entry, Tensor))
            plans = list(map(FilePlan, pack_for_speed(tensors))) if files is None else files
            return _write_rank_files(folder, save_id, self._call.rank, writes, plans, self._commit.is_step)

        def describe(reports: list[Any]) -> dict[str, Any]:
            writers, not_finite = (
                [index for index, _ in reports],
                {key for _, keys in reports for key in keys},
            )
            return {
                "run": run_record(Written(self.folder, self.id, writers, not_finite)) if run_record else None,
                "metadata": plain.encode(metadata),
                "writers": writers,
                **writes.described,
            }

        self.write_and_commit(write, describe)

    def write_and_commit(
        self, write: Callable[[Folder, str], Any], describe: Callable[[list[Any]], dict[str, Any]]
    ) -> None:
        """Writes every rank's files, and commits them.

        `write(folder, save_id)` writes one rank's files, and returns a report. On rank 0, `describe` makes
        the manifest's contents from the reports of all ranks.
        """
        try:
            self._call.on_rank_zero(self._mark_folder)
            with self._call.guarded():
                report = write(self.folder, self.id)
            self._write_pending_manifest(report, describe)
            self._commit_manifest()
        except BaseException:
            self.abandon()
            raise
        self._at_work.close()
        self._remove_replaced_files()

    def _mark_folder(self, durably: bool = True) -> None:
        self.folder.make(durably=durably)
        if not self._is_marked:
            self._at_work.enter_context(leftovers.at_work(self.id))
            self.folder.touch(self._mark)
            self._is_marked = True
        if self._commit.is_first_step:
            # Without this, a power cut could leave unmarked files, which `resume` takes for a lost run.
            self.folder.sync()

    def _write_pending_manifest(self, report: Any, describe: Callable[[list[Any]], dict[str, Any]]) -> None:
        """Waits for every rank's report, and has rank 0 write the manifest under a temporary name."""

        def write(reports: list[Any]) -> None:
            _check_shared(self.folder, self.id, len(reports))
            manifest = {"id": self.id, "time": self._commit.time, **describe(reports)}
            self.folder.write(self._pending, seal(manifest))
            # Without this, a power cut could keep the manifest and lose the names of its files.
            self.folder.sync()

        self._call.exchange(report, write)

    def _commit_manifest(self) -> None:
        """Has rank 0 give the manifest its real name, which replaces the old checkpoint in one step."""
        # Rank 0 may commit even if its reply is lost, so the other ranks must keep their files from here on.
        self._may_be_committed = self._call.rank > 0
        self._call.on_rank_zero(self._rename_manifest)

    def _rename_manifest(self) -> None:
        folder = self.folder
        if self._commit.check:
            self._commit.check()
        if not folder.has(self._mark):
            raise CheckpointError(
                f"Cannot save to {folder}: another process has removed its new files. Let only one job write "
                "there, and save again."
            )
        self._replaced_ids = _ids_to_replace(folder, self._existed)
        # If the rename or the sync fails, nobody knows which manifest the disk has: both saves' files stay.
        self._may_be_committed = True
        try:
            folder.replace(self._pending, names.MANIFEST)
        except CannotReplace:
            self._may_be_committed = False  # This error guarantees that nothing has changed.
            raise
        folder.sync()

    def abandon(self) -> None:
        """Removes what a failed save has written, unless it may have been committed all the same."""
        self._at_work.close()
        if self._may_be_committed:
            return
        with suppress(OSError):
            _remove_files(self.folder, self.id, self._call.rank or None)  # Rank 0 removes every rank's.
            if not self._existed:
                self.folder.remove_if_empty()

    def _remove_replaced_files(self) -> None:
        """Has rank 0 remove the files of the checkpoint that was there before, and then the mark."""
        if self._call.rank > 0:
            return
        with suppress(OSError):  # The save has succeeded. At worst, some space is not freed.
            for save_id in self._replaced_ids:
                _remove_files(self.folder, save_id)
            self.folder.remove(self._mark)


def delete_checkpoint(folder: Folder) -> str | None:
    """Deletes the checkpoint, and returns its id. A link or an unreadable manifest is left alone."""
    if save_id := remove_manifest(folder):
        finish_deletion(folder, save_id)
    return save_id


def remove_manifest(folder: Folder) -> str | None:
    """Begins a deletion, and returns the id for `finish_deletion`. If it raises, nothing is lost."""
    if folder.is_link() or not (save_id := committed_id(folder)):
        return None
    # A disk may be too full even for the mark, and then needs the deletion all the more.
    with suppress(OSError):
        folder.touch(names.mark_name(save_id))
    folder.remove(names.MANIFEST)
    return save_id


def finish_deletion(folder: Folder, save_id: str) -> None:
    """Removes the files of a save whose manifest has been removed, and the folder if it is then empty."""
    with suppress(FileNotFoundError):  # Another job may be deleting it too, and have finished.
        folder.sync()  # Without this, a power cut could bring back a manifest without its files.
        with suppress(PermissionError):  # Windows keeps a file that is open. A later sweep removes it.
            _remove_files(folder, save_id)
            if all(map(litter.is_litter, rest := folder.names())):
                folder.remove_all(rest)
        folder.remove_if_empty()


def _write_rank_files(
    folder: Folder, save_id: str, writer: int, writes: RankWrites, files: list[FilePlan], checks_values: bool
) -> tuple[dict[str, Any], list[str]]:
    """Writes those of one rank's data files that are not there yet, and the index of all.

    Returns what the manifest says of the index and, with `checks_values`, the keys that are not finite.
    """
    stop = Event()

    def write(number: int, plan: FilePlan) -> None:
        name, not_finite = (
            names.data_name(save_id, writer, number),
            plan.not_finite if checks_values else None,
        )
        plan.record = folder.persistently(
            lambda: write_data_file(folder, name, plan.pieces, writes.keys, stop, not_finite)
        )

    def record(plan: FilePlan) -> dict[str, Any]:
        pieces = plan.pieces
        return {
            "nodes": [writes.numbers[tensor] for tensor, _, _ in pieces],
            **({"tiles": [writes.regions.get(tensor) for tensor, _, _ in pieces]} if writes.regions else {}),
            "starts": [start for _, start, _ in pieces],
            "sizes": [end - start for _, start, end in pieces],
            **(plan.record or {}),
        }

    if writer:
        folder.make()
    run_tasks([partial(write, *each) for each in enumerate(files) if not each[1].record], stop=stop)
    index = to_json({"files": list(map(record, files)), **({"own": writes.own} if writes.own else {})})
    folder.write(names.index_name(save_id, writer), index)
    if writer:  # Rank 0's sync may not reach the names that another machine has made.
        folder.sync()
    keys = [writes.stored_keys.get(each, writes.keys[each]) for plan in files for each in plan.not_finite]
    return {"size": len(index), "checksum": checksum(index).hex()}, keys


def _check_shared(folder: Folder, save_id: str, writers: int) -> None:
    """Raises unless rank 0 sees the index of every other rank."""
    # In a bucket, one listing is quicker than a request for each rank. NFS's listings may be stale.
    has = set(folder.names()).__contains__ if folder.is_remote and writers > 2 else folder.has
    if unseen := [rank for rank in range(1, writers) if not has(names.index_name(save_id, rank))]:
        raise UnsupportedError(
            f"{folder} is not shared: it lacks the files that {named_ranks(unseen)} wrote. "
            "Give every rank the same folder, on storage that they all see."
        )


def _prepare_target(folder: Folder, is_step: bool) -> tuple[bool, Access | None]:
    """Refuses a folder that holds anything but a checkpoint or leftovers, and sweeps the leftovers.

    Returns whether the folder exists, and the access that the checkpoint in it allows.
    """
    if folder.is_link():  # Only a run's step can be a link here, because `locate` resolves all others.
        raise UnsupportedError(f"Cannot save to {folder}: it links to another checkpoint. Remove the link.")
    try:
        present = folder.names()
    except FileNotFoundError:
        return False, None
    except NotADirectoryError:
        raise UnsupportedError(
            f"Cannot save to {folder}: a checkpoint is a folder, and a file is in the way. "
            "Choose another path."
        ) from None
    # A step may hold other files, since a listener may add some.
    foreign = [] if is_step else sorted(filter(names.is_foreign, present))
    if names.MANIFEST in present:
        try:
            with suppress(CorruptError):
                read_manifest(folder)  # This also refuses a newer format.
        except NotFoundError:
            foreign.append(names.MANIFEST)
    if foreign:
        raise UnsupportedError(
            f"Cannot save to {folder}: it holds {first_few(foreign)}, which no checkpoint has. "
            "Choose a new or empty folder."
        )
    owners.sweep_temporary_files(folder, present)
    if leftovers.may_be_among(present):
        with suppress(OSError):  # The sweep comes before the save, which may need the space.
            leftovers.sweep(folder, is_step=is_step)
    own = [name for name in present if names.save_id_of(name) and not names.is_mark(name)]
    return True, folder.access_to([names.MANIFEST, *own]) if names.MANIFEST in present else None


def _ids_to_replace(folder: Folder, existed: bool) -> list[str]:
    """Returns the id of the checkpoint that is there or, without a sound manifest, all unmarked ids."""
    if save_id := committed_id(folder):
        return [save_id]
    saves = leftovers.files_by_save(folder.names()) if existed else {}
    return [save_id for save_id, files in saves.items() if not any(map(names.is_mark, files))]


def _remove_files(folder: Folder, save_id: str, writer: int | None = None) -> None:
    """Removes the files of one save, or only those that one of its writers has made.

    It goes by the id, because the files of any other save may belong to a process that is still at work.
    """
    prefixes = (save_id,) if writer is None else (f"{save_id}-{writer}-", names.index_name(save_id, writer))
    own = leftovers.files_by_save(folder.names()).get(save_id, ())
    leftovers.remove_files(folder, [name for name in own if name.startswith(prefixes)])
