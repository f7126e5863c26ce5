"""A plugin that makes Lightning's `Trainer` write and read tensorkeep's checkpoints."""

from __future__ import annotations

import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from tensorkeep import api
from tensorkeep.contract.places import Choice, Plan, TensorPlace
from tensorkeep.integrations import lightning_fit, lightning_settings, lightning_writes
from tensorkeep.integrations import lightning_hyperparameters as hyperparameters
from tensorkeep.integrations import lightning_private as private
from tensorkeep.objects.settings import checked_choice
from tensorkeep.restoring.policies import AsData
from tensorkeep.restoring.restore import restore
from tensorkeep.source.source import stored_in
from tensorkeep.storage import PathLike
from tensorkeep.tree.entry import Spec
from tensorkeep.util.introspection import supported_options

_PACKAGES = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
# Names in the checkpoint's metadata.
_STRIDES, _FORMS, _LAUNCH = "optimizer_strides", "hyperparameter_forms", "launch"

_Module = TypeVar("_Module")


def _plugins_in_use() -> list[Any]:
    """Returns the `plugins` module of each Lightning package that is imported, or else of one installed.

    Lightning is published under two names, and each has a `CheckpointIO` of its own.
    """
    homes = [home for package, home in _PACKAGES.items() if package in sys.modules or home in sys.modules]
    homes = homes or [home for package, home in _PACKAGES.items() if importlib.util.find_spec(package)][:1]
    if not homes:
        raise ImportError("LightningCheckpointIO needs Lightning. Install it with `pip install lightning`.")
    return [importlib.import_module(f"{home}.plugins") for home in homes]


_CheckpointIO = _plugins_in_use()[0].CheckpointIO


