"""Makes a folder `checkpoint-N` appear or vanish in one step. The order here is what survives a crash.

All work is done in a folder whose name begins with "_", which the Trainer neither counts nor uploads.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from tensorkeep.catalog.trainer import record
from tensorkeep.catalog.trainer.record import Chunks, Record, read_record
from tensorkeep.catalog.trainer.rollbacks import rollbacks_in
from tensorkeep.catalog.trainer.run import TrainerRun, identity_of, name_of, record_of, step_of
from tensorkeep.errors import CheckpointError, UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.safetensors import Contents
from tensorkeep.storage import FileWriter, Folder, litter, owners
from tensorkeep.storage.local import REFUSED

_WORK = re.compile(rf"_tensorkeep-[0-9a-f]{{16}}-{owners.SIGNATURE.pattern}")
_REPLACED = "replaced"
# What the stock Trainer writes to hold a run's state. Beside a newer checkpoint, it would be stale.
_OF_THE_STOCK_TRAINER = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|pytorch_model|adapter_model|model)([-_.].*)?\.(pt|pth|bin|safetensors)"
    r"(\.index\.json)?|(optimizer|pytorch_model_fsdp)_\d+"
)


def new_work_name() -> str:
    """Returns a name for the folder of one save or deletion, signed by this process."""
    return f"_tensorkeep-{os.urandom(8).hex()}-{owners.signature()}"


class NewCheckpoint:
    """A checkpoint that is put together in `folder`, inside the folder `work` of the run.

    `rollbacks` is how many of those the run had when the job began.
    """

    def __init__(self, run: Folder, work: str, step: int, rollbacks: int = 0) -> None:
        self._rollbacks = rollbacks
        self.run, self.work, self.step = run, run.child(work), step
        self.folder = self.work.child(name_of(step))
        self._files: dict[str, Chunks] = {}

    def write_weights(self, name: str, contents: Contents) -> None:
        """Writes a safetensors file durably, and notes its checksums on the way."""
        at = _inside(self.folder, name)
        with closing(at.parent.create(at.name, contents.size)) as file:
            contents.write(output := _Checksumming(file))  # type: ignore[arg-type]
            file.finish()
        self._files[name] = output.chunks

    def commit(self, save_id: str) -> None:
        """Records all that is in the folder, and gives that its name. `save_id` is that of the subfolder."""
        run = TrainerRun(self.run)
        later = {at.name: identity_of(at) for step, at in run.all.items() if step > self.step}
        files = _synced_files(self.folder, self._files)
        self.folder.write(record.NAME, Record(save_id, files, later).encoded())
        self.folder.sync()
        if self.is_rolled_back():
            raise CheckpointError(
                f"Cannot save step {self.step}: {self.run} has been rolled back. Start this job again."
            )
        final, replaced = self.run.child(self.folder.name), self.work.child(_REPLACED)
        if is_replacing := self.run.has(final.name):
            self._keep_other_files(final)
            # No call swaps two folders everywhere. From here on, `recover` finds one of them after a crash.
            replaced.make()
            os.rename(final.path, replaced.child(final.name).path)
            replaced.sync()
        os.rename(self.folder.path, final.path)
        self.run.sync()
        if is_replacing:  # Half deleted, it must not be recovered.
            os.rename(replaced.path, self.work.child("deleted").path)
        _remove(self.work)

    def is_rolled_back(self) -> bool:
        """Says whether the run has been rolled back since the job began."""
        return len(rollbacks_in(self.run)) > self._rollbacks

    def _keep_other_files(self, old: Folder) -> None:
        """Takes over what a user or a callback has put into the folder that is being replaced."""
        stale = {record.NAME, record.STATE}
        if recorded := record_of(at := Location(old, "")):
            stale |= {name.partition("/")[0] for name in recorded.files}
        for name in at.names or ():
            if name in stale or self.folder.has(name) or _OF_THE_STOCK_TRAINER.fullmatch(name):
                continue
            source, copy = old.child(name).path, self.folder.child(name).path
            shutil.copytree(source, copy) if os.path.isdir(source) else shutil.copy2(source, copy)

    def abandon(self) -> None:
        """Removes what a failed save has written, unless it has already displaced an earlier checkpoint."""
        with suppress(OSError):
            _finish_replacing(self.run, self.work)
            _remove(self.work)


class _Checksumming:
    def __init__(self, file: FileWriter) -> None:
        self._file, self.chunks = file, Chunks()

    def write(self, data: Any) -> None:
        self._file.write([memoryview(data)])
        self.chunks.add(data)


def versions_in(folder: Folder) -> dict[str, Any]:
    """Returns, for each file that a record would cover, what changes if that file is written again."""
    return {name: at.parent.status(at.name).identity for name, at in _files_in(folder)}


def record_changes(folder: Folder, before: Mapping[str, Any]) -> None:
    """Brings a checkpoint's record up to date, if its files differ from an earlier `versions_in`."""
    if not folder.has(record.NAME) or (now := versions_in(folder)) == before:
        return
    old = read_record(folder)
    unchanged = {name: chunks for name, chunks in old.files.items() if now.get(name) == before.get(name)}
    pending = owners.temporary_name()
    folder.write(pending, old._replace(files=_synced_files(folder, unchanged)).encoded())
    folder.sync()  # Without this, a power cut could keep the record and lose the names of new files.
    folder.replace(pending, record.NAME)
    folder.sync()


