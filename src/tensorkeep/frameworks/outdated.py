"""Stands in for the adapter of a framework that is too old, whose own may not even import.

It refuses whatever needs the framework, so a program that has merely imported it goes on.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from tensorkeep.contract.places import CannotStore, Describe, TensorPlace, Walk
from tensorkeep.distributed import ProcessGroup
from tensorkeep.errors import UnsupportedError, warn
from tensorkeep.frameworks.base import FrameworkAdapter
from tensorkeep.objects.stateful import STATE_DICT
from tensorkeep.tree.entry import Spec
from tensorkeep.tree.values import Symbol

# The packages whose classes count as a framework's, if they are more than the framework itself.
_PACKAGES = {"jax": ("jax", "jaxlib", "flax", "equinox"), "tensorflow": ("tensorflow", "tf_keras")}


class OutdatedAdapter(FrameworkAdapter):
    """Refuses the objects and the jobs of one framework. `reason` names its version and the least one."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason
        if name == "torch":
            # A loader looks for its own generators by these classes, and would otherwise leave them out.
            refusal = STATE_DICT._replace(get=self._refuse_generator, put=self._refuse_generator)
            self.generators = {sys.modules[name].Generator: refusal}

    def _owns(self, cls: type) -> bool:
        packages = _PACKAGES.get(self.name, (self.name,))
        return any(str(base.__module__).partition(".")[0] in packages for base in cls.__mro__)

    def class_describer(self, cls: type) -> Describe | None:
        return self._refuse_object if self._owns(cls) else None

    def _refuse_object(self, obj: Any, key: str, walk: Walk) -> NoReturn:
        raise CannotStore(f"{self._reason}. Upgrade it.")

    def _refuse_generator(self, *_: Any) -> NoReturn:
        raise UnsupportedError(f"Cannot store a generator: {self._reason}. Upgrade it.")

    def finds_trackables(self, cls: type) -> bool:
        # A module that is also a `Trackable` would otherwise be stored as only that, without its weights.
        return self._owns(cls)

    def overrules(self, cls: type) -> bool:
        return self.name == "keras" and self._owns(cls) and issubclass(cls, sys.modules["keras"].layers.Layer)

    def symbol(self, value: Any) -> Symbol | None:
        if self._owns(type(value)):
            raise UnsupportedError(f"Cannot store a {type(value).__name__}: {self._reason}. Upgrade it.")
        return None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace | None:
        raise UnsupportedError(
            f'Cannot make a {spec}: {self._reason}. Upgrade it, or load with framework="numpy".'
        )

    def process_group(self, group: Any) -> ProcessGroup | None:
        # If the job were passed over, each of its processes would act as if it were the only one.
        if _has_job(self.name):
            raise UnsupportedError(f"Cannot work in this distributed job: {self._reason}. Upgrade it.")
        return None

    def random_state(self) -> Any:
        if self.name != "jax":  # JAX has no global generator.
            warn(f"The random state of {self.name} is left out: {self._reason}. Upgrade it.")

    def set_random_state(self, state: Any) -> None:
        warn(f"The random state of {self.name} was not restored: {self._reason}. Upgrade it.")

    def seed_random_state(self, seed: int) -> None:
        self.set_random_state(None)


def _has_job(framework: str) -> bool:
    """Says whether the framework has set up a distributed job."""
    if framework == "torch":
        distributed = sys.modules.get("torch.distributed")
        return bool(distributed and distributed.is_available() and distributed.is_initialized())
    # Old releases have no public call for this, and `jax/private.py` may not import on them.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return framework == "jax" and getattr(state, "client", None) is not None
