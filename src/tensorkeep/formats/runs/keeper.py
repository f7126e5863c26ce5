"""One job's writing to a run: where a save goes, its commit, and the clearing up after it.

Two jobs need no lock. Each knows the checkpoints that it has seen, and refuses to commit once there is
one that it has not: the first to save goes on, and the other has fallen behind.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from tensorkeep.errors import CheckpointError
from tensorkeep.formats.native import names, plain
from tensorkeep.formats.native.manifest import peek_id
from tensorkeep.formats.native.share import Share
from tensorkeep.formats.native.writer import Commit, delete_checkpoint, write_checkpoint
from tensorkeep.formats.runs import remains
from tensorkeep.formats.runs.leases import leased_from
from tensorkeep.formats.runs.metrics import Metrics
from tensorkeep.formats.runs.retention import Rules, spaced
from tensorkeep.formats.runs.steps import Run, list_run, position_of, step_name
from tensorkeep.storage import Folder
from tensorkeep.team import Call

_SHORT_RUN = 200


class Head(NamedTuple):
    step: int
    path: str
    id: str | None


class Slot(NamedTuple):
    """Where a save goes."""

    step: int
    cuts: list[int]
    parent: str | None

    @property
    def name(self) -> str:
        return step_name(self.step, self.cuts)


def head_of(run: Run) -> Head | None:
    step = next(reversed(run.steps), None)
    return None if step is None else Head(step, run.steps[step].path, peek_id(run.steps[step]))


class Keeper:
    def __init__(self, run: Run, rules: Rules, clock: Callable[[], float]) -> None:
        self._folder, self._rules, self._clock = run.folder, rules, clock
        self._metrics = Metrics(run.folder)
        self._own_ids: set[str | None] = set()  # of commits that may have happened
        self._suspects: dict[str, Folder] | None = None  # the folders that may have remains
        self._is_bound = False  # to the history that it has seen, by a resume or a save
        self._resumed_at: int | None = None
        self._last_saved: Head | None = None
        self._hours_due = -math.inf
        self._adopt(run, head_of(run))

    def resumed(self, run: Run, head: Head | None, step: int) -> None:
        self._adopt(run, head)
        self._metrics = Metrics(run.folder)
        self._is_bound, self._hours_due = True, -math.inf
        self._resumed_at = step if head and step < head.step else None

    def slot_for(self, step: int) -> Slot:
        # The listing before the commit decides. This one only raises sooner, which a long run goes without.
        is_long = self._is_bound and len(self._names) > _SHORT_RUN and not self._own_ids
        if not is_long or head_of(self._run) != self._head:
            self._catch_up(step)
        head = self._resumed_at if self._resumed_at is not None else self._head.step if self._head else 0
        if step < head:
            raise CheckpointError(
                f"Cannot save step {step}: the run {self._folder} is at step {head}. To go on from "
                "there, call resume(state); to go back, resume(state, step=...); to start anew, use another "
                "folder."
            )
        self._is_bound = True
        cuts = self._run.cuts if self._resumed_at is None else [*self._run.cuts, min(head + 1, step)]
        return Slot(step, cuts, peek_id(self._run.steps[head]) if head in self._run.steps else None)

    def write(self, slot: Slot, share: Share, time: float, metrics: dict[str, float], call: Call) -> None:
        name, save_id = slot.name, names.new_save_id()
        folder = self._folder.child(name)
        record: dict[str, Any] = {
            "step": slot.step,
            "cuts": slot.cuts,
            "parent": slot.parent,
            "metrics": plain.encode(metrics),
            "retention": self._rules.as_record(),
        }
        if self._is_hours_apart(slot, time):
            record["kept_hours"] = self._rules.keep_every_hours
        self._own_ids.add(save_id)
        self._expect(name)
        commit = Commit(save_id, time, record, remains.own_mark(save_id), lambda: self._catch_up(slot.step))
        try:
            write_checkpoint(folder, share, {}, commit, call)
        except (FileNotFoundError, FileExistsError):  # a rival has removed the folder while it was empty
            self._catch_up(slot.step)
            raise
        self._note_commit(slot, name, Head(slot.step, folder.path, save_id))

    def metrics_of(self, step: int) -> Mapping[str, float]:
        saved = {step: self._run.steps[step]} if step in self._run.steps and self._resumed_at is None else {}
        return next((each.metrics for each in self._metrics.facts(saved).values()), {})

    def _is_hours_apart(self, slot: Slot, time: float) -> bool:
        hours = self._rules.keep_every_hours
        if hours and time >= self._hours_due:
            end = slot.step if self._resumed_at is None else slot.cuts[-1]
            facts = self._metrics.facts({step: each for step, each in self._run.steps.items() if step < end})
            self._hours_due = next(
                (facts[step].time + 3600 * hours for step in spaced(facts, hours)[-1:]), -math.inf
            )
        return bool(hours) and time >= self._hours_due

    def clear_up(self) -> None:
        """Applies the rules, and sweeps remains. Call it only when the latest save is durable."""
        self._apply_rules()
        with suppress(OSError):  # at worst, some space is not freed
            self._sweep()

    def clear_up_if_current(self) -> None:
        """Only if the run's latest checkpoint is one that this job has saved."""
        with suppress(CheckpointError, OSError):
            if self._last_saved:
                self._catch_up(0)
                if self._head == self._last_saved:
                    self.clear_up()

    def _adopt(self, run: Run, head: Head | None) -> None:
        self._run, self._head = run._replace(steps=dict(run.steps)), head
        self._names, self._unfinished = set(run.names), set(run.unfinished)

    def _expect(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            self._unfinished.add(name)

    def _catch_up(self, step: int) -> None:
        """Costs one listing, unless somebody else has changed the run."""
        present: list[str] = []
        with suppress(FileNotFoundError):
            present = self._folder.names()
        if (
            len(present) == len(self._names)
            and self._names.issuperset(present)
            and not self._folder.holders_of(names.MANIFEST, self._unfinished)
            and head_of(self._run) == self._head
        ):
            return
        run = list_run(self._folder)
        head = head_of(run)
        if head and head != self._head and head.id not in self._own_ids and self._is_new(head):
            if self._is_bound or step <= head.step:
                raise CheckpointError(
                    f"Cannot save step {step}: another job has saved step {head.step} to {self._folder}, so "
                    "this one has fallen behind. Stop it, or call resume(state) to go on from there."
                )
            self._metrics = Metrics(self._folder)
        elif head != self._head and head and head.id in self._own_ids:  # a commit that was in doubt
            self._resumed_at, self._metrics = None, Metrics(self._folder)
        self._adopt(run, head)

    def _is_new(self, head: Head) -> bool:
        """Rather than an earlier one that is now the latest, or one whose manifest has gone bad."""
        seen = self._run.steps.get(head.step)
        if seen is None or seen.path != head.path:
            return self._head is None or position_of(head.path) > position_of(self._head.path)
        return self._head is not None and head.path == self._head.path and head.id is not None

    def _note_commit(self, slot: Slot, name: str, head: Head) -> None:
        replaced = self._head if self._head and self._head.path == head.path else None
        steps = self._run.steps
        if slot.cuts != self._run.cuts:
            steps = {step: folder for step, folder in steps.items() if step < slot.cuts[-1]}
        steps[slot.step] = self._folder.child(name)
        self._run, self._head = self._run._replace(steps=steps, cuts=slot.cuts), head
        self._unfinished.discard(name)
        self._own_ids, self._resumed_at, self._last_saved = set(), None, head
        if replaced:
            if self._suspects is not None:
                self._suspects[name] = steps[slot.step]
            with suppress(OSError):
                self._metrics.forget(steps[slot.step], replaced.id)

    def _apply_rules(self) -> None:
        if self._rules.keep_all:
            return
        steps = self._run.steps
        facts = self._metrics.facts(steps) if self._rules.need_facts else {}
        for step in sorted(set(steps).difference(*self._rules.kept(list(steps), facts).values())):
            # For each anew, since deleting takes a while, and a follower may come meanwhile.
            leased = leased_from(self._folder, self._clock(), sweeps=True)
            if leased is not None and position_of(steps[step].path) >= leased:
                return
            if save_id := delete_checkpoint(steps[step]):
                self._forget(steps.pop(step), save_id)

    def _forget(self, folder: Folder, save_id: str) -> None:
        self._metrics.forget(folder, save_id)
        if self._folder.has(name := folder.name):  # it holds somebody else's files
            self._unfinished.add(name)
        else:
            self._names.discard(name)

    def _sweep(self) -> None:
        if self._suspects is None:
            self._suspects = remains.suspects_in(self._folder)
        assert self._head is not None
        suspects = dict(
            chain(self._suspects.items(), ((name, self._folder.child(name)) for name in self._unfinished))
        )
        self._suspects = {}
        for name, folder in suspects.items():
            is_passed = position_of(folder.path) <= position_of(self._head.path)
            for each in remains.remains_in(folder):
                if remains.is_deserted(each, self._clock(), unmarked_too=is_passed):
                    remains.sweep(each)
                else:
                    self._suspects[name] = folder
