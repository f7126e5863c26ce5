"""Reads Flax's files, and its runs, which are folders with one such file for each step.

A file is a tree in MessagePack whose arrays are an extension type. The msgpack package copies every array and
tells no offsets, so the tree is walked here.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.formats import unread
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.runs import only_run, runs_in
from tensorkeep.formats.common.tensors import BlobTensor, JoinedTensor, Unreadable
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.dtypes import DType, parse_dtype
from tensorkeep.tree.entry import Entry, Spec, Value
from tensorkeep.tree.nodes import Branch, Node
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.steps import require_no_step, require_step

FORMAT = "flax"

_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4  # Flax's extension types, and one of Orbax's
_CHUNKED = "__msgpack_chunked_array__"
_STORED_APART = "//GDAPlaceholder:"
_PLACEHOLDER = "PLACEHOLDER://"
_READ_AHEAD_BYTES = 512

# Each first byte gives the item's kind, and its value or length, or the struct in which that follows.
_MARKERS: dict[int, tuple[str, Any]] = {
    **{number % 256: ("scalar", number) for number in range(-32, 128)},
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("list", length) for length in range(16)},
    **{0xA0 + length: ("text", length) for length in range(32)},
    **{0xD4 + power: ("extension", 2**power) for power in range(5)},
    0xC0: ("scalar", None),
    0xC2: ("scalar", False),
    0xC3: ("scalar", True),
    **{
        first + position: (kind, struct.Struct(">" + code))
        for first, kind, codes in [
            (0xC4, "bytes", "BHI"),
            (0xC7, "extension", "BHI"),
            (0xCA, "scalar", "fdBHIQbhiq"),
            (0xD9, "text", "BHI"),
            (0xDC, "list", "HI"),
            (0xDE, "map", "HI"),
        ]
        for position, code in enumerate(codes)
    },
}

_ARRAY_HEADER = re.compile(
    rb"[\x01\x03]\x93[\x90-\x9f].{0,80}?[\xa4-\xb4](b?float|u?int|bool|complex)\w*[\xc4-\xc6]", re.S
)
_NAMED_MAP = re.compile(rb"([\x81-\x8f]|\xde..|\xdf\0...)([\xa3-\xbf]|\xd9.)\w{3}", re.S)
_LATER_DTYPE = re.compile(r"b?float\d+_e\w+|u?int[1-4]|b?complex(32|256)|float128|(void|record)\d*")


def recognises(at: Location) -> bool:
    """Says whether the path is a Flax file, or a folder with numbered ones."""
    return is_flax_file(at) if at.names is None else bool(runs_in(at, is_flax_file))


def is_flax_file(at: Location) -> bool:
    """Says whether the path is a Flax file.

    There is no magic number, so a file that does not begin in a telling way has to parse to its end.
    """
    head = at.head
    if not head or _MARKERS.get(head[0], ("",))[0] not in ("map", "list", "extension"):
        return False
    if head[0] == 0x80:  # This byte is an empty dict, but it also begins a pickle.
        return len(head) == 1 and not at.name.endswith((".pt", ".pth", ".bin", ".ckpt", ".pkl"))
    if _NAMED_MAP.match(head) or _ARRAY_HEADER.search(head):
        return True
    try:
        with closing(Files(at, FORMAT)) as files, files.parsing():
            _Walker(files, files.open(at)).root()
    except (CorruptError, UnsupportedError):
        return False
    return True


def steps_in(at: Location) -> dict[float, Location]:
    """Returns the file of each step. Raises if there are several prefixes, and none is Flax's usual one."""
    return only_run(at, runs_in(at, is_flax_file), "Flax")


