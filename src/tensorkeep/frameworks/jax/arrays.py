"""The places of JAX arrays and of `ShapeDtypeStruct`s. Arrays are immutable, so a restore makes new ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax

from tensorkeep.contract.places import Builder, CannotStore, CannotStoreYet, Plan, TensorPlace, Walk
from tensorkeep.contract.sharded import ShardedPlace
from tensorkeep.frameworks.jax import devices, dtypes, renamed, shardings
from tensorkeep.frameworks.jax.devices import OnDevice, Placement
from tensorkeep.frameworks.jax.dtypes import KEY_IMPL, WEAK_TYPE
from tensorkeep.tree.derived import respecified
from tensorkeep.tree.dtypes import Array, bytes_of
from tensorkeep.tree.entry import Buffer, Sink, Spec, Tensor, Value
from tensorkeep.tree.nodes import Node
from tensorkeep.tree.regions import Region
from tensorkeep.tree.tiles import Tile


class ArrayPlace(TensorPlace):
    """The base of the places of arrays.

    Its target is an array, a `ShapeDtypeStruct`, or `None` for an array that is yet to be made. A restore
    reads into host buffers, and `result` makes the new array of them.
    """

    is_immutable = by_value = True
    keeps_identity = False

    _buffers: dict[Region, Array] | None = None

    def __init__(self, target: Any, spec: Spec, placement: Placement | None) -> None:
        self.target = target
        self.spec = spec
        self._placement = placement

    @property
    def array(self) -> Any:
        """The array whose bytes are stored. For a typed random key, that is the key's data."""
        return jax.random.key_data(self.target) if KEY_IMPL in self.spec.traits else self.target

    @property
    def placement(self) -> Placement:
        """Where the restored array goes: by default, where the target is."""
        return self._placement or Placement(self.target.sharding, self.target.committed)

    @property
    def must_agree(self) -> bool:  # type: ignore[override]
        return KEY_IMPL in self.spec.traits

    @property
    def has_values(self) -> bool:
        return isinstance(self.target, jax.Array) and not self.target.is_deleted()

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if isinstance(stored, Tensor):
            ours, theirs = self.spec.traits.get(KEY_IMPL), stored.spec.traits.get(KEY_IMPL)
            if ours and theirs and ours != theirs:
                return plan.mismatch(
                    key, f"a random key of {theirs} is stored, but the state has one of {ours}"
                )
            if self._is_number() and _is_exported_number(stored) and stored.dtype != self.dtype:
                plan.use(stored)
                stored = Value(stored.read().item())
        return super().match(stored, key, plan)

    def _is_number(self) -> bool:
        """Says whether it is a weakly typed scalar, which is what `jit` makes of a Python number."""
        return WEAK_TYPE in self.spec.traits and not self.shape

    def _choose_dtype(self, stored: Tensor) -> None:
        """Decides the new array's dtype and weak type. Raises `CannotTake` if values would be lost."""
        self._stored = stored
        # An array that has 64 bits already was made with x64 on, if only for a while, and keeps them.
        self._dtype = self.dtype if isinstance(self.target, jax.Array) else dtypes.narrowed(self.dtype)
        if self._dtype != self.dtype:
            dtypes.check_lossless(stored, self._dtype)
        if self.target is None and KEY_IMPL in self.spec.traits:
            dtypes.check_key_impl(self.spec.traits[KEY_IMPL])
        # Training may have changed a weak type, so the stored one wins if JAX saved the array.
        deciding = stored.spec if stored.spec.traits.get("framework") == "jax" else self.spec
        self._is_weak = WEAK_TYPE in deciding.traits and KEY_IMPL not in self.spec.traits

    def _allocate(self) -> list[tuple[Region, Sink]]:
        """Makes a host buffer for each distinct region that this process's devices hold."""
        self._buffers, sinks = {}, []
        for region in devices.regions_of(self.placement.sharding, self.shape).values():
            if region not in self._buffers:
                buffer = self._buffers[region] = devices.host_buffer(region.shape, self.dtype)
                sinks.append((region, Buffer(self._spec_of(region), bytes_of(buffer))))
        return sinks  # type: ignore[return-value]

    def _spec_of(self, region: Region) -> Spec:
        return self.spec if region.shape == self.shape else respecified(self.spec, shape=region.shape)

    def rebinds(self, plan: Plan) -> bool:
        return self in plan.taken

    def result(self, builder: Builder) -> Any:
        buffers, self._buffers = self._buffers, None
        if buffers is None:
            return self.target
        placement, dtype = self.placement, self._dtype
        if builder.in_place or self.target is not None:  # Plain data has no sharding to keep.
            shape = self.shape[:-1] if KEY_IMPL in self.spec.traits else self.shape
            shardings.compare(self._stored, placement, shape, builder)
        if dtype != self.dtype:
            buffers = {region: buffer.astype(dtype) for region, buffer in buffers.items()}
        parts = [buffers[region] for region in devices.regions_of(placement.sharding, self.shape).values()]
        if dtypes.narrowed(dtype) != dtype:
            with renamed.enable_x64(True):
                return devices.upload(parts, self.shape, dtype, placement, self._is_weak)
        array = devices.upload(parts, self.shape, dtype, placement, self._is_weak)
        if impl := self.spec.traits.get(KEY_IMPL):
            impl = impl if self.target is None else dtypes.key_layout(self.target.dtype)[0]
            return jax.random.wrap_key_data(array, impl=impl)
        return array

    def blank(self, original: Any) -> Any:
        return original


