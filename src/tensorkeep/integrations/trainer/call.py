"""What one call of `train` keeps track of, and how it saves and resumes."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from tensorkeep.catalog.trainer import commit
from tensorkeep.catalog.trainer.checkpoint import MODEL
from tensorkeep.catalog.trainer.rollbacks import rollbacks_in
from tensorkeep.catalog.trainer.run import TRAINER_STATE, name_of
from tensorkeep.distributed import Call
from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.frameworks import process_group_for
from tensorkeep.integrations.trainer import resuming
from tensorkeep.integrations.trainer.progress import Progress, Sizes
from tensorkeep.integrations.trainer.saving import FILES, TrainerDestination, rotate
from tensorkeep.integrations.trainer.weights import Base, is_peft
from tensorkeep.objects.by_rank import PerRank
from tensorkeep.run.loading.replay import SKIP_IT
from tensorkeep.run.random_state import RandomState
from tensorkeep.saving.background import Background
from tensorkeep.saving.preflight import check_types, note_launch
from tensorkeep.saving.save import save
from tensorkeep.storage import locate
from tensorkeep.util.collector import without_collector

logger = logging.getLogger("tensorkeep")

# Without these files, the stock Trainer would go on with a new optimizer. Loading them fails, with this name.
_NOT_FOR_THE_STOCK_TRAINER = b"\x80\x02ctensorkeep\nResume_this_checkpoint_with_TrainerMixin\n."


class TrainCall(TrainerCallback):  # type: ignore[misc]
    """It is the Trainer's first callback, so the others see it up to date."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._ranks = process_group_for(self._args.world_size > 1)
        self._rollbacks = 0
        self._saved_step: int | None = None
        self._before_callbacks: tuple[str, dict[str, Any]] | None = None
        self.background = Background()
        self.found: resuming.Found | None = None
        self.progress: Progress
        self.base: Base | None = None
        """It is noted once the model is prepared, just before the state is restored."""
        self.unlogged: PerRank[Any] = PerRank(None)
        """The summed loss since the last log, and the step of that log."""
        self.generations: PerRank[Any] = PerRank(None)
        """What a trainer of trl has generated and will train on again, with its count of batches."""

    def _call(self, label: str) -> Call:
        return self._ranks.call(label, self._args.ddp_timeout)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if not self.progress.position.batches:
            self.progress.put_random_state_back()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.progress.end_step()
        # Several ranks raise at their next save, since they must do so together.
        if self.background.failures and self._ranks.size == 1:
            self.background.wait()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.progress.end_epoch(stops_training=control.should_training_stop)

    @contextmanager
    def training(self, resume_from: Any) -> Iterator[str | None]:
        """Surrounds the Trainer's own `train`, and gives it the path to resume from."""
        self._find(resume_from)
        self._trainer.callback_handler.callbacks.insert(0, self)
        try:
            yield self.found and self.found.path
        except MismatchError as error:
            raise MismatchError(_in_a_trainers_terms(str(error))) from None
        finally:
            self._trainer.remove_callback(self)
            self.background.join()  # A save in flight also ends if training has failed.
            self.background.stage.release()
            self.background.wait()

    def _find(self, resume_from: Any) -> None:
        run = locate(self._args.output_dir)
        with self._call("the start of train()") as call:
            self._rollbacks = call.on_rank_zero(lambda: len(rollbacks_in(run)))
            if self._args.save_strategy != "no":
                call.on_rank_zero(lambda: commit.check_renames(run))
        adapters = (
            list(getattr(self._trainer.model, "peft_config", ())) if is_peft(self._trainer.model) else []
        )
        if resume_from is True:
            self.found = resuming.newest_whole(run, self._call, adapters)
        elif resume_from:
            self.found = resuming.verified(os.path.expanduser(resume_from), self._call, adapters)
        if self.found and self._ranks.rank == 0:
            logger.info("Resuming step %d from %s.", self.found.trainer_state["global_step"], self.found.path)
        if self.found and self.found.notes and self.found.notes["only_model"]:
            raise UnsupportedError(
                f"{self.found.path} was saved with save_only_model, so it has no optimizer to resume. "
                "Load it with from_pretrained, and train into another output_dir."
            )

    def begin_loop(self, loader: Any, sizes: Sizes) -> None:
        """Finds the place in the data. With `auto_find_batch_size`, the loop may begin several times."""
        self.background.wait()
        self.progress, self.base = Progress(loader, sizes), None
        if found := self.found:
            if self._args.ignore_data_skip:
                self.progress.begin_epoch_of(found.trainer_state)
            elif found.notes:
                self.progress.go_to_noted(found.notes, found.trainer_state["global_step"])
            else:
                self.progress.go_to_stock(found.trainer_state)

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {MODEL: trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if scaler := getattr(trainer.accelerator, "scaler", None):
            state["scaler"] = scaler
        if getattr(self._args, "sync_ref_model", False) and getattr(trainer, "ref_model", None) is not None:
            state["reference"] = trainer.ref_model
        if hasattr(self._args, "num_iterations"):
            state["generations"] = self.generations
        return state | {"data": self.progress.data, "loss": self.unlogged, "random": RandomState()}

    def resume(self, base: Base) -> None:
        """Restores the state, if the checkpoint is one of ours. Call it once everything is prepared."""
        self.base, state = base, self._state()
        note_launch(state)
        if self._args.save_strategy != "no" and not self._args.save_only_model:
            check_types(state, self._ranks.size)
        if self.found and self.found.notes:
            if not self.progress.restores_data:
                state = {name: state[name] for name in state if name not in ("data", "loss", "generations")}
            resuming.restore_state(self.found.path, state, base, self._call("the resume"))
            self.progress.keep_random_state()

    def restore_model(self, path: str, base: Base) -> None:
        """Restores the model alone. A damaged checkpoint is refused before any weight has changed."""
        self.background.wait()
        resuming.verified(path, self._call)
        resuming.restore_state(path, {MODEL: self._trainer.model}, base, self._call("loading a model"))

    @without_collector
    def save(
        self,
        run: str,
        save_as_usual: Callable[[TrainerDestination], None],
        loss: Any,
        notes: dict[str, Any],
        *,
        blocks: bool,
    ) -> str | None:
        """Saves the present step, and returns its path. `save_as_usual` writes the Trainer's own files."""
        self.background.wait()
        trainer, args, step = self._trainer, self._args, self._trainer.state.global_step
        if self.progress.is_in_a_step and step == self._saved_step:
            return None  # That one resumes exactly, and one from within a step would not.
        assert self.base is not None
        call = self._call(f"the save of step {step}")
        new = commit.NewCheckpoint(
            locate(run), call.on_rank_zero(commit.new_work_name), step, self._rollbacks
        )
        notes = notes | self.progress.notes(stops_epoch=trainer.control.should_epoch_stop)
        notes["only_model"] = args.save_only_model
        destination = TrainerDestination(new, self.base, notes, args.save_total_limit, not blocks, call.rank)
        with call.guarded(), destination:
            new.folder.make(durably=False)
            self._note_best(run)
            save_as_usual(destination)
            if call.rank == 0 and not args.save_only_model:
                for name in ("optimizer.pt", "scheduler.pt"):
                    new.folder.write(name, _NOT_FOR_THE_STOCK_TRAINER)
            if trainer.state.best_model_checkpoint == new.folder.path:
                trainer.state.best_model_checkpoint = os.path.join(run, name_of(step))
                if args.should_save:
                    trainer.state.save_to_json(os.path.join(new.folder.path, TRAINER_STATE))
        destination.best = trainer.state.best_model_checkpoint
        state = {MODEL: trainer.model} if args.save_only_model else self._state() | {"loss": PerRank(loss)}
        state[FILES] = {name: file.tensors for name, file in destination.files.items()}
        save(state, destination, call, background=None if blocks else self.background)
        self._saved_step = step
        return os.path.join(run, name_of(step))

    def _note_best(self, run: str) -> None:
        """Names an earlier best checkpoint, which the Trainer will not find beside the new folder."""
        state = self._trainer.state
        name = name_of(state.best_global_step or 0)
        is_noted = os.path.basename(state.best_model_checkpoint or "") == name
        if state.best_global_step and not is_noted and os.path.isdir(best := os.path.join(run, name)):
            state.best_model_checkpoint = best

    def expect_changes(self, path: str) -> None:
        """Notes the files of a checkpoint that callbacks are about to be given."""
        self._before_callbacks = path, {} if self._ranks.rank else commit.versions_in(locate(path))

    def record_changes(self) -> None:
        """Gives whatever the callbacks have written into the checkpoint its checksums."""
        if self._before_callbacks:
            (path, versions), self._before_callbacks = self._before_callbacks, None
            with self._call("the end of on_save") as call:
                call.on_rank_zero(lambda: commit.record_changes(locate(path), versions))

    def keep_only_the_best(self, run: str) -> None:
        """Makes the Trainer's last deletion before the Trainer does, which a crash could leave half done."""
        best = self._trainer.state.best_model_checkpoint
        if best and self._args.save_total_limit == 1:
            with self._call("the end of train()") as call:
                call.on_rank_zero(lambda: rotate(locate(run), 1, None, best))


def _in_a_trainers_terms(message: str) -> str:
    """Replaces the advice of a refusal, which names arguments that a Trainer does not have."""
    anew = "set ignore_data_skip to begin this epoch anew"
    findings, has_advice, _ = message.replace(SKIP_IT, anew).partition("\nChange the state to fit")
    if not has_advice:
        return findings
    if "\n  'data':" in findings:
        return f"{findings}\nUse the data that it was saved with, or {anew}."
    return f"{findings}\nMake the model and the optimizer as that run did, or use another output_dir."