def _file_of(at: Location, step: int | None) -> Location:
    """Returns the file to read: the path itself, or that of `step` or the latest in a run's folder."""
    if at.names is None:
        require_no_step(at, step)
        return at
    steps = steps_in(at)
    if step is not None:
        require_step(at, step, steps)
    chosen = steps[max(steps) if step is None else step]
    unread.refuse_known(chosen)
    if chosen.head is None:
        raise unread.explain(chosen)
    return chosen


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens a file, or one step of a run."""
    at = _file_of(at, step)
    files = Files(at, FORMAT)
    with files.parsing():
        return files.source(_Walker(files, files.open(at)).root())


def tree_in(files: Files, file: File, apart: Callable[[str], Node]) -> Node:
    """Returns the tree of Orbax's aggregate file. `apart` makes the node for the name in a placeholder."""
    return _Walker(files, file, apart).root()


class _Walker:
    """A parser that goes through a file once, and steps over the arrays' bytes."""

    def __init__(self, files: Files, file: File, apart: Callable[[str], Node] | None = None) -> None:
        self._files = files
        self._apart = apart
        self._file = file
        self._blob = Blob(file, 0, file.size)
        self._position = 0
        self._buffer, self._buffer_start = bytearray(), 0
        self._array_bytes = 0
        self._items = 0

    def root(self) -> Node:
        """Parses the whole file, and returns its tree."""
        root = self._item(0)
        if self._position != self._file.size:
            raise Damage(f"{self._file.name} has {self._file.size - self._position:,} bytes after its end")
        return _as_node(root)

    def _take(self, size: int) -> bytearray:
        """Returns the next bytes, and moves past them."""
        start = self._position - self._buffer_start
        if start + size > len(self._buffer):
            self._file.require(self._position, size)
            limits.check_header(self._position + size - self._array_bytes, "its tree")
            ahead = min(_READ_AHEAD_BYTES, self._file.size - self._position)
            self._buffer = self._file.read(self._position, max(size, ahead))
            self._buffer_start, start = self._position, 0
        self._position += size
        return self._buffer[start : start + size]

    def _marker(self) -> tuple[str, Any]:
        """Reads the head of an item, and returns its kind with its value or length."""
        first = self._take(1)[0]
        if first not in _MARKERS:
            raise Damage(f"byte {self._position - 1:,} of {self._file.name} is not MessagePack")
        kind, number = _MARKERS[first]
        return kind, number.unpack(self._take(number.size))[0] if type(number) is struct.Struct else number

    def _expect(self, *kinds: str) -> Any:
        """Returns the value or length of the next item, which must be of one of these kinds."""
        kind, number = self._marker()
        if kind not in kinds:
            raise self._bad_array()
        return number

    def _bad_array(self) -> Damage:
        return Damage(f"the array or number near byte {self._position:,} of {self._file.name} makes no sense")

    def _item(self, depth: int) -> Any:
        """Parses the next item. Returns a scalar as itself, and anything else as a node."""
        kind, number = self._marker()
        if kind == "scalar":
            return number
        self._file.require(self._position, number)
        if kind == "bytes":
            return bytes(self._take(number))
        if kind == "text":
            text = self._take(number).decode()
            if text.startswith(_STORED_APART):
                return Unreadable(
                    self._files,
                    "it is stored apart by TensorStore, in a folder named *_gda. Restore it with Flax, and "
                    "save that with tensorkeep",
                )
            if text.startswith(_PLACEHOLDER):
                if self._apart is None:
                    return Unreadable(self._files, "Orbax has stored it beside this file, so open the folder")
                return self._apart(text.removeprefix(_PLACEHOLDER))
            return text
        if kind == "extension":
            return self._extension(number, depth)
        self._items += number
        limits.check_entries(self._items)
        limits.check_nesting(depth + 1)
        return self._map(number, depth + 1) if kind == "map" else self._list(number, depth + 1)

    def _list(self, length: int, depth: int) -> Node:
        items = [self._item(depth) for _ in range(length)]
        if any(isinstance(item, Node) for item in items):
            return Branch("list", dict(enumerate(map(_as_node, items))))
        return Value(items)

    def _map(self, length: int, depth: int) -> Node:
        children: dict[Any, Node] = {}
        for _ in range(length):
            name = self._item(depth)
            if isinstance(name, Node) or name in children:
                raise Damage(f"a name near byte {self._position:,} of {self._file.name} is repeated, or none")
            children[name] = _as_node(self._item(depth))
        return _joined(self._files, children) if _CHUNKED in children else Branch("dict", children)

    def _extension(self, size: int, depth: int) -> Any:
        code = self._take(1)[0]
        end = self._position + size
        item: Any
        if code in (_ARRAY, _NUMPY_SCALAR):
            item = self._array(is_scalar=code == _NUMPY_SCALAR)
        elif code == _COMPLEX and self._expect("list") == 2:
            item = complex(self._expect("scalar"), self._expect("scalar"))
        elif code == _TUPLE:
            limits.check_nesting(depth + 1)
            item = self._item(depth + 1)
            item = Branch("tuple", item.children) if isinstance(item, Branch) else Value(tuple(item.value))
        else:
            raise Damage(f"{self._file.name} has the extension type {code} in a form that Flax never writes")
        if self._position != end:
            raise self._bad_array()
        return item

    def _array(self, *, is_scalar: bool) -> Any:
        if self._expect("list") != 3 or (axes := self._expect("list")) > (0 if is_scalar else limits.AXES):
            raise self._bad_array()
        lengths = [self._expect("scalar") for _ in range(axes)]
        name = self._take(self._expect("text", "bytes")).decode()
        size = self._expect("bytes", "text")
        spec = _spec(name, *lengths)
        if spec and spec.nbytes != size:
            raise Damage(f"an array of {spec} in {self._file.name} has {size:,} bytes")
        if spec and is_scalar:
            return np.ndarray((), spec.dtype, self._take(size))[()]
        start = self._position
        self._file.require(start, size)
        self._position += size
        self._array_bytes += size
        if spec is None:
            return Unreadable(self._files, f"its dtype {name!r:.40} is not one that this release knows")
        return BlobTensor(self._files, spec, self._blob, start)


