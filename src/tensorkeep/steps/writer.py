"""Writes one job's steps to a run: chooses where a save goes, commits it, and cleans up after it.

Two jobs need no lock. Each knows the checkpoints that it has seen, and refuses to commit once there is one
that it has not. So the first to save goes on, and the other has fallen behind.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

from tensorkeep.errors import CheckpointError, CorruptError, UnsupportedError, warn
from tensorkeep.native import names
from tensorkeep.native.data_writer import FilePlan
from tensorkeep.native.manifest import peek_id
from tensorkeep.native.rank_writes import RankWrites
from tensorkeep.native.sharing import separate
from tensorkeep.native.writer import Commit, Save, Written
from tensorkeep.steps import rollbacks
from tensorkeep.steps.cleaner import Cleaner
from tensorkeep.steps.folder import Run, list_run, position_of, step_name
from tensorkeep.steps.lineage import with_lineage
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.neighbours import Neighbours, neighbours_of
from tensorkeep.steps.records import as_record
from tensorkeep.steps.retention import Facts, Rules, is_spaced, spaced
from tensorkeep.steps.signs import lost_steps
from tensorkeep.storage import Folder

_MOST_RESUMES = 100  # that a manifest records
_SHORT_RUN = 200  # the most names in a run's folder for which an extra listing is cheap


class Head(NamedTuple):
    """The latest checkpoint of a run. Its `id` is `None` if the manifest cannot be read."""

    step: int
    path: str
    id: str | None


class StepTarget(NamedTuple):
    """Where a save goes."""

    step: int
    cuts: list[int]  # the run's cuts after this save, as folder.py defines them
    parent: str | None  # the id of the checkpoint that it follows or replaces
    own_since: int | None  # its own step, if all before it are another job's

    @property
    def name(self) -> str:
        """The name of the step's folder."""
        return step_name(self.step, self.cuts)


def head_of(run: Run) -> Head | None:
    """Returns the latest checkpoint of a run, or `None` if it has no steps."""
    step = next(reversed(run.steps), None)
    return None if step is None else Head(step, run.steps[step].path, peek_id(run.steps[step]))


