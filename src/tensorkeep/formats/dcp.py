"""PyTorch's distributed checkpoints: a pickle, `.metadata`, that says where in the `.distcp` files each
chunk of each tensor is. A chunk is a whole `torch.save` file, and so is each value that is no tensor.
"""

from __future__ import annotations

import io
import itertools
import re
from functools import cached_property
from typing import Any

import numpy as np

from tensorkeep.errors import NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.kit import limits
from tensorkeep.formats.kit.files import Damage, File, Files
from tensorkeep.formats.kit.location import Location
from tensorkeep.formats.kit.tensors import ForeignTensor, JoinedTensor
from tensorkeep.formats.pickles import inert
from tensorkeep.formats.pickles.converter import Converter
from tensorkeep.formats.pickles.inert import Instance, Unfamiliar, count, expect
from tensorkeep.formats.pickles.keys import tell_keys_apart
from tensorkeep.formats.pickles.machine import unpickle
from tensorkeep.formats.torch import zipped
from tensorkeep.formats.torch.constants import dtype_named, lengths_in
from tensorkeep.formats.torch.storages import Traits, spec_of
from tensorkeep.source.entry import Spec, Value
from tensorkeep.source.layouts import fault_in_tiling
from tensorkeep.source.regions import Region
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Branch, Node, children_of

FORMAT = "dcp"
_METADATA = ".metadata"
_METADATA_OF_RANK = re.compile(r"__\d+\.metadata")
_MOST_FIELDS = 100
_RESAVE = "Load it with torch, and save that with tensorkeep"

Position = tuple[int, ...]


def recognises(at: Location) -> bool:
    if at.names is not None:
        return any(map(_is_data, at.names)) or (_METADATA in at.names and _is_metadata(at.inside(_METADATA)))
    return _is_metadata(at) or (at.head is not None and _is_data(at.name))


def _is_data(name: str) -> bool:
    return name.endswith(".distcp")


def _is_metadata(at: Location) -> bool:
    return (
        at.starts_with(b"\x80") and re.match(rb"(?s).{,16}torch\.distributed\.", at.head or b"") is not None
    )


def _find_metadata(at: Location) -> Location:
    if at.names is None and not _is_data(at.name):
        return at
    found = at.beside(_METADATA) if at.names is None else at.inside(_METADATA)
    if found.head is not None:
        return found
    if any(map(_METADATA_OF_RANK.fullmatch, found.parent.names())):
        raise UnsupportedError(
            f"{at} was saved with use_collectives=False, so each rank has a checkpoint of its own. "
            "Give the path of one rank's metadata, such as __0.metadata."
        )
    raise NotFoundError(
        f"{at} is a PyTorch distributed checkpoint without its {_METADATA}, so its save or its copy never "
        "finished. Copy it again, hidden files included, or use an earlier checkpoint."
    )


class _Extent(File):
    """The part of a data file that is one `torch.save` file."""

    def __init__(self, file: File, offset: int, size: int) -> None:
        file.require(offset, size)
        self.name = f"{file.name} (at byte {offset:,})"
        self.size = size
        self.file = file
        self.offset = offset

    def read_into(self, offset: int, data: memoryview) -> None:
        self.require(offset, len(data))
        self.file.read_into(self.offset + offset, data)


class _Chunk:
    def __init__(self, files: Files, extent: _Extent, corner: Position, spec: Spec) -> None:
        limits.check_expansion(spec.nbytes, extent.size, "a chunk")
        self.corner = corner
        self.spec = spec
        self._files = files
        self._extent = extent

    @cached_property
    def tensor(self) -> ForeignTensor:
        found = zipped.read(self._files, self._extent)
        if not isinstance(found, ForeignTensor) or str(found.spec) != str(self.spec):
            raise Damage(f"{self._extent.name} is not the {self.spec} that {_METADATA} says")
        return found


