"""DTensors whose shards are subclasses, such as low-bit moments under FSDP2.

Each rank has quantized its own shard, so each shard is stored on its own, under the name of its region. Other
shards can be cut from them only where each row of the tensor has its own rows of the inner tensors.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from tensorkeep.contract.places import CannotStore
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors import contexts, dtensors, subclasses
from tensorkeep.frameworks.torch.tensors.dense import UnallocatedTensor
from tensorkeep.frameworks.torch.tensors.subclasses import Pairs, SubclassPlace, Visit, header_of
from tensorkeep.source.reshaping import joined
from tensorkeep.tree import roles
from tensorkeep.tree.compare import equal
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of, edges, join
from tensorkeep.tree.regions import Region
from tensorkeep.tree.tiles import part_of
from tensorkeep.tree.values import Symbol

_DTENSOR = "DTensor"

# These classes of torchao keep the parts below in the order of their rows, and the rest for all rows.
_BY_ROWS = (
    *("OptimState8bit", "OptimState4bit", "OptimStateFp8"),
    *("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"),
)
_PARTS_BY_ROWS = ("codes", "qdata", "scale", "zero_point")

_CANNOT_CUT = (
    "it was quantized in other shards than the state has, and cannot be cut into these without changing its "
    "values. Restore it with the ranks and the sharding that saved it, or name it in skip="
)


class WholePlace(SubclassPlace):
    """The place of a subclass that is not sharded. It also takes one that was."""

    __slots__ = ()

    def pair(self, stored: Node, key: str) -> Pairs | str:
        if not _has_shards(stored):
            return super().pair(stored, key)
        shard = _shard_for(self, self.header, [Region.whole(self.target.shape)], stored)
        return shard if isinstance(shard, str) else super().pair(shard, key)


class ShardsPlace(SubclassPlace):
    """The place of such a DTensor. Its one part is this rank's shard, unless that is empty."""

    __slots__ = ()

    def _add_parts(self, visit: Visit) -> None:
        if regions := dtensors.regions_of(self.target):
            name = name_of(regions)
            self.children[name] = visit(private.shard_of(self.target), name)
            for _, part in edges(self.children[name], ""):
                if isinstance(part, UnallocatedTensor):
                    part.home = self.target.device_mesh.device_type

    def check_whole(self) -> None:
        """Raises if other ranks have some of the tensor, for a save in which they take no part."""
        if sum(region.size for region in dtensors.regions_of(self.target)) < math.prod(self.target.shape):
            raise CannotStore(
                "it is sharded across processes, and this one has only a part of it. "
                "Make the call on every rank, with distributed=True."
            )

    def pair(self, stored: Node, key: str) -> Pairs | str:
        for name, place in self.parts.items():
            shard = _shard_for(place, self.header, dtensors.regions_of(self.target), stored)
            return shard if isinstance(shard, str) else subclasses.pair(place, shard, join(key, name))
        return []


def name_of(regions: Sequence[Region]) -> str:
    """Returns the name of a shard, as "0:32,0:128". One of several boxes has ";" between them."""
    spans = (zip(region.offset, region.end, strict=True) for region in regions)
    return ";".join(",".join(f"{start}:{stop}" for start, stop in each) for each in spans) or ":"


def _has_shards(stored: Node) -> bool:
    header = header_of(stored)
    is_pickled = roles.SUBCLASS_HEADER not in children_of(stored)
    return header is not None and contexts.short_name(header["class"]) == _DTENSOR and not is_pickled


def _shard_for(place: Any, ours: dict[str, Any], regions: list[Region], stored: Node) -> Node | str:
    """Returns what is stored for a live shard, or the reason why nothing is. `ours` is the live header."""
    header = header_of(stored)
    if header is None:
        return f"{subclasses.described(stored)} is stored, but the state has a quantized tensor"
    outer = [{name: each[name] for name in ("shape", "dtype")} for each in (header, ours)]
    if difference := contexts.difference(outer[0], outer[1]):
        return difference
    whole = Region.whole(ours["shape"])
    shards = dict(children_of(stored)) if _has_shards(stored) else {name_of([whole]): stored}
    shards.pop(roles.SUBCLASS_HEADER, None)
    if (exact := shards.get(name_of(regions))) is not None:
        return exact
    spans = {_rows_in(name, whole): shard for name, shard in shards.items()}
    wanted = _rows_in(name_of(regions), whole)
    if wanted is None or None in spans or not isinstance(place, SubclassPlace):
        return _CANNOT_CUT
    needed = {rows: spans[rows] for rows in sorted(filter(None, spans), key=min) if _common(rows, wanted)}
    if sum(len(_common(rows, wanted)) for rows in needed) != len(wanted):
        return _CANNOT_CUT
    return _cut(place, wanted, needed)


