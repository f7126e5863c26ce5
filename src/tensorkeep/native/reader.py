"""Opens a checkpoint: its manifest at once, and each writer's index when it is needed."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

from tensorkeep.errors import NotFoundError, first_few
from tensorkeep.native import documents, names, plain
from tensorkeep.native.checks import CHECKSUM_BYTES, checksum, damaged, parsing, require
from tensorkeep.native.data_reader import DataFile
from tensorkeep.native.manifest import FORMAT, Manifest, peek_id, read_manifest
from tensorkeep.native.nodes import decode_tree
from tensorkeep.native.scheduling import read_tasks
from tensorkeep.native.stored import PieceStore, StoredTensor, StoredTiles
from tensorkeep.storage import FileReader, Folder
from tensorkeep.storage.open_files import Damage, OpenFiles, announce
from tensorkeep.tree.dtypes import STRING
from tensorkeep.tree.entry import Sink, Spec, Tensor, Value
from tensorkeep.tree.layouts import Layout
from tensorkeep.tree.nodes import Branch, Node, Tree
from tensorkeep.tree.ranks import RankBranch, common_edges, is_per_rank
from tensorkeep.tree.regions import Region
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.threads import Task, run_tasks


def open_checkpoint(folder: Folder) -> StoredCheckpoint:
    """Opens the checkpoint in the folder. If a save replaces it meanwhile, the new one is opened."""
    manifest = read_manifest(folder)
    while True:
        with parsing(folder, names.MANIFEST):
            reader = Reader(folder, manifest)
            metadata = dict(plain.decode(manifest["metadata"]))
        # Files are also missing when a save has just replaced them, which is no damage.
        if reader.hold_files() or (latest := read_manifest(folder))["id"] == manifest["id"]:
            return StoredCheckpoint(reader.tree, reader, format=FORMAT, path=str(folder), metadata=metadata)
        reader.close()
        manifest = latest


class Reader(PieceStore):
    """The store of an open checkpoint in our own format. It finds each tensor's bytes by the indexes."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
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
        # Each save gives its files new names, so no file is ever rewritten.
        self._open_files = OpenFiles(str(folder), may_be_rewritten=False)

    def _new_tensor(self, spec: Spec, layout: int | Layout) -> Tensor:
        if isinstance(layout, int):
            return StoredTensor(self, spec, layout)
        return StoredTiles(self, spec, layout)

    def _new_ranks(self, key: str, ranks: Sequence[int]) -> Node:
        return RankBranch(ranks, self.writers, partial(self._own_node, key))

    def _own_node(self, key: str, rank: int) -> Node:
        """Returns what a rank has stored for itself under `key`."""
        with self.reporting():
            self.files_of(rank)
            if rank not in self._own or key not in self._own[rank].children:
                raise Damage(f"{names.index_name(self.save_id, rank)} lacks {key!r}")
        node: Node = self._own[rank].children[key]
        return node

    def hold_files(self) -> bool:
        """Opens the first writer's files, and says whether they are all there."""
        try:
            return not self._indexes or all(file.handle for file in self.files_of(0))
        except Damage:
            return False

    def close(self) -> None:
        self._open_files.close()
        # Tensors refer to their reader. Breaking that cycle frees them as soon as they are dropped.
        self._nodes, self._own, self.tree = [], {}, Tree(Value(None))
        for file in chain(*self._files.values()):
            file.tensors = ()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        self._open_files.check_open()
        try:
            yield
        except Damage as bad:
            # Only the first writer's files are held open from the start, so another's may be gone without any
            # damage.
            if self.writers > 1 and peek_id(self.folder) != self.save_id:
                raise NotFoundError(
                    f"The checkpoint {self.folder} was replaced or deleted while it was open. Open it again."
                ) from None
            raise damaged(self.folder, self._describe(bad.finding, bad.tensors)) from None

    def _describe(self, finding: str, tensors: Sequence[Any], limit: int = 8) -> str:
        """Adds the keys of the affected tensors to a finding."""
        known: Mapping[Any, str] = self._keys_at_hand() if self.has_ranks else self.tree.keys
        keys = list(dict.fromkeys(known.get(tensor.whole or tensor, "?") for tensor in tensors))
        return f"{finding}, which affects {first_few(keys, limit)}" if keys else finding

    def _keys_at_hand(self) -> dict[Node, str]:
        """Returns the keys of the nodes that are known without reading any further index."""
        roots = (self.tree.root, *self._own.values())
        every_edge = [each for root in roots for each in common_edges(root, RankBranch.__instancecheck__)]
        return {node: key for key, node in reversed(every_edge)}

    def locate(self, tensor: StoredTensor) -> DataFile:
        if tensor.writer not in self._files:
            self.files_of(tensor.writer)
        if tensor.file is None:
            raise Damage(f"{names.index_name(self.save_id, tensor.writer)} lacks a tensor", [tensor])
        return tensor.file

    def files_of(self, writer: int) -> list[DataFile]:
        """Returns a writer's data files. The first call reads its index and opens them."""
        with self._opening.setdefault(writer, threading.Lock()):
            if writer not in self._files:
                self._files[writer] = self._read_index(writer)
            return self._files[writer]

    def index_of(self, writer: int) -> bytearray:
        """Returns the bytes of a writer's index, checked against the manifest."""
        name = names.index_name(self.save_id, writer)
        size = self._indexes[writer][0]
        if type(size) is not int:
            raise Damage(f"{names.MANIFEST} gives no size for {name}")
        try:
            with closing(self.folder.open(name)) as file:
                is_near = file.size <= max(size + 64, documents.MOST_UNCHECKED_BYTES)
                data = documents.as_written(file.read(0, file.size if is_near else 4096))
        except FileNotFoundError:
            raise Damage(f"{name} is missing") from None
        if (len(data), checksum(data)) != self._indexes[writer]:
            raise Damage(documents.finding(name, data))
        return data

    def _read_index(self, writer: int) -> list[DataFile]:
        """Opens a writer's data files, and tells each of its tensors where its pieces are."""
        name, data = names.index_name(self.save_id, writer), self.index_of(writer)
        files = []
        with parsing(self.folder, name):
            index = json.loads(data)
            nodes = self._nodes + self._own_nodes(index["own"], writer) if "own" in index else self._nodes
            owners = [_tensors_in(record, nodes, writer) for record in index["files"]]
            for tensor in chain(*owners):
                tensor.file, tensor.further = None, ()
            for number, record in enumerate(index["files"]):
                data_name = names.data_name(self.save_id, writer, number)
                files.append(DataFile(data_name, record, self._open(data_name)))
                _place_pieces(files[-1], owners[number])
            for tensor in chain(*owners):
                size, spec = _placed_bytes(tensor), tensor.spec
                if size != spec.nbytes:
                    require(spec.dtype == STRING and size > spec.nbytes, "a tensor has the wrong size")
        return files

    def _own_nodes(self, described: Any, writer: int) -> list[Node]:
        """Decodes the tree of what a rank has stored for itself."""
        nodes = decode_tree(described, self.writers, self._new_tensor, None)
        if not isinstance(nodes[0], Branch):
            raise ValueError("a writer's own tree has no container as its root")
        self._own[writer] = nodes[0]
        return nodes

    def _open(self, name: str) -> FileReader | None:
        """Opens a data file at once, so that its values outlive the checkpoint. Returns `None` if missing."""
        with suppress(FileNotFoundError):
            return self._open_files.open(self.folder, name)
        return None

    def check(self, tensors: Sequence[StoredTensor]) -> None:
        with self.reporting():
            writers = {tensor.writer for tensor in tensors}
            self._run_requests([partial(self.files_of, writer) for writer in writers])
            files: dict[DataFile, None] = {}
            for tensor in tensors:
                files[self.locate(tensor)] = None
                for piece in tensor.further:
                    files[piece[2]] = None
            self._run_requests([file.check_once for file in files])

    def _run_requests(self, requests: list[Task]) -> None:
        """Runs the requests: side by side if each waits for a server, and otherwise one by one."""
        run_tasks(requests, on_threads=self.folder.is_remote)

    def reads(self, pairs: Sequence[tuple[StoredTensor, Sink]]) -> list[Task]:
        with self.reporting():
            for tensor, _ in pairs:
                self.locate(tensor)
            if self.folder.is_remote:
                announce(
                    (file.check_size(), offset, stop - start)
                    for tensor, _ in pairs
                    for start, stop, file, offset, _ in tensor.pieces
                )
        return [partial(self._reported, task) for task in read_tasks(pairs)]

    def _reported(self, task: Task) -> None:
        with self.reporting():
            task()

    def _check_indexes_are_complete(self) -> None:
        """Raises if the manifest names a tensor or a tile that its writer's index lacks."""
        entries = self.tree.keys
        with self.reporting():
            for entry in entries:
                if isinstance(entry, StoredTensor):
                    self.locate(entry)
                elif isinstance(entry, StoredTiles):
                    for tile in entry.all_tiles():
                        self.locate(tile)

    def verify(self, share: slice = slice(None)) -> None:
        """Reads every byte that a `share` of the writers has written. By default that is all of them."""
        found: list[Damage] = []
        tasks: list[Task] = []
        for writer in range(self.writers)[share]:
            try:
                tasks += [partial(_verify_file, file, found) for file in self.files_of(writer)]
            except Damage as bad:
                found.append(bad)
        with self.reporting():
            run_tasks(tasks)
        if not found:
            self._check_indexes_are_complete()
        affected: dict[str, list[Tensor]] = defaultdict(list)
        for each in found:
            affected[each.finding] += each.tensors
        if affected:
            raise damaged(self.folder, *(self._describe(*item, 1000) for item in sorted(affected.items())))