class _ChunkedTensor(JoinedTensor):
    """Its chunks tile it, and are in the order of their corners."""

    __slots__ = ("_chunks",)

    def __init__(self, files: Files, spec: Spec, chunks: list[_Chunk]) -> None:
        super().__init__(files, spec, [chunk.spec.nbytes for chunk in chunks], lambda at: chunks[at].tensor)
        self._chunks = chunks

    def check(self) -> None:
        for chunk in self._chunks:
            chunk.tensor.check()

    @property
    def piecewise(self) -> bool:  # type: ignore[override]
        """Whether its bytes are those of its chunks, one after the other."""
        with self.store.reporting(self):
            return all(c.spec.shape[1:] == self.shape[1:] and c.tensor.piecewise for c in self._chunks)

    def _fill(self, start: int, data: memoryview) -> None:
        if self.piecewise:
            return super()._fill(start, data)
        whole = np.ndarray(self.shape, self.dtype, data)
        for chunk in self._chunks:
            box: Any = [slice(at, at + n) for at, n in zip(chunk.corner, chunk.spec.shape, strict=True)]
            chunk.tensor.copy_to(whole[(*box, ...)])
        return None


def read(at: Location, step: int | None) -> Source:
    index = _find_metadata(at)
    files = Files(at, FORMAT)
    files.unchecked = None
    with files.parsing():
        file = files.open(index)
        pickle = unpickle(io.BytesIO(file.read(0, file.size)), file.size)
        metadata, converter = _fields(pickle.root), Converter(pickle.size)
        extents = _extents(files, index, metadata["storage_data"])
        nodes: dict[str, Node] = {}
        for name, record in expect(metadata["state_dict_metadata"], Instance).pairs:
            if inert.name_of(record).endswith(":BytesStorageMetadata"):
                nodes[expect(name, str)] = zipped.read(files, _extent_of(extents, name, None))
                converter.allow(extents[name, None].size)
            else:
                fields = _fields(record)
                converter.spend_on(fields["chunks"])
                nodes[expect(name, str)] = _tensor(files, name, fields, extents)
        root = _nested(nodes, metadata.get("planner_data"), converter)
        tell_keys_apart(root, converter.spend)
        return files.source(root)


def _fields(record: Any) -> dict[str, Any]:
    pairs = expect(expect(record, Instance).state, Instance).pairs
    return {expect(name, str): value for name, value in pairs[:_MOST_FIELDS]}


def _extents(files: Files, index: Location, table: Any) -> dict[tuple[str, Position | None], _Extent]:
    """Where each value and each chunk is, by its name and its corner."""
    opened: dict[str, File] = {}
    extents: dict[tuple[str, Position | None], _Extent] = {}
    for item, place in expect(table, Instance).pairs:
        item, place = _fields(item), _fields(place)
        if transforms := place.get("transform_descriptors"):
            names = first_few([expect(name, str)[:60] for name in transforms])
            raise UnsupportedError(f"it is stored through {names}, which tensorkeep does not undo. {_RESAVE}")
        if (path := expect(place["relative_path"], str)) not in opened:
            opened[path] = files.open(index.named(path))
        corner = None if item.get("offset") is None else lengths_in(item["offset"])
        extent = _Extent(opened[path], count(place["offset"]), count(place["length"]))
        extents[expect(item["fqn"], str), corner] = extent
    _refuse_safetensors(next((extent for (_, corner), extent in extents.items() if corner is not None), None))

    # No checksum covers the metadata, and that place in another rank's file has a chunk of the same shape.
    ordered = sorted(extents.values(), key=lambda extent: (id(extent.file), extent.offset))
    for one, other in itertools.pairwise(ordered):
        if one.file is other.file and one.offset + one.size > other.offset:
            raise Damage(f"{_METADATA} puts two values in {other.name}")
    return extents


def _refuse_safetensors(chunk: _Extent | None) -> None:
    if chunk and chunk.file.read(chunk.offset, 10)[4:] == b'\0\0\0\0{"':
        raise UnsupportedError(f"its tensors were saved with SerializationFormat.SAFETENSORS. {_RESAVE}")


def _extent_of(extents: dict[Any, _Extent], name: Any, corner: Position | None) -> _Extent:
    if (expect(name, str), corner) not in extents:
        raise Damage(f"{_METADATA} does not say where all of {name!r:.200} is")
    return extents[name, corner]


