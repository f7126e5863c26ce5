"""Saves a training run and brings it back: exactly, after any crash, and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CheckpointError, CorruptError, MismatchError, NotFoundError, UnsupportedError

if TYPE_CHECKING:
    from tensorkeep import presets, testing
    from tensorkeep.api import average, load, open, restore, save, verify, warm_start
    from tensorkeep.checkpoint import Checkpoint
    from tensorkeep.formats.runs.retention import Best
    from tensorkeep.run.following import follow, report_metrics
    from tensorkeep.run.loader import ResumableLoader
    from tensorkeep.run.log import RunLog
    from tensorkeep.run.manager import CheckpointManager
    from tensorkeep.run.random_state import RandomState
    from tensorkeep.source.entry import Entry
    from tensorkeep.source.source import Source
    from tensorkeep.state.by_rank import PerRank, Shard
    from tensorkeep.state.legacy import legacy_names
    from tensorkeep.state.registry import register_saver, register_type
    from tensorkeep.state.split import split_dependency
    from tensorkeep.state.status import Status
    from tensorkeep.state.trackable import AutoTrackable, PythonState, Trackable

__all__ = [
    "AutoTrackable",
    "Best",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "CorruptError",
    "Entry",
    "MismatchError",
    "NotFoundError",
    "PerRank",
    "PythonState",
    "RandomState",
    "ResumableLoader",
    "RunLog",
    "Shard",
    "Source",
    "Status",
    "Trackable",
    "UnsupportedError",
    "average",
    "follow",
    "legacy_names",
    "load",
    "open",
    "presets",
    "register_saver",
    "register_type",
    "report_metrics",
    "restore",
    "save",
    "split_dependency",
    "testing",
    "verify",
    "warm_start",
]

# Imported on first use: every spawned data worker imports the training script, and never saves.
_HOMES = {
    **dict.fromkeys(["average", "load", "open", "restore", "save", "verify", "warm_start"], "api"),
    **dict.fromkeys(["AutoTrackable", "PythonState", "Trackable"], "state.trackable"),
    **dict.fromkeys(["register_saver", "register_type"], "state.registry"),
    **dict.fromkeys(["PerRank", "Shard"], "state.by_rank"),
    "legacy_names": "state.legacy",
    "split_dependency": "state.split",
    **dict.fromkeys(["follow", "report_metrics"], "run.following"),
    "Best": "formats.runs.retention",
    "RunLog": "run.log",
    "Checkpoint": "checkpoint",
    "CheckpointManager": "run.manager",
    "Entry": "source.entry",
    "RandomState": "run.random_state",
    "ResumableLoader": "run.loader",
    "Source": "source.source",
    "Status": "state.status",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelled name

    def __getattr__(name: str) -> Any:
        if name in ("presets", "testing"):
            return importlib.import_module(f"tensorkeep.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")
        return globals().setdefault(
            name, getattr(importlib.import_module(f"tensorkeep.{_HOMES[name]}"), name)
        )


def __dir__() -> list[str]:
    return list(__all__)
