"""Opens a checkpoint: its manifest at once, and each writer's index when it is needed."""

from __future__ import annotations

import json
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from tensorkeep.errors import CheckpointError, first_few
from tensorkeep.formats.native import names, plain
from tensorkeep.formats.native.checks import CHECKSUM_BYTES, checksum, damaged, parsing, require
from tensorkeep.formats.native.chunks import Span
from tensorkeep.formats.native.data_reader import BadFile, DataFile, announce
from tensorkeep.formats.native.manifest import FORMAT, Manifest, decode_tree, read_manifest
from tensorkeep.source.dtypes import STRING, bytes_of
from tensorkeep.source.entry import Sink, Spec, Store, Tensor, Value
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Tree
from tensorkeep.storage import FileReader, Folder
from tensorkeep.threads import Task, run_tasks, thread_count

_TASK_BYTES = 8 << 20

Piece = tuple[int, int, DataFile, int, int]
"""Start and stop in the tensor's bytes; the file, the offset there, and the first chunk's number."""


def open_checkpoint(folder: Folder) -> Source:
    manifest = read_manifest(folder)
    while True:
        with parsing(folder, names.MANIFEST):
            reader = Reader(folder, manifest)
            metadata = dict(plain.decode(manifest["metadata"]))
        # Files are also missing when a save has just replaced them, which is no damage.
        if reader.hold_files() or (latest := read_manifest(folder))["id"] == manifest["id"]:
            return Source(reader.tree, reader, format=FORMAT, path=str(folder), metadata=metadata)
        reader.close()
        manifest = latest