class OnOneDevice(OnDevice, ArrayPlace):
    """An array on a single device of this process."""

    def prepare(self, stored: Tensor) -> Sink:
        self._choose_dtype(stored)
        ((_, sink),) = self._allocate()
        return sink


class OnSeveralDevices(ShardedPlace, ArrayPlace):
    """An array that is sharded or replicated over several devices, perhaps in several processes."""

    @cached_property
    def tiles(self) -> Sequence[Tile]:
        tiles: dict[Region, Tile] = {}
        for shard in sorted(self.array.addressable_shards, key=lambda shard: shard.replica_id):
            region = Region.sliced(self.shape, shard.index)
            if region not in tiles:
                tiles[region] = Tile(region, devices.Shard(shard.data, self._spec_of(region)))
        return list(tiles.values())

    @property
    def spans_job(self) -> bool:
        return bool(self.placement.sharding.num_devices == jax.device_count())

    @property
    def is_whole(self) -> bool:
        # This goes by the sharding, since a `ShapeDtypeStruct` has one but has no tiles.
        sharding = self.placement.sharding
        if sharding.is_fully_addressable:
            return True
        regions = set(devices.regions_of(sharding, self.shape).values())
        return sum(region.size for region in regions) == math.prod(self.shape)

    def prepare(self, stored: Tensor) -> Any:
        self._choose_dtype(stored)
        return super().prepare(stored)

    def prepare_tiles(self, stored: Tensor) -> Sequence[tuple[Region, Sink]]:
        return self._allocate()

    def memory(self) -> memoryview | None:
        is_replicated = self.placement.sharding.is_fully_replicated and self.tiles
        return self.tiles[0].tensor.memory() if is_replicated else None

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        windows = super().windows(start, stop)
        is_addressable = devices.is_addressable(self.placement.sharding, self.dtype)
        return windows if is_addressable else devices.as_one(windows)


class _Unplaceable(OnOneDevice):
    """A `ShapeDtypeStruct` with a sharding that no array can have. It always reports a mismatch."""

    def __init__(self, target: Any, spec: Spec, reason: str) -> None:
        super().__init__(target, spec, None)
        self._reason = reason

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.mismatch(key, f"the state's sharding does not suit {self.spec}: {self._reason}")


def describe_array(array: Any, key: str, walk: Walk) -> TensorPlace:
    """Returns the place of an array or a `ShapeDtypeStruct`.

    The place is never shared: that two keys hold one array now says nothing about their next values.
    """
    if isinstance(array, jax.core.Tracer):
        raise CannotStore("it is being traced, and has no values. Call tensorkeep outside jit and grad.")
    is_abstract = isinstance(array, jax.ShapeDtypeStruct)
    if walk.saving and is_abstract:
        raise CannotStoreYet("it is only a shape, and has no values. Initialise or restore it first.")
    if walk.saving and array.is_deleted():
        raise CannotStoreYet(
            "it has been deleted, as happens to an argument that is donated. Put what the training step "
            "returns into the state."
        )
    if devices.is_unreduced(array.sharding):
        raise CannotStoreYet(
            "its devices hold parts of a sum that is unreduced. Reduce it with jax.reshard()."
        )
    is_weak = array.weak_type if is_abstract else array.aval.weak_type
    spec = dtypes.spec_of(array.dtype, array.shape, is_weak)
    if walk.saving:
        spec = shardings.with_sharding(spec, array.sharding, array.shape)
    if not is_abstract:
        place = _place_type(array.sharding)(array, spec, None)
        # "batch_stats" is Linen's name for batch norm's statistics.
        if walk.ranks > 1 and "batch_stats" in key.split("/"):
            walk.buffers.add(place)
        return place
    try:
        placement = devices.placement_of(array)
    except ValueError as error:
        return _Unplaceable(array, spec, str(error).rstrip("."))
    return _place_type(placement.sharding)(array, spec, placement)


def new_array(spec: Spec, near: Any) -> TensorPlace | None:
    """Returns the place of a new array, or `None` if JAX lacks the dtype.

    It goes on the devices of `near` if that is an array of the same shape, and otherwise on the default one.
    """
    if "element" in spec.traits or not dtypes.is_supported(spec.dtype):
        return None
    placement = devices.default_placement()
    if isinstance(near, jax.Array) and dtypes.spec_of(near.dtype, near.shape, False).shape == spec.shape:
        placement = Placement(near.sharding, near.committed)
    return _place_type(placement.sharding)(None, spec, placement)


def is_on_one_device(sharding: Any) -> bool:
    """Says whether an array with this sharding lies on a single device, and one of this process."""
    is_single = type(sharding) is jax.sharding.SingleDeviceSharding or sharding.num_devices == 1
    return bool(is_single and sharding.is_fully_addressable)


def _place_type(sharding: Any) -> type[ArrayPlace]:
    return OnOneDevice if is_on_one_device(sharding) else OnSeveralDevices


def _is_exported_number(stored: Tensor) -> bool:
    """Says whether it is a 0-d tensor of 64 bits, as formats without plain values store a Python number."""
    return not stored.shape and stored.dtype.name in ("int64", "float64", "complex128")
