"""Keras variables. Most are stored and filled by their backend's adapter."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from tensorkeep.source.dtypes import Array, as_dtype, bytes_of
from tensorkeep.source.entry import Buffer, Sink, Spec, Tensor, Value
from tensorkeep.source.tree import Node
from tensorkeep.state.places import CannotStore, Place, TensorPlace

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

SEED = "seed_generator_state"
_COUNTERS = ("iteration", "step_counter", "count")  # Keras's own, whose width depends on the backend
_WIDTHS = ("int32", "int64")
_SEEN = "the Keras variables of a walk"


class CopiedVariable(TensorPlace):
    """Its values pass through a NumPy array, which may have another dtype."""

    __slots__ = ("_array", "_filled")

    def __init__(self, variable: Any, dtype: str) -> None:
        self.target = variable
        self.spec = Spec(as_dtype(dtype), tuple(variable.shape))
        self._array: Array | None = None
        self._filled: Array | None = None

    def memory(self) -> memoryview:
        if self._array is None:
            self._array = np.asarray(keras.ops.convert_to_numpy(self.target._value), self.dtype, order="C")
        return bytes_of(self._array)

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        return nullcontext(self.memory()[start:stop])

    def prepare(self, stored: Tensor) -> Sink:
        self._array, self._filled = None, np.empty(self.shape, self.dtype)
        return Buffer(self.spec, bytes_of(self._filled))

    def blank(self, original: Any) -> Any:
        twin = copy.copy(original)
        twin._initialize(twin._convert_to_tensor(np.zeros(self.shape, as_dtype(original._dtype))))
        return twin

    def result(self, builder: Builder) -> Any:
        if self._filled is not None:
            self.target.assign(self._filled.astype(as_dtype(self.target._dtype), copy=False))
        return self.target


class _Integer(CopiedVariable):
    """A scalar that takes either width, since Keras's "int" has 64 bits only on TensorFlow."""

    __slots__ = ()

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        is_scalar = isinstance(stored, Tensor) and not stored.shape and stored.dtype.name in _WIDTHS
        if not is_scalar and not (isinstance(stored, Value) and type(stored.value) is int):
            return super().match(stored, key, plan)
        number, limits = int(stored.read()), np.iinfo(self.target._dtype)  # type: ignore[union-attr]
        if not limits.min <= number <= limits.max:
            return plan.mismatch(key, f"{number} is stored, which {self.target._dtype} cannot hold")
        plan.used.add(stored)
        return super().match(Value(number), key, plan)


def describe_variable(variable: Any, key: str, walk: Walk) -> Place:
    if variable._value is None:  # its `value` would then be a new draw from its initializer
        raise CannotStore(
            "the variable has no value now. During fit() on JAX, read a callback's self.model first."
        )
    walk.shared.setdefault(_SEEN, {})[id(variable)] = variable
    if held := _held_in_place(variable):
        return walk.visit(variable._value, key, held)
    place: TensorPlace
    if variable.name == SEED:  # int64 on TensorFlow, uint32 on JAX and int32 on torch
        place = CopiedVariable(variable, "int64")
    elif _is_integer(variable):
        place = _Integer(variable, "int64" if variable.name in _COUNTERS else variable._dtype)
    elif keras.backend.backend() == "jax" and hasattr(variable._value, "sharding"):
        from tensorkeep.frameworks.keras.on_jax import place_of

        place = place_of(variable)
    else:
        place = CopiedVariable(variable, variable._dtype)
    return walk.share(id(variable), place, key)


def _is_integer(variable: Any) -> bool:
    return variable._dtype in _WIDTHS and not variable.ndim


def _held_in_place(variable: Any) -> Any:
    """How the backend describes the variable's tensor, if filling that tensor is all that it takes."""
    backend = keras.backend.backend()
    if variable.name == SEED or _is_integer(variable) or backend not in ("tensorflow", "torch"):
        return None
    if backend == "tensorflow":
        from tensorkeep.frameworks.tensorflow.variables import describe_variable

        return describe_variable
    from tensorkeep.frameworks.torch.tensors import describe_tensor

    return lambda tensor, key, walk: describe_tensor(tensor, key, walk, as_data=True)


def locate(variable: Any, walk: Walk) -> tuple[str, Place]:
    """A variable's key, which is empty if the state lacks it, and its place."""
    held = variable._value is not None and _held_in_place(variable)
    return walk.locate(variable._value, held) if held else walk.locate(variable, describe_variable)


def variables_in(walk: Walk) -> Iterable[Any]:
    """A live view of those that the walk has met."""
    seen: dict[int, Any] = walk.shared.setdefault(_SEEN, {})
    return seen.values()
