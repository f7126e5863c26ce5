"""All uses of the private names of Lightning's `Trainer` and its loops.

Lightning tells a plugin neither when training begins nor where it stands, and its own resume passes over the
rest of an interrupted step. So an exact resume has to watch the loops, and to drive them for one epoch.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from tensorkeep.util.introspection import calling_frames

Around = Callable[..., Any]
"""Stands in for a method. It is given the method, and then the arguments."""

_NEEDED = {
    "fit_loop": "is_resuming _load_combined_loader_states _combined_loader_states_to_load _data_fetcher",
    "fit_loop.epoch_loop": "_skip_next_val _batches_that_stepped _should_check_val_fx _results",
    "_logger_connector": "_callback_metrics",
}
_HOOK_CALLERS = {"_call_callback_hooks": "callback", "_call_lightning_module_hook": "pl_module"}


def watch_trainers(trainer_class: Any, run_stage: Around, save_checkpoint: Around) -> None:
    """Puts functions around two methods of every trainer. Doing so again changes nothing."""
    if vars(trainer_class).get("_tensorkeep_watches"):
        return
    trainer_class._tensorkeep_watches = True
    for name, around in {"_run_stage": run_stage, "save_checkpoint": save_checkpoint}.items():
        if hasattr(trainer_class, name):
            setattr(trainer_class, name, _method_with(around, getattr(trainer_class, name)))


def _method_with(around: Around, method: Any) -> Any:
    @functools.wraps(method)
    def wrapped(trainer: Any, *arguments: Any, **options: Any) -> Any:
        return around(functools.partial(method, trainer, *arguments, **options), trainer)

    return wrapped


@contextmanager
def wrapped(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Puts a function around one object's method until the block ends."""
    own = vars(owner).get(name)
    setattr(owner, name, functools.partial(around, getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)


def plugin_of(trainer: Any) -> Any:
    """Returns the trainer's checkpoint plugin. The public property raises under some strategies."""
    plugin = trainer.strategy
    while hasattr(plugin, "_checkpoint_io"):  # `AsyncCheckpointIO` holds another.
        plugin = plugin._checkpoint_io
    return plugin


def around_dumps(trainer: Any, around: Around) -> AbstractContextManager[None]:
    """Wraps the method that puts a trainer's checkpoint together."""
    return wrapped(trainer._checkpoint_connector, "dump_checkpoint", around)


def caller(method: str, attribute: str) -> Any:
    """Returns the object with `attribute` whose `method` has led to this call, or `None`."""
    for frame in calling_frames():
        if frame.f_code.co_name == method and hasattr(owner := frame.f_locals.get("self"), attribute):
            return owner
    return None


def resuming_connector() -> Any:
    """Returns the connector of the trainer that is loading a checkpoint to resume `fit`, or `None`."""
    connector = caller("_restore_modules_and_callbacks", "restore_optimizers_and_schedulers")
    return connector if connector and getattr(connector.trainer.state.fn, "value", None) == "fit" else None


def loaded_by(connector: Any) -> dict[str, Any]:
    """Returns the checkpoint that a trainer is resuming from, as its hooks have left it."""
    return connector._loaded_checkpoint  # type: ignore[no-any-return]


def is_in_signal_handler() -> bool:
    """Says whether SLURM's signal has led to this call, which each rank gets at a moment of its own."""
    return any(frame.f_code.co_name == "_slurm_sigusr_handler_fn" for frame in calling_frames())


def running_hook(frames: Iterable[FrameType]) -> tuple[str | None, Any]:
    """Returns the outermost hook that is running in these frames, and its callback or module."""
    for frame in frames:
        if variable := _HOOK_CALLERS.get(frame.f_code.co_name):
            return frame.f_locals.get("hook_name"), frame.f_locals.get(variable)
    return None, None


def outputs_in(frames: Iterable[FrameType]) -> list[Any]:
    """Returns a list with the outputs of the step whose hooks run in these frames, if there is one."""
    found = (frame.f_locals for frame in frames if frame.f_code.co_name == "advance")
    return [each["batch_output"] for each in found if "batch_output" in each][:1]


def may_save_later(trainer: Any) -> bool:
    """Says whether this is `ModelCheckpoint`'s own save, and nothing reads the files right after it."""
    saver = caller("_save_checkpoint", "best_k_models")
    stock = callbacks_module(trainer).ModelCheckpoint
    uploads = any(getattr(logger, "_log_model", False) for logger in trainer.loggers)
    return getattr(type(saver), "_save_checkpoint", None) is stock._save_checkpoint and not uploads


def next_link() -> tuple[str, str] | None:
    """Returns the new target and the name of `last.ckpt`, if the calling `ModelCheckpoint` links it."""
    saver = caller("_remove_checkpoint", "best_k_models")
    if saver and saver.save_last == "link" and os.path.islink(saver.last_model_path):
        return saver._last_checkpoint_saved, saver.last_model_path
    return None


def around_links(saver: Any, around: Around) -> AbstractContextManager[None]:
    """Wraps the method by which a `ModelCheckpoint` links `last.ckpt`."""
    return wrapped(saver, "_link_checkpoint", around)


def callbacks_module(trainer: Any) -> Any:
    """Returns the `callbacks` module of the package that the trainer is from."""
    return importlib.import_module(type(trainer.fit_loop).__module__.partition(".loops")[0] + ".callbacks")


def has_started_workers(loader: Any) -> bool:
    """Says whether a `DataLoader` has persistent workers that are running."""
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None))