def _synced_files(folder: Folder, known: Mapping[str, Chunks]) -> dict[str, Chunks]:
    """Makes the files and the folders beneath `folder` durable, and returns the checksums of each file."""
    found = dict(_files_in(folder))
    files = {name: known.get(name) or Chunks.of_synced(at) for name, at in found.items()}
    for inner in {at.parent.path: at.parent for name, at in found.items() if "/" in name}.values():
        inner.sync()
    return files


def _files_in(folder: Folder, prefix: str = "") -> Iterator[tuple[str, Location]]:
    for name in folder.names():
        if (
            prefix + name in (record.NAME, record.STATE)
            or owners.is_temporary(name)
            or litter.is_incidental(name)
        ):
            continue
        if os.path.isdir(folder.child(name).path):
            yield from _files_in(folder.child(name), f"{prefix}{name}/")
        else:
            yield prefix + name, Location(folder, name)


def _inside(folder: Folder, name: str) -> Location:
    return Location(folder, record.NAME).named(name)


def delete(run: Folder, names: Collection[str]) -> None:
    """Deletes checkpoints. Of one that is a link, only the link goes."""
    if not names:
        return
    work = run.child(new_work_name())
    work.make(durably=False)
    for name in names:
        with suppress(FileNotFoundError):
            os.rename(run.child(name).path, work.child(f"deleted-{name}").path)
    run.sync()  # Without this, a power cut could bring back a checkpoint without its files.
    _remove(work)


def recover(run: Folder) -> None:
    """Ends a replacement that a crash has cut short, and removes what dead processes have left."""
    for name in filter(_WORK.fullmatch, Location(run, "").names or ()):
        with suppress(FileNotFoundError):  # Its own process may have just ended it.
            _finish_replacing(run, run.child(name))
    for name in deserted(run):
        _remove(run.child(name))


def deserted(run: Folder) -> list[str]:
    """Returns the folders of dead processes, except any that `recover` still needs."""
    found = filter(_WORK.fullmatch, Location(run, "").names or ())
    return [
        name for name in found if owners.is_deserted(run, [name]) and not _displacing(run, run.child(name))
    ]


def _displacing(run: Folder, work: Folder) -> Folder | None:
    """Returns the checkpoint in `work` that belongs in a place which a replacement has left empty."""
    for folder in (work, work.child(_REPLACED)) if work.has(_REPLACED) else ():
        for name in Location(folder, "").names or ():
            if step_of(name) is not None and not run.has(name):
                return folder.child(name)
    return None


def _finish_replacing(run: Folder, work: Folder) -> None:
    if found := _displacing(run, work):
        work.child(_REPLACED).sync()
        os.rename(found.path, run.child(found.name).path)
        run.sync()


def check_renames(run: Folder) -> None:
    """Raises if the run cannot be written, or lies on a mount that cannot rename a folder."""
    run.check_writable()
    work = run.child(new_work_name())
    try:
        work.child("first").make()
        work.child("first").touch("file")
        try:
            os.rename(work.child("first").path, work.child("second").path)
        except OSError as error:
            if error.errno not in REFUSED:
                raise
            raise UnsupportedError(
                f"Folders cannot be renamed in {run} ({error.strerror}), so a checkpoint could not appear in "
                "one step. Put output_dir on a disk or a network file system."
            ) from None
    finally:
        _remove(work)


def _remove(work: Folder) -> None:
    shutil.rmtree(work.path, ignore_errors=True)  # At worst, some space is not freed.
