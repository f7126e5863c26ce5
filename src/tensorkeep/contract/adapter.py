"""The base class of adapters, which know how particular classes of object are stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep.contract.places import Describe, Place, Plan, TensorPlace
from tensorkeep.tree.entry import Spec
from tensorkeep.tree.nodes import Node
from tensorkeep.tree.values import Symbol


class Adapter:
    """A walk asks its adapters in order, and the first that knows an object makes its place.

    A framework subclasses `FrameworkAdapter` in `frameworks/base.py`, which adds to this class.
    """

    name = ""
    """The framework's name, as the trait `framework` of its stored tensors has it."""

    rebuilders: Mapping[str, Callable[[dict[str, Any]], Any]] = {}
    """By role, the function that makes a new object from its stored parts."""

    def describer(self, obj: Any) -> Describe | None:
        """Returns the function that makes the object's place, or `None` to leave it to the next adapter.

        A framework must decide by the object's class, since a walk remembers its answer for that class.
        """
        return None

    def finds_trackables(self, cls: type) -> bool:
        """Says whether its places for this class also include the children that a `Trackable` tracks."""
        return False

    def overrules(self, cls: type) -> bool:
        """Says whether the class is also a module of another framework, whose adapter must leave it alone."""
        return False

    def symbol(self, value: Any) -> Symbol | None:
        """Returns the stored form of one of the framework's constants, such as a dtype."""
        return None

    def revive(self, symbol: Symbol) -> Any | None:
        """Returns the constant that `symbol` has stored, if it is one of this framework's."""
        return None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace | None:
        """Allocates a tensor to be filled, or returns `None` if the framework lacks the dtype.

        `near` is the value that it replaces, which may suggest a device.
        """
        return None

    def new_subclass(self, plan: Plan, stored: Node) -> Place | None:
        """Makes an unfilled tensor for a stored subclass, if it has those. May raise `CannotTake`."""
        return None

    def synchronize(self) -> None:
        """Waits for queued work that may still write to the state's tensors."""