class StoredTensor(Tensor):
    __slots__ = ("pieces", "store", "writer")
    store: Reader

    def __init__(self, store: Reader, spec: Spec, writer: int) -> None:
        self.store = store
        self.spec = spec
        self.writer = writer
        self.pieces: list[Piece] = []

    @property
    def nbytes(self) -> int:
        """Checked against the files, so that nothing is allocated for a size that is not there."""
        with self.store.reporting():
            for piece in self.store.pieces(self):
                piece[2].check_size()
        return self.pieces[-1][1]

    @contextmanager
    def reading(self, start: int, stop: int) -> Iterator[memoryview]:
        step = self.spec.chunk_bytes
        first, last = start // step * step, min(-(-stop // step) * step, self.nbytes)
        data = bytes_of(np.empty(last - first, np.uint8))
        self._read_chunks(first, data)
        yield data[start - first : stop - first]

    def read_range(self, start: int, data: memoryview) -> None:
        """Only a chunk of which a part is wanted is copied."""
        step, stop = self.spec.chunk_bytes, start + len(data)
        first = min(-(-start // step) * step, stop)
        last = stop if stop == self.nbytes else max(stop // step * step, first)
        self._read_chunks(first, data[first - start : last - start])
        for low, high in ((start, first), (last, stop)):
            if low < high:
                super().read_range(low, data[low - start : high - start])

    def _read_chunks(self, start: int, data: memoryview) -> None:
        """Fills `data` from the chunks that begin at `start`."""
        step = self.spec.chunk_bytes
        with self.store.reporting():
            for first, last, file, offset, chunk in self.store.pieces(self):
                low, high = max(first, start), min(last, start + len(data))
                if low < high:
                    span = (data[low - start : high - start], step)
                    file.read(offset + low - first, chunk + (low - first) // step, [span])


class Reader(Store):
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder = folder
        self._save_id: str = manifest["id"]
        self.time = float(manifest["time"])
        self._indexes = [
            (writer["size"], bytes.fromhex(writer["checksum"])) for writer in manifest["writers"]
        ]
        self._nodes = decode_tree(manifest, partial(StoredTensor, self))
        self.tree = Tree(self._nodes[0])
        self._files: dict[int, list[DataFile]] = {}
        self._opening = threading.Lock()
        self._opened: list[FileReader | None] = []
        self._close = weakref.finalize(self, _close_all, self._opened)

    def hold_files(self) -> bool:
        """Opens the first writer's files, and says whether they are all there."""
        try:
            return not self._indexes or all(file.handle for file in self._files_of(0))
        except BadFile:
            return False

    def close(self) -> None:
        self._close()
        # Tensors refer to their reader. Without the way back, they are freed as soon as they are dropped.
        self._nodes, self.tree = [], Tree(Value(None))
        for file in chain(*self._files.values()):
            file.tensors = ()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        if not self._close.alive:
            raise CheckpointError(f"The source {self._folder} has been closed. Open it again.")
        try:
            yield
        except BadFile as bad:
            raise damaged(self._folder, self._describe(bad.finding, bad.tensors)) from None

    def _describe(self, finding: str, tensors: Sequence[Tensor], limit: int = 8) -> str:
        keys = list(dict.fromkeys(self.tree.keys.get(tensor, "?") for tensor in tensors))
        return f"{finding}, which affects {first_few(keys, limit)}" if keys else finding

    def pieces(self, tensor: StoredTensor) -> list[Piece]:
        if tensor.writer not in self._files:
            self._files_of(tensor.writer)
        return tensor.pieces

    def _files_of(self, writer: int) -> list[DataFile]:
        with self._opening:
            if writer not in self._files:
                self._files[writer] = self._read_index(writer)
            return self._files[writer]

    def _read_index(self, writer: int) -> list[DataFile]:
        name = names.index_name(self._save_id, writer)
        try:
            data = self._folder.read(name)
        except FileNotFoundError:
            raise BadFile(f"{name} is missing") from None
        if (len(data), checksum(data)) != self._indexes[writer]:
            raise BadFile(f"{name} fails its checksum")
        tensors = {
            number: node
            for number, node in enumerate(self._nodes)
            if type(node) is StoredTensor and node.writer == writer
        }
        for tensor in tensors.values():
            tensor.pieces = []
        files = []
        with parsing(self._folder, name):
            for number, record in enumerate(json.loads(data)["files"]):
                file = DataFile(self._folder, names.data_name(self._save_id, writer, number), record)
                self._opened.append(file.handle)
                _place_pieces(file, record, tensors)
                files.append(file)
            for tensor in tensors.values():
                size, spec = tensor.pieces[-1][1], tensor.spec
                if size != spec.nbytes:
                    require(spec.dtype == STRING and size > spec.nbytes, "a tensor has the wrong size")
        return files

    def check(self, tensors: Sequence[StoredTensor]) -> None:
        with self.reporting():
            for file in {piece[2]: None for tensor in tensors for piece in self.pieces(tensor)}:
                file.check_once()

    def reads(self, pairs: Sequence[tuple[StoredTensor, Sink]]) -> list[Task]:
        tasks: list[Task] = []
        direct: dict[DataFile, list[tuple[int, int, memoryview, int]]] = defaultdict(list)
        with self.reporting():
            if self._folder.is_remote:
                announce(piece for tensor, _ in pairs for piece in self.pieces(tensor))
            for tensor, sink in pairs:
                memory, step = sink.memory(), tensor.spec.chunk_bytes
                if memory is None:
                    tasks += [partial(_read_window, tensor, sink, *window) for window in tensor.windows()]
                    continue
                for start, stop, file, offset, chunk in self.pieces(tensor):
                    if 0 < stop - start == len(memory) <= step:
                        direct[file].append((offset, chunk, memory, step))
                        continue
                    stride = -(-_TASK_BYTES // step) * step
                    for at in range(0, stop - start, stride):
                        part = memory[start + at : min(start + at + stride, stop)]
                        direct[file].append((offset + at, chunk + at // step, part, step))
        for file, parts in direct.items():
            tasks += [partial(self._read_run, file, *run) for run in _runs(parts)]
        # Each thread follows a stretch of its own, which keeps the system's read-ahead in step.
        stretch = -(-len(tasks) // thread_count())
        return [task for turn in range(stretch) for task in tasks[turn::stretch]]

    def _read_run(self, file: DataFile, offset: int, chunk: int, spans: list[Span]) -> None:
        with self.reporting():
            file.read(offset, chunk, spans)

    def verify(self) -> None:
        found: list[BadFile] = []
        tasks: list[Task] = []
        for writer in range(len(self._indexes)):
            try:
                tasks += [partial(_verify_file, file, found) for file in self._files_of(writer)]
            except BadFile as bad:
                found.append(bad)
        with self.reporting():
            run_tasks(tasks)
        affected: dict[str, list[Tensor]] = defaultdict(list)
        for each in found:
            affected[each.finding] += each.tensors
        if affected:
            raise damaged(self._folder, *(self._describe(*item, 1000) for item in sorted(affected.items())))


def _place_pieces(file: DataFile, record: Any, tensors: dict[int, StoredTensor]) -> None:
    """Tells each tensor where its bytes are, and checks that the index is consistent."""
    offset, chunk = file.header_size, 0
    numbers = [offset, *record["starts"], *file.sizes]
    require(set(map(type, numbers)) == {int} and min(numbers) >= 0, "a size is impossible")
    file.tensors = owners = [tensors[number] for number in record["nodes"]]
    for tensor, start, size in zip(owners, record["starts"], file.sizes, strict=True):
        pieces, step = tensor.pieces, tensor.spec.chunk_bytes
        if start or pieces:
            require(start == pieces[-1][1] and start % step == 0, "a tensor's pieces do not join")
        pieces.append((start, start + size, file, offset, chunk))
        file.first_chunks.append(chunk)
        offset += size
        chunk -= -size // step
    require(len(file.checksums) == chunk * CHECKSUM_BYTES, "the checksums do not cover the file")
    file.size = offset


def _runs(parts: list[tuple[int, int, memoryview, int]]) -> list[tuple[int, int, list[Span]]]:
    """Joins reads that are neighbours in the file, up to one task's worth."""
    runs: list[tuple[int, int, list[Span]]] = []
    spans: list[Span] = []
    start = end = -1
    for offset, chunk, data, step in sorted(parts, key=itemgetter(0)):
        if offset != end or end - start >= _TASK_BYTES:
            spans, start = [], offset
            runs.append((offset, chunk, spans))
        spans.append((data, step))
        end = offset + len(data)
    return runs


def _read_window(tensor: StoredTensor, sink: Sink, start: int, stop: int) -> None:
    with sink.writing(start, stop) as data:
        tensor.read_range(start, data)


def _verify_file(file: DataFile, found: list[BadFile]) -> None:
    try:
        file.check_header()
    except BadFile as bad:
        found.append(bad)
        if bad.tensors:  # the whole file is missing or cut
            return
    offset, scratch = file.header_size, memoryview(b"")
    for tensor, size, first_chunk in zip(file.tensors, file.sizes, file.first_chunks, strict=True):
        step = tensor.spec.chunk_bytes
        if len(scratch) < min(size, step):
            scratch = memoryview(bytearray(min(size, step)))
        for chunk, at in enumerate(range(0, size, step), first_chunk):
            try:
                file.read(offset + at, chunk, [(scratch[: min(step, size - at)], step)])
            except BadFile as bad:
                found.append(bad)
        offset += size


def _close_all(files: list[FileReader | None]) -> None:
    for file in filter(None, files):
        file.close()