def _tensors_in(record: Any, nodes: list[Any], writer: int) -> list[StoredTensor]:
    """Returns the tensor or the tile that each piece in a file belongs to."""
    require(min(record["nodes"], default=0) >= 0, "a node's number is negative")
    tensors = [nodes[number] for number in record["nodes"]]
    for at, tile in enumerate(record.get("tiles", ())):
        if tile is not None:
            tensors[at] = tensors[at].tile(Region(*map(tuple, tile)), writer)
    require(all(each.writer == writer for each in tensors), "a tensor is another writer's")
    return tensors


def _place_pieces(file: DataFile, owners: list[StoredTensor]) -> None:
    """Tells each tensor where its bytes are, and checks that the index is consistent."""
    offset = chunk = 0
    numbers = [file.header_size, *file.starts, *file.sizes]
    require(set(map(type, numbers)) == {int} and min(numbers) >= 0, "a size is impossible")
    file.tensors = owners
    chunks = len(file.checksums) / CHECKSUM_BYTES
    for number, (tensor, start, size) in enumerate(zip(owners, file.starts, file.sizes, strict=True)):
        step = tensor.spec.chunk_bytes
        if chunk <= chunks:  # If not, the file is refused below, and its numbers may be too large for these.
            file.offsets.append(offset)
            file.first_chunks.append(chunk)
        if start or tensor.file:
            require(start == _placed_bytes(tensor) and start % step == 0, "a tensor's pieces do not join")
            tensor.further += ((start, start + size, file, file.header_size + offset, chunk),)
        else:
            tensor.file, tensor.number = file, number
        offset += size
        chunk -= -size // step
    require(chunk == chunks, "the checksums do not cover the file")
    file.size = file.header_size + offset


def _placed_bytes(tensor: StoredTensor) -> int:
    """Returns how many of the tensor's bytes have been placed so far."""
    if tensor.file and not tensor.further:
        return tensor.file.sizes[tensor.number]
    return tensor.further[-1][1]


def _verify_file(file: DataFile, found: list[Damage]) -> None:
    """Reads a file chunk by chunk, and adds all of its damage to `found`."""
    try:
        file.check_header()
    except Damage as bad:
        found.append(bad)
        if bad.tensors:  # The whole file is missing or cut short.
            return
    offset, scratch = file.header_size, memoryview(b"")
    for tensor, size, first_chunk in zip(file.tensors, file.sizes, file.first_chunks, strict=True):
        step = tensor.spec.chunk_bytes
        if len(scratch) < min(size, step):
            scratch = memoryview(bytearray(min(size, step)))
        for chunk, at in enumerate(range(0, size, step), first_chunk):
            try:
                file.read(offset + at, chunk, [(scratch[: min(step, size - at)], step)])
            except Damage as bad:
                found.append(bad)
        offset += size
