"""For training loops that a framework runs. Each name imports its framework when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkeep.integrations.keras import KerasCallback
    from tensorkeep.integrations.lightning import LightningCheckpointIO

__all__ = ["KerasCallback", "LightningCheckpointIO"]

_HOMES = {"KerasCallback": "keras", "LightningCheckpointIO": "lightning"}

if not TYPE_CHECKING:  # or a type checker would accept any misspelled name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