def iterators_of(combined: Any) -> list[Any]:
    """Returns the present iterator of each loader in a `CombinedLoader`."""
    return list(combined._iterator.iterators)


def lacking_names(trainer: Any) -> list[str]:
    """Returns the names that `Loops` needs and that this release of Lightning does not have."""
    owners = {path: functools.reduce(getattr, path.split("."), trainer) for path in _NEEDED}
    return [name for path in _NEEDED for name in _NEEDED[path].split() if not hasattr(owners[path], name)]


class Loops:
    """The loops of a trainer's `fit`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.fit, self.epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.validation = self.epoch.val_loop

    # Data

    @property
    def combined_loader(self) -> Any:
        return self.fit._combined_loader

    @property
    def fetcher(self) -> Any:
        return self.fit._data_fetcher

    @property
    def step_fetches(self) -> bool:
        """Whether `training_step` takes `dataloader_iter`, and so fetches its batches itself."""
        return type(self.fetcher).__name__ == "_DataLoaderIterDataFetcher"

    def tell_samplers(self, epoch: int) -> None:
        """Calls `set_epoch` on those of the training samplers that Lightning calls it on."""
        for loader in self.combined_loader.flattened:
            importlib.import_module(type(self.fit).__module__)._set_sampler_epoch(loader, epoch)

    def around_new_loaders(self, around: Around) -> AbstractContextManager[None]:
        """Wraps what runs after the training loaders are made, and before they are first iterated."""
        return wrapped(self.fit, "_load_combined_loader_states", around)

    def validation_loaders(self, *, makes: bool = False) -> list[Any]:
        """Returns the validation loaders that have been made. With `makes`, it first has them made."""
        if makes and self.validation._combined_loader is None and self.trainer.enable_validation:
            self.trainer.validating = True
            self.validation.setup_data()
            self.trainer.training = True
        return list(getattr(self.validation._combined_loader, "flattened", ()))

    @contextmanager
    def in_epoch(self, number: int) -> Iterator[None]:
        """Makes `trainer.current_epoch` that number until the block ends."""
        counts = self.fit.epoch_progress.current
        before, counts.completed = counts.completed, number
        try:
            yield
        finally:
            counts.completed = before

    # Counters

    @property
    def is_at_last_batch(self) -> bool:
        return bool(self.epoch._num_ready_batches_reached())

    def counts(self) -> dict[str, Any]:
        """Returns the loops' counters, for `set_counts`. A batch counts once its step has been taken."""
        batches = self.epoch.batch_progress
        is_under_way = batches.current.ready > batches.current.processed
        return {
            "epoch": self.trainer.current_epoch,
            "batches": batches.current.processed,
            "all_batches": batches.total.processed,
            "is_last": self.is_at_last_batch and not is_under_way,
            "logged_steps": self.epoch._batches_that_stepped,
            "validation_made_in": self.validation._last_val_dl_reload_epoch,
        }

    def set_counts(self, counts: dict[str, Any], *, has_ended: bool) -> None:
        """Sets the counters as they were in the saved run, and turns Lightning's own restart off."""
        for tracker in (self.fit.epoch_progress.current, self.fit.epoch_progress.total):
            tracker.ready = tracker.started = counts["epoch"] + 1
            tracker.processed = tracker.completed = counts["epoch"] + has_ended
        batches = self.epoch.batch_progress
        for tracker, count in ((batches.current, counts["batches"]), (batches.total, counts["all_batches"])):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = count
        batches.is_last_batch = counts["is_last"]
        self.epoch._batches_that_stepped = counts["logged_steps"]
        self.epoch.restarting = self.fit._restarting = self.fit._loaded_from_state_dict = False
        self.fit._combined_loader_states_to_load = []

    def set_validation_epoch(self, counts: dict[str, Any]) -> None:
        """Sets the epoch from which `reload_dataloaders_every_n_epochs` counts for the validation."""
        self.validation._last_val_dl_reload_epoch = counts["validation_made_in"]

    def is_validation_extra(self) -> bool:
        """Says whether this validation runs only because training is being stopped."""
        if not self.trainer.should_stop:
            return False
        self.trainer.should_stop = False
        try:
            return not self.epoch._should_check_val_fx(self.fetcher)
        finally:
            self.trainer.should_stop = True

    # The rest of an interrupted epoch

    def call_hook(self, owner: Any, hook: str, *arguments: Any) -> None:
        """Calls one hook of the module or of a callback, so that it can log as usual."""
        module = self.trainer.lightning_module
        before, module._current_fx_name = module._current_fx_name, hook
        try:
            getattr(owner, hook)(*(() if owner is module else (self.trainer, module)), *arguments)
        finally:
            module._current_fx_name = before

    def on_device(self, batch: Any) -> Any:
        """Returns a loader's batch as the hooks get it."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def end_batch(self, *, validates: bool) -> None:
        """Does what follows a batch: a validation if one is due, and the schedulers that wait for it."""
        self.epoch._skip_next_val = not validates
        self.epoch.on_advance_end(self.fetcher)

    def run_rest_of_epoch(self) -> None:
        """Runs the epoch's remaining batches, from the iterator that the fetcher has."""
        with wrapped(self.epoch, "reset", lambda _: None):
            self.fit.advance()

    # Logged values

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest logged values, which schedulers and callbacks monitor."""
        return self.trainer._logger_connector._callback_metrics  # type: ignore[no-any-return]

    def epoch_sums(self) -> dict[str, Any]:
        """Returns, by key, what has been summed up of each value that training logs with `on_epoch`."""
        return {
            key: {
                "name": each.meta.forked_name(False),
                "value": each.value.detach().cpu().clone(),
                "count": each.cumulated_batch_size.cpu().clone() if each.meta.is_mean_reduction else None,
                "is_synced": bool(each.meta.sync.should),
            }
            for key, each in self.epoch._results.items()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }

    def continuing_sums(self, sums: dict[str, Any]) -> AbstractContextManager[None]:
        """Makes each logged value go on from its entry in `sums`, which is removed when it is used."""
        results = self.epoch._results

        def update(method: Any, key: str, *arguments: Any, **options: Any) -> None:
            if (stored := sums.pop(key, None)) and (live := results[key]).is_tensor:
                live.value = stored["value"].to(live.value.device)
                if stored["count"] is not None and live.meta.is_mean_reduction:
                    live.cumulated_batch_size = stored["count"].to(live.value.device)
            method(key, *arguments, **options)

        return wrapped(results, "update_metrics", update)
