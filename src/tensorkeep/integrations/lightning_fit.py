"""Connects the plugin to each `fit` of a trainer that has it, and puts the ranks' records in its saves."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tensorkeep.integrations import lightning_private as private
from tensorkeep.integrations import lightning_writes
from tensorkeep.integrations.lightning_data import doubt
from tensorkeep.integrations.lightning_hyperparameters import round_trips
from tensorkeep.integrations.lightning_progress import Progress, Record
from tensorkeep.saving import in_flight
from tensorkeep.util.introspection import calling_frames

KEY = "tensorkeep_progress"
"""The entry that the plugin adds to a trainer's checkpoint, and takes out again when it loads one."""

# Each of these is by trainer.
_LOADED: WeakKeyDictionary[Any, dict[str, Any]] = (
    WeakKeyDictionary()
)  # the entry that `fit` is to resume from
_RUNNING: WeakKeyDictionary[Any, Progress | None] = WeakKeyDictionary()
_ENDED: WeakKeyDictionary[Any, tuple[int, Record | None]] = (
    WeakKeyDictionary()
)  # the last step, and its record


def watch_trainers_with(plugin: type) -> None:
    """Makes every trainer that has such a plugin report to this module. Other trainers run as before."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if package in sys.modules:
            trainer_class = sys.modules[package].Trainer
            private.watch_trainers(trainer_class, partial(_run_stage, plugin), partial(_save, plugin))


def note_resume(checkpoint: dict[str, Any]) -> None:
    """Takes the entry out of a loaded checkpoint, and keeps it if a trainer is loading that for `fit`."""
    entry = checkpoint.pop(KEY, {})
    if connector := private.resuming_connector():
        _LOADED[connector.trainer] = entry


def may_save_later() -> bool:
    """Says whether the running save belongs to a `fit` that will wait for it."""
    trainer = private.caller("save_checkpoint", "fit_loop")
    return trainer is not None and trainer in _RUNNING and private.may_save_later(trainer)


def _position(trainer: Any) -> list[int]:
    return [trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx]


def _run_stage(plugin_class: type, run: Callable[[], Any], trainer: Any) -> Any:
    if not isinstance(private.plugin_of(trainer), plugin_class) or not trainer.training:
        return run()
    plugin = private.plugin_of(trainer)
    entry = _LOADED.pop(trainer, None)
    progress = _progress_of(trainer, entry) if plugin.exact else None
    _RUNNING[trainer] = progress
    try:
        with ExitStack() as stack:
            if plugin.background:
                stack.enter_context(_allowing_for_later_saves(trainer))
            if progress:
                stack.enter_context(progress.following())
            return run()
    finally:
        _RUNNING.pop(trainer, None)
        _ENDED[trainer] = trainer.global_step, progress.held if progress else None


def _progress_of(trainer: Any, entry: dict[str, Any] | None) -> Progress | None:
    """Returns what follows this `fit`, and warns if it is a resume that is left to Lightning."""
    if lacking := private.lacking_names(trainer):
        if entry is not None:
            doubt(f"this release of Lightning lacks {lacking[0]}. Use Lightning 2.6")
        return None
    if entry is None:
        return Progress(trainer, None)
    records = entry.get("ranks", [])
    if not records:
        reason = entry.get("unusable", "the checkpoint has no random generators and no position in the data")
    elif entry["at"] != _position(trainer):
        reason = "the program has changed the checkpoint's counts of steps and epochs"
    elif len(records) != trainer.world_size:
        reason = f"it was saved by {len(records)} ranks, and now has {trainer.world_size}"
    elif not all(records):
        reason = "it was saved on an exception or a signal, when the ranks could not be asked for their state"
    else:
        return Progress(trainer, records[trainer.global_rank])
    doubt(f"{reason}. Lightning resumes it with other random numbers, and may repeat samples of an epoch")
    return Progress(trainer, None)


def _save(plugin_class: type, save: Callable[[], None], trainer: Any) -> None:
    """Runs on every rank, whereas the plugin's own `save_checkpoint` runs only on the first."""
    if not isinstance(private.plugin_of(trainer), plugin_class):
        return save()

    def dump(dump_checkpoint: Any, *arguments: Any, **options: Any) -> Any:
        checkpoint = dump_checkpoint(*arguments, **options)
        # With only the weights, `fit` cannot resume from it.
        if "optimizer_states" in checkpoint and any(records := _gathered(trainer)):
            entry = {"at": _position(trainer), "ranks": records}
            unusable = {"unusable": "its loaders have a state that cannot be stored"}
            checkpoint[KEY] = entry if round_trips(records, as_data=True) else unusable
        return checkpoint

    with private.around_dumps(trainer, dump):
        return save()


def _gathered(trainer: Any) -> list[Record | None]:
    """Returns, on rank 0, the record of each rank."""
    if trainer in _RUNNING:
        progress = _RUNNING[trainer]
        record = progress.record(reversed(list(calling_frames()))) if progress else None
    else:
        step, record = _ENDED.get(trainer, (None, None))
        record = record if step == trainer.global_step else None
    records: list[Record | None] = [record, *[None] * (trainer.world_size - 1)]
    # The other ranks may never get here after an exception, and waiting for them would cost the checkpoint.
    is_together = not trainer.interrupted and not private.is_in_signal_handler()
    if len(records) > 1 and is_together and torch.distributed.is_initialized():
        torch.distributed.gather_object(record, records if trainer.is_global_zero else None)
    return records


@contextmanager
def _allowing_for_later_saves(trainer: Any) -> Iterator[None]:
    """Makes whatever looks at the files in a `fit` wait for them."""

    def exists(file_exists: Any, path: str, *arguments: Any) -> Any:
        if not os.path.islink(path):
            in_flight.wait_for(path)  # Otherwise a second checkpoint could be given the same name.
        return file_exists(path, *arguments)

    def link(link_now: Any, _: Any, target: str, name: str) -> None:
        if trainer.is_global_zero and os.path.abspath(target) != os.path.abspath(name):
            lightning_writes.link(target, name)

    def end(on_run_end: Any) -> None:
        lightning_writes.wait()
        trainer.strategy.barrier()
        on_run_end()
        lightning_writes.wait()
        trainer.strategy.barrier()

    with ExitStack() as stack:
        stack.enter_context(private.wrapped(trainer.fit_loop, "on_run_end", end))
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, private.callbacks_module(trainer).ModelCheckpoint):
                stack.enter_context(private.wrapped(saver, "file_exists", exists))
                stack.enter_context(private.around_links(saver, link))
        yield
