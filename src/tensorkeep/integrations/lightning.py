"""A plugin that makes Lightning's `Trainer` write and read tensorkeep's checkpoints."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from tensorkeep import api
from tensorkeep.errors import MismatchError, first_few
from tensorkeep.formats.native.writer import delete_checkpoint
from tensorkeep.frameworks import active_adapters
from tensorkeep.integrations import lightning_hyperparameters as hyperparameters
from tensorkeep.integrations.lightning_hyperparameters import LEFT_OUT
from tensorkeep.source.entry import Spec
from tensorkeep.source.source import Source
from tensorkeep.state.build import Builder
from tensorkeep.state.claims import Terms
from tensorkeep.state.places import TensorPlace
from tensorkeep.state.plan import Plan
from tensorkeep.state.walk import Walk
from tensorkeep.storage import PathLike, locate, urls
from tensorkeep.transfer.fill import carry_out

_PACKAGES = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_STRIDES, _FORMS = "optimizer_strides", "hyperparameter_forms"

_Module = TypeVar("_Module")


def _plugins_in_use() -> list[Any]:
    """Lightning is published under two names, and each has a `CheckpointIO` of its own."""
    homes = [home for package, home in _PACKAGES.items() if package in sys.modules or home in sys.modules]
    homes = homes or [home for package, home in _PACKAGES.items() if importlib.util.find_spec(package)][:1]
    if not homes:
        raise ImportError("LightningCheckpointIO needs Lightning. Install it with `pip install lightning`.")
    return [importlib.import_module(f"{home}.plugins") for home in homes]


_CheckpointIO = _plugins_in_use()[0].CheckpointIO


class LightningCheckpointIO(_CheckpointIO):  # type: ignore[misc,valid-type]
    """`Trainer(plugins=[LightningCheckpointIO()])`. Each `.ckpt` is then a checkpoint's folder.

    A file that Lightning wrote without the plugin is loaded by Lightning.
    """

    def __init__(self) -> None:
        super().__init__()
        for plugins in _plugins_in_use():
            plugins.CheckpointIO.register(LightningCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        checkpoint = dict(checkpoint)
        metadata = {_FORMS: hyperparameters.make_plain(checkpoint), _STRIDES: _odd_strides(checkpoint)}
        save = partial(
            api.save,
            state=checkpoint,
            format="tensorkeep",
            metadata=metadata,
            storage_options=storage_options,
        )
        if urls.as_url(path) or (os.path.isdir(path) and not os.path.islink(path)):
            save(path)
        else:
            _save_beside(Path(path).expanduser(), save)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come in host memory, but the weights go to `map_location` if that is a device."""
        if os.path.isfile(path):
            load: Callable[..., dict[str, Any]] = _plugins_in_use()[0].TorchCheckpointIO().load_checkpoint
            return load(path, map_location or "cpu", **_if_taken(load, weights_only=weights_only))
        with api.open(path) as source:
            checkpoint: dict[str, Any] = _load_on_host(source)
            metadata = source.metadata
        hyperparameters.revive(checkpoint, metadata.get(_FORMS, {}))
        # Fused optimizers go silently wrong unless a moment has its parameter's strides.
        strides = metadata.get(_STRIDES, {})
        for spot, state, name in _optimizer_tensors(checkpoint):
            if spot in strides:
                moment = state[name]
                state[name] = moment.new_empty_strided(moment.shape, strides[spot]).copy_(moment)
        if isinstance(map_location, str | torch.device):
            weights = checkpoint.get("state_dict", {})
            weights.update(
                {name: each.to(map_location) for name, each in weights.items() if torch.is_tensor(each)}
            )
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        if os.path.islink(path) or os.path.isfile(path):
            os.remove(path)
        else:
            delete_checkpoint(locate(path))

    @staticmethod
    def load_module(module: type[_Module], path: PathLike, /, **options: Any) -> _Module:
        """Does `module.load_from_checkpoint(path, **options)`, which by itself asks no plugin."""
        load: Callable[..., _Module] = module.load_from_checkpoint  # type: ignore[attr-defined]
        if os.path.isfile(path):
            return load(path, **options)
        with api.open(path) as source:
            forms = source.metadata.get(_FORMS, {}).get(module.CHECKPOINT_HYPER_PARAMS_KEY, {})  # type: ignore[attr-defined]
        if lacking := [name for name in forms if forms[name] == LEFT_OUT and name not in options]:
            raise MismatchError(
                f"{path} lacks the hyperparameters {first_few(lacking)}, which could not be stored without "
                "pickle. Pass them as keyword arguments."
            )
        stand_in = io.BytesIO()
        torch.save(_Loading(os.fspath(path), options.pop("map_location", None)), stand_in)
        stand_in.seek(0)
        return load(stand_in, **options | _if_taken(load, weights_only=False))


class _Loading(NamedTuple):
    """Unpickling it loads the checkpoint. Lightning unpickles only this, and no tensor is copied."""

    path: str
    map_location: Any

    def __reduce_ex__(self, protocol: object) -> Any:
        return LightningCheckpointIO().load_checkpoint, tuple(self)


def _if_taken(function: Any, **options: Any) -> dict[str, Any]:
    """Older versions of Lightning lack some arguments."""
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


def _save_beside(path: Path, save: Callable[[Path], None]) -> None:
    """Lightning takes whatever has the name for a checkpoint, so a folder gets it only once it is whole."""
    beside = path.with_name(f".{path.name}.new")
    save(beside)
    path.unlink(missing_ok=True)  # a link, or a file from before the plugin
    try:
        beside.rename(path)
    except OSError:  # a mount that cannot rename folders
        save(path)
        delete_checkpoint(locate(beside))
    locate(path.parent).sync()


def _load_on_host(source: Source) -> Any:
    """Unlike `load`, it gives NumPy's arrays back as such, and torch's as tensors."""

    def allocate(plan: Plan, spec: Spec, name: str, live: object) -> TensorPlace:
        return plan.new_tensor(spec.traits.get("framework", "torch"), spec, on_host=True)

    plan = Plan(Walk(None, active_adapters(), saving=False), source._tree)
    plan.take_all(Terms(allocate, as_data=True))
    return carry_out(Builder(plan, in_place=False, plain_as="torch"), source)


def _optimizer_tensors(checkpoint: dict[str, Any]) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Each as a name for its spot, the dict that holds it, and its name there."""
    for number, optimizer in enumerate(checkpoint.get("optimizer_states") or ()):
        states = optimizer.get("state") if isinstance(optimizer, dict) else None
        for parameter, state in states.items() if isinstance(states, dict) else ():
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    yield f"{number}/{parameter}/{name}", state, name


def _odd_strides(checkpoint: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {
        spot: torch.empty_like(state[name], device="meta").stride()
        for spot, state, name in _optimizer_tensors(checkpoint)
        if not state[name].is_contiguous()
    }
