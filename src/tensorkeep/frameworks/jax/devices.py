"""Moves values between host memory and JAX's devices. On the CPU, neither way makes a copy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, SingleDeviceSharding

from tensorkeep.source.dtypes import Array, DType, bytes_of
from tensorkeep.source.entry import Spec, Tensor
from tensorkeep.source.regions import Region

try:  # It takes a tenth of the time of the public calls, which do its work if it is ever gone.
    from jax._src.interpreters.pxla import batched_device_put
except ImportError:
    batched_device_put = None

_ALIGNMENT = 64  # or JAX copies the memory, instead of taking it over


class Placement(NamedTuple):
    sharding: Any
    is_committed: bool
    """Whether it stays where it is. If not, `jit` moves it to the devices of its other arguments."""


def default_placement() -> Placement:
    return _placement_on(jax.config.jax_default_device)


@lru_cache
def _placement_on(device: Any) -> Placement:
    """`device` may also be the name of a platform, or `None`."""
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return Placement(SingleDeviceSharding(device), False)


def placement_of(shape: jax.ShapeDtypeStruct) -> Placement:
    """Raises `ValueError` if no array can have the sharding that it asks for."""
    sharding = shape.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if not mesh.empty and mesh.shape == sharding.mesh.shape:
            sharding = NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
        elif any(sharding.spec):
            raise ValueError("its mesh is abstract. Restore inside jax.set_mesh(), or give it a real mesh")
        else:
            sharding = None
    if sharding is None:
        return default_placement()
    sharding.shard_shape(shape.shape)
    return Placement(sharding, True)


def is_unreduced(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and bool(getattr(sharding.spec, "unreduced", None))


@lru_cache(maxsize=4096)
def regions_of(sharding: Any, shape: tuple[int, ...]) -> Mapping[Any, Region]:
    """What each device of this process holds."""
    indices = sharding.addressable_devices_indices_map(shape)
    return {device: Region.sliced(shape, index) for device, index in indices.items()}


def host_buffer(shape: tuple[int, ...], dtype: DType) -> Array:
    """New memory for JAX to take over. Nothing else may use it afterwards."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def upload(
    parts: Sequence[Array], shape: tuple[int, ...], dtype: DType, placement: Placement, is_weak: bool
) -> Any:
    """One array of the parts, which are in the order of `regions_of`."""
    with jax.transfer_guard_host_to_device("allow"):  # the guard is for transfers that nobody asked for
        return _upload(parts, shape, dtype, placement, is_weak)


def _upload(
    parts: Sequence[Array], shape: tuple[int, ...], dtype: DType, placement: Placement, is_weak: bool
) -> Any:
    sharding, is_committed = placement
    devices = list(regions_of(sharding, shape))
    if batched_device_put is not None and parts:
        abstract = _abstract(shape, dtype, sharding, is_weak)
        return batched_device_put(abstract, sharding, list(parts), devices, is_committed)
    if is_committed or len(sharding.device_set) > 1:
        homes = [SingleDeviceSharding(device, memory_kind=sharding.memory_kind) for device in devices]
        shards = jax.device_put(list(parts), homes)
        array = jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)
        return _weakened(array) if is_weak else array
    with jax.default_device(devices[0]):
        array = jax.device_put(parts[0])
        return _weakened(array) if is_weak else array


@lru_cache(maxsize=4096)
def _abstract(shape: tuple[int, ...], dtype: DType, sharding: Any, is_weak: bool) -> Any:
    described = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=is_weak)
    return jax.typeof(described)


def _weakened(array: Any) -> Any:
    zero = np.zeros((), array.dtype).item()
    return jax.numpy.full(array.shape, zero).at[...].set(array)  # which keeps the weak type of the zeros


@lru_cache(maxsize=4096)
def is_addressable(sharding: Any, dtype: DType) -> bool:
    """Whether NumPy can see the values where they are. Elements of under a byte are packed."""
    return all(device.platform == "cpu" for device in sharding.device_set) and (
        dtype.itemsize > 1 or jax.dtypes.itemsize_bits(dtype) >= 8 or dtype == np.bool_
    )


class OnDevice(Tensor):
    """The values of an array on one device. No view of them is kept, since that would block donation."""

    __slots__ = ()
    array: Any

    def _is_addressable(self) -> bool:
        return is_addressable(self.array.sharding, self.spec.dtype)

    def _on_host(self) -> Array:
        array = self.array
        if self._is_addressable():
            return np.asarray(array, order="C")
        # Through a twin, or the array would keep the copy for as long as it lives.
        twin = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(twin, order="C")

    def memory(self) -> memoryview | None:
        return bytes_of(self._on_host()) if self._is_addressable() else None

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        return nullcontext(bytes_of(self._on_host())[start:stop])

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        windows = super().windows(start, stop)
        return windows if self._is_addressable() else as_one(windows)

    def __getitem__(self, index: Any) -> Any:
        return np.copy(self._on_host()[index])[()]


class Shard(OnDevice):
    __slots__ = ("array",)

    def __init__(self, array: Any, spec: Spec) -> None:
        self.array = array
        self.spec = spec


def as_one(windows: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """A device hands over a whole array at a time, so it is asked only once."""
    return [(windows[0][0], windows[-1][1])] if windows else []
