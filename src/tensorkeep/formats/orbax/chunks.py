"""One chunk of a zarr array, and the index by which it is found in a shard."""

from __future__ import annotations

import math

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.crcs import crc32c
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.tensors import ForeignTensor
from tensorkeep.formats.orbax import engine
from tensorkeep.formats.orbax.zarr import Header
from tensorkeep.storage.open_files import Damage, Extent
from tensorkeep.tree.dtypes import Array
from tensorkeep.tree.entry import Spec

ZSTD_GAIN = 32
"""How much further than deflate zstd can shrink zeros, of which a fresh optimizer's state is full."""

_ABSENT = 2**64 - 1
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SHARE = 16  # Chunks of up to this many large copies are still decoded side by side.


class Chunk(ForeignTensor):
    """The part of a chunk that lies inside its array. Without a blob, it is all zeros."""

    __slots__ = ("_header", "_is_checked", "_key", "blob")

    def __init__(self, files: Files, spec: Spec, header: Header, blob: Blob | None, key: str) -> None:
        super().__init__(files, spec)
        self.blob = blob
        self._header = header
        self._key = key
        self._is_checked = False

    @property
    def _decoded_bytes(self) -> int:
        return math.prod(self._header.chunk) * self.dtype.itemsize

    def check(self) -> None:
        if self.blob is None or self._is_checked:
            return
        blob, compression = self.blob, self._header.compression
        blob.check()
        limits.check_expansion(self._decoded_bytes, ZSTD_GAIN * blob.size, "a chunk")
        if blob.size > 2 * self._decoded_bytes + 1024:
            raise Damage(f"the chunk {self._key} is longer than its shape allows")
        # Only the chunk itself can tell the length of a file that holds nothing else.
        is_alone = blob.size == blob.file.size and not blob.file.at.parent.is_remote
        if (
            not blob.size
            or (compression is None and blob.size < self._decoded_bytes)
            or (compression == "zstd" and is_alone and _frame_end(blob) > blob.size)
        ):
            raise Damage(f"the chunk {self._key} is cut short")
        self._is_checked = True

    def extents(self) -> list[Extent]:
        return [self.blob.file.extent(self.blob.offset, self.blob.size)] if self.blob else []

    def _fill(self, start: int, data: memoryview) -> None:
        out = np.ndarray(self.shape, self.dtype, data)
        if self.blob is None:
            np.frombuffer(data, np.uint8)[:] = 0
            return
        self.check()
        with self.room_for(self._decoded_bytes // _SHARE):
            engine.decode(self.blob, self._header.decoding, out, f"the chunk {self._key}")


def _frame_end(blob: Blob) -> int:
    """Returns where a zstd frame ends, by the headers of its blocks. It is past the blob if that is cut."""
    head = blob.peek(5)
    if len(head) < 5 or head[:4] != _ZSTD_MAGIC:
        return 5  # The decoder has the last word on whatever else it is.
    flags = head[4]
    is_one_segment = flags >> 5 & 1
    at = 5 + (not is_one_segment) + (0, 1, 2, 4)[flags & 3] + (is_one_segment, 2, 4, 8)[flags >> 6]
    while at + 3 <= blob.size:
        block = int.from_bytes(blob.read(at, 3), "little")
        at += 3 + (1 if block >> 1 & 3 == 1 else block >> 3)  # A run of one byte stores only that byte.
        if block & 1:
            return at + (flags & 4)
        if not block:  # No encoder writes an empty block midway, and zeros would be walked for ever.
            break
    return blob.size + 1


class ShardIndex:
    """The offset and the size of each chunk in a shard."""

    def __init__(self, header: Header, blob: Blob, key: str) -> None:
        assert header.shard is not None
        counts = [outer // inner for outer, inner in zip(header.shard, header.chunk, strict=True)]
        size = 16 * math.prod(counts)
        stored = size + 4 * header.index_has_checksum
        blob.check()
        if stored > blob.size:
            raise Damage(f"the shard {key} is cut short")
        if size > limits.HEADER_BYTES:
            raise UnsupportedError(f"the index of the shard {key} takes {size:,} bytes, past the limit")
        data = blob.read(0 if header.index_is_first else blob.size - stored, stored)
        if header.index_has_checksum and crc32c(data[:size], 0) != int.from_bytes(data[size:], "little"):
            raise Damage(f"the shard {key} is cut short, or its index fails its checksum")
        self._ranges: Array = np.frombuffer(data, "<u8", size // 8).reshape(*counts, 2)
        self._blob, self._key = blob, key

    def find(self, position: tuple[int, ...]) -> Blob | None:
        """Returns the chunk at a position within the shard, or `None` if it was left out."""
        offset, size = self._ranges[position].tolist()
        if offset == size == _ABSENT:
            return None
        if offset + size > self._blob.size:
            raise Damage(f"the shard {self._key} is cut short")
        return Blob(self._blob.file, self._blob.offset + offset, size)