def _as_node(item: Any) -> Node:
    return item if isinstance(item, Branch | Entry) else Value(item)


@lru_cache(maxsize=4096, typed=True)
def _spec(dtype_name: str, *lengths: Any) -> Spec | None:
    """Returns an array's spec, or `None` for a plausible dtype that this release does not know."""
    try:
        dtype = _dtype(dtype_name)
    except UnsupportedError:
        if _LATER_DTYPE.fullmatch(dtype_name):
            return None
        raise Damage(f"an array has the dtype {dtype_name!r:.40}, and there is none such") from None
    return Spec(dtype, limits.checked_shape(lengths, dtype))


def _dtype(name: str) -> DType:
    if text := re.fullmatch(r"(bytes|str)(\d{1,9})", name):  # NumPy names these dtypes by their size in bits.
        return np.dtype(f"S{int(text[2]) // 8}" if text[1] == "bytes" else f"U{int(text[2]) // 32}")
    for extended in (np.dtype(np.longdouble), np.dtype(np.clongdouble)):
        if name == extended.name:
            return extended
    dtype = parse_dtype(name)
    if dtype.name != name:
        raise UnsupportedError(name)
    return dtype


def _joined(files: Files, record: dict[Any, Any]) -> Node:
    """Returns the tensor for an array too large for MessagePack, which is stored as flat chunks."""
    lengths, chunks = (
        [record[part].children[str(number)] for number in range(len(record[part].children))]
        for part in ("shape", "chunks")
    )
    if isinstance(chunks[0], Unreadable):
        return chunks[0]
    dtype = chunks[0].dtype
    if not all(type(chunk) is BlobTensor and chunk.dtype == dtype for chunk in chunks):
        raise Damage("the chunks of an array are not arrays of one dtype")
    spec = Spec(dtype, limits.checked_shape((length.value for length in lengths), dtype))
    if spec.nbytes != sum(chunk.nbytes for chunk in chunks):
        raise Damage(f"the chunks of an array do not add up to {spec}")
    return JoinedTensor(files, spec, [chunk.nbytes for chunk in chunks], chunks.__getitem__)