def _tensor(files: Files, name: Any, fields: dict[str, Any], extents: dict[Any, _Extent]) -> _ChunkedTensor:
    name, properties = expect(name, str), expect(fields["properties"], Instance)
    try:
        dtype = dtype_named(
            properties.state[0] if type(properties.state) is tuple else _fields(properties)["dtype"]
        )
    except Unfamiliar:
        raise UnsupportedError(f"the dtype of {name!r:.200} is not one that this release knows") from None
    spec = spec_of(dtype, lengths_in(fields["size"]), Traits())
    boxes = {(lengths_in(box["offsets"]), lengths_in(box["sizes"])) for box in map(_fields, fields["chunks"])}
    filled = sorted((corner, shape) for corner, shape in boxes if 0 not in shape)
    _check_tiling(name, spec.shape, filled)
    chunks = [
        _Chunk(files, _extent_of(extents, name, corner), corner, spec_of(dtype, shape, Traits()))
        for corner, shape in filled
    ]
    return _ChunkedTensor(files, spec, chunks)


def _check_tiling(name: str, shape: Position, boxes: list[tuple[Position, Position]]) -> None:
    if any(len(corner) != len(shape) or len(lengths) != len(shape) for corner, lengths in boxes):
        raise Damage(f"a chunk of {name!r:.200} has another number of axes")
    if fault := fault_in_tiling(shape, [Region(*box) for box in boxes]):
        raise Damage(f"the chunks of {name!r:.200} do not make a whole: {fault}")


def _nested(nodes: dict[str, Node], planner_data: Any, converter: Converter) -> Branch:
    """The default planner records each name's steps: numbers in lists, and text in dicts."""
    paths = converter.attributes(planner_data) or {}
    root = Branch("dict", {})
    made: dict[Node, Branch] = {root: root}
    for name, node in nodes.items():
        path = converter.plain(paths[name]) if type(paths.get(name)) is tuple else (name,)
        limits.check_nesting(len(path))
        if not path or not {str, int}.issuperset(map(type, path)) or ".".join(map(str, path)) != name:
            raise Damage(f"the path that {_METADATA} has for {name!r:.200} does not spell it")
        holder = root
        for step, following in itertools.pairwise(path):
            if step not in holder.children:
                holder.children[step] = new = Branch("list" if type(following) is int else "dict", {})
                made[new] = new
            if holder.children[step] not in made:
                raise Damage(f"{name!r:.200} lies inside another value")
            holder = made[holder.children[step]]
        if holder.children.setdefault(path[-1], node) is not node:
            raise Damage(f"{name!r:.200} is both a value and a container")
    for branch in made.values():
        if branch.kind == "list":
            _put_in_order(branch, converter)
    for branch in made.values():
        _restore_integer_keys(branch)
    return root


def _put_in_order(items: Branch, converter: Converter) -> None:
    """An empty dict is not saved, and leaves a gap that torch fills with `None` too."""
    length = max(map(count, items.children)) + 1
    converter.spend_on(range(length))
    items.children = {position: items.children.get(position) or Value(None) for position in range(length)}


def _restore_integer_keys(branch: Branch) -> None:
    """Every key was saved as text. An optimizer or a MultiStepLR would silently ignore such entries."""
    numbers = [
        number.value
        for group in children_of(branch.children.get("param_groups")).values()
        for number in children_of(children_of(group).get("params")).values()
        if isinstance(number, Value) and type(number.value) is int
    ]
    state, milestones = branch.children.get("state"), branch.children.get("milestones")
    if numbers and isinstance(state, Branch):
        by_text = {str(number): number for number in numbers}
        state.children = {by_text.get(name, name): child for name, child in state.children.items()}
    if isinstance(milestones, Branch) and milestones.kind == "dict" and "last_epoch" in branch.children:
        milestones.kind = "counter"
        milestones.children = {_number_in(name): child for name, child in milestones.children.items()}


def _number_in(name: Any) -> Any:
    if type(name) is not str or not re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", name):
        return name
    return float(name) if "." in name else int(name)
