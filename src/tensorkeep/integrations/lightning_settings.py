"""Applies the rule for changed settings to a `Trainer`, which loads its optimizers and schedulers itself."""

from __future__ import annotations

from typing import Any

from tensorkeep import api
from tensorkeep.contract.places import Choice
from tensorkeep.frameworks import active_adapters
from tensorkeep.integrations import lightning_private as private
from tensorkeep.objects import settings
from tensorkeep.source.source import Source
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree.entry import Store
from tensorkeep.tree.nodes import Branch, Tree, edges
from tensorkeep.tree.stored import StoredCheckpoint

_OPTIMIZERS, _SCHEDULERS = "optimizer_states", "lr_schedulers"


def launch_notes() -> dict[str, Any]:
    """Returns, by key, the launch settings and the class of each optimizer and scheduler of the trainer.

    The result is empty unless a trainer's `save_checkpoint` has led to this call.
    """
    if (trainer := private.caller("save_checkpoint", "lr_scheduler_configs")) is None:
        return {}
    root = StateWalk(_live(trainer), active_adapters(), saving=False, is_late=True).root
    places: Any = {key: node for key, node in edges(root, "") if hasattr(node, "launch_record")}
    return {
        key: {settings.NOTE: each.launch_record, "class": each.notes["class"]} for key, each in places.items()
    }


def compare_on_resume(checkpoint: dict[str, Any], notes: dict[str, Any], choice: Choice, path: str) -> None:
    """Arranges to compare the settings if a trainer is loading this checkpoint to resume `fit`.

    The trainer has no optimizers yet. So this hooks the method that fills them, which runs once they exist.
    """
    connector = private.resuming_connector()
    if connector is None or not notes or _OPTIMIZERS not in checkpoint:
        return

    def restore() -> None:
        del connector.restore_optimizers_and_schedulers
        loaded = private.loaded_by(connector)
        if loaded and loaded.get(_OPTIMIZERS) is checkpoint[_OPTIMIZERS]:
            _resolve_settings(loaded, _live(connector.trainer), notes, choice, path)
        connector.restore_optimizers_and_schedulers()

    connector.restore_optimizers_and_schedulers = restore


def _resolve_settings(
    checkpoint: dict[str, Any],
    live: dict[str, Any],
    notes: dict[str, Any],
    choice: Choice,
    path: str,
) -> None:
    """Restores the schedulers and the parameter groups, which applies the rule for changed settings.

    The outcome goes back into the checkpoint, for Lightning to load together with the moments.
    """
    if any(len(checkpoint.get(name, ())) != len(live[name]) for name in live):
        return  # Lightning takes as many as there are on both sides.
    groups = [{"state": {}, "param_groups": each.get("param_groups")} for each in checkpoint[_OPTIMIZERS]]
    if not all(each["param_groups"] for each in groups):
        return
    stored = {_OPTIMIZERS: groups, _SCHEDULERS: checkpoint[_SCHEDULERS]}
    root = StateWalk(stored, active_adapters(), saving=True).root
    for key, node in edges(root, ""):
        if key in notes and isinstance(node, Branch):
            node.notes.update(notes[key])
    source = Source(StoredCheckpoint(Tree(root), Store(), format="tensorkeep", path=path, metadata={}))
    status = api.restore(source, live, skip=rf"^{_OPTIMIZERS}/\d+/state/", settings=choice, strict=False)
    status.discard_pending()
    for state, optimizer in zip(checkpoint[_OPTIMIZERS], live[_OPTIMIZERS], strict=True):
        for group, settled in zip(state["param_groups"], optimizer.param_groups, strict=False):
            group.update(settled | {"params": group["params"]})
    checkpoint[_SCHEDULERS] = [each.state_dict() for each in live[_SCHEDULERS]]


def _live(trainer: Any) -> dict[str, Any]:
    """Returns the trainer's optimizers and schedulers, under the keys that its checkpoints have for them."""
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    return {_OPTIMIZERS: list(trainer.optimizers), _SCHEDULERS: schedulers}
