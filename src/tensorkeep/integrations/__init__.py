"""Connects tensorkeep to the training loops that frameworks run: those of Keras, Lightning and transformers.

They save and restore through `api`, the manager and `restoring/restore.py`, and have no pipeline of their
own. Each name imports its framework when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkeep.integrations.keras import KerasCallback
    from tensorkeep.integrations.lightning import LightningCheckpointIO
    from tensorkeep.integrations.trainer import TrainerMixin

__all__ = ["KerasCallback", "LightningCheckpointIO", "TrainerMixin"]

_HOMES = {"KerasCallback": "keras", "LightningCheckpointIO": "lightning", "TrainerMixin": "trainer"}

# A type checker that saw `__getattr__` would accept any misspelled name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
