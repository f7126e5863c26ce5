"""Keras variables on JAX. Each holds an array, which a restore replaces with one of the same sharding."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from tensorkeep.frameworks.jax import arrays, dtypes
from tensorkeep.frameworks.jax.devices import Placement

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan


class _InVariable(arrays._ArrayPlace):
    is_immutable = by_value = False
    keeps_identity = has_values = True

    def __init__(self, variable: Any) -> None:
        self._array = array = variable._value
        spec = dtypes.spec_of(array.dtype, array.shape, False)
        super().__init__(variable, spec, Placement(array.sharding, array.committed))

    @property
    def array(self) -> Any:
        return self._array

    def rebinds(self, plan: Plan) -> bool:
        return False

    def result(self, builder: Builder) -> Any:
        if (array := super().result(builder)) is not self.target:
            self.target.assign(array)
        return self.target

    def blank(self, original: Any) -> Any:
        return copy.copy(original)


class _OnOneDevice(_InVariable, arrays._OnOneDevice):
    pass


class _OnSeveralDevices(_InVariable, arrays._OnSeveralDevices):
    pass


def place_of(variable: Any) -> _InVariable:
    is_single = arrays._place_type(variable._value.sharding) is arrays._OnOneDevice
    return (_OnOneDevice if is_single else _OnSeveralDevices)(variable)
