"""DTensors, which FSDP2 and tensor parallelism are made of. No collective is ever run on them."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.frameworks.torch import tensors
from tensorkeep.frameworks.torch.dtypes import torch_dtype
from tensorkeep.source.entry import Sink, Spec, Tensor
from tensorkeep.source.regions import Region
from tensorkeep.source.tiles import Tile
from tensorkeep.state.places import CannotStore, TensorPlace
from tensorkeep.state.sharded import ShardedPlace

if TYPE_CHECKING:
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


class DTensorPlace(ShardedPlace):
    __slots__ = ("_regions", "_tiles")

    def __init__(self, tensor: Any, spec: Spec) -> None:
        self.target = tensor
        self.spec = spec
        mesh = tensor.device_mesh
        position = mesh.get_coordinate()
        self._regions = (
            []
            if position is None
            else _regions(spec.shape, tensor.placements, tuple(mesh.shape), tuple(position))
        )
        self._tiles = self._cut_local()

    def _cut_local(self) -> list[Tile]:
        local = self.target._local_tensor
        local = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
        if type(local) not in (torch.Tensor, torch.nn.Parameter):
            raise CannotStore(f"its shard is a {type(local).__name__}, which keeps its values elsewhere.")
        expected = self._regions[-1][1].end if self._regions else None
        if tuple(local.shape) != expected and (expected is not None or local.numel()):
            raise CannotStore(
                f"its placements call for a shard of {list(expected or [0])}, not {list(local.shape)}. "
                "For an uneven split, pass shape= and stride= to from_local(), or use tensorkeep.Shard."
            )
        parts = [local] if len(self._regions) == 1 else [local[inner.slices] for _, inner in self._regions]
        return [
            Tile(region, tensors.TorchTensor(part, tensors.spec_of(part, as_data=True)))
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
        return isinstance(self.target, torch.nn.Parameter)

    @property
    def has_values(self) -> bool:
        return not self.target.is_meta

    def prepare_tiles(self, stored: Tensor) -> Sequence[tuple[Region, Sink]]:
        if self.target.is_meta:
            materialise(self.target)
            self._tiles = self._cut_local()
        torch.autograd.graph.increment_version(self.target)
        return [(region, tile.prepare(stored)) for region, tile in self._tiles]  # type: ignore[attr-defined]

    def blank(self, original: Any) -> Any:
        blank = _empty_like(original, original.dtype)
        is_parameter = isinstance(original, torch.nn.Parameter)
        learns = original.requires_grad
        return torch.nn.Parameter(blank, learns) if is_parameter else blank.requires_grad_(learns)

    def twin(self, plan: Plan, spec: Spec) -> TensorPlace:
        return new_like(self.target, spec) or plan.new_tensor("numpy", spec)


def describe_dtensor(tensor: Any, key: str, walk: Walk, as_data: bool) -> TensorPlace:
    if any(placement.is_partial() for placement in tensor.placements):
        raise CannotStore(
            "it has a Partial placement, so each rank has only a term of its values. "
            "Call redistribute() on it first."
        )
    if tensor.is_meta and walk.saving:
        raise CannotStore("it is on the meta device, and has no values. Initialise or restore it first.")
    place, local = DTensorPlace(tensor, tensors.spec_of(tensor, as_data=as_data)), tensor._local_tensor
    # A state_dict() has a new object under each key of a tied weight. Its storage tells, even if empty.
    view = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
    return walk.share((*view, tensor.dtype, place.shape, tensor.placements), place, key)


def new_like(model: Any, spec: Spec) -> TensorPlace | None:
    """Split as `model` is if it has that shape, and else replicated over its mesh."""
    dtype = torch_dtype(spec)
    if dtype is None:
        return None
    if spec.shape == tuple(model.shape):
        return DTensorPlace(_empty_like(model, dtype), spec)
    local = torch.empty(spec.shape, dtype=dtype, device=_device_of(model))
    return DTensorPlace(type(model).from_local(local, model.device_mesh, run_check=False), spec)


def materialise(tensor: Any) -> None:
    """It stays the same object, so FSDP, ties and optimizers still refer to it."""
    real = _empty_like(tensor, tensor.dtype).requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, real)
    tensor._local_tensor = real._local_tensor


def _empty_like(model: Any, dtype: torch.dtype) -> Any:
    """Not through DTensor's dispatch, which is ten times slower."""
    local = torch.empty_like(model._local_tensor, dtype=dtype, device=_device_of(model), requires_grad=False)
    spec = model._spec
    if dtype != model.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=dtype))
    return type(model)(local, spec, requires_grad=False)


def _device_of(tensor: Any) -> Any:
    return tensor.device_mesh.device_type if tensor.is_meta else tensor._local_tensor.device


@lru_cache(maxsize=4096)
def _regions(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], position: tuple[int, ...]
) -> list[tuple[Region, Region]]:
    """Each box of the local tensor: where it is in the whole, and where in the local one."""
    axes = []
    for axis, length in enumerate(shape):
        cuts = [
            (int(getattr(placement, "split_factor", 1)), parts, index)
            for placement, parts, index in zip(placements, mesh, position, strict=True)
            if not placement.is_replicate() and placement.dim % len(shape) == axis
        ]
        stretches = _stretches([range(length)], cuts)
        starts = itertools.accumulate(map(len, stretches), initial=0)
        axes.append([(each.start, start, len(each)) for each, start in zip(stretches, starts, strict=False)])
    boxes = [tuple(zip(*box, strict=True)) or ((), (), ()) for box in itertools.product(*axes)]
    return [(Region(offset, size), Region(inner, size)) for offset, inner, size in boxes]


def _stretches(held: list[range], cuts: list[tuple[int, int, int]]) -> list[range]:
    """What is left of an axis after each mesh dimension has taken its chunk."""
    if not cuts:
        return [each for each in held if each]
    (factor, parts, index), later = cuts[0], cuts[1:]
    if factor > 1 and factor == math.prod(each[1] for each in later):  # FSDP2 cuts last, but is listed first
        return _chunk(_stretches(held, later), parts, index)
    groups = [_chunk(held, factor, number) for number in range(factor)]
    return _stretches([each for group in groups for each in _chunk(group, parts, index)], later)


def _chunk(held: list[range], parts: int, index: int) -> list[range]:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    size = -(-sum(map(len, held)) // parts)
    start, taken = index * size, []
    for each in held:
        taken.append(each[max(0, start) : max(0, start + size)])
        start -= len(each)
    return [each for each in taken if each]
