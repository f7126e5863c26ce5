"""The adapter for JAX and its libraries. It is imported only once the program has imported jax."""

import sys
from typing import Any

import jax

from tensorkeep.contract.places import Describe, TensorPlace
from tensorkeep.distributed import ProcessGroup
from tensorkeep.frameworks.base import FrameworkAdapter
from tensorkeep.frameworks.jax import (
    arrays,
    hyperparameters,
    nnx,
    private,
    process_groups,
    pytrees,
    renamed,
    wrappers,
)
from tensorkeep.tree.entry import Spec
from tensorkeep.tree.values import Symbol

_SCALAR_TYPE = "jax.numpy:dtype"


class JaxAdapter(FrameworkAdapter):
    """Stores JAX's arrays and pytrees, and the objects of Flax, Optax and Equinox."""

    name = "jax"

    def class_describer(self, cls: type) -> Describe | None:
        if issubclass(cls, (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer)):
            return arrays.describe_array
        if issubclass(cls, renamed.Ref):
            return wrappers.REF.describe
        # NNX's objects are pytrees too, but to rebuild them as such would untie what they share.
        if _inherits(cls, renamed.nnx_variable_classes()):
            return wrappers.VARIABLE.describe
        if private.is_hijax_variable(cls):
            return wrappers.HIJAX_VARIABLE.describe
        if _inherits(cls, renamed.nnx_object_classes()):
            return nnx.describe_object
        if hyperparameters.is_injected(cls):
            return hyperparameters.describe_injected
        if pytrees.is_custom_container(cls):
            return pytrees.describe_container
        if issubclass(cls, tuple) and hasattr(cls, "_fields") and pytrees.has_own_flattening(cls):
            return pytrees.describe_registered_named_tuple
        if not pytrees.is_custom_node(cls):
            return None
        if _is_a(cls, "flax.core.meta", "AxisMetadata"):
            return wrappers.describe_annotated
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

    def process_group(self, group: Any) -> ProcessGroup | None:
        return process_groups.current_process_group() if group is True else None


def _inherits(cls: type, bases: tuple[type, ...]) -> bool:
    """Says whether `cls` really derives from one of the classes, whatever their metaclass would claim."""
    return any(base in cls.__mro__ for base in bases)


def _is_a(cls: type, module: str, name: str) -> bool:
    """Says whether `cls` is a subclass of `module.name`, without importing the module."""
    return getattr(sys.modules.get(module), name, None) in cls.__mro__