def _rows_in(name: Any, whole: Region) -> range | None:
    """Returns the rows of a shard that has all of the other axes, and otherwise `None`."""
    rest = "".join(f",0:{length}" for length in whole.shape[1:])
    found = re.fullmatch(rf"(\d{{1,18}}):(\d{{1,18}}){rest}", str(name))
    return range(int(found[1]), int(found[2])) if found else None


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _cut(place: SubclassPlace, wanted: range, shards: dict[range, Node]) -> Node | str:
    """Returns a stored subclass with the wanted rows of the shards, or the reason why there is none."""
    shape = list(place.target.shape)
    headers = [_reshaped(header_of(shard), shape) for shard in shards.values()]
    names = {frozenset(children_of(shard)) for shard in shards.values()}
    if None in headers or len(names) > 1 or any(contexts.difference(headers[0], each) for each in headers):
        return _CANNOT_CUT
    is_known = contexts.short_name(place.header["class"]) in _BY_ROWS
    first = next(iter(shards.values()))
    assert isinstance(first, Branch)
    cut = Branch("dict", dict(first.children), first.notes)
    if roles.SUBCLASS_HEADER in cut.children:
        cut.children[roles.SUBCLASS_HEADER] = Value(headers[0])
    else:
        cut.children = {name: _node_reshaped(each, first, shape) for name, each in cut.children.items()}
        cut.notes = first.notes | {"outer": first.notes["outer"] | {"shape": shape}}
    for name in place.parts.keys() & cut.children.keys():
        parts: dict[range, Any] = {rows: children_of(shard)[name] for rows, shard in shards.items()}
        if not all(isinstance(part, Tensor) for part in parts.values()):
            return _CANNOT_CUT
        if is_known and name not in _PARTS_BY_ROWS:
            if not all(equal(cut.children[name], part) for part in parts.values()):
                return _CANNOT_CUT
            continue
        # Of another class, only a part that has a value for each element is sure to go by rows.
        if not is_known and any(part.shape != (len(rows), *shape[1:]) for rows, part in parts.items()):
            return _CANNOT_CUT
        pieces = [_piece(part, rows, wanted, place.parts[name]) for rows, part in parts.items()]
        if None in pieces:
            return _CANNOT_CUT
        cut.children[name] = joined([each for each in pieces if each is not None], name, 0, 1)
    return cut


def _piece(part: Tensor, rows: range, wanted: range, live: Any) -> Tensor | None:
    """Returns what a shard's part has for the wanted rows, or `None` if a block would have to be split."""
    if not (isinstance(live, Tensor) and part.shape and live.shape and part.spec.same_elements(live.spec)):
        return None
    length, common = part.shape[0], _common(rows, wanted)
    if length * len(wanted) != live.shape[0] * len(rows) or part.shape[1:] != live.shape[1:]:
        return None  # Its blocks have another size than the live ones.
    (start, over), (stop, beyond) = (
        divmod((row - rows.start) * length, len(rows)) for row in (common.start, common.stop)
    )
    return None if over or beyond else part_of(part, Region.sliced(part.shape, [slice(start, stop)]))


def _reshaped(header: dict[str, Any] | None, shape: list[int]) -> Any:
    """Returns a shard's header for another shape, which its context may repeat."""
    if header is None:
        return None
    context = header.get("context")
    if type(context) is list:
        header = header | {"context": [_size_for(each, header["shape"], shape) for each in context]}
    return header | {"shape": shape}


def _node_reshaped(attribute: Node, pickled: Branch, shape: list[int]) -> Node:
    old = pickled.notes["outer"]["shape"]
    return Value(_size_for(attribute.value, old, shape)) if isinstance(attribute, Value) else attribute


def _size_for(value: Any, old: list[int], new: list[int]) -> Any:
    is_shape = type(value) is Symbol and value.class_name == "torch:Size" and value.plain == tuple(old)
    return contexts.frozen(torch.Size(new)) if is_shape else value
