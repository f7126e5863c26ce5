"""A folder `checkpoint-N` as the destination of a save, and the rule by which old ones are deleted."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkeep.catalog.checking import check_any, check_complete
from tensorkeep.catalog.trainer import commit, record
from tensorkeep.catalog.trainer.run import TrainerRun, is_finished, name_of, step_of
from tensorkeep.distributed import Call
from tensorkeep.formats.safetensors import Contents
from tensorkeep.integrations.trainer.weights import Base, without_known
from tensorkeep.native.manifest import committed_id
from tensorkeep.native.writer import write_checkpoint
from tensorkeep.saving.capture import Capture
from tensorkeep.saving.destinations import Destination
from tensorkeep.saving.payload import Payload, assigned
from tensorkeep.storage import Folder, sparing_the_cpu

logger = logging.getLogger("tensorkeep")

FILES = "files"
"""The key in the state under which the files of weights are captured, so that their ties are found."""


class WeightFile(NamedTuple):
    """A safetensors file that the Trainer has asked for, and that is yet to be written."""

    tensors: dict[str, Any]
    metadata: dict[str, str]


@dataclass
class TrainerDestination(Destination):
    """Completes the folder into which the Trainer has put its small files, and commits it."""

    new: commit.NewCheckpoint
    base: Base
    metadata: dict[str, Any]
    keep: int | None
    is_in_background: bool
    rank: int
    files: dict[str, WeightFile] = field(default_factory=dict)
    best: str | None = None
    started_at: float = field(default_factory=time.perf_counter)

    def assign(self, capture: Capture, call: Call) -> Payload:
        root: Any = capture.tree.root
        files = root.children.pop(FILES).children
        beside = {(file, name): each for file in files for name, each in files[file].children.items()}
        # Only the metadata is needed from here on, and a gathered model should be freed soon.
        self.files = {name: file._replace(tensors={}) for name, file in self.files.items()}
        payload = assigned(without_known(capture, beside, self.base, call), call)
        return payload._replace(
            tensors=list(dict.fromkeys([*payload.tensors, *beside.values()])), beside=beside
        )

    def write(self, payload: Payload, call: Call) -> None:
        state = self.new.folder.child(record.STATE)
        with sparing_the_cpu(self.is_in_background):
            with call.guarded():
                for file, (_, metadata) in self.files.items():
                    # In the library's own order, the same weights give the same file if it writes them again.
                    names = sorted(name for home, name in payload.beside if home == file)
                    tensors = {name: payload.beside[file, name] for name in names}
                    self.new.write_weights(file, Contents(tensors, metadata))
            write_checkpoint(state, payload.writes(), self.metadata, call)
        call.on_rank_zero(lambda: self.new.commit(str(committed_id(state))))
        if call.rank == 0:
            logger.info(
                "Saved step %d to %s, in %.3f s.", self.new.step, self, time.perf_counter() - self.started_at
            )

    def clean_up(self, call: Call) -> None:
        new = self.new
        call.on_rank_zero(
            lambda: None if new.is_rolled_back() else rotate(new.run, self.keep, new.step, self.best)
        )

    def abandon(self) -> None:
        if self.rank == 0:
            self.new.abandon()

    def __str__(self) -> str:
        return self.new.run.child(name_of(self.new.step)).path


def rotate(folder: Folder, keep: int | None, latest: int | None, best: str | None) -> None:
    """Deletes checkpoints until `keep` are left. The step `latest` and the one at the path `best` stay.

    Those that a resume would pass over go first, and then the oldest.
    """
    commit.recover(folder)
    if not keep or keep < 0 or len((run := TrainerRun(folder)).all) <= keep:
        return

    def is_of_use(step: int) -> bool:
        at = run.all[step]
        return is_finished(at) and step in run.steps and not check_any(at.folder.path, check_complete).error

    spared = {latest, step_of(os.path.basename(best or ""))}
    others = sorted(
        (step for step in run.all if step not in spared), key=lambda step: (is_of_use(step), step)
    )
    commit.delete(folder, [run.all[step].name for step in others[: len(run.all) - keep]])
    for step in others[: len(run.all) - keep]:
        logger.info("Deleted step %d of %s, since save_total_limit is %d.", step, folder, keep)
