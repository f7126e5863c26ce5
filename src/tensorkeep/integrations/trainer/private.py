"""The overrides of `transformers.Trainer`. All private names of it and of its callbacks are here."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from transformers import Trainer, TrainerCallback

from tensorkeep import api
from tensorkeep.catalog.trainer.checkpoint import recognises
from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.integrations.trainer import resuming
from tensorkeep.integrations.trainer.call import TrainCall
from tensorkeep.integrations.trainer.callbacks import is_stopped, restore_callbacks
from tensorkeep.integrations.trainer.progress import Sizes
from tensorkeep.integrations.trainer.saving import TrainerDestination, WeightFile
from tensorkeep.integrations.trainer.weights import Base, is_peft
from tensorkeep.run.loading.options import length_of
from tensorkeep.storage import locate

# The callbacks of transformers whose `on_save` reads the checkpoint only if they are told to upload it.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "WandbCallback": lambda callback: callback._log_model == "checkpoint",
    "MLflowCallback": lambda callback: callback._log_artifacts,
    "ClearMLCallback": lambda callback: callback._log_model,
    "DVCLiveCallback": lambda callback: callback._log_model == "all",
    "SwanLabCallback": lambda callback: False,
    "TrackioCallback": lambda callback: False,
}
# Where the libraries look up the function that writes a safetensors file.
_WRITERS = {
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "safetensors.torch": "save_file",
}
_LIBRARIES = ("transformers", "peft", "trl", "tensorkeep")


class TrainerOverrides(Trainer):  # type: ignore[misc]
    """What `TrainerMixin` puts directly above `Trainer`. Each method overrides one of the same name."""

    __call: TrainCall | None = None
    __work: str | None = None  # the folder that the stock Trainer takes for `output_dir` during a save
    __loading: str | None = None  # the stock checkpoint whose weights were last loaded
    __is_finished = __loop_is_saving = False

    def __init__(self, model: Any = None, args: Any = None, *arguments: Any, **options: Any) -> None:
        with ExitStack() as stack:
            # The stock Trainer would refuse such a model, since it cannot save its optimizer.
            if args and getattr(model, "is_distributed_loading_by_transformers", False):
                stack.callback(setattr, args, "save_only_model", args.save_only_model)
                args.save_only_model = True
            super().__init__(model, args, *arguments, **options)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        _refuse_unsupported(self)
        self.__call = TrainCall(self)
        try:
            with self.__call.training(resume_from_checkpoint) as path:
                return super().train(path, *arguments, **options)
        finally:
            self.__call = None

    def __running(self) -> TrainCall:
        if self.__call is None:
            raise UnsupportedError(
                f"{type(self).__name__} does not call Trainer.train, so TrainerMixin cannot serve it. Call "
                "super().train() in its train()."
            )
        return self.__call

    # The place in the data.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, *others, steps = super().set_initial_training_values(args, dataloader)
        if call := self.__call:
            accumulation = args.gradient_accumulation_steps
            samples = self.get_total_train_batch_size(args) // accumulation
            samples = getattr(dataloader, "total_batch_size", None) or samples
            call.begin_loop(dataloader, Sizes(args.world_size, samples, accumulation, length_of(dataloader)))
            epochs, steps = call.progress.limits(epochs, steps, counts_steps=args.max_steps > 0)
        return epochs, *others, steps

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, *arguments: Any, **options: Any
    ) -> tuple[int, int]:
        """Returns the epoch to begin with, and how many of its batches are done."""
        super()._init_training_state(max_steps, steps_per_epoch, epochs, *arguments, **options)
        call, callbacks = self.__running(), self.callback_handler.callbacks
        if call.found:
            self.state.best_model_checkpoint = resuming.best_of(call.found)
            restore_callbacks(callbacks, self.state.stateful_callbacks)
        position = call.progress.position
        self.__is_finished = self.state.global_step >= max_steps or bool(call.found and is_stopped(callbacks))
        if self.__is_finished and (position.is_closed or not position.batches):
            return epochs, 0
        if self.__is_finished or position.is_used_up:  # What follows the epoch's last step is still to come.
            return position.epoch, steps_per_epoch * self.args.gradient_accumulation_steps
        return position.epoch, position.batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not self.__call:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self.__call.progress.put_random_state_back()
        self.control.should_save, self.control.should_training_stop = False, self.__is_finished
        return dataloader

    def get_batch_samples(
        self, epoch_iterator: Any, num_batches: int, *arguments: Any, **options: Any
    ) -> Any:
        found = super().get_batch_samples(epoch_iterator, num_batches, *arguments, **options)
        if call := self.__call:
            call.progress.fetched(num_batches, len(found[0]))
            self.__restore_unlogged_loss(call)
        return found

    # Resuming.

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        model, _ = super()._prepare_for_training(*arguments, **options)
        if not (call := self.__running()).base:
            self.__resume(call)
        return model, call.progress.data

    def __resume(self, call: TrainCall) -> None:
        notes = (call.found and call.found.notes) or {}
        if "tokens" in notes:
            self._total_train_tokens = notes["tokens"]
        # Persistent workers draw a seed when they start, which those of the saved run had done.
        for name in notes.get("started_loaders", ()):
            if self.args.dataloader_persistent_workers and self.args.dataloader_num_workers:
                with suppress(KeyError, TypeError, ValueError):  # The program no longer has that dataset.
                    loader = self.get_eval_dataloader(None if name == "eval" else name)
                    iter(getattr(loader, "base_dataloader", loader))
        call.resume(_base_of(self.model))
        if call.generations.obj:
            self._step, self._buffered_inputs = send_to_device(call.generations.obj, self.args.device)

    def __unused_generations(self) -> Any:
        """Returns what GRPO and its like have generated, if they will train on it after this step."""
        if getattr(self, "_buffered_inputs", None) is None or not hasattr(self.args, "num_iterations"):
            return None
        is_used_up = self._step % (self.args.steps_per_generation * self.args.num_iterations) == 0
        return None if is_used_up else (self._step, self._buffered_inputs)

    def __restore_unlogged_loss(self, call: TrainCall) -> None:
        """Makes the next logged loss the mean over the same steps as in an unbroken run."""
        if call.unlogged.obj:
            (loss, self._globalstep_last_logged), call.unlogged.obj = call.unlogged.obj, None
            self._tr_loss += loss
            self._total_loss_scalar -= loss  # This total is of the steps of one call of `train`.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *arguments: Any, **options: Any) -> None:
        if not _is_ours(resume_from_checkpoint):
            self.__loading = resume_from_checkpoint
            super()._load_from_checkpoint(resume_from_checkpoint, *arguments, **options)
        elif not self.__call or self.__call.base:  # A resume restores the model together with the rest.
            self.__restore_model(resume_from_checkpoint)

    def __restore_model(self, path: str) -> None:
        call = self.__call or TrainCall(self)
        call.restore_model(path, _base_of(self.model))

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Also takes the weights of a stock checkpoint that `save_pretrained` has renamed or split."""
        if self.__loading and load_result.unexpected_keys:
            api.warm_start(self.__loading, self.model)
        else:
            super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.__call:
            self.__resume(self.__call)
        if not _is_ours(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not _is_ours(checkpoint):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if _is_ours(self.state.best_model_checkpoint):
            self.__restore_model(self.state.best_model_checkpoint)
        else:
            self.__loading = self.state.best_model_checkpoint
            super()._load_best_model()
        if self.__call:
            self.__call.keep_only_the_best(self._get_output_dir(self._trial))

    # Saving.

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        self.__restore_unlogged_loss(call := self.__running())
        self.__loop_is_saving = True
        try:
            super()._maybe_log_save_evaluate(*arguments, **options)
        finally:
            self.__loop_is_saving = False
        call.record_changes()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        save_as_usual = partial(super()._save_checkpoint, model, trial)
        if not (call := self.__call):
            save_as_usual()
            return

        def save_small_files(destination: TrainerDestination) -> None:
            self.__work = destination.new.work.path
            try:
                with _collecting_weights(self, destination):
                    save_as_usual()
            finally:
                self.__work = None

        blocks = not self.__loop_is_saving or _is_read_at_once(self)
        loss = self._tr_loss.item(), self._globalstep_last_logged
        call.generations.obj = self.__unused_generations()
        notes: dict[str, Any] = {"started_loaders": list(getattr(self, "_eval_dataloaders", ()))}
        if hasattr(self, "_total_train_tokens"):  # What trl logs as num_tokens.
            notes["tokens"] = int(self._total_train_tokens)
        path = call.save(self._get_output_dir(trial), save_small_files, loss, notes, blocks=blocks)
        if path and blocks and self.__loop_is_saving:
            call.expect_changes(path)
        if path and self.args.push_to_hub:
            self._push_from_checkpoint(path)

    def _get_output_dir(self, trial: Any) -> Any:
        return self.__work or super()._get_output_dir(trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.__work:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self.__work:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self.__work:
            super()._save_rng_state(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.__work:
            super()._push_from_checkpoint(checkpoint_folder)

    def _finalize_training(self, trial: Any, *arguments: Any, **options: Any) -> Any:
        self.__running().background.wait()
        if not self.args.load_best_model_at_end:
            self.__running().keep_only_the_best(self._get_output_dir(trial))
        return super()._finalize_training(trial, *arguments, **options)


def _is_ours(path: str | None) -> bool:
    return path is not None and recognises(Location(locate(path), ""))


def _base_of(model: Any) -> Base:
    return Base(model, has_adapter=is_peft(model) or getattr(model, "_hf_peft_config_loaded", False))


def _is_overridden(obj: Any, method: str) -> bool:
    """Says whether code from outside the known libraries defines the method."""
    owners = (base.__module__ for base in type(obj).__mro__ if method in vars(base))
    return method in vars(obj) or any(owner.partition(".")[0] not in _LIBRARIES for owner in owners)


def _is_read_at_once(trainer: Any) -> bool:
    """Says whether other code may expect the checkpoint in its place as soon as the save returns."""
    pushes = trainer.args.push_to_hub and trainer.args.hub_strategy != "end"
    overrides = (_is_overridden(trainer, name) for name in ("_save_checkpoint", "_maybe_log_save_evaluate"))
    return bool(pushes) or any(overrides) or any(map(_reads_checkpoints, trainer.callback_handler.callbacks))


def _reads_checkpoints(callback: Any) -> bool:
    if getattr(callback.on_save, "__func__", None) is TrainerCallback.on_save:
        return False
    uploads = _UPLOADS.get(type(callback).__name__)
    try:
        return uploads is None or _is_overridden(callback, "on_save") or bool(uploads(callback))
    except AttributeError:
        return True


@contextmanager
def _collecting_weights(trainer: Any, destination: TrainerDestination) -> Iterator[None]:
    """Makes the libraries hand their safetensors files to the destination, instead of writing them.

    They still choose the names, the ties and the shards. A file that is not caught here is written as usual,
    and its tensors are then stored with the state as well.
    """
    folder = destination.new.folder.path + os.sep

    def collect(write: Any, tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
        is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors.values())
        if is_plain and os.fspath(filename).startswith(folder):
            name = os.fspath(filename).removeprefix(folder).replace(os.sep, "/")
            destination.files[name] = WeightFile(dict(tensors), dict(metadata or {}))
        else:
            write(tensors, filename, metadata)

    # Other code may read the files that it has saved, or change the weights back after saving them.
    methods = [(trainer, "save_model"), (trainer, "_save"), (trainer.model, "save_pretrained")]
    with ExitStack() as stack:
        for module_name, name in () if any(_is_overridden(*each) for each in methods) else _WRITERS.items():
            if write := getattr(module := sys.modules.get(module_name), name, None):
                stack.callback(setattr, module, name, write)
                setattr(module, name, partial(collect, write))
        yield


def _refuse_unsupported(trainer: Any) -> None:
    overridden = [name for name in vars(TrainerOverrides) if "__" not in name]
    if lacking := [name for name in overridden if not hasattr(Trainer, name)]:
        raise UnsupportedError(
            f"TrainerMixin does not work with transformers {transformers.__version__}, whose Trainer has no "
            f"{lacking[0]}. Install transformers 5.27, which it is tested with."
        )
    args, state = trainer.args, trainer.accelerator.state
    fsdp = getattr(state, "fsdp_plugin", None)
    found = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP1; set version 2 in fsdp_config": fsdp is not None and fsdp.fsdp_version != 2,
        "Megatron-LM": state.distributed_type == "MEGATRON_LM",
        "XLA": args.device.type == "xla",
        "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
        "save_on_each_node; use a folder that all nodes share": args.save_on_each_node,
    }
    if what := next((name for name, is_used in found.items() if is_used), None):
        raise UnsupportedError(
            f"TrainerMixin cannot save a run with {what}. Nothing has been trained. Change that setting, or "
            "use the Trainer without the mixin."
        )
