"""Reads and writes safetensors: the size of a JSON header, that header, and the tensors without gaps."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats import pretrained
from tensorkeep.formats.common import flat, limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.export import Output, single_file
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.tensors import BlobTensor, Unreadable
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.dtypes import parse_dtype
from tensorkeep.tree.entry import Spec, Tensor
from tensorkeep.tree.nodes import Branch, Tree
from tensorkeep.tree.safetensors_header import DTYPE_CODES, DTYPE_NAMES, METADATA, Member, encode_header
from tensorkeep.tree.stored import StoredCheckpoint

FORMAT = "safetensors"
_MOST_HEADER_BYTES = 100_000_000  # the most that the safetensors package reads
_PACKED_FLOAT4 = "float4_e2m1fn_x2"  # PyTorch's name for two float4 values in a byte


def recognises(at: Location) -> bool:
    """Says whether the file begins with a plausible size and a JSON object."""
    head = at.head or b""
    return head[8:].lstrip()[:1] == b"{" and head[5:8] == b"\0\0\0" and any(head[:8])


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens the file, and checks that its header accounts for every byte."""
    files = Files(at, FORMAT)
    with files.parsing():
        tensors, metadata = contents_of(files, files.open(at))
        return files.source(Branch("dict", tensors), metadata)


def contents_of(files: Files, file: File) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors and the metadata of an open file, whose store is `files`."""
    size = int.from_bytes(file.read(0, 8), "little")
    file.require(8, size)
    limits.check_header(size, "its header")
    header = json.loads(file.read(8, size).decode(), object_pairs_hook=_without_repeats)
    metadata = dict(header.pop(METADATA, None) or {})
    data = Blob(file, 8 + size, file.size - 8 - size)
    end = 0
    for start, stop in sorted(record["data_offsets"] for record in header.values()):
        if type(start) is not int or type(stop) is not int or start != end or stop < start:
            raise Damage(f"the tensors in {file.name} overlap, or leave a gap")
        end = stop
    file.require(data.offset, end)
    if end != data.size:
        raise Damage(f"{file.name} has {data.size - end:,} bytes after its last tensor")
    tensors = {name: _tensor(files, data, name, record) for name, record in header.items()}
    ties = _dropped_ties(metadata, tensors)
    return tensors | ties, {name: metadata[name] for name in metadata if name not in ties}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise Damage("its header has a name twice")
    return members


def _tensor(files: Files, data: Blob, name: str, record: dict[str, Any]) -> Tensor:
    code, (start, stop) = record["dtype"], record["data_offsets"]
    if code not in DTYPE_NAMES and (code != "F4" or not record["shape"] or record["shape"][-1] % 2):
        return Unreadable(files, f"its dtype {code!r:.40} is not one that this release knows")
    spec = _spec(code, *record["shape"])
    if spec.nbytes != stop - start:
        raise Damage(f"{name!r} is {spec}, but has {stop - start:,} bytes")
    return BlobTensor(files, spec, data, start)


@lru_cache(maxsize=4096, typed=True)
def _spec(code: str, *lengths: Any) -> Spec:
    if code == "F4":
        *outer, last = limits.checked_shape(lengths, np.dtype(np.uint8))
        return Spec(np.dtype(np.uint8), (*outer, last // 2), {"element": _PACKED_FLOAT4})
    dtype = parse_dtype(DTYPE_NAMES[code])
    return Spec(dtype, limits.checked_shape(lengths, dtype))


def _dropped_ties(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tied tensors that `safetensors.torch.save_model` has noted only in the metadata."""
    return {
        name: tensors[kept]
        for name, kept in metadata.items()
        if type(kept) is str and kept in tensors and name not in tensors and "." in name
    }


class Contents:
    """A file that is yet to be written. Making it raises if the format cannot hold one of its tensors."""

    def __init__(self, tensors: dict[str, Tensor], metadata: Mapping[str, str], format: str = FORMAT) -> None:
        # No gaps are allowed, so only the order can keep every tensor aligned.
        self._tensors = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
        members = [_member(name, tensor, format) for name, tensor in self._tensors]
        self._header = encode_header(members, metadata, alignment=8)
        if len(self._header) - 8 > _MOST_HEADER_BYTES:
            raise UnsupportedError(
                f"The names would take over 100 MB, which is more than {format} holds. Use tensorkeep's own "
                "format."
            )
        self.size = len(self._header) + sum(size for _, _, _, size in members)

    def write(self, output: Output) -> None:
        output.write(self._header)
        for _, tensor in self._tensors:
            for data in flat.contents(tensor):
                output.write(data)


def _member(name: str, tensor: Tensor, format: str) -> Member:
    """Describes a tensor for the header. Raises `UnsupportedError` if safetensors cannot hold it."""
    if name == METADATA:
        raise flat.cannot_hold(format, name, "a tensor of that name")
    element = tensor.spec.traits.get("element")
    if element == _PACKED_FLOAT4 and tensor.shape:
        return name, "F4", (*tensor.shape[:-1], 2 * tensor.shape[-1]), tensor.nbytes
    code = DTYPE_CODES.get(tensor.dtype.name)
    if element or code is None:
        raise flat.cannot_hold(format, name, f"a tensor of {tensor.spec}")
    return name, code, tensor.shape, tensor.nbytes


def holds_metadata(name: Any, value: Any) -> bool:
    """Says whether the format can store this item of metadata."""
    return type(name) is str and type(value) is str


def write(at: Location, tree: Tree, metadata: dict[Any, Any]) -> None:
    """Writes the tree as one file, which replaces any that is there in one step."""
    pretrained.check_file(at)
    contents = Contents(flat.table(tree, FORMAT, dotted=True), metadata)
    with single_file(at, contents.size) as output:
        contents.write(output)
