"""Saves a run's steps into one folder, and resumes from the latest that is whole."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkeep import api
from tensorkeep.arguments import positive_number, whole_number
from tensorkeep.collector import without_collector
from tensorkeep.errors import CheckpointError
from tensorkeep.formats.native.share import Share
from tensorkeep.formats.native.writer import write_checkpoint
from tensorkeep.formats.runs.keeper import Keeper, Slot
from tensorkeep.formats.runs.metrics import best_step, checked_metrics, chosen_step
from tensorkeep.formats.runs.retention import Best, Rules
from tensorkeep.formats.runs.steps import open_run
from tensorkeep.run.background import Background
from tensorkeep.run.listeners import Listeners
from tensorkeep.run.ranks import News, Ranks
from tensorkeep.run.repeats import Repeats
from tensorkeep.run.resuming import Search, Step
from tensorkeep.run.signals import Signals
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Tree
from tensorkeep.storage import PathLike, StorageOptions, locate, sparing_the_cpu, with_options
from tensorkeep.team import Call
from tensorkeep.transfer.capture import tree_of, walked
from tensorkeep.transfer.sharing import agree_on_share
from tensorkeep.transfer.staging import Stage


@dataclass
class _Save:
    call: Call
    slot: Slot
    time: float
    metrics: dict[str, float]
    started: float
    stall: float | None = None  # how long it held the loop, if it runs in the background
    size: int = 0


class CheckpointManager:
    """Keeps the checkpoints of one run in `directory`, which it creates on the first save.

    `maybe_save` saves each step that `every_steps` divides, and when `every_seconds` have passed since the
    last save. With no `keep_*` rule all steps are kept; otherwise the latest, and what any rule keeps.
    With `background`, a save copies the state and returns; its failure is raised by the next
    `maybe_save`, `save`, `wait` or `close`. A listener has any of `before_save(step)`,
    `after_save(step, path)` and `after_restore(step)`. After one of `save_on_signals`, the next
    `maybe_save` saves and exits. Use it from one thread.

    With `distributed`, which is `True` or a torch process group, every rank makes a manager, and calls
    `resume`, `maybe_save` and `save` in step. None waits over `timeout` seconds for another.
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
        distributed: Any = False,
        timeout: float | None = None,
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
        self._stopping = self._caught  # with other ranks, only the signal that all have heard of
        self._signals = Signals(save_on_signals, self._caught.append)
        self._ranks = Ranks(distributed, timeout, asks_each_step=bool(every_seconds or self._signals.numbers))
        self._repeats = Repeats()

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
        together = self._ranks.options
        search = Search(self._folder, step, self._rules.keep_best, self._ranks)
        done = search.restore(lambda folder: api.restore(folder.path, state, skip=skip, **together))
        if init_from is not None and done is None:
            if callable(init_from):
                init_from(state)
            else:
                api.warm_start(with_options(init_from, self._storage_options), state, skip=skip, **together)
        if search.seen:
            self._keeper.resumed(*search.seen, done or 0)
        self._due = self._clock() + self._every_seconds
        self._tell("after_restore", done or 0)
        return done or 0

    def maybe_save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False
    ) -> bool:
        """Saves if the step is due or `force` is set, and says whether it did."""
        if type(step) is not int or step < 0 or not self._can_write:
            step = whole_number("step", step, least=0)
            checked_metrics({} if metrics is None else metrics)
            self._get_ready()
        if self._ranks.distributed:
            force = self._hear_others(force)
        elif self._clock() >= self._due:
            force = True
        if self._stopping:
            self._save_and_exit(step, state, metrics)
        if force or (self._every_steps and not step % self._every_steps):
            self.save(step, state, metrics=metrics)
            return True
        if self._background.failures and not self._ranks.distributed:
            self.wait()
        return False

    def _hear_others(self, force: bool) -> bool:
        """Says whether a save is due. What has happened to one rank is acted on by all, at the same step."""
        is_saving = self._background.is_at_work  # first, since a save may fail in between
        is_due = force or self._clock() >= self._due
        own = News(is_due, next(iter(self._caught), 0), bool(self._background.failures))
        news = self._ranks.share(own, is_saving)
        self._stopping = [news.signal] if news.signal else []
        if news.has_failed and not news.signal:
            self.wait()
        return news.is_due

    @without_collector
    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Saves the state as it is now. Saving the latest step again replaces it; a lower one raises.

        `metrics` are numbers or 0-d tensors by name, for `keep_best`.
        """
        started = time.perf_counter()
        self._get_ready()
        call = self._ranks.call(f"the save of step {step}")
        # A signal handler may save in the middle of a save. It must not use the stage too.
        interrupts, self._saving = self._saving, True
        try:
            self.wait()
            with call.guarded():
                step = whole_number("step", step, least=0)
                numbers = checked_metrics({} if metrics is None else metrics)
                slot = Slot(*call.led(lambda: self._keeper.slot_for(step)))
                self._tell("before_save", step)
                save = _Save(call, slot, float(self._clock()), numbers, started)
                if interrupts or not self._in_background:
                    with self._share_of(state, save, copies=False) as share:
                        self._write(save, share)
                else:
                    with self._share_of(state, save, copies=True) as staged:
                        save.stall, self._ranks.is_saving = time.perf_counter() - started, True
                    self._background.start(
                        lambda: self._write(save, staged), f"Saving step {step} of {self._folder}"
                    )
            # From now, so that slow saves leave time to train.
            self._due = self._clock() + self._every_seconds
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
            self._ranks.leave()

    def _get_ready(self) -> None:
        if self._closed:
            raise CheckpointError(f"The manager of {self._folder} has been closed. Make a new one.")
        if not self._can_write:
            with self._ranks.call("the manager's first save"):
                self._folder.check_writable()
            self._can_write = True
        self._signals.catch()

    @contextmanager
    def _share_of(self, state: Any, save: _Save, *, copies: bool) -> Iterator[Callable[[], Share]]:
        """What this rank writes. As much of the work as can be is put off until that is asked for."""
        if save.call.size == 1:
            with tree_of(state) as tree:
                self._take_note(tree, save)
                staged = self._stage.copy_tree(tree) if copies else lambda: tree
                yield lambda: Share.whole(staged())
            return
        with walked(state, ranks=save.call.size) as walk:
            self._take_note(Tree(walk.root), save)
            share = agree_on_share(walk, save.call)
            share = share.with_copies(self._stage.copy(share.keys)) if copies else share
            yield lambda: share

    def _take_note(self, tree: Tree, save: _Save) -> None:
        self._repeats.note(save.slot.step, tree)
        save.size = tree.size() if self._listeners.have("_record_save") else 0

    def _write(self, save: _Save, share: Callable[[], Share]) -> None:
        folder = self._folder.child(save.slot.name)
        with save.call as call:
            with sparing_the_cpu(save.stall is not None and not self._stopping):
                if call.rank == 0:
                    self._keeper.write(save.slot, share(), save.time, save.metrics, call)
                else:
                    write_checkpoint(folder, share(), {}, None, call)
            duration = time.perf_counter() - save.started
            self._tell("_record_save", save.slot.step, save.size, save.stall or duration, duration)
            self._tell("after_save", save.slot.step, folder.address)
            call.led(self._keeper.clear_up)

    def _tell(self, event: str, *arguments: object) -> None:
        self._listeners.tell(event, *arguments, with_logs=self._ranks.team.rank == 0)

    def _save_and_exit(self, step: int, state: Any, metrics: Mapping[str, Any] | None) -> None:
        try:
            self.wait()
        finally:  # an earlier save's failure is raised too, but must not cost this last one
            # If the step has just been saved, this save that nobody asked for must not cost it its metrics.
            self.save(step, state, metrics={**self._keeper.metrics_of(step), **(metrics or {})})
            self.wait()
        self._exit()

    def _exit(self) -> None:
        number = (self._stopping or self._caught)[0]
        self._caught.clear()
        self._stopping.clear()
        raise SystemExit(128 + number)
