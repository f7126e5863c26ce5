"""Opens a checkpoint: its manifest at once, and each writer's index when it is needed."""

from __future__ import annotations

import json
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from tensorkeep.errors import CheckpointError, NotFoundError, first_few
from tensorkeep.formats.native import names, plain
from tensorkeep.formats.native.checks import CHECKSUM_BYTES, checksum, damaged, parsing, require
from tensorkeep.formats.native.data_reader import BadFile, DataFile, announce
from tensorkeep.formats.native.handles import Reopening
from tensorkeep.formats.native.manifest import FORMAT, Manifest, peek_id, read_manifest
from tensorkeep.formats.native.nodes import decode_tree
from tensorkeep.formats.native.scheduling import read_tasks
from tensorkeep.formats.native.stored import Piece, StoredTensor, StoredTiles
from tensorkeep.source.dtypes import STRING
from tensorkeep.source.entry import Sink, Spec, Store, Tensor, Value
from tensorkeep.source.layouts import Layout
from tensorkeep.source.ranks import RankBranch, common_edges, is_per_rank
from tensorkeep.source.regions import Region
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Branch, Node, Tree
from tensorkeep.storage import FileReader, Folder
from tensorkeep.threads import Task, run_tasks

_MOST_OPEN_FILES = 128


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


