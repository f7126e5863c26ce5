"""A step of a run, as the destination of a save."""

from __future__ import annotations

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkeep.distributed import Call
from tensorkeep.native.writer import Commit, Save
from tensorkeep.run.listeners import Listeners
from tensorkeep.run.repeats import Repeats
from tensorkeep.saving.background import Background
from tensorkeep.saving.capture import Capture
from tensorkeep.saving.destinations import Destination
from tensorkeep.saving.incremental import History, Increment
from tensorkeep.saving.payload import Payload
from tensorkeep.steps.neighbours import Neighbours
from tensorkeep.steps.writer import RunWriter, StepTarget
from tensorkeep.storage import Folder, sparing_the_cpu
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Tree
from tensorkeep.util.spellings import size_text

logger = logging.getLogger("tensorkeep")


class SaveFigures(NamedTuple):
    """What a save has cost. `CheckpointManager.last_save` is one."""

    step: int
    size: int
    """The bytes of its tensors."""
    stall: float
    """The seconds for which it held the caller."""
    duration: float
    """The seconds until it was durable."""


@dataclass
class Outcomes:
    """What a manager's saves tell it, perhaps from their thread."""

    last_save: SaveFigures | None = None
    stop_is_wanted: bool = False  # whether a listener of any rank has asked for that


@dataclass
class StepDestination(Destination):
    """Commits one step, tells the listeners, and then applies the run's retention rules."""

    run_folder: Folder
    writer: RunWriter
    history: History
    target: StepTarget
    neighbours: Neighbours
    saved_at: float  # By the manager's clock.
    metrics: dict[str, float]
    metadata: dict[Any, Any]
    outcomes: Outcomes
    repeats: Repeats
    listeners: Listeners
    started_at: float  # By `time.perf_counter`.
    background: Background | None
    is_urgent: bool  # The process is about to exit, so there is no training to leave the CPU to.
    size: int = 0
    _increment: Increment = field(init=False)
    _save: Save | None = None
    _wants_stop: bool = False

    def inspect(self, tree: Tree) -> None:
        self.repeats.note(self.target.step, tree)

    def assign(self, capture: Capture, call: Call) -> Payload:
        # A lone rank adds up its tensors later, so as not to hold the loop.
        self.size = capture.tree.size() if call.size > 1 else 0
        return super().assign(capture, call)

    def link(self, payload: Payload, call: Call) -> Payload:
        self._increment = Increment(self.history, self.neighbours, payload.keys, payload.trained, call)
        # The links are made now, since only until the call returns can the bytes be written in their place.
        if not call.exchange(self._increment.has_links, lambda each: [any(each)] * len(each)):
            return payload
        save = self._started(call)
        with self._naming_rivals(call):
            save.begin()
        return payload.without(self._increment.link(save.folder, save.id))

    def _started(self, call: Call) -> Save:
        if self._save is None:
            commit = Commit("", self.saved_at, is_step=True)
            if call.rank == 0:
                commit = self.writer.begin(self.target, self.saved_at)
            with self._naming_rivals(call):
                self._save = Save(self.run_folder.child(self.target.name), commit, call)
        return self._save

    def _naming_rivals(self, call: Call) -> AbstractContextManager[None]:
        return nullcontext() if call.rank else self.writer.naming_rivals(self.target)

    def abandon(self) -> None:
        if self._save:
            self._save.abandon()

    def write(self, payload: Payload, call: Call) -> None:
        step, folder = self.target.step, self.run_folder.child(self.target.name)
        stall = self.background.started_at - self.started_at if self.background else None
        writes, save = payload.writes(), self._started(call)
        files = self._increment.file_plans(writes.keys, folder.is_remote)
        with sparing_the_cpu(self.background is not None and not self.is_urgent), self._naming_rivals(call):
            if call.rank == 0:
                self.writer.write(
                    save, self.target, writes, files, self.saved_at, self.metrics, self.metadata
                )
            else:
                save.write_tree(writes, {}, files)
        self._increment.committed(folder, save.id, files, writes.keys)
        duration = time.perf_counter() - self.started_at
        size = self.size or sum(each.spec.nbytes for each in writes.keys if isinstance(each, Tensor))
        self.outcomes.last_save = figures = SaveFigures(step, size, stall or duration, duration)
        with_logs = call.rank == 0  # Every rank tells its listeners, but only one writes the run's log.
        if with_logs:
            line = "Saved step %d to %s: %s, with a stall of %.3f s and a duration of %.3f s."
            logger.info(line, step, folder, size_text(size), figures.stall, duration)
        self.listeners.tell("_record_save", *figures, with_logs=with_logs)  # Only a `RunLog` has this method.
        self._wants_stop = self.listeners.tell("after_save", step, folder.address, with_logs=with_logs)

    def clean_up(self, call: Call) -> None:
        def clean(wishes: list[bool]) -> list[bool]:
            self.writer.clean_up()
            return [any(wishes)] * len(wishes)

        self.outcomes.stop_is_wanted |= call.size == 1 and self._wants_stop  # It need not wait for deletions.
        self.outcomes.stop_is_wanted |= call.exchange(self._wants_stop, clean)

    def __str__(self) -> str:
        return f"step {self.target.step} of {self.run_folder}"
