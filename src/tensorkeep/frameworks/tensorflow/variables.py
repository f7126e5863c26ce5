"""Variables.

A variable refers to a buffer, which the tensors that were read from it share until it is next changed.
So a save needs no copy, and a restore must never write into that buffer: it assigns a new one. The
variable keeps its handle, which is what a traced function refers to.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensorkeep.frameworks.tensorflow.dtypes import spec_of
from tensorkeep.frameworks.tensorflow.tensors import Values, require_eager
from tensorkeep.source.entry import Sink, Spec, Tensor
from tensorkeep.source.tiles import is_tiled
from tensorkeep.source.tree import Branch, Node
from tensorkeep.state.places import CannotStore, Place

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

VARIABLE_VALUE = "VARIABLE_VALUE"
ShardedVariable = tf.__internal__.distribute.ShardedVariable
_FEW_ELEMENTS = 16 << 10  # copied faster than another operation is run


class VariablePlace(Values):
    """A variable on one device. To save, it is read at once, so later steps cannot change what is written."""

    def __init__(self, variable: Any, *, saving: bool) -> None:
        self.target = variable
        try:
            value = self._read() if saving or not variable.shape.is_fully_defined() else None
        except tf.errors.OpError as error:
            raise CannotStore(
                f"the variable cannot be read ({error.message:.200}). Give it a value."
            ) from None
        shape = tuple(variable.shape) if value is None else value._shape_tuple()
        spec = spec_of(variable.dtype, shape, self._trainable)
        super().__init__(variable, spec, variable.dtype, value if saving else None)

    @property
    def _trainable(self) -> bool:
        return bool(self.target.trainable)

    def _read(self) -> Any:
        handle = self.target.handle
        size = self.target.shape.num_elements()
        if size is None or size > _FEW_ELEMENTS:
            tf.raw_ops.DisableCopyOnRead(resource=handle)  # which a lookup in an embedding switches on
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.target.dtype)

    def _assign(self, tensor: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.target.handle, value=tensor)

    def _takes_host_memory(self) -> bool:
        return "device:CPU:" in self.target.device

    def value(self) -> Any:
        return self._read() if self._value is None else self._value

    def accepts(self, spec: Spec) -> bool:
        return super().accepts(spec) or (
            spec.same_elements(self.spec) and self.target.shape.is_compatible_with(spec.shape)
        )

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if isinstance(stored, Branch) and VARIABLE_VALUE in stored.children:  # it had children of its own
            stored = stored.children[VARIABLE_VALUE]
        super().match(stored, key, plan)

    def prepare(self, stored: Tensor) -> Sink:
        sink = super().prepare(stored)
        allocated = self.arrival and self.arrival.allocated
        if allocated is not None and self._takes_host_memory() and not is_tiled(stored):
            # Frees the old buffer now, so that a restore does not need the state's memory twice. The files
            # of a tiled tensor are checked only after this.
            tf.raw_ops.DisableCopyOnRead(resource=self.target.handle)
            self._assign(allocated)
        return sink

    def result(self, builder: Builder) -> Any:
        if self.arrival is not None:
            self._assign(self.arrival.tensor())
            self.arrival = None  # or the next step would find the buffer shared, and copy it
        return self.target

    def blank(self, original: Any) -> Any:
        return copy.deepcopy(original)


class _Replicated(VariablePlace):
    """A variable of a strategy. It is stored once, so it restores on any number of replicas."""

    def _read(self) -> Any:
        variable = self.target
        if not self._is_synced_on_read():
            return variable.values[0].read_value()
        if variable.aggregation == tf.VariableAggregation.NONE:
            raise CannotStore("its replicas may differ, and it has no aggregation. Give it one.")
        return variable.distribute_strategy.extended.read_var(variable)

    def _assign(self, tensor: Any) -> None:
        # Equal shares of a sum would not add up to it exactly.
        is_sum = self._is_synced_on_read() and self.target.aggregation == tf.VariableAggregation.SUM
        for number, replica in enumerate(self.target.values):
            with tf.device(replica.device):
                replica.assign(tf.zeros_like(tensor) if is_sum and number else tensor, read_value=False)

    def _is_synced_on_read(self) -> bool:
        return bool(self.target.synchronization == tf.VariableSynchronization.ON_READ)

    def _takes_host_memory(self) -> bool:
        return False


class _Partitioned(VariablePlace):
    """A variable whose rows are shared out among others."""

    @property
    def _trainable(self) -> bool:
        return bool(self.target.variables[0].trainable)

    def identity(self) -> tuple[Any, str | None]:
        return self.target.variables[0], "whole"  # an optimizer joins its slots anew when it is asked

    def _read(self) -> Any:
        return tf.concat([part.read_value() for part in self.target.variables], 0)

    def _assign(self, tensor: Any) -> None:
        self.target.assign(tensor)

    def _takes_host_memory(self) -> bool:
        return False


class _Wrapped(VariablePlace):
    """Any other class. Only its public methods are known to be right."""

    def _read(self) -> Any:
        return tf.convert_to_tensor(self.target.read_value())

    def _assign(self, tensor: Any) -> None:
        self.target.assign(tensor)

    def _takes_host_memory(self) -> bool:
        return False


def unwrapped(variable: Any) -> Any:
    """Under mixed precision, tf-keras has a wrapper that reads as another dtype."""
    return variable._variable if hasattr(type(variable), "true_dtype") else variable


def shards_of(variable: Any) -> list[Any]:
    return list(variable.variables) if isinstance(variable, ShardedVariable) else [variable]


def describe_variable(variable: Any, key: str, walk: Walk) -> Place:
    require_eager(key)
    variable = unwrapped(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        kind: type[VariablePlace] = _Replicated
    elif isinstance(variable, ShardedVariable):
        kind = _Partitioned
    elif getattr(variable, "_in_graph_mode", False) or not hasattr(variable, "handle"):
        raise CannotStore("it was made in graph mode, so only a session has its value. Make it eagerly.")
    else:
        kind = VariablePlace if type(variable).__name__ in _PLAIN else _Wrapped
    return walk.share(id(variable), kind(variable, saving=walk.saving), key)


_PLAIN = ("ResourceVariable", "UnliftedInitializerVariable", "UninitializedVariable")
