"""Flax NNX's modules, optimizers and generators. They are filled in place, which keeps their ties."""

from __future__ import annotations

import copy
import sys
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tensorkeep.frameworks.jax import pytrees
from tensorkeep.state.places import Place

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.walk import Walk

_INTERNAL = "_pytree__"


class _Object(pytrees.Branching):
    """The items of an `nnx.List` are attributes too, whose names are numbers."""

    __slots__ = ()
    keeps_identity = True

    def result(self, builder: Builder) -> Any:
        vars(self.target).update({str(name): value for name, value in self.changes(builder).items()})
        return self.target

    def attributes(self) -> dict[str, Any]:
        return {str(name): vars(self.target)[str(name)] for name in self.places}

    def copy_into(self, copies: dict[int, Any]) -> None:
        """The copy shares what is static, as a clone does."""
        super().copy_into(copies)
        vars(copies[id(self.target)]).update(
            (name, copy.copy(value) if name.startswith(_INTERNAL) else value)
            for name, value in vars(self.target).items()
        )


def describe_object(target: Any, key: str, walk: Walk) -> Place:
    """Its children are those of `nnx.state`, but a shared variable is found under each of its names."""
    place = walk.remember(_Object(target, walk))
    if jax.tree_util.is_tree_node(type(target)):
        attributes, _ = pytrees.flatten(target)
    else:
        attributes = {name: value for name, value in vars(target).items() if _holds_data(value)}
    children = {name: value for name, value in attributes.items() if not str(name).startswith(_INTERNAL)}
    place.unfold(children, key, walk, is_layer=True)
    return place


def _holds_data(value: Any) -> bool:
    """For a class with `pytree=False`, which does not say which of its attributes are static."""
    nnx = sys.modules["flax.nnx"]
    data = (nnx.Variable, nnx.Pytree, jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray)
    leaves = jax.tree.leaves(value, is_leaf=lambda each: isinstance(each, data))
    return any(isinstance(leaf, data) for leaf in leaves)
