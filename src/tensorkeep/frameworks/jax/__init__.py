"""JAX. This package is imported only once the program has imported jax."""

import sys
from typing import Any

import jax

from tensorkeep.frameworks.jax import arrays, boxes, nnx, pytrees, teams
from tensorkeep.source.entry import Spec
from tensorkeep.source.values import Symbol
from tensorkeep.state.adapter import Adapter, Describe
from tensorkeep.state.places import TensorPlace
from tensorkeep.team import Team

_SCALAR_TYPE = "jax.numpy:dtype"


class JaxAdapter(Adapter):
    name = "jax"

    def describer(self, cls: type) -> Describe | None:
        if issubclass(cls, (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer)):
            return arrays.describe_array
        if _is_a(cls, "jax", "Ref"):
            return boxes.REF.describe
        # NNX's objects are pytrees too, but to rebuild them as such would untie what they share.
        if _is_a(cls, "flax.nnx", "Variable"):
            return boxes.VARIABLE.describe
        if _is_a(cls, "flax.nnx.variablelib", "HijaxVariable"):
            return boxes.HIJAX_VARIABLE.describe
        if _is_a(cls, "flax.nnx", "Pytree"):
            return nnx.describe_object
        if pytrees.is_custom_container(cls):
            return pytrees.describe_container
        if not pytrees.is_custom_node(cls):
            return None
        if _is_a(cls, "flax.core.meta", "AxisMetadata"):
            return boxes.describe_annotated
        return pytrees.describe_module if _is_a(cls, "equinox", "Module") else pytrees.describe_node

    def symbol(self, value: Any) -> Symbol | None:
        if isinstance(value, type(jax.numpy.float32)):
            return Symbol(_SCALAR_TYPE, value.__name__, value.__name__)
        return None

    def revive(self, symbol: Symbol) -> Any:
        found = vars(jax.numpy).get(symbol.name) if symbol.class_name == _SCALAR_TYPE else None
        return found if isinstance(found, type(jax.numpy.float32)) else None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace | None:
        return arrays.new_array(spec, near)

    def team(self, group: Any) -> Team | None:
        return teams.current_team() if group is True else None


def _is_a(cls: type, module: str, name: str) -> bool:
    """Without importing the module: if the program has not, it has no such class."""
    return getattr(sys.modules.get(module), name, None) in cls.__mro__
