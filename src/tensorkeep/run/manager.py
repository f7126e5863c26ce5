"""Saves a run's steps into one folder, and resumes from the latest that is whole."""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkeep import api
from tensorkeep.contract.places import Choice
from tensorkeep.errors import CheckpointError, UnsupportedError, warn
from tensorkeep.objects.settings import RunMemory, checked_choice
from tensorkeep.run import workers
from tensorkeep.run.clocks import steady
from tensorkeep.run.listeners import Listeners
from tensorkeep.run.ranks import Ranks, StepFlags
from tensorkeep.run.repeats import Repeats
from tensorkeep.run.resuming import Search, Step, require_filled
from tensorkeep.run.signals import Signals
from tensorkeep.run.step_destination import Outcomes, SaveFigures, StepDestination
from tensorkeep.saving.background import Background
from tensorkeep.saving.capture import frozen_metadata
from tensorkeep.saving.incremental import History
from tensorkeep.saving.overlap import Overlap
from tensorkeep.saving.preflight import check_types, note_launch
from tensorkeep.saving.save import save
from tensorkeep.source.source import Source
from tensorkeep.steps.folder import open_run
from tensorkeep.steps.metrics import best_step, chosen_step
from tensorkeep.steps.neighbours import Neighbours
from tensorkeep.steps.records import checked_metrics
from tensorkeep.steps.retention import Best, Rules
from tensorkeep.steps.writer import RunWriter, StepTarget
from tensorkeep.storage import PathLike, StorageOptions, links_on, locate, with_options
from tensorkeep.util.arguments import positive_number, whole_number
from tensorkeep.util.collector import without_collector
from tensorkeep.util.spellings import step_in

logger = logging.getLogger("tensorkeep")


