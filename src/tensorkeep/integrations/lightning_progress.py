"""Records where one rank's `fit` stands, and brings a new `fit` to that very point.

Lightning saves from within a hook, so a checkpoint is from the middle of something: the hooks behind the
saving one, a validation or a scheduler may still be to come. A *record* says what, and a resume does it.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from tensorkeep.integrations import lightning_private as private
from tensorkeep.integrations.lightning_data import TrainingData, doubt, parts_of
from tensorkeep.integrations.lightning_hyperparameters import round_trips
from tensorkeep.run.random_state import RandomState

Record = dict[str, Any]

# The points that a record can be from. Checkpoints store these names. Three are those of Lightning's hooks.
_BATCH_END, _VALIDATION_END, _EPOCH_END = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
_BEFORE_VALIDATION, _BETWEEN_BATCHES, _BETWEEN_EPOCHS = "validation", "between batches", "between epochs"

_MOST_GRADIENT_BYTES = 2 << 30  # of several ranks together, which rank 0 has to hold
_MOST_OUTPUT_BYTES = 1 << 20


class Progress:
    """Follows one `fit`. `stored` is the record that it resumes from, if there is one."""

    def __init__(self, trainer: Any, stored: Record | None) -> None:
        self._trainer, self._loops = trainer, private.Loops(trainer)
        self._stored = stored
        self.held = stored
        """The record for a save while no epoch is running, and after `fit`."""
        self._data: TrainingData | None = None
        self._made: dict[str, Any] = {}  # the epoch and the generators with which the loaders were made
        self._point = _BETWEEN_EPOCHS
        self._mark: dict[str, Any] | None = None  # the generators before the running batch or validation
        self._before_stop: dict[str, Any] | None = None  # and before a validation that only a stop has caused
        self._validation = list[Any](), parts_of([])  # Finding the parts is too slow to do for every batch.
        self._step_before_batch = -1
        self._is_in_batch = False
        self._sums: dict[str, Any] = {}  # the stored sums of logged values, until they are logged again

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follows the loops until the block ends."""
        fit, epoch = self._loops.fit, self._loops.epoch
        with ExitStack() as stack:
            for owner, name, around in (
                (fit, "run", self._run),
                (fit, "setup_data", self._make_loaders),
                (fit, "on_run_start", self._start),
                (fit, "on_advance_end", self._end_epoch),
                (epoch, "advance", self._run_batch),
                (self._loops.validation, "run", self._validate),
            ):
                stack.enter_context(private.wrapped(owner, name, around))
            stack.enter_context(self._loops.around_new_loaders(self._watch_loaders))
            try:
                yield
            except BaseException as error:  # A callback may save on it, when the loops are long left.
                frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
                try:
                    self.held = self.record(frames)
                except (
                    Exception
                ):  # The device may be unusable by now, and the first error is the one to show.
                    self.held = None
                raise
            finally:
                if self._data:
                    self._data.close()

    # Following

    def _make_loaders(self, make: Callable[[], None]) -> None:
        """`train_dataloader()` may draw, or look at the epoch, so a resume repeats both."""
        before, made = (
            self._data,
            {"epoch": self._trainer.current_epoch, "random": RandomState().state_dict()},
        )
        if self._stored and not before:
            made = self._stored["loaders_made"]
            RandomState().load_state_dict(made["random"])
        is_reloaded = self._trainer.reload_dataloaders_every_n_epochs
        with self._loops.in_epoch(made["epoch"] if is_reloaded else self._trainer.current_epoch):
            make()
        if self._data is not before:
            self._made = made

    def _watch_loaders(self, load_states: Callable[[], None]) -> None:
        load_states()
        if self._data:
            self._data.close()
        self._data = TrainingData(self._loops.combined_loader, is_waiting=self._stored is not None)

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._point, self._mark, self._before_stop = _BETWEEN_BATCHES, self._generators(), None
        self._step_before_batch, self._is_in_batch = self._trainer.global_step, True
        try:
            advance(fetcher)
        except StopIteration:  # This is how an epoch ends early.
            self._mark, self._is_in_batch = None, False
            raise
        self._mark, self._is_in_batch = None, False

    def _validate(self, run: Callable[[], Any]) -> Any:
        if self._point != _BETWEEN_BATCHES:
            return run()
        self._point, self._mark = _BEFORE_VALIDATION, self._generators()
        self._before_stop = self._mark if self._loops.is_validation_extra() else None
        results = run()
        self._point, self._mark = _BETWEEN_BATCHES, None
        return results

    def _end_epoch(self, end: Callable[[], None]) -> None:
        trainer = self._trainer
        is_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self._point == _BETWEEN_BATCHES and is_stopped and not self._loops.is_at_last_batch:
            # Lightning counts an epoch that it cuts short as ended, but a longer run would go on with it.
            self.held, self._point = self.record(()), _BETWEEN_EPOCHS
            end()
            return
        self._point, epoch = _EPOCH_END, trainer.current_epoch
        try:
            end()
        finally:
            if trainer.current_epoch > epoch:
                self.held, self._point = self._record(_BETWEEN_EPOCHS, self._generators()), _BETWEEN_EPOCHS

    # Recording

    def record(self, frames: Iterable[FrameType]) -> Record | None:
        """Returns the record of this moment, whose stack is `frames`. Before the first batch it is `None`."""
        if self._point == _BETWEEN_EPOCHS or not self._data:
            return self.held
        frames = list(frames)
        hook, owner = private.running_hook(frames)
        if hook not in (_BATCH_END, _VALIDATION_END, _EPOCH_END):
            record = self._record(self._point, self._before_stop or self._mark or self._generators())
            batches = self._loops.epoch.batch_progress.current
            if self._is_in_batch and batches.started > batches.completed:
                record["doubts"].append("it was saved in the middle of a step, part of which is done again")
            return record
        record = self._record(hook, self._before_stop or self._generators())
        owners = self._owners(hook)
        later = owners[next((n + 1 for n, each in enumerate(owners) if each is owner), len(owners)) :]
        record["hooks"] = [_name_of(each) for each in later if self._has_own(each, hook)]
        if hook == _BATCH_END and record["hooks"]:
            record["outputs"] = _small(private.outputs_in(frames))
        return record

    def _record(self, point: str, generators: dict[str, Any]) -> Record:
        assert self._data
        loops, counts, doubts = self._loops, self._loops.counts(), list[str]()
        has_ended = point in (_EPOCH_END, _BETWEEN_EPOCHS)
        counts["epoch"] -= point == _BETWEEN_EPOCHS  # Lightning has counted on by then.
        if loops.step_fetches and not has_ended:
            doubts.append("a step that takes dataloader_iter is taken to have used one batch")
        metrics = {name: each for name, each in loops.metrics.items() if torch.is_tensor(each)}
        return {
            "point": point,
            "counts": counts,
            "generators": generators,
            "loaders_made": self._made,
            "data": self._data.state(counts["batches"], is_over=has_ended or counts["is_last"]),
            "validation_workers": list(map(private.has_started_workers, loops.validation_loaders())),
            "metrics": {name: each.detach().cpu().clone() for name, each in metrics.items()},
            "sums": {} if has_ended else self._sums | loops.epoch_sums(),
            "gradients": self._pending_gradients(doubts),
            "hooks": [],
            "outputs": [],
            "doubts": doubts,
        }

    def _generators(self) -> dict[str, Any]:
        """Returns the states of the global generators, and of those that the loaders hold."""
        loaders = self._loops.validation_loaders()
        if list(map(id, loaders)) != list(map(id, self._validation[0])):
            self._validation = loaders, parts_of(loaders)
        return {
            "global": RandomState().state_dict(),
            "own": self._data.parts.own_generators() if self._data else {},
            "validation": self._validation[1].own_generators(),
        }

    def _pending_gradients(self, doubts: list[str]) -> dict[str, torch.Tensor]:
        """Returns the gradients that are being accumulated: those of a batch that took no optimizer step."""
        if self._trainer.global_step != self._step_before_batch:
            return {}
        batches, every = (
            self._loops.epoch.batch_progress.current.processed,
            self._trainer.accumulate_grad_batches,
        )
        module, ranks = self._trainer.lightning_module, self._trainer.world_size
        if module.automatic_optimization and batches % every == 0:
            return {}
        gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
        size = sum(each.numel() * each.element_size() for each in gradients.values())
        if ranks > 1 and ranks * size > _MOST_GRADIENT_BYTES:
            doubts.append("the gradients that were being accumulated were too large to gather, and are lost")
            return {}
        return {name: each.detach().to("cpu", copy=True) for name, each in gradients.items()}

    def _owners(self, hook: str) -> list[Any]:
        """Returns the callbacks and the module, in the order in which Lightning calls that hook."""
        kinds, callbacks = private.callbacks_module(self._trainer), self._trainer.callbacks
        monitors = (kinds.EarlyStopping, kinds.Checkpoint) if hook == _EPOCH_END else ()
        late = [each for each in callbacks if isinstance(each, monitors)]
        return [*(each for each in callbacks if each not in late), self._trainer.lightning_module, *late]

    def _has_own(self, owner: Any, hook: str) -> bool:
        """Says whether the owner does something in that hook which may bear on training."""
        kinds = private.callbacks_module(self._trainer)
        home = getattr(getattr(owner, hook), "__module__", "")
        is_empty = home.endswith((".core.hooks", ".callbacks.callback"))
        return not is_empty and not isinstance(owner, kinds.Checkpoint | kinds.ProgressBar)

    # Resuming

    def _run(self, run: Callable[[], None]) -> None:
        if stored := self._stored:
            self._loops.set_counts(
                stored["counts"], has_ended=stored["point"] in (_EPOCH_END, _BETWEEN_EPOCHS)
            )
        run()

    def _start(self, start: Callable[[], None]) -> None:
        start()
        stored, self._stored = self._stored, None
        if stored:
            self._sums = dict(stored["sums"])
            with self._loops.continuing_sums(self._sums):
                self._finish_epoch(stored, self._set_up(stored))
            self._sums = {}
            self._loops.fit.on_iteration_done()

    def _set_up(self, stored: Record) -> list[Any]:
        """Puts back all that the record holds. Returns the arguments for `on_train_batch_end`, if known."""
        assert self._data
        loops, trainer, counts = self._loops, self._trainer, stored["counts"]
        for reason in stored["doubts"]:
            doubt(reason)
        has_ended = stored["point"] in (_EPOCH_END, _BETWEEN_EPOCHS)
        if not has_ended:
            # As in Lightning, the epoch does not start again. But these two keep no state, and need to know.
            kinds = private.callbacks_module(trainer)
            for each in trainer.callbacks:
                if isinstance(each, kinds.ProgressBar | kinds.GradientAccumulationScheduler):
                    loops.call_hook(each, "on_train_epoch_start")
            loops.epoch.batch_progress.is_last_batch |= counts["batches"] >= trainer.num_training_batches
        loops.tell_samplers(counts["epoch"])
        is_over = has_ended or loops.is_at_last_batch
        last = self._data.resume(
            stored["data"],
            counts["batches"],
            loops.fetcher,
            is_over=is_over,
            needs_batch=bool(stored["outputs"]),
        )
        arguments, device = [], trainer.strategy.root_device
        if stored["outputs"]:
            batch = loops.on_device(last[0]) if last else None
            outputs = apply_to_collection(stored["outputs"][0], torch.Tensor, lambda each: each.to(device))
            arguments = [outputs, batch, counts["batches"] - 1]
        validation = loops.validation_loaders(makes=bool(stored["validation_workers"]))
        for loader, had_workers in zip(validation, stored["validation_workers"], strict=False):
            if had_workers and not private.has_started_workers(loader):
                iter(loader)  # Starting them later would draw a seed that the saved run has drawn already.
        if validation:
            loops.set_validation_epoch(counts)
        parts_of(validation).set_own_generators(stored["generators"]["validation"])
        loops.metrics.update({name: each.to(device) for name, each in stored["metrics"].items()})
        for name, parameter in trainer.lightning_module.named_parameters():
            if (gradient := stored["gradients"].get(name)) is not None:
                dense = gradient.layout is torch.strided
                parameter.grad = torch.empty_like(parameter).copy_(gradient) if dense else gradient.to(device)
        self._step_before_batch = trainer.global_step if stored["gradients"] else -1
        self._data.parts.set_own_generators(stored["generators"]["own"])
        RandomState().load_state_dict(stored["generators"]["global"])
        return arguments

    def _finish_epoch(self, stored: Record, batch_arguments: list[Any]) -> None:
        """Does what the saved run still had to do in its epoch."""
        loops, point = self._loops, stored["point"]
        if point == _BETWEEN_EPOCHS:
            return
        if point == _EPOCH_END:
            with loops.in_epoch(stored["counts"]["epoch"]):
                self._call_late(point, stored["hooks"], [])
                if loops.is_at_last_batch:
                    loops.epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self.held = self._record(_BETWEEN_EPOCHS, self._generators())
            return
        self._point = _BETWEEN_BATCHES
        self._call_late(point, stored["hooks"], batch_arguments)
        if point != _BETWEEN_BATCHES:
            loops.end_batch(validates=point != _VALIDATION_END)
        loops.run_rest_of_epoch()
        for each in self._sums.values():  # These have not been logged again, as after the last batch.
            value = each["value"] if each["count"] is None else each["value"] / each["count"]
            value = value.to(self._trainer.strategy.root_device)
            is_shared = each["is_synced"] and each["count"] is not None
            loops.metrics[each["name"]] = self._trainer.strategy.reduce(value) if is_shared else value
        with ExitStack() as stack:
            if loops.counts()["batches"] == stored["counts"]["batches"]:
                for owner in self._owners(_EPOCH_END):
                    if self._has_own(owner, _EPOCH_END):
                        stack.enter_context(private.wrapped(owner, _EPOCH_END, _if_possible))
            loops.fit.on_advance_end()

    def _call_late(self, hook: str, names: list[str], arguments: list[Any]) -> None:
        """Calls the hooks that came after the one that saved."""
        for owner in self._owners(hook) if names else ():
            if _name_of(owner) not in names:
                continue
            if hook == _BATCH_END and not arguments:
                doubt(f"{type(owner).__name__}.{hook} is left out once: the step's outputs are not stored")
            else:
                with private.wrapped(owner, hook, _if_possible):
                    self._loops.call_hook(owner, hook, *arguments)


def _if_possible(hook: Any, *arguments: Any) -> None:
    """Calls a hook that Lightning's own resume leaves out. It may need what earlier hooks collected."""
    try:
        hook(*arguments)
    except Exception as error:
        doubt(f"{hook.__qualname__} is left out once, since it fails without the earlier batches: {error!r}")


def _name_of(owner: Any) -> str:
    return str(getattr(owner, "state_key", "module"))


def _small(outputs: list[Any]) -> list[Any]:
    """Returns a copy of a list with a step's outputs, or an empty one if they cannot go into a checkpoint."""
    if not outputs or not round_trips(outputs):
        return []
    tensors: list[torch.Tensor] = []
    apply_to_collection(outputs, torch.Tensor, tensors.append)
    if sum(each.numel() * each.element_size() for each in tensors) > _MOST_OUTPUT_BYTES:
        return []
    return list(apply_to_collection(outputs, torch.Tensor, lambda each: each.detach().to("cpu", copy=True)))
