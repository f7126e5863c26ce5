"""What the places of layers, optimizers, metrics and seed generators have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep.frameworks.keras import anatomy, copying, variables
from tensorkeep.source.tree import join
from tensorkeep.state.containers import Group
from tensorkeep.state.places import CannotStore, Place

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.walk import Walk


class Parts(Group):
    """Closed. Keras's containers watch what is put into them, so nothing is ever rebound in one."""

    __slots__ = ()

    def result(self, builder: Builder) -> Any:
        for child in self.children.values():
            builder.result(child)
        return self.target


class Owner(Parts):
    __slots__ = ("_variables",)
    keeps_identity = True

    def __init__(self, target: Any, role: str, walk: Walk) -> None:
        # Without the module, since the torch backend has optimizer classes of its own.
        super().__init__(target, notes={"role": role, "class": f"keras:{type(target).__name__}"})
        self._variables = variables.variables_in(walk)

    def copy_into(self, copies: dict[int, Any]) -> None:
        if id(self.target) not in copies:
            copying.copy_into(self.target, copies, list(self._variables))

    def is_state(self, value: Any, walk: Walk) -> bool:
        return anatomy.is_own(value) or anatomy.is_backend_state(value) or walk.takes_over(value)

    def named_parts(self, walk: Walk) -> dict[str, Any]:
        return anatomy.named_parts(self.target, lambda value: self.is_state(value, walk))

    def adopt_parts(self, parts: dict[str, Any], key: str, walk: Walk) -> None:
        for name, value in parts.items():
            name = self.stored_name(name, walk)
            self.add(name, self._visit(value, join(key, name), walk, ()))

    def add(self, name: str, place: Place) -> None:
        if self.children.setdefault(name, place) is not place:
            raise CannotStore(f"two different children have the name {name!r}. Rename either of them.")

    def _visit(self, value: Any, key: str, walk: Walk, above: tuple[int, ...]) -> Place:
        """Of a container, only the items that hold state."""
        if self.is_state(value, walk):
            return walk.visit(value, key)
        place, above = Parts(None), (*above, id(value))
        for name, item in anatomy.items_of(value):
            if id(item) not in above and list(
                anatomy.leaves_of(item, lambda each: self.is_state(each, walk))
            ):
                name = walk.freeze(name)
                place.children[name] = self._visit(item, join(key, name), walk, above)
        if not isinstance(value, dict) and len(place.children) == len(value):
            place.kind = "list"
        return place