class LightningCheckpointIO(_CheckpointIO):  # type: ignore[misc,valid-type]
    """A plugin that makes each `.ckpt` of a Lightning `Trainer` or `Fabric` a tensorkeep checkpoint.

    Such a checkpoint is a folder, and nothing in it is pickled. Lightning still decides when to save, and
    what to remove. A trainer's checkpoint also holds each rank's generators and its place in the data, so
    `fit` resumes exactly. Do not give the plugin to the FSDP, model-parallel or DeepSpeed strategy, which
    load without it.

    Args:
        settings: `"saved"` or `"live"`: which side wins where `configure_optimizers` has changed since the
            checkpoint that `fit` resumes from. By default, `fit` then raises `MismatchError`.
        background: Lets training go on while `ModelCheckpoint`'s saves are written. A failure is then raised
            by the next save, or when training ends.
        exact: With `False`, `fit` resumes as Lightning alone would: with other random numbers, and from the
            start of the data unless the loader has a state.

    Raises:
        ValueError: If `settings` is not one of its choices.

    Example:
        >>> import lightning, torch
        >>> from tensorkeep.integrations import LightningCheckpointIO
        >>> fabric = lightning.Fabric(accelerator="cpu", plugins=[LightningCheckpointIO()])
        >>> fabric.save("last.ckpt", {"w": torch.ones(2)})
        >>> tk.load("last.ckpt")["w"].tolist()
        [1.0, 1.0]

        A `Trainer` takes it in the same way: `lightning.Trainer(plugins=[LightningCheckpointIO()])`.
    """

    def __init__(self, *, settings: Choice = None, background: bool = False, exact: bool = True) -> None:
        super().__init__()
        self.__setstate__({"_settings": checked_choice(settings), "background": background, "exact": exact})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Sets the plugin up, also in a process that `ddp_spawn` has sent it to."""
        self.__dict__.update(state)
        for plugins in _plugins_in_use():
            plugins.CheckpointIO.register(LightningCheckpointIO)
        lightning_fit.watch_trainers_with(LightningCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Writes Lightning's checkpoint dict as a tensorkeep checkpoint.

        It replaces a checkpoint, a file or a link that is already at `path`. A hyperparameter that could be
        stored only with pickle is left out, with a warning.

        Args:
            checkpoint: The dict that Lightning has put together.
            path: The checkpoint's folder, as a path or a URL.
            storage_options: Options for the object store of a URL, as for `tensorkeep.save`.

        Raises:
            UnsupportedError: If a value other than a hyperparameter cannot be stored.

        Example:
            >>> import torch
            >>> from tensorkeep.integrations import LightningCheckpointIO
            >>> LightningCheckpointIO().save_checkpoint({"state_dict": {"w": torch.ones(2)}}, "last.ckpt")
            >>> tk.load("last.ckpt")["state_dict"]["w"].tolist()
            [1.0, 1.0]
        """
        checkpoint = dict(checkpoint)
        metadata = {_FORMS: hyperparameters.make_plain(checkpoint), _STRIDES: _odd_strides(checkpoint)}
        metadata[_LAUNCH] = lightning_settings.launch_notes()
        later = self.background and lightning_fit.may_save_later()
        lightning_writes.save(checkpoint, path, metadata, storage_options, later=later)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Reads a checkpoint as the dict that Lightning expects.

        A file that Lightning wrote without the plugin is loaded by Lightning.

        Args:
            path: The checkpoint's folder, as a path or a URL, or a file that Lightning wrote.
            map_location: A device, or its name, for the tensors under `state_dict`. All other tensors come
                in host memory. For a file, it is passed on to Lightning.
            weights_only: Passed on to Lightning for a file. A folder has no pickle, so it is not used there.

        Returns:
            The dict that was saved. Outside the hyperparameters, dataclasses and named tuples come back as
            plain data.

        Raises:
            NotFoundError: If there is no checkpoint at `path`.
            CorruptError: If the checkpoint is damaged.

        Example:
            >>> from tensorkeep.integrations import LightningCheckpointIO
            >>> plugin = LightningCheckpointIO()
            >>> plugin.save_checkpoint({"epoch": 3}, "last.ckpt")
            >>> plugin.load_checkpoint("last.ckpt")
            {'epoch': 3}
        """
        lightning_writes.join()
        if os.path.isfile(path):
            lightning_fit.note_resume({})
            load: Callable[..., dict[str, Any]] = _plugins_in_use()[0].TorchCheckpointIO().load_checkpoint
            # Older versions of Lightning lack this argument.
            options = supported_options(load, via_kwargs=False, weights_only=weights_only)
            return load(path, map_location or "cpu", **options)
        with api.open(path) as source:
            checkpoint: dict[str, Any] = restore(stored_in(source), AsData("torch", _as_saved_on_host))
            metadata = source.metadata
        lightning_fit.note_resume(checkpoint)
        hyperparameters.revive(checkpoint, metadata.get(_FORMS, {}))
        lightning_settings.compare_on_resume(checkpoint, metadata.get(_LAUNCH, {}), self._settings, str(path))
        _restore_strides(checkpoint, metadata.get(_STRIDES, {}))
        if isinstance(map_location, str | torch.device):
            weights = checkpoint.get("state_dict", {})
            weights.update(
                {name: each.to(map_location) for name, each in weights.items() if torch.is_tensor(each)}
            )
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        """Deletes a checkpoint, a file that Lightning wrote, or a link. It does nothing if there is none.

        Args:
            path: What to delete, as a path or a URL. The target of a link stays.

        Example:
            >>> import os
            >>> from tensorkeep.integrations import LightningCheckpointIO
            >>> plugin = LightningCheckpointIO()
            >>> plugin.save_checkpoint({"epoch": 3}, "old.ckpt")
            >>> plugin.remove_checkpoint("old.ckpt")
            >>> os.path.exists("old.ckpt")
            False
        """
        # Lightning moves the link only afterwards, and a kill in between would leave nothing to resume from.
        if link := private.next_link():
            lightning_writes.link(*link)
        lightning_writes.remove(path)

    def teardown(self) -> None:
        """Waits for the saves in the background, and raises if one has failed. Lightning calls it."""
        lightning_writes.wait()

    @staticmethod
    def load_module(module: type[_Module], path: PathLike, /, **options: Any) -> _Module:
        """Makes a module from a checkpoint, as `module.load_from_checkpoint(path, **options)` would.

        That method asks no plugin, and so cannot open a folder by itself.

        Args:
            module: A subclass of `LightningModule` or `LightningDataModule`.
            path: The checkpoint's folder, as a path or a URL, or a file that Lightning wrote.
            **options: The arguments of `load_from_checkpoint`, such as `map_location`, `strict`, and
                hyperparameters that replace the stored ones.

        Returns:
            A new instance of `module`, with the stored hyperparameters and state.

        Raises:
            NotFoundError: If there is no checkpoint at `path`.
            MismatchError: If a hyperparameter was left out of the checkpoint, or its class is not imported
                or has changed, and it is not among `options`.

        Example:
            >>> import lightning, torch
            >>> from tensorkeep.integrations import LightningCheckpointIO
            >>> class Net(lightning.LightningModule):
            ...     def __init__(self, width):
            ...         super().__init__()
            ...         self.save_hyperparameters()
            ...         self.layer = torch.nn.Linear(width, 1)
            >>> trainer = lightning.Trainer(accelerator="cpu", logger=False, plugins=LightningCheckpointIO())
            >>> trainer.strategy.connect(Net(width=4))
            >>> trainer.save_checkpoint("net.ckpt")
            >>> LightningCheckpointIO.load_module(Net, "net.ckpt").layer.in_features
            4
        """
        load: Callable[..., _Module] = module.load_from_checkpoint  # type: ignore[attr-defined]
        lightning_writes.join()
        if os.path.isfile(path):
            return load(path, **options)
        with api.open(path) as source:
            forms = source.metadata.get(_FORMS, {}).get(module.CHECKPOINT_HYPER_PARAMS_KEY, {})  # type: ignore[attr-defined]
        hyperparameters.check_available({name: forms[name] for name in forms.keys() - options.keys()}, path)
        stand_in = io.BytesIO()
        torch.save(_LoadOnUnpickle(os.fspath(path), options.pop("map_location", None)), stand_in)
        stand_in.seek(0)
        return load(stand_in, **options | supported_options(load, via_kwargs=False, weights_only=False))


class _LoadOnUnpickle(NamedTuple):
    """An object that loads the checkpoint when it is unpickled.

    `load_from_checkpoint` takes only a pickle. It is given one of this object alone, so no tensor is copied.
    """

    path: str
    map_location: Any

    def __reduce_ex__(self, protocol: object) -> Any:
        return LightningCheckpointIO().load_checkpoint, tuple(self)


def _as_saved_on_host(plan: Plan, spec: Spec, name: str, live: object) -> TensorPlace:
    """Allocates a tensor in host memory, in the framework that saved it, so NumPy's arrays stay NumPy's."""
    return plan.new_tensor(spec.traits.get("framework", "torch"), spec, on_host=True)


def _optimizer_tensors(checkpoint: dict[str, Any]) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Yields each dense tensor of the optimizers as an address, the dict that holds it, and its name."""
    for number, optimizer in enumerate(checkpoint.get("optimizer_states") or ()):
        states = optimizer.get("state") if isinstance(optimizer, dict) else None
        if not isinstance(states, dict):
            continue
        for parameter, state in states.items():
            if not isinstance(state, dict):
                continue
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    yield f"{number}/{parameter}/{name}", state, name


def _odd_strides(checkpoint: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns, by address, the strides of the optimizers' tensors that are not contiguous."""
    return {
        address: torch.empty_like(state[name], device="meta").stride()
        for address, state, name in _optimizer_tensors(checkpoint)
        if not state[name].is_contiguous()
    }


def _restore_strides(checkpoint: dict[str, Any], strides: dict[str, tuple[int, ...]]) -> None:
    """Gives the optimizers' tensors the strides that `_odd_strides` has recorded.

    A fused optimizer silently computes wrong values unless a moment has its parameter's strides.
    """
    for address, state, name in _optimizer_tensors(checkpoint):
        if address in strides:
            moment = state[name]
            state[name] = moment.new_empty_strided(moment.shape, strides[address]).copy_(moment)
