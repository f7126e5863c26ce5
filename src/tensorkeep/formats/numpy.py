"""Reads NumPy's `.npy`, which is a header and one array. Reads and writes `.npz`, a zip file of those."""

from __future__ import annotations

import ast
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import flat, limits
from tensorkeep.formats.common.archive import Archive, is_zip, member_names
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.export import single_file
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.tensors import BlobTensor, Unreadable
from tensorkeep.formats.pickles.keys import tell_keys_apart
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.dtypes import DType, describe_dtype, little_endian
from tensorkeep.tree.entry import Spec, Tensor
from tensorkeep.tree.nodes import Branch, Node, Tree
from tensorkeep.tree.stored import StoredCheckpoint

_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 20  # Python's parser needs a hundred times the text's size
_USUAL_COMPRESSION = 20  # of a pickle's opcodes, which sets the limit on their number
_LONG_INTEGER = re.compile(r"(?<=\d)L(?=\s*[,)])")  # as Python 2 spelled them


def recognises(at: Location) -> bool:
    """Says whether the path is a `.npy` file, or a zip file that has one or is empty."""
    if is_zip(at):
        members = member_names(at)
        return not members or any(name.endswith(".npy") for name in members)
    return at.starts_with(_MAGIC)


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens a `.npy` file as one tensor, or a `.npz` file as a dict of them."""
    files = Files(at, "npz" if is_zip(at) else "npy")
    with files.parsing():
        file = files.open(at)
        if not is_zip(at):
            return files.source(_array(files, Blob(file, 0, file.size)))
        files.unchecked = None
        return files.source(arrays_in(files, file))


def arrays_in(files: Files, file: File) -> Node:
    """Returns the tree of a `.npz` file."""
    arrays: dict[str, Node] = {}
    pickled = 0
    for name, member in Archive(file).members.items():
        if not name.endswith(".npy"):  # NumPy too gives any other member as its bytes.
            arrays.setdefault(name, BlobTensor(files, Spec(np.dtype(np.uint8), (member.size,)), member))
            continue
        node = arrays[name.removesuffix(".npy")] = _checked_array(files, member, pickled)
        pickled += 0 if isinstance(node, BlobTensor | Unreadable) else member.size
    root = Branch("dict", arrays)
    if pickled:
        tell_keys_apart(root, lambda size: None)
    return root


def _checked_array(files: Files, member: Blob, pickled: int) -> Node:
    """Returns the array in a zip member. `pickled` is the size of the pickles before it.

    Its header is read before the member's checksum. If the header makes no sense, a failed checksum is the
    better explanation, and is raised instead.
    """
    try:
        return _array(files, member, pickled)
    except UnsupportedError as error:  # The other members can still be used.
        member.read_into(0, memoryview(bytearray()))
        return Unreadable(files, str(error))
    except Exception:
        member.read_into(0, memoryview(bytearray()))
        raise


def _array(files: Files, blob: Blob, pickled: int = 0) -> Node:
    """Returns the node for the bytes of a `.npy` file. Unless it is a pickle, only its header is read."""
    start, header = _header(blob)
    stored = _dtype(header["descr"])
    shape = limits.checked_shape(header["shape"], stored)
    if stored.hasobject:
        from tensorkeep.formats.pickles import plain

        limits.check_header(pickled + blob.size - blob.file.size, "its compressed pickle")
        return plain.tree_of(blob, start, _USUAL_COMPRESSION * blob.file.size, _objects_in)
    dtype = little_endian(stored)
    traits = {} if dtype == stored else {"byte_order": describe_dtype(stored)}
    spec = Spec(dtype, shape, traits)
    if start + spec.nbytes > blob.size:
        raise Damage(f"{blob.file.name} is cut short: {spec} needs {spec.nbytes:,} bytes after its header")
    strides = None
    if header["fortran_order"] and shape:
        strides = np.cumprod([stored.itemsize, *shape[:-1]]).tolist()
    return BlobTensor(files, spec, blob, start, strides, stored)


def _objects_in(array: Any) -> Any:
    """Returns what was given to `np.save`, which has put a dict or a ragged list in an array of objects."""
    match getattr(array, "state", None):
        case (*_, (), _, _, [item]):
            return item
        case (*_, (_,), _, _, list(items)) if not all(type(item) in (str, bytes) for item in items):
            return items
    return array


def _header(blob: Blob) -> tuple[int, dict[str, Any]]:
    """Returns where the data begins, and what the header says."""
    head = blob.peek(256)
    if head[:6] != _MAGIC or len(head) < 10:
        raise Damage(f"an array in {blob.file.name} is cut short, or lacks its header")
    if head[6] not in (1, 2, 3):
        raise UnsupportedError(f"it has version {head[6]} of the npy format")
    first = 10 if head[6] == 1 else 12
    end = first + int.from_bytes(head[8:first], "little")
    if end > blob.size:
        raise Damage(f"{blob.file.name} is cut short in an array's header")
    if end > _MOST_HEADER_BYTES:
        raise UnsupportedError(f"an array's header takes {end:,} bytes, past the limit")
    whole = head if end <= len(head) else blob.peek(end)
    text = whole[first:end].decode("utf-8" if head[6] == 3 else "latin-1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            header = ast.literal_eval(_LONG_INTEGER.sub("", text).strip())
    except (SyntaxError, MemoryError):
        raise Damage(f"an array's header in {blob.file.name} cannot be parsed") from None
    if type(header["fortran_order"]) is not bool or type(header["shape"]) is not tuple:
        raise Damage(f"an array's header in {blob.file.name} makes no sense")
    return end, header


def _dtype(descr: Any) -> DType:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dtype: DType = npy.descr_to_dtype(descr)
    except SyntaxError:
        raise ValueError(f"{descr!r:.80} is no dtype") from None
    if dtype.subdtype is not None:
        raise ValueError("a dtype has a shape")
    return dtype


def write(at: Location, tree: Tree, metadata: dict[Any, Any]) -> None:
    """Writes a `.npz` file with a member for each key. The format holds no metadata."""
    tensors = flat.table(tree, "npz")
    headers = {name: _new_header(name, tensor) for name, tensor in tensors.items()}
    with single_file(at) as output, _zip_file(output) as archive:
        for name, tensor in tensors.items():
            info = zipfile.ZipInfo(name + ".npy")
            # zipfile decides by this whether to use 64-bit fields.
            info.file_size = len(headers[name]) + tensor.nbytes
            info.external_attr = 0o644 << 16
            with archive.open(info, "w") as member:
                member.write(headers[name])
                for data in flat.contents(tensor):
                    member.write(data)


@contextmanager
def _zip_file(output: Any) -> Iterator[zipfile.ZipFile]:
    """Gives a new archive. After a failure it is dropped, since closing it would raise over that error."""
    archive = zipfile.ZipFile(output, "w")
    try:
        yield archive
        archive.close()
    finally:
        archive.fp = None  # Otherwise it would try to close itself when it is collected.


def _new_header(name: str, tensor: Tensor) -> bytes:
    """Returns the `.npy` header for a tensor. Raises if NumPy could not read its name or dtype back."""
    dtype = tensor.dtype
    if zipfile.ZipInfo(name + ".npy").filename != name + ".npy" or len(name.encode()) > 65_000:
        raise flat.cannot_hold("npz", name, "that name")
    try:
        # NumPy would write bfloat16 and its like as nameless bytes, and strings of any length as a pickle.
        if dtype.hasobject or "element" in tensor.spec.traits or _dtype(npy.dtype_to_descr(dtype)) != dtype:
            raise TypeError
        header = io.BytesIO()
        described = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": tensor.shape}
        npy.write_array_header_1_0(header, described)
    except (TypeError, ValueError):
        raise flat.cannot_hold("npz", name, f"a tensor of {tensor.spec}") from None
    return header.getvalue()
