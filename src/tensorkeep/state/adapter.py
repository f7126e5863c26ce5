"""What a framework has to tell the core."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorkeep.source.entry import Spec
from tensorkeep.source.values import Symbol

if TYPE_CHECKING:
    from tensorkeep.state.places import Place, TensorPlace
    from tensorkeep.state.stateful import Recipe
    from tensorkeep.state.walk import Walk
    from tensorkeep.team import Team

Describe = Callable[[Any, str, "Walk"], "Place"]
"""Makes the place for an object at a key, and visits what the object holds."""


class Adapter:
    name: str

    generators: Mapping[type, Recipe] = {}
    """How each class of random generator gives and takes its state."""

    rebuilders: Mapping[str, Callable[[dict[str, Any]], Any]] = {}
    """By role, what makes a new object from stored parts."""

    def describer(self, cls: type) -> Describe | None:
        """How to walk objects of this class, if it is the framework's."""
        return None

    def finds_trackables(self, cls: type) -> bool:
        """Whether the describer of this class also visits the children that its objects track."""
        return False

    def overrules(self, cls: type) -> bool:
        """Whether its objects are also modules of another framework, whose adapter must leave them alone."""
        return False

    def symbol(self, value: Any) -> Symbol | None:
        """The stored form of one of the framework's constants, such as a dtype."""
        return None

    def revive(self, symbol: Symbol) -> Any | None:
        return None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace | None:
        """A tensor to be filled, or `None` if the framework lacks the dtype.

        `near` is the value that it replaces, which may suggest a device.
        """
        return None

    def settle(self) -> None:
        """Waits for work in progress that may still write to the state's tensors."""

    def team(self, group: Any) -> Team | None:
        """The processes of the framework's job, if one is set up. `group` is `True`, or some of them."""
        return None

    def random_state(self) -> Any:
        """The state of the framework's global generators, if it has any."""
        return None

    def set_random_state(self, state: Any) -> None:
        raise NotImplementedError

    def seed_random_state(self, seed: int) -> None:
        """Starts the global generators anew from a number below 2**63."""
        raise NotImplementedError