class RunWriter:
    """A manager's view of its run, and all its changes to that folder. Only rank 0 writes through it.

    A save calls `target_for`, `neighbours`, `begin`, `write` and `clean_up`, in that order.
    """

    def __init__(self, run: Run, rules: Rules, clock: Callable[[], float]) -> None:
        self._folder, self._rules, self._clock = run.folder, rules, clock
        self._metrics = Metrics(run.folder)
        self._cleaner = Cleaner(run.folder, rules, clock)
        self._own_ids: set[str | None] = set()  # the ids of this job's commits that may have happened
        self._is_bound = False  # whether a resume or a save has tied this job to the steps that it has seen
        self._resumed_at: int | None = None  # the step that it went back to, until the next commit
        self._is_new_job = True  # true until it has resumed or committed
        self._new_resumes: tuple[int, ...] = ()  # the step that it resumed from, until a commit records it
        self._last_saved: Head | None = None
        self._fallback: str | None = None  # a step with which the latest save is known to share no file
        self._last_spaced: float | None = None  # the time of the last step that keep_every_hours chose
        self._spacing_due = math.inf  # when keep_every_hours is next due, by the monotonic clock
        self._adopt(run, head_of(run))

    def resumed(self, run: Run, head: Head | None, step: int) -> None:
        """Records that the job has resumed from `step`. `run` and `head` are as it saw them before that."""
        self._adopt(run, head)
        self._metrics = Metrics(run.folder)
        self._is_bound, self._is_new_job, self._last_spaced = True, False, None
        self._resumed_at = step if head and step < head.step else None
        self._new_resumes = (step,) if head else ()

    def target_for(self, step: int) -> StepTarget:
        """Returns where to save `step`, or raises `CheckpointError` if the run is already past it."""
        # The listing just before the commit is what decides. This one only raises sooner, so a long run,
        # where listing is slow, goes without it.
        is_long = self._is_bound and len(self._names) > _SHORT_RUN and not self._own_ids
        if not is_long or head_of(self._run) != self._head:
            self._catch_up(step)
        head = self._head.step if self._head else 0
        if self._resumed_at is not None:
            head = self._resumed_at
        if step < head:
            raise CheckpointError(
                f"Cannot save step {step}: the run {self._folder} is at step {head}. To go on from "
                "there, call resume(state); to go back, resume(state, step=...); to start anew, use another "
                "folder."
            )
        self._is_bound = True
        # Steps that this job has neither saved nor resumed from may belong to another experiment.
        lost = lost_steps(self._run) if self._is_new_job else {}
        has_found_steps = self._is_new_job and bool(self._head or lost)
        in_the_way = [each for _, each in map(position_of, lost) if each >= step]
        if has_found_steps and (in_the_way or step in self._run.steps):
            self._resumed_at = step  # This starts a branch, so the step gets a folder of its own.
            warn(
                f"Step {step} is saved again by a manager that has not resumed from it. What was saved from "
                f"that step on is abandoned, and stays in {self._folder} until you prune it."
            )
        # After a rollback, the latest step is on an earlier branch, where it can no longer be replaced.
        if self._head and step == self._head.step and position_of(self._head.path)[0] < len(self._run.cuts):
            self._resumed_at = step
        cuts = self._run.cuts
        if self._resumed_at is not None:
            cuts = [*cuts, min(self._resumed_at + 1, step)]
        parent = peek_id(self._run.steps[head]) if head in self._run.steps else None
        return StepTarget(step, cuts, parent, step if has_found_steps else None)

    def neighbours(self, target: StepTarget, saved_at: float, metrics: dict[str, float]) -> Neighbours:
        """Returns the steps with which a save may share files, and the one with which it must not."""
        facts = Facts("", saved_at, metrics, self._rules, own_since=target.own_since)
        earlier = self._run.steps
        if target.cuts != self._run.cuts:
            earlier = {step: folder for step, folder in earlier.items() if step < target.cuts[-1]}
        found = neighbours_of(target.step, facts, earlier, self._folder, self._metrics)
        self._fallback = found.fallback
        return found

    def begin(self, target: StepTarget, saved_at: float) -> Commit:
        """Gets ready for a step's folder to be made, and returns the settings of its save."""
        save_id, is_first = names.new_save_id(), not self._run.steps
        # Without this sweep, a job that is always killed during its first save would fill the disk.
        if not self._last_saved:
            self._cleaner.sweep(self._unfinished)
        if is_first:
            # A resume would take several empty step folders for a run that has lost its files.
            for each in self._unfinished:
                self._folder.child(each).remove_if_empty()
        self._own_ids.add(save_id)
        self._expect(target.name)
        return Commit(
            save_id, saved_at, is_step=True, is_first_step=is_first, check=lambda: self._catch_up(target.step)
        )

    @contextmanager
    def naming_rivals(self, target: StepTarget) -> Iterator[None]:
        """Raises a clearer error if the block has failed because another job removed the empty folder."""
        try:
            yield
        except (FileNotFoundError, FileExistsError):
            self._catch_up(target.step)
            raise

    def write(
        self,
        save: Save,
        target: StepTarget,
        writes: RankWrites,
        files: list[FilePlan],
        saved_at: float,
        metrics: dict[str, float],
        metadata: dict[Any, Any],
    ) -> None:
        """Writes rank 0's files and commits the step. Raises `CheckpointError` if another job got ahead."""
        described = list[Facts]()

        def run_record(written: Written) -> dict[str, Any]:
            described.append(self._describe(target, save.id, saved_at, metrics, written))
            return {
                "step": target.step,
                "cuts": target.cuts,
                "parent": target.parent,
                **as_record(described[0]),
            }

        save.write_tree(writes, metadata, files, run_record)
        self._note_commit(target, described[0], metrics)

    def _describe(
        self, target: StepTarget, save_id: str, saved_at: float, metrics: dict[str, float], written: Written
    ) -> Facts:
        """Returns the facts for the manifest of a step whose files have been written."""
        earlier = self._run.steps
        head = next(filter(None, map(self._metrics.recorded, reversed(earlier.values()))), None)
        if self._resumed_at is not None:
            earlier = {step: folder for step, folder in earlier.items() if step <= self._resumed_at}
        facts = Facts(
            save_id,
            saved_at,
            metrics,
            self._rules,
            kept_hours=self._rules.keep_every_hours if self._is_hours_apart(target, saved_at) else None,
            origin=(head and head.origin) or save_id,
            own_since=target.own_since,
            resumes=(*(head.resumes if head else ()), *self._new_resumes)[-_MOST_RESUMES:],
        )
        return with_lineage(facts, target.step, written, earlier, self._metrics)

    def _is_hours_apart(self, target: StepTarget, saved_at: float) -> bool:
        """Says whether `keep_every_hours` chooses the step that is being saved."""
        if not (hours := self._rules.keep_every_hours):
            return False
        if self._last_spaced is None or is_spaced(saved_at, self._last_spaced, hours):
            end = target.step if self._resumed_at is None else target.cuts[-1]
            facts = self._metrics.facts({step: each for step, each in self._run.steps.items() if step < end})
            self._last_spaced = next((facts[step].time for step in spaced(facts, hours)[-1:]), -math.inf)
        # The monotonic clock counts too, or a date that was set back a little would delay the next kept step.
        return is_spaced(saved_at, self._last_spaced, hours) or time.monotonic() >= self._spacing_due

    def clean_up(self) -> None:
        """Applies the rules, and sweeps leftovers. Call it only when the latest save is durable."""
        for step in self._cleaner.apply_rules(dict(self._run.steps), self._metrics, self._is_rolled_back):
            name = self._run.steps.pop(step).name
            if self._folder.has(name):  # The folder still holds somebody else's files.
                self._unfinished.add(name)
            else:
                self._names.discard(name)
        self._cleaner.sweep(self._unfinished, self._clock())
        self._keep_two_copies()

    def _keep_two_copies(self) -> None:
        """Writes a second copy if a NaN or late metrics have kept other steps than the save foresaw."""
        earlier = reversed(self._run.steps.values())
        latest, previous = next(earlier), next(earlier, None)
        if previous and previous.name != self._fallback and not latest.is_remote:
            try:
                separate(latest, chain([previous], earlier))
            except FileNotFoundError:  # Somebody is deleting steps, and the next save will see what is left.
                pass
            except (OSError, EOFError, UnsupportedError) as error:
                warn(f"All steps of {self._folder} may share one copy of their unchanged tensors: {error}")

    def finish(self) -> None:
        """Clears up once more, if the run's latest checkpoint is one that this job has saved."""
        with suppress(CheckpointError, OSError):
            if self._last_saved:
                self._catch_up(0)
                if self._head == self._last_saved:
                    self.clean_up()
                    self._cleaner.finish(self._run.steps, self._metrics)

    def _adopt(self, run: Run, head: Head | None) -> None:
        """Takes a listing of the run as this job's view of it."""
        self._run, self._head = run._replace(steps=dict(run.steps)), head
        self._names, self._unfinished = set(run.names), set(run.unfinished)

    def _expect(self, name: str) -> None:
        """Notes a step folder that this job is about to make, lest it be taken for another job's."""
        if name not in self._names:
            self._names.add(name)
            self._unfinished.add(name)

    def _catch_up(self, step: int) -> None:
        """Updates the view of the run, and raises `CheckpointError` if another job has got ahead.

        It costs one listing, unless somebody else has changed the run.
        """
        present: list[str] = []
        with suppress(FileNotFoundError):
            present = self._folder.names()
        if (
            len(present) == len(self._names)
            and self._names.issuperset(present)
            and not self._folder.holders_of(names.MANIFEST, self._unfinished)
            and head_of(self._run) == self._head
            and not (rollbacks.FOLDER in self._names and self._is_rolled_back())
        ):
            return
        run = list_run(self._folder)
        if run.rollbacks and run.rollbacks != self._run.rollbacks:
            raise CheckpointError(
                f"Cannot save step {step}: {self._folder} has been rolled back to step "
                f"{run.rollbacks[-1].to[1]}. Stop this job, or call resume(state) to go on from there."
            )
        head = head_of(run)
        if head and head != self._head and head.id not in self._own_ids and self._is_newly_saved(head):
            if self._is_bound or step <= head.step:
                raise CheckpointError(
                    f"Cannot save step {step}: another job has saved step {head.step} to {self._folder}, so "
                    "this one has fallen behind. Stop it, or call resume(state) to go on from there."
                )
            self._metrics = Metrics(self._folder)
        elif head != self._head and head and head.id in self._own_ids:
            # One of this job's commits seemed to fail, but has happened after all.
            self._resumed_at, self._is_new_job, self._metrics = None, False, Metrics(self._folder)
        self._adopt(run, head)

    def _is_rolled_back(self) -> bool:
        """Says whether the run has a rollback that this job has not seen."""
        return rollbacks.rollbacks_in(self._folder) != list(self._run.rollbacks)

    def _is_newly_saved(self, head: Head) -> bool:
        """Says whether a changed head is a new save, and not an earlier or a newly damaged checkpoint."""
        seen = self._run.steps.get(head.step)
        if seen is None or seen.path != head.path:
            return self._head is None or position_of(head.path) > position_of(self._head.path)
        return self._head is not None and head.path == self._head.path and head.id is not None

    def _note_commit(self, target: StepTarget, facts: Facts, given: Mapping[str, float]) -> None:
        """Adds a step that this job has just committed to its view of the run."""
        folder = self._folder.child(target.name)
        replaced = self._head if self._head and self._head.path == folder.path else None
        steps = self._run.steps
        if target.cuts != self._run.cuts:
            steps = {step: each for step, each in steps.items() if step < target.cuts[-1]}
        steps[target.step] = folder
        self._run = self._run._replace(steps=steps, cuts=target.cuts)
        self._head = self._last_saved = Head(target.step, folder.path, facts.id)
        self._unfinished.discard(target.name)
        self._own_ids, self._resumed_at, self._is_new_job = set(), None, False
        self._new_resumes = ()
        self._metrics.remember(folder, facts)
        if facts.kept_hours:
            self._spacing_due, self._last_spaced = time.monotonic() + 3600 * facts.kept_hours, None
        if replaced:
            self._cleaner.suspect(target.name)
            with suppress(OSError, CorruptError):
                self._carry_over_reports(replaced.id, folder, facts, given)
            with suppress(OSError):
                self._metrics.forget(folder, replaced.id)

    def _carry_over_reports(
        self, old_id: str | None, folder: Folder, facts: Facts, given: Mapping[str, float]
    ) -> None:
        """Gives a step that was saved again the metrics that were reported for the old save meanwhile."""
        reported = self._metrics.reported(old_id).items()
        late = {
            name: each for name, each in reported if name not in given and facts.metrics.get(name) != each
        }
        if late:
            self._metrics.add(folder, late)
