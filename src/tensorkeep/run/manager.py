"""Saves a run's steps into one folder, and resumes from the latest that is whole."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tensorkeep import api
from tensorkeep.arguments import positive_number, whole_number
from tensorkeep.collector import without_collector
from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, first_few, warn
from tensorkeep.formats.native.names import MANIFEST
from tensorkeep.formats.runs.keeper import Keeper, Slot, head_of
from tensorkeep.formats.runs.metrics import best_step, checked_metrics, chosen_step
from tensorkeep.formats.runs.retention import Best, Rules
from tensorkeep.formats.runs.steps import Position, Run, lacking_manifests, open_run, position_of
from tensorkeep.run.background import Background
from tensorkeep.run.listeners import Listeners
from tensorkeep.run.signals import Signals
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Tree
from tensorkeep.storage import PathLike, StorageOptions, locate, with_options
from tensorkeep.transfer.staging import Stage

Step = int | Literal["best"]


class CheckpointManager:
    """Keeps the checkpoints of one run in `directory`, which it creates on the first save.

    `maybe_save` saves each step that `every_steps` divides, and when `every_seconds` have passed since the
    last save. With no `keep_*` rule all steps are kept; otherwise the latest, and what any rule keeps.
    With `background`, a save copies the state and returns; its failure is raised by the next
    `maybe_save`, `save`, `wait` or `close`. A listener has any of `before_save(step)`,
    `after_save(step, path)` and `after_restore(step)`. After one of `save_on_signals`, the next
    `maybe_save` saves and exits. Use it from one thread.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep_last: int | None = None,
        keep_best: Best | Sequence[Best] | None = None,
        keep_every_steps: int | None = None,
        keep_every_hours: float | None = None,
        background: bool = True,
        listeners: Iterable[object] = (),
        save_on_signals: Iterable[int] = (),
        storage_options: StorageOptions = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._folder, self._storage_options = locate(directory, storage_options), storage_options
        self._every_steps = None if every_steps is None else whole_number("every_steps", every_steps, least=1)
        self._every_seconds = (
            math.inf if every_seconds is None else positive_number("every_seconds", every_seconds)
        )
        self._rules = Rules.checked(keep_last, keep_best, keep_every_steps, keep_every_hours)
        self._in_background = background
        self._listeners = Listeners(listeners)
        self._clock = clock
        self._due = clock() + self._every_seconds
        self._keeper = Keeper(open_run(self._folder), self._rules, clock)
        self._background = Background()
        self._stage = Stage()
        self._saving = self._closed = self._can_write = False
        self._caught: list[int] = []
        self._signals = Signals(save_on_signals, self._caught.append)

    @property
    def steps(self) -> list[int]:
        """The committed steps, ascending. A save in flight is not among them."""
        return list(open_run(self._folder).steps)

    @property
    def latest_step(self) -> int | None:
        return max(open_run(self._folder).steps, default=None)

    @property
    def best_step(self) -> int | None:
        """By the first `keep_best`, or else by the one that the run was last saved with."""
        return best_step(open_run(self._folder), self._rules.keep_best)

    def path(self, step: Step) -> Path | str:
        """The folder of a committed step. In a bucket, it is a URL."""
        run = open_run(self._folder)
        return run.steps[chosen_step(run, step, self._rules.keep_best)].address

    def resume(
        self,
        state: Any,
        *,
        step: Step | None = None,
        init_from: PathLike | Source | Callable[[Any], object] | None = None,
        skip: str | re.Pattern[str] | None = None,
    ) -> int:
        """Restores the latest whole checkpoint, or that of `step`, and returns its step. A new run gives 0.

        A damaged checkpoint is passed over with a warning, and stays on disk. If there are checkpoints
        and none loads, this raises. After going back, the next save abandons the later steps.

        A new run is warm started from `init_from`: a source, or a function that is given the state.
        """
        self.wait()
        while True:
            run = open_run(self._folder)
            head = head_of(run)  # before the restore, during which another job may replace it
            try:
                done = self._restore(run, state, step, skip)
                break
            except NotFoundError:
                if open_run(self._folder).steps.keys() == run.steps.keys():  # else retention came between
                    raise
        if init_from is not None and not run.steps:
            init_from = with_options(init_from, self._storage_options)
            init_from(state) if callable(init_from) else api.warm_start(init_from, state, skip=skip)
        self._keeper.resumed(run, head, done)
        self._due = self._clock() + self._every_seconds
        self._listeners.tell("after_restore", done)
        return done

    def _restore(self, run: Run, state: Any, step: Step | None, skip: str | re.Pattern[str] | None) -> int:
        damage: list[str] = []
        for number in (
            reversed(run.steps) if step is None else [chosen_step(run, step, self._rules.keep_best)]
        ):
            try:
                api.restore(run.steps[number].path, state, skip=skip)
            except CorruptError as error:
                if step is not None:
                    raise
                warn(f"Passing over step {number}. {error}")
                damage.append(str(error))
            else:
                if step is None:
                    _warn_of_doubts(run, position_of(run.steps[number].path))
                return number
        if not damage and len(lacking := lacking_manifests(run)) > 1:
            damage.append(f"{first_few(lacking)} have no {MANIFEST}. Copy the run again, or remove them.")
        if damage:
            raise CorruptError("\n".join([f"No checkpoint of the run {self._folder} is whole.", *damage]))
        _warn_of_doubts(run, (0, -1))
        return 0

    def maybe_save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False
    ) -> bool:
        """Saves if the step is due or `force` is set, and says whether it did."""
        if type(step) is not int or step < 0 or not self._can_write:
            step = whole_number("step", step, least=0)
            checked_metrics({} if metrics is None else metrics)
            self._get_ready()
        if self._caught:
            self._save_and_exit(step, state, metrics)
        if force or (self._every_steps and not step % self._every_steps) or self._clock() >= self._due:
            self.save(step, state, metrics=metrics)
            return True
        if self._background.failures:
            self.wait()
        return False

    @without_collector
    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Saves the state as it is now. Saving the latest step again replaces it; a lower one raises.

        `metrics` are numbers or 0-d tensors by name, for `keep_best`.
        """
        started = time.perf_counter()
        step, numbers = (
            whole_number("step", step, least=0),
            checked_metrics({} if metrics is None else metrics),
        )
        self._get_ready()
        # A signal handler may save in the middle of a save. It must not use the stage too.
        interrupts, self._saving = self._saving, True
        try:
            self.wait()
            slot = self._keeper.slot_for(step)
            self._listeners.tell("before_save", step)
            now = float(self._clock())
            with api.tree_of(state) as tree:
                if interrupts or not self._in_background:
                    self._write(slot, tree, now, numbers, started, None)
                else:
                    staged, stall = self._stage.copy(tree), time.perf_counter() - started
                    self._background.start(
                        lambda: self._write(slot, staged(), now, numbers, started, stall),
                        f"Saving step {step} of {self._folder}",
                    )
            self._due = (
                self._clock() + self._every_seconds
            )  # from now, so that slow saves leave time to train
        finally:
            self._saving = interrupts

    def wait(self) -> None:
        """Returns when the save in flight is durable, or raises its error."""
        self._background.wait()

    def close(self) -> None:
        """Waits, applies the rules once more, and gives back the memory and the signals.

        If one of those has come since the last `maybe_save`, it exits.
        """
        self._shut_down()
        if self._caught:
            self._exit()

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, failure: object, *rest: object) -> None:
        self._shut_down() if failure else self.close()

    def _shut_down(self) -> None:
        was_closed, self._closed, self._can_write = self._closed, True, False
        try:
            self.wait()
            # For metrics that have come, and leases that have moved on, since the last save.
            if not was_closed and not self._rules.keep_all:
                self._keeper.clear_up_if_current()
        finally:
            self._stage.release()
            self._signals.release()

    def _get_ready(self) -> None:
        if self._closed:
            raise CheckpointError(f"The manager of {self._folder} has been closed. Make a new one.")
        if not self._can_write:
            self._folder.check_writable()
            self._can_write = True
        self._signals.catch()

    def _write(
        self,
        slot: Slot,
        tree: Tree,
        now: float,
        metrics: dict[str, float],
        started: float,
        stall: float | None,
    ) -> None:
        path = self._keeper.write(slot, tree, now, metrics).address
        duration = time.perf_counter() - started
        if self._listeners.have("_record_save"):
            self._listeners.tell("_record_save", slot.step, tree.size(), stall or duration, duration)
        self._listeners.tell("after_save", slot.step, path)
        self._keeper.clear_up()

    def _save_and_exit(self, step: int, state: Any, metrics: Mapping[str, Any] | None) -> None:
        try:
            self.wait()
        finally:  # an earlier save's failure is raised too, but must not cost this last one
            # If the step has just been saved, this save that nobody asked for must not cost it its metrics.
            self.save(step, state, metrics={**self._keeper.metrics_of(step), **(metrics or {})})
            self.wait()
        self._exit()

    def _exit(self) -> None:
        number = self._caught[0]
        self._caught.clear()
        raise SystemExit(128 + number)


def _warn_of_doubts(run: Run, resumed: Position) -> None:
    if later := [name for name in lacking_manifests(run) if position_of(name) > resumed]:
        warn(f"Passing over {first_few(later)} in {run.folder}, which has its data but no {MANIFEST}.")
    if not run.is_certain and resumed[0] < len(run.cuts):
        warn(f"Step {resumed[1]} of {run.folder} may have been abandoned: a later manifest is damaged.")
