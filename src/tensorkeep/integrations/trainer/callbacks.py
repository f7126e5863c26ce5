"""Brings the Trainer's callbacks back to where they were, such as the patience of early stopping."""

from __future__ import annotations

from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState


def restore_callbacks(callbacks: list[Any], stored: dict[str, Any]) -> None:
    """Sets the attributes that `trainer_state.json` has for each callback. The program's arguments stay."""
    stateful = [each for each in callbacks if isinstance(each, ExportableState)]
    for name in {type(each).__name__ for each in stateful}:
        live = [each for each in stateful if type(each).__name__ == name]
        # The Trainer's next save expects an entry for each, also for one that is new.
        states = stored.setdefault(name, [each.state() for each in live] if live[1:] else live[0].state())
        # For several callbacks of one class, it appends their states to a list at each save.
        latest = states[-len(live) :] if isinstance(states, list) else [states]
        for callback, state in zip(live, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def is_stopped(callbacks: list[Any]) -> bool:
    """Says whether early stopping has run out of patience. A stop for any other reason is only a pause."""
    return any(
        each.early_stopping_patience_counter >= max(1, each.early_stopping_patience)
        for each in callbacks
        if isinstance(each, EarlyStoppingCallback)
    )