class Reader(Store):
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder = folder
        self.save_id: str = manifest["id"]
        self.time = float(manifest["time"])
        self._indexes = [
            (writer["size"], bytes.fromhex(writer["checksum"])) for writer in manifest["writers"]
        ]
        self.writers = len(self._indexes)
        self._nodes = decode_tree(manifest, self.writers, self._new_tensor, self._new_ranks)
        self.has_ranks = any(map(is_per_rank, self._nodes))
        self.tree = Tree(self._nodes[0])
        self._files: dict[int, list[DataFile]] = {}
        self._own: dict[int, Branch] = {}
        self._opening: dict[int, threading.Lock] = {}
        self._opened: list[FileReader | None] = []
        self._close = weakref.finalize(self, _close_all, self._opened)

    def _new_tensor(self, spec: Spec, layout: int | Layout) -> Tensor:
        return (
            StoredTensor(self, spec, layout) if isinstance(layout, int) else StoredTiles(self, spec, layout)
        )

    def _new_ranks(self, key: str, ranks: Sequence[int]) -> Node:
        return RankBranch(ranks, self.writers, partial(self._own_node, key))

    def _own_node(self, key: str, rank: int) -> Node:
        with self.reporting():
            self.files_of(rank)
            if rank not in self._own or key not in self._own[rank].children:
                raise BadFile(f"{names.index_name(self.save_id, rank)} lacks {key!r}")
        node: Node = self._own[rank].children[key]
        return node

    def hold_files(self) -> bool:
        """Opens the first writer's files, and says whether they are all there."""
        try:
            return not self._indexes or all(file.handle for file in self.files_of(0))
        except BadFile:
            return False

    def close(self) -> None:
        self._close()
        # Tensors refer to their reader. Without the way back, they are freed as soon as they are dropped.
        self._nodes, self._own, self.tree = [], {}, Tree(Value(None))
        for file in chain(*self._files.values()):
            file.tensors = ()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        if not self._close.alive:
            raise CheckpointError(f"The source {self._folder} has been closed. Open it again.")
        try:
            yield
        except BadFile as bad:
            # Only the first writer's files are held open from the start.
            if self.writers > 1 and peek_id(self._folder) != self.save_id:
                raise NotFoundError(
                    f"The checkpoint {self._folder} was replaced or deleted while it was open. Open it again."
                ) from None
            raise damaged(self._folder, self._describe(bad.finding, bad.tensors)) from None

    def _describe(self, finding: str, tensors: Sequence[Any], limit: int = 8) -> str:
        known: Mapping[Any, str] = self._keys_at_hand() if self.has_ranks else self.tree.keys
        keys = list(dict.fromkeys(known.get(tensor.whole or tensor, "?") for tensor in tensors))
        return f"{finding}, which affects {first_few(keys, limit)}" if keys else finding

    def _keys_at_hand(self) -> dict[Node, str]:
        """Without reading any further index."""
        roots = (self.tree.root, *self._own.values())
        every_edge = [each for root in roots for each in common_edges(root, RankBranch.__instancecheck__)]
        return {node: key for key, node in reversed(every_edge)}

    def pieces(self, tensor: StoredTensor) -> list[Piece]:
        if tensor.writer not in self._files:
            self.files_of(tensor.writer)
        if not tensor.pieces:
            raise BadFile(f"{names.index_name(self.save_id, tensor.writer)} lacks a tensor", [tensor])
        return tensor.pieces

    def files_of(self, writer: int) -> list[DataFile]:
        with self._opening.setdefault(writer, threading.Lock()):
            if writer not in self._files:
                self._files[writer] = self._read_index(writer)
            return self._files[writer]

    def index_of(self, writer: int) -> bytearray:
        name = names.index_name(self.save_id, writer)
        try:
            data = self._folder.read(name)
        except FileNotFoundError:
            raise BadFile(f"{name} is missing") from None
        if (len(data), checksum(data)) != self._indexes[writer]:
            raise BadFile(f"{name} fails its checksum")
        return data

    def _read_index(self, writer: int) -> list[DataFile]:
        name, data = names.index_name(self.save_id, writer), self.index_of(writer)
        files = []
        with parsing(self._folder, name):
            index = json.loads(data)
            nodes = self._nodes + self._own_nodes(index["own"], writer) if "own" in index else self._nodes
            owners = [_tensors_in(record, nodes, writer) for record in index["files"]]
            for tensor in chain(*owners):
                tensor.pieces = []
            for number, record in enumerate(index["files"]):
                files.append(self._open(names.data_name(self.save_id, writer, number), record))
                _place_pieces(files[-1], record, owners[number])
            for tensor in chain(*owners):
                size, spec = tensor.pieces[-1][1], tensor.spec
                if size != spec.nbytes:
                    require(spec.dtype == STRING and size > spec.nbytes, "a tensor has the wrong size")
        return files

    def _own_nodes(self, described: Any, writer: int) -> list[Node]:
        nodes = decode_tree(described, self.writers, self._new_tensor, None)
        if not isinstance(nodes[0], Branch):
            raise ValueError("a writer's own tree has no branch as its root")
        self._own[writer] = nodes[0]
        return nodes

    def _open(self, name: str, record: Any) -> DataFile:
        file = DataFile(self._folder, name, record)
        # A process may have only about a thousand files open.
        if file.handle and len(self._opened) >= _MOST_OPEN_FILES and not self._folder.is_remote:
            file.handle = Reopening(self._folder, name, file.handle)
        self._opened.append(file.handle)
        return file

    def check(self, tensors: Sequence[StoredTensor]) -> None:
        with self.reporting():
            self._ask([partial(self.files_of, writer) for writer in {tensor.writer for tensor in tensors}])
            files = {piece[2]: None for tensor in tensors for piece in self.pieces(tensor)}
            self._ask([file.check_once for file in files])

    def _ask(self, requests: list[Task]) -> None:
        """Side by side where each is a wait for a server."""
        if self._folder.is_remote:
            run_tasks(requests)
        else:
            for request in requests:
                request()

    def reads(self, pairs: Sequence[tuple[StoredTensor, Sink]]) -> list[Task]:
        with self.reporting():
            wanted = [(tensor, self.pieces(tensor), sink) for tensor, sink in pairs]
            if self._folder.is_remote:
                announce(piece for _, pieces, _ in wanted for piece in pieces)
        return [partial(self._reported, task) for task in read_tasks(wanted)]

    def _reported(self, task: Task) -> None:
        with self.reporting():
            task()

    def _check_whole(self) -> None:
        for entry in self.tree.keys:
            if isinstance(entry, Tensor):
                entry.store.check([entry])

    def verify(self) -> None:
        found: list[BadFile] = []
        tasks: list[Task] = []
        for writer in range(self.writers):
            try:
                tasks += [partial(_verify_file, file, found) for file in self.files_of(writer)]
            except BadFile as bad:
                found.append(bad)
        with self.reporting():
            run_tasks(tasks)
        if not found:  # that the indexes have all that the manifest names
            self._check_whole()
        affected: dict[str, list[Tensor]] = defaultdict(list)
        for each in found:
            affected[each.finding] += each.tensors
        if affected:
            raise damaged(self._folder, *(self._describe(*item, 1000) for item in sorted(affected.items())))


def _tensors_in(record: Any, nodes: list[Any], writer: int) -> list[StoredTensor]:
    """The tensor or the tile of each piece in a file."""
    require(min(record["nodes"], default=0) >= 0, "a node's number is negative")
    tensors = [nodes[number] for number in record["nodes"]]
    for at, tile in enumerate(record.get("tiles", ())):
        if tile is not None:
            tensors[at] = tensors[at].tile(Region(*map(tuple, tile)), writer)
    require(all(each.writer == writer for each in tensors), "a tensor is another writer's")
    return tensors


def _place_pieces(file: DataFile, record: Any, owners: list[StoredTensor]) -> None:
    """Tells each tensor where its bytes are, and checks that the index is consistent."""
    offset, chunk = file.header_size, 0
    numbers = [offset, *record["starts"], *file.sizes]
    require(set(map(type, numbers)) == {int} and min(numbers) >= 0, "a size is impossible")
    file.tensors = owners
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
