"""The places of DTensors, which FSDP2 and tensor parallelism use. No collective is ever run on them."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tensorkeep.contract.places import CannotStore, Plan, TensorPlace, Walk
from tensorkeep.contract.sharded import ShardedPlace
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors import dense
from tensorkeep.frameworks.torch.tensors.dtypes import torch_dtype
from tensorkeep.tree.entry import Sink, Spec, Tensor
from tensorkeep.tree.regions import Region
from tensorkeep.tree.tiles import Tile


def is_dtensor(value: Any) -> bool:
    """Says whether the value is a DTensor, without importing `torch.distributed.tensor`."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


class DTensorPlace(ShardedPlace):
    """The place of a DTensor. Its tiles are the boxes of the whole tensor that this rank's shard holds."""

    __slots__ = ("_regions", "_tiles", "home", "is_weight")

    def __init__(self, tensor: Any, spec: Spec) -> None:
        self.target = tensor
        self.spec = spec
        self.is_weight = False  # A module sets this for a tensor that it gives in place of a parameter.
        self.home: str | None = None
        """The type of device on which a meta tensor gets its memory, if that is not its mesh's."""
        mesh = tensor.device_mesh
        position = mesh.get_coordinate()
        self._regions: list[tuple[Region, Region]] = []
        if position is not None:  # A rank outside the mesh holds nothing.
            self._regions = _regions(spec.shape, tensor.placements, tuple(mesh.shape), tuple(position))
        self._tiles = self._cut_local()

    def _cut_local(self) -> list[Tile]:
        """Returns the tiles of the local shard. Raises if its shape contradicts the placements."""
        local = private.shard_of(self.target)
        local = local.wait() if private.is_pending(local) else local
        if type(local) not in (torch.Tensor, torch.nn.Parameter):
            raise CannotStore(
                f"its shard is a {type(local).__name__}, which keeps its values elsewhere. Make the DTensor "
                "of a plain tensor."
            )
        expected = self._regions[-1][1].end if self._regions else None
        if tuple(local.shape) != expected and (expected is not None or local.numel()):
            raise CannotStore(
                f"its placements call for a shard of {list(expected or [0])}, not {list(local.shape)}. "
                "For an uneven split, pass shape= and stride= to from_local(), or use tensorkeep.Shard."
            )
        parts = [local] if len(self._regions) == 1 else [local[inner.slices] for _, inner in self._regions]
        return [
            Tile(region, dense.TorchTensor(part, dense.spec_of(part, as_data=True)))
            for (region, _), part in zip(self._regions, parts, strict=True)
        ]

    @property
    def tiles(self) -> Sequence[Tile]:
        return self._tiles

    @property
    def spans_job(self) -> bool:
        return bool(self.target.device_mesh.size() == torch.distributed.get_world_size())

    @property
    def must_agree(self) -> bool:  # type: ignore[override]
        return self.is_weight or isinstance(self.target, torch.nn.Parameter)

    @property
    def has_values(self) -> bool:
        return not self.target.is_meta

    def prepare(self, stored: Tensor) -> Any:
        # It gets its memory now, because an optimizer's moments are allocated next, on the same device.
        if self.target.is_meta:
            materialise(self.target, self.home)
            self._tiles = self._cut_local()
        return self

    def prepare_tiles(self, stored: Tensor) -> Sequence[tuple[Region, Sink]]:
        self.prepare(stored)
        torch.autograd.graph.increment_version(self.target)
        return [(region, tile.prepare(stored)) for region, tile in self._tiles]  # type: ignore[attr-defined]

    def blank(self, original: Any) -> Any:
        blank = _empty_like(original, original.dtype, self.home)
        is_parameter = isinstance(original, torch.nn.Parameter)
        learns = original.requires_grad
        return torch.nn.Parameter(blank, learns) if is_parameter else blank.requires_grad_(learns)

    def twin(self, plan: Plan, spec: Spec) -> TensorPlace:
        return new_like(self.target, spec) or plan.new_tensor("numpy", spec)


def describe_dtensor(tensor: Any, key: str, walk: Walk, as_data: bool) -> TensorPlace:
    """Returns the place of a DTensor, which all DTensors with the same local view share."""
    refuse_partial(tensor)
    if tensor.is_meta and walk.saving:
        raise CannotStore("it is on the meta device, and has no values. Initialise or restore it first.")
    place, local = DTensorPlace(tensor, dense.spec_of(tensor, as_data=as_data)), private.shard_of(tensor)
    # A state_dict() has a new object under each key of a tied weight. The storage shows the tie even when
    # this rank's shard is empty and has no address.
    view = local.storage_offset(), local.stride(), tensor.dtype, place.shape, tensor.placements
    return walk.share(view, place, key, private.storage_id(local.untyped_storage()))