class CheckpointManager:
    """Saves the steps of one run into a folder, deletes old ones, and resumes from the latest that is whole.

    With no `every_*`, `maybe_save` saves only when it is forced. With no `keep_*` rule, every step is kept;
    otherwise the latest is, and each that any rule keeps. Use it from one thread, and close it.

    A step shares the files of unchanged tensors with earlier steps, and still stands alone.

    Args:
        directory: The run's path or URL. It is created by the first save.
        every_steps: `maybe_save` saves each step that this divides.
        every_seconds: `maybe_save` saves when this long has passed since the last save or resume.
        keep_last: Keeps this many of the highest steps.
        keep_best: A `Best`, or a list of them, which keep the steps with the best metrics.
        keep_every_steps: Keeps the steps that this divides.
        keep_every_hours: Keeps the first step, and each that is this much later than the last one so kept.
        background: A save copies the state and returns, and a thread writes the copy. Its failure is raised
            by the next `maybe_save`, `save`, `wait` or `close`.
        overlap: A save returns before the tensors of a torch optimizer are copied, and the optimizer's next
            step waits for that. If one changes sooner, that save is dropped with a warning, the tensor is
            copied at once from then on, and the next `maybe_save` saves.
        listeners: Objects with any of the methods `begin()`, `before_save(step)`, `after_save(step, path)`,
            `after_restore(step)` and `end(step)`. For a background save, `after_save` runs on its thread. If
            it returns `True`, `should_stop` becomes true.
        object_map: Pairs `(live, copy)` for every save, as for `tensorkeep.save`.
        save_on_signals: After one of these signals, the next `maybe_save` saves and exits.
        distributed: `True` or a torch process group. Every rank then makes a manager, and all call `resume`,
            `maybe_save` and `save` for the same steps.
        timeout: The seconds that a rank waits for another, by default 1,800.
        storage_options: Credentials and settings for a URL.
        clock: Returns the time in seconds, for `every_seconds` and `keep_every_hours`.

    Raises:
        ValueError: An interval or a rule is out of range, or `overlap` is given without `background`.

    Example:
        >>> state = {"w": np.zeros(2)}
        >>> with tk.CheckpointManager("run", every_steps=10, keep_last=2) as manager:
        ...     for step in range(manager.resume(state) + 1, 31):
        ...         state["w"] += 1
        ...         saved = manager.maybe_save(step, state)
        >>> manager.steps
        [20, 30]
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
        overlap: bool = False,
        listeners: Iterable[object] = (),
        object_map: Iterable[tuple[Any, Any]] = (),
        save_on_signals: Iterable[int] = (),
        distributed: Any = False,
        timeout: float | None = None,
        storage_options: StorageOptions = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._folder, self._storage_options = locate(directory, storage_options), storage_options
        self._links = links_on(directory)
        self._every_steps = None if every_steps is None else whole_number("every_steps", every_steps, least=1)
        self._every_seconds = (
            math.inf if every_seconds is None else positive_number("every_seconds", every_seconds)
        )
        self._rules = Rules.checked(keep_last, keep_best, keep_every_steps, keep_every_hours)
        if overlap and not background:
            raise ValueError("overlap=True copies beside training, so it needs background=True.")
        self._in_background, self._overlap = background, Overlap() if overlap else None
        self._listeners = Listeners(listeners)
        self._clock, self._steady_clock = clock, steady(clock)
        self._due = self._steady_clock() + self._every_seconds
        self._writer = RunWriter(open_run(self._folder), self._rules, clock)
        self._background, self._history = Background(), History(self._folder)
        self._saving = self._closed = self._can_write = False
        self._caught: list[int] = []
        # With several ranks, this has a signal only once all of them know of it.
        self._stopping = self._caught
        self._signals = Signals(save_on_signals, self._caught.append)
        self._ranks = Ranks(distributed, timeout, asks_each_step=bool(every_seconds or self._signals.numbers))
        self._repeats = Repeats()
        self._memory = RunMemory()
        self._object_map = list(object_map.items() if isinstance(object_map, Mapping) else object_map)
        self._outcomes, self._should_stop = Outcomes(), False
        self._step = 0  # the latest that the loop has named
        self._listeners.tell("begin", with_logs=False)

    @property
    def last_save(self) -> SaveFigures | None:
        """The latest save that is durable, or `None`.

        It has the `step`, the `size` in bytes, and in seconds the `stall` of the loop and the `duration`.
        """
        return self._outcomes.last_save

    @property
    def should_stop(self) -> bool:
        """Whether a listener's `after_save` has returned `True`. All ranks learn of that at the same step."""
        return self._should_stop if self._ranks.distributed else self._outcomes.stop_is_wanted

    @property
    def steps(self) -> list[int]:
        """The committed steps, ascending. A save in flight is not among them."""
        return list(open_run(self._folder).steps)

    @property
    def latest_step(self) -> int | None:
        """The highest committed step, or `None` if there is none."""
        return max(open_run(self._folder).steps, default=None)

    @property
    def best_step(self) -> int | None:
        """The best step by the first `keep_best`, or else by the one that the run was last saved with."""
        return best_step(open_run(self._folder), self._rules.keep_best)

    def path(self, step: Step) -> Path | str:
        """Returns the folder of a committed step. In a bucket, that is a URL.

        Args:
            step: A step's number, or "best".

        Raises:
            NotFoundError: The run has no such step.

        Example:
            >>> with tk.CheckpointManager("run") as manager:
            ...     manager.save(5, {"w": np.ones(2)})
            >>> manager.path(5).name
            'step-00000005'
        """
        run = open_run(self._folder)
        return run.steps[chosen_step(run, step, self._rules.keep_best)].address

    def resume(
        self,
        state: Any,
        *,
        step: Step | None = None,
        init_from: PathLike | Source | Callable[[Any], object] | None = None,
        skip: str | re.Pattern[str] | None = None,
        settings: Choice = None,
    ) -> int:
        """Restores the latest whole checkpoint strictly, and returns its step.

        A damaged checkpoint is passed over with a warning, and stays on disk.

        Args:
            state: What to fill, as for `tensorkeep.restore`.
            step: A number or "best", to go back to that step. The next save then abandons the later ones.
            init_from: What a new run is warm started from: a source, or a function that fills the state.
                With it, a folder that holds only another tool's checkpoints counts as a new run.
            skip: A regular expression. Keys in which it is found keep their live values.
            settings: Which side wins if the program has changed a setting, such as a hyperparameter, since
                the saved run's launch: "saved" or "live". By default that raises.

        Returns:
            The step that was restored, or 0 for a new run.

        Raises:
            MismatchError: The checkpoint does not fit the state. Nothing has been changed.
            CorruptError: The folder has held a run, and none of its steps is whole.
            NotFoundError: The run has no such `step`, or lies behind a broken link.
            UnsupportedError: The folder holds another tool's checkpoints, and there is no `init_from`.
            TypeError: The function `init_from` has returned data, and not filled the state.

        Example:
            >>> with tk.CheckpointManager("run") as manager:
            ...     manager.save(5, {"w": np.ones(2)})
            >>> tk.CheckpointManager("run").resume({"w": np.zeros(2)})
            5
        """
        together, settings = self._ranks.options, checked_choice(settings)
        self._background.wait()
        self._history.linker.doubt_all()
        search = Search(
            self._folder,
            self._links,
            step_in(step),
            self._rules.keep_best,
            self._ranks,
            has_start=init_from is not None,
        )
        with self._memory.current():
            done = search.restore(
                lambda folder: api.restore(folder.path, state, skip=skip, settings=settings, **together)
            )
            if done is None:
                note_launch(state)
        if init_from is not None and done is None:
            if callable(init_from):
                require_filled(state, init_from(state))
            else:
                api.warm_start(with_options(init_from, self._storage_options), state, skip=skip, **together)
        if search.seen:
            self._writer.resumed(*search.seen, done or 0)
        self._due = self._steady_clock() + self._every_seconds
        self._step = done or 0
        if self._ranks.process_group.rank == 0:
            logger.info("%s", search.summary(done))
        self._notify("after_restore", done or 0)
        return done or 0

    def maybe_save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
        force: bool = False,
    ) -> bool:
        """Saves if the step is due. Call it on every step, since it costs next to nothing otherwise.

        The first call checks that the folder can be written and that the state can be stored.

        Args:
            step: The number of the step that has just been done.
            state: What to store, as for `tensorkeep.save`.
            metrics: Numbers or 0-d tensors by name, for `keep_best`.
            metadata: A dict of plain values, which `open(path).metadata` returns.
            force: Saves even if the step is not due.

        Returns:
            Whether it has saved.

        Raises:
            SystemExit: One of `save_on_signals` has come, and the step is durable. The status is 128 plus the
                signal's number.
            CheckpointError: As for `save`. The error of an earlier background save is raised here too.

        Example:
            >>> with tk.CheckpointManager("run", every_steps=2) as manager:
            ...     [manager.maybe_save(step, {"w": np.ones(2)}) for step in (1, 2, 3)]
            [False, True, False]
        """
        if type(step) is not int or step < 0 or not self._can_write:
            step = whole_number("step", step, least=0)
            checked_metrics({} if metrics is None else metrics)
            frozen_metadata({} if metadata is None else metadata)
            # The check may be collective, so it cannot go by what only one rank is told.
            is_forced = force and not self._ranks.distributed
            is_due = is_forced or (self._every_steps and not step % self._every_steps)
            self._get_ready(None if is_due else state)
        self._step = step
        if self._ranks.distributed:
            force = self._is_due_on_any_rank(force)
        elif self._steady_clock() >= self._due or self._background.dropped:
            force = True
        if self._stopping:
            self._save_and_exit(step, state, metrics=metrics, metadata=metadata)
        if force or (self._every_steps and not step % self._every_steps):
            self.save(step, state, metrics=metrics, metadata=metadata)
            return True
        if self._background.failures and not self._ranks.distributed:
            self._background.wait()
        return False

    def _is_due_on_any_rank(self, force: bool) -> bool:
        """Says whether a save is due on any rank. All ranks act on one's timer, signal or failure at once."""
        is_saving = self._background.is_at_work  # This is read first, since the save may fail in between.
        is_due = force or self._steady_clock() >= self._due or bool(self._background.dropped)
        own = StepFlags(
            is_due,
            next(iter(self._caught), 0),
            bool(self._background.failures),
            self._outcomes.stop_is_wanted,
        )
        flags = self._ranks.combine(own, is_saving)
        self._should_stop |= flags.should_stop
        self._stopping = [flags.signal] if flags.signal else []
        if flags.has_failed and not flags.signal:
            self._background.wait()
        return flags.is_due

    @without_collector
    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> None:
        """Saves the state as it is now, after waiting for the save in flight.

        Args:
            step: The step's number. Saving the latest step again replaces it.
            state: What to store, as for `tensorkeep.save`.
            metrics: Numbers or 0-d tensors by name, for `keep_best`. A step that is saved again keeps those
                that are not given anew.
            metadata: A dict of plain values, which `open(path).metadata` returns.

        Raises:
            CheckpointError: The run is already past `step`, another job has saved to it, or the manager is
                closed. The error of an earlier background save is raised here too.
            UnsupportedError: A value cannot be stored.

        Example:
            >>> with tk.CheckpointManager("run", keep_best=tk.Best("loss")) as manager:
            ...     manager.save(1, {"w": np.ones(2)}, metrics={"loss": 0.2})
            ...     manager.save(2, {"w": np.ones(2)}, metrics={"loss": 0.9})
            >>> manager.best_step
            1
        """
        started = time.perf_counter()
        self._get_ready()
        call = self._ranks.call(f"the save of step {step}")
        # A signal handler may save in the middle of a save. That one blocks, since the stage is in use.
        interrupts, self._saving = self._saving, True
        background = self._background if self._in_background and not interrupts else None
        try:
            self._wait_for_save()
            with self._memory.current():
                with call.guarded():
                    self._step = step = whole_number("step", step, least=0)
                    numbers = checked_metrics({} if metrics is None else metrics)
                    notes = frozen_metadata({} if metadata is None else metadata)
                    target = StepTarget(*call.on_rank_zero(lambda: self._writer.target_for(step)))
                    self._notify("before_save", step)
                    now = float(self._clock())
                    neighbours = call.on_rank_zero(lambda: self._writer.neighbours(target, now, numbers))
                    destination = StepDestination(
                        self._folder,
                        self._writer,
                        self._history,
                        target,
                        Neighbours(*neighbours),
                        now,
                        numbers,
                        notes,
                        self._outcomes,
                        self._repeats,
                        self._listeners,
                        started,
                        background,
                        is_urgent=bool(self._stopping),
                    )
                self._background.dropped = None
                overlap = None if self._stopping else self._overlap
                save(
                    state,
                    destination,
                    call,
                    object_map=self._object_map,
                    background=background,
                    overlap=overlap,
                )
            if background is None:
                self._should_stop = self._outcomes.stop_is_wanted
            self._ranks.is_saving |= background is not None
            # The interval starts now, so that slow saves leave time to train.
            self._due = self._steady_clock() + self._every_seconds
        finally:
            self._saving = interrupts

    def wait(self) -> None:
        """Returns when the save in flight is durable, or raises its error.

        Raises:
            CheckpointError: With `overlap`, the latest save was dropped. The next `maybe_save` still saves.

        Example:
            >>> manager = tk.CheckpointManager("run")
            >>> manager.save(1, {"w": np.ones(2)})
            >>> manager.wait()
            >>> manager.last_save.step
            1
        """
        self._wait_for_save()
        self._background.raise_if_dropped()

    def _wait_for_save(self) -> None:
        self._background.wait()
        self._should_stop = self._outcomes.stop_is_wanted

    def close(self) -> None:
        """Waits for the save in flight, applies the retention rules once more, and frees the staging memory.

        Raises:
            SystemExit: One of `save_on_signals` has come since the last `maybe_save`.
            CheckpointError: The latest save has failed, or with `overlap` was dropped.

        Example:
            >>> manager = tk.CheckpointManager("run")
            >>> manager.save(1, {"w": np.ones(2)})
            >>> manager.close()
            >>> manager.steps
            [1]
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
            self._wait_for_save()
            self._background.raise_if_dropped(for_good=True)
            # Metrics may have come, and leases moved on, since the last save.
            if not was_closed and not self._rules.keep_all:
                self._writer.finish()
        finally:
            self._history.linker.close()
            self._background.stage.release()
            if self._overlap:
                self._overlap.release()
            self._memory.end()
            self._signals.release()
            if self._caught:
                workers.end_stopping()
            self._ranks.leave()
            if not was_closed:
                self._listeners.tell("end", self._step, with_logs=False)
        self._history.linker.warn_of_damage()

    def _get_ready(self, unsaved: Any = None) -> None:
        """Makes the checks before a first save. `unsaved` is a state whose save is not due yet."""
        if self._closed:
            raise CheckpointError(f"The manager of {self._folder} has been closed. Make a new one.")
        if not self._can_write:
            with self._ranks.call("the manager's first save"):
                self._folder.check_writable()
                self._check_types(unsaved)
            self._can_write = True
        self._signals.catch()

    def _check_types(self, state: Any) -> None:
        """Raises now for what can never be stored, since the first save may be hours away."""
        try:
            with self._memory.current():
                check_types(state, self._ranks.process_group.size)
        except UnsupportedError as error:
            if not self._listeners.have("before_save"):
                raise
            warn(f"The first save will fail, unless a listener changes the state before it. {error}")

    def _notify(self, event: str, *arguments: object) -> None:
        self._listeners.tell(event, *arguments, with_logs=self._ranks.process_group.rank == 0)

    def _save_and_exit(self, step: int, state: Any, **options: Any) -> None:
        try:
            self._background.wait()
        finally:  # An earlier save's failure is raised too, but must not prevent this last save.
            self.save(step, state, **options)
            self.wait()
        self._exit()

    def _exit(self) -> None:
        number = (self._stopping or self._caught)[0]
        self._caught.clear()
        self._stopping.clear()
        workers.end_stopping()
        raise SystemExit(128 + number)


def init_from_options(manager: CheckpointManager) -> tuple[StorageOptions, dict[str, Any]]:
    """Returns how the manager opens an `init_from`, and the arguments that make its warm start collective."""
    return manager._storage_options, manager._ranks.options
