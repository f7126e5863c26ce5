"""A plugin that makes Lightning's `Trainer` write and read tensorkeep's checkpoints."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep import api
from tensorkeep.errors import UnsupportedError, warn
from tensorkeep.formats.native.writer import delete_checkpoint
from tensorkeep.frameworks import active_adapters
from tensorkeep.source.entry import Spec
from tensorkeep.source.source import Source
from tensorkeep.state.build import Builder
from tensorkeep.state.claims import Terms
from tensorkeep.state.places import TensorPlace
from tensorkeep.state.plan import Plan
from tensorkeep.state.walk import Walk
from tensorkeep.storage import PathLike, locate
from tensorkeep.transfer.fill import carry_out

_PACKAGES = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_HYPERPARAMETERS = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}
_STRIDES = "optimizer_strides"


def _bases_in_use() -> list[Any]:
    """Lightning is published under two names, and each has a `CheckpointIO` of its own."""
    homes = [home for package, home in _PACKAGES.items() if package in sys.modules or home in sys.modules]
    homes = homes or [home for package, home in _PACKAGES.items() if importlib.util.find_spec(package)][:1]
    if not homes:
        raise ImportError("LightningCheckpointIO needs Lightning. Install it with `pip install lightning`.")
    return [importlib.import_module(f"{home}.plugins").CheckpointIO for home in homes]


_CheckpointIO = _bases_in_use()[0]


class LightningCheckpointIO(_CheckpointIO):  # type: ignore[misc,valid-type]
    """`Trainer(plugins=[LightningCheckpointIO()])`. Each `.ckpt` is then a checkpoint's folder.

    The files that Lightning wrote without it load too, and none of their code is run.
    """

    def __init__(self) -> None:
        super().__init__()
        for base in _bases_in_use():
            base.register(LightningCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("LightningCheckpointIO takes no storage_options.")
        checkpoint = _with_plain_hyperparameters(checkpoint)
        if os.path.isfile(path):  # from before the plugin. A folder could not replace it in one step.
            api.save(path, checkpoint, format="torch")
        else:
            api.save(path, checkpoint, format="tensorkeep", metadata={_STRIDES: _odd_strides(checkpoint)})

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come in host memory, unless `map_location` is a device. No code is ever run."""
        with api.open(path) as source:
            checkpoint: dict[str, Any] = _load_on_host(source)
            strides = source.metadata.get(_STRIDES, {})
        # Fused optimizers go silently wrong unless a moment has its parameter's strides.
        for spot, state, name in _optimizer_tensors(checkpoint):
            if spot in strides:
                moment = state[name]
                state[name] = moment.new_empty_strided(moment.shape, strides[spot]).copy_(moment)
        if isinstance(map_location, str | torch.device):
            from lightning_utilities import apply_to_collection

            checkpoint = apply_to_collection(checkpoint, torch.Tensor, lambda each: each.to(map_location))
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        if os.path.islink(path) or os.path.isfile(path):
            os.remove(path)
        else:
            delete_checkpoint(locate(path))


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


def _with_plain_hyperparameters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Resuming does not need them, so one that would have to be pickled must not cost the checkpoint."""
    checkpoint = dict(checkpoint)
    for field, type_field in _HYPERPARAMETERS.items():
        if field not in checkpoint:
            continue
        checkpoint.pop(type_field, None)
        kept = {}
        for name, value in _as_plain(checkpoint[field]).items():
            if _can_store(plain := _as_plain(value)):
                kept[name] = plain
            else:
                warn(
                    f"The hyperparameter {name!r}, a {type(value).__name__}, is not stored, since nothing is "
                    f"pickled. Leave it out with save_hyperparameters(ignore={name!r})."
                )
        checkpoint[field] = kept
    return checkpoint


def _as_plain(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return omegaconf.OmegaConf.to_container(value)
    if isinstance(value, argparse.Namespace):
        return {name: _as_plain(item) for name, item in vars(value).items()}
    return value


def _can_store(value: Any) -> bool:
    if hasattr(type(value), "state_dict"):  # a module would come back as a dict of its weights
        return False
    try:
        with api.tree_of(value):
            return True
    except UnsupportedError:
        return False