def refuse_partial(tensor: Any) -> None:
    """Raises for a DTensor whose values are yet to be added up."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise CannotStore(
            "it has a Partial placement, so each rank has only a term of its values. "
            "Call redistribute() on it first."
        )


def regions_of(tensor: Any) -> list[Region]:
    """Returns the boxes of a DTensor that this rank's shard holds."""
    mesh = tensor.device_mesh
    if (position := mesh.get_coordinate()) is None:
        return []
    boxes = _regions(tuple(tensor.shape), tensor.placements, tuple(mesh.shape), tuple(position))
    return [region for region, _ in boxes]


def shard_shapes(tensor: Any) -> set[tuple[int, ...]]:
    """Returns the shapes that the shards of a DTensor have, over all ranks."""
    return _shard_shapes(tuple(tensor.shape), tensor.placements, tuple(tensor.device_mesh.shape))


@lru_cache(maxsize=4096)
def _shard_shapes(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...]
) -> set[tuple[int, ...]]:
    positions = itertools.product(*map(range, mesh))
    shards = (_regions.__wrapped__(shape, placements, mesh, position) for position in positions)
    return {boxes[-1][1].end if boxes else (0,) for boxes in shards}


def new_like(template: Any, spec: Spec) -> TensorPlace | None:
    """Allocates a DTensor on the mesh of `template`, or returns `None` if torch lacks the dtype.

    It is sharded as `template` is if it has that shape, and replicated otherwise.
    """
    dtype = torch_dtype(spec)
    if dtype is None:
        return None
    if spec.shape == tuple(template.shape):
        return DTensorPlace(_empty_like(template, dtype), spec)
    local = torch.empty(spec.shape, dtype=dtype, device=_device_of(template))
    # `from_local` moves the tensor to the mesh's device, which is wrong beside an offloaded parameter.
    on_mesh = type(template).from_local(local, template.device_mesh, run_check=False)
    return DTensorPlace(private.dtensor_like(on_mesh, local), spec)


def materialise(tensor: Any, home: str | None = None) -> None:
    """Gives a meta DTensor memory of its own, on `home` or else on its mesh's device.

    It stays the same object, so FSDP, ties and optimizers still refer to it.
    """
    real = _empty_like(tensor, tensor.dtype, home).requires_grad_(tensor.requires_grad)
    private.swap_contents(tensor, real)
    private.set_shard(tensor, private.shard_of(real))


def _empty_like(template: Any, dtype: torch.dtype, home: str | None = None) -> Any:
    """Does as `torch.empty_like`, but avoids DTensor's dispatch, which is ten times slower."""
    shard, device = private.shard_of(template), home or _device_of(template)
    if hasattr(shard, "__tensor_flatten__"):  # `empty_like` would give that subclass, or fail.
        shard = torch.empty(shard.shape, device="meta")
    local = torch.empty_like(shard, dtype=dtype, device=device, requires_grad=False)
    return private.dtensor_like(template, local)


def _device_of(tensor: Any) -> Any:
    return tensor.device_mesh.device_type if tensor.is_meta else private.shard_of(tensor).device


@lru_cache(maxsize=4096)
def _regions(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], position: tuple[int, ...]
) -> list[tuple[Region, Region]]:
    """Returns each box of the local shard as two regions: one in the whole tensor, one in the shard."""
    axes = []
    for axis, length in enumerate(shape):
        cuts = [
            (int(getattr(placement, "split_factor", 1)), parts, index)
            for placement, parts, index in zip(placements, mesh, position, strict=True)
            if not placement.is_replicate() and placement.dim % len(shape) == axis
        ]
        ranges = _local_ranges([range(length)], cuts)
        starts = itertools.accumulate(map(len, ranges), initial=0)
        axes.append([(each.start, start, len(each)) for each, start in zip(ranges, starts, strict=False)])
    boxes = [tuple(zip(*box, strict=True)) or ((), (), ()) for box in itertools.product(*axes)]
    return [(Region(offset, size), Region(inner, size)) for offset, inner, size in boxes]


def _local_ranges(held: list[range], cuts: list[tuple[int, int, int]]) -> list[range]:
    """Returns the ranges of one axis that are left to this rank after each mesh dimension has cut it.

    A cut is a placement's split factor, the number of ranks in its dimension, and this rank's index there.
    """
    if not cuts:
        return [each for each in held if each]
    (factor, parts, index), later = cuts[0], cuts[1:]
    if factor > 1 and factor == math.prod(each[1] for each in later):
        # FSDP2 makes its cut last, although its placement is listed first.
        return _chunk(_local_ranges(held, later), parts, index)
    groups = [_chunk(held, factor, number) for number in range(factor)]
    return _local_ranges([each for group in groups for each in _chunk(group, parts, index)], later)


def _chunk(held: list[range], parts: int, index: int) -> list[range]:
    """Returns one chunk of the ranges, cut as `torch.chunk` does, with empty chunks at the end."""
    size = -(-sum(map(len, held)) // parts)
    start, taken = index * size, []
    for each in held:
        taken.append(each[max(0, start) : max(0, start + size)])
        start -= len(each)
    return [each for each in taken if each]
