"""Opens a checkpoint that `TrainerMixin` has written, as one tree with the weights in their places."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensorkeep.catalog.trainer.record import NAME, STATE, CheckedFile, Record, read_record
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.formats import safetensors
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.common.location import Location
from tensorkeep.native.names import MANIFEST
from tensorkeep.native.reader import Reader, open_checkpoint
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, Tree, join
from tensorkeep.tree.ranks import common_edges, is_per_rank, replaced
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.threads import run_tasks

FORMAT = "trainer"
MODEL = "model"

# The roles of the branches that stand for tensors of the model which are not stored with the rest.
_IN_FILE, _BASE = "in_file", "base"


def in_file(file: str, name: str) -> Branch:
    """Returns the node that stands for a tensor of a safetensors file in the checkpoint's folder."""
    return Branch("dict", {"file": Value(file), "name": Value(name)}, {"role": _IN_FILE})


def of_base(sample: str) -> Branch:
    """Returns the node that stands for a weight of an adapter's base model, which is not stored."""
    return Branch("dict", {"sample": Value(sample)}, {"role": _BASE})


def with_model(root: Branch, changes: dict[Node, Node | None]) -> Branch:
    """Returns the tree with some nodes of its model replaced. All else stays the same objects."""
    return Branch(root.kind, root.children | {MODEL: replaced(root.children[MODEL], changes)}, root.notes)


def recognises(at: Location) -> bool:
    """Says whether this is such a checkpoint, whole or not."""
    names = at.names or ()
    return NAME in names or (STATE in names and "trainer_state.json" in names)


class TrainerFiles(Files):
    """The store of such a checkpoint. The tensors of its subfolder keep their own."""

    def __init__(self, at: Location) -> None:
        super().__init__(at, FORMAT)
        self.unchecked = None
        self.record: Record = read_record(at.folder)
        self.base: dict[str, str] = {}
        """The sample of each weight of the base model, by its key."""
        self.notes: dict[str, Any] = {}
        """What the subfolder's metadata says of the Trainer's loop."""
        self._files: dict[str, CheckedFile] = {}

    def read(self) -> StoredCheckpoint:
        """Opens the subfolder and the files of weights, and puts them together."""
        try:
            state = open_checkpoint(self.at.folder.child(STATE))
        except NotFoundError:
            raise Damage(f"{STATE}/{MANIFEST} is missing") from None
        self.on_close(state.close)
        assert isinstance(state.store, Reader)
        self._state = store = state.store
        if store.save_id != self.record.save_id:
            raise Damage(f"its folder {STATE} belongs to another checkpoint")
        self.save_id, self.writers, self.has_ranks = store.save_id, store.writers, store.has_ranks
        root: Any = state.tree.root
        changes, spared = self._stand_ins(root.children[MODEL])
        self.time, self._tree = store.time, Tree(with_model(root, changes))
        self._tree.spared, self._tree.weights = spared, MODEL
        self.notes = state.metadata
        return StoredCheckpoint(self._tree, self, format=FORMAT, path=str(self.at), metadata={})

    def _stand_ins(self, model: Node) -> tuple[dict[Node, Node | None], set[str]]:
        """Returns what replaces each stand-in, and all keys of the weights that are not stored."""
        changes: dict[Node, Node | None] = {}
        tensors: dict[str, Any] = {}
        for key, node in common_edges(model):
            if is_per_rank(node):
                changes[node] = node
            elif isinstance(node, Branch) and node.role == _IN_FILE:
                file, name = node.children["file"].value, node.children["name"].value
                if file not in tensors:
                    tensors[file] = safetensors.contents_of(self, self._file(file))[0]
                changes[node] = tensors[file][name]
            elif isinstance(node, Branch) and node.role == _BASE:
                changes[node], self.base[join(MODEL, key)] = None, node.children["sample"].value
        return changes, set(self.base)

    def _file(self, name: str) -> CheckedFile:
        if name not in self._files:
            file: File = self.open(self.at.inside(NAME).named(name))
            self._files[name] = CheckedFile(file, self.record.files[name])
        return self._files[name]

    def check_other_files(self) -> None:
        with self.reporting():
            for name in self.record.files:
                self._file(name)

    def verify(self, share: slice = slice(None)) -> None:
        """Reads every byte. Ranks may divide that work: each then gives a `share` of the files."""
        damage: list[str] = []

        def attempt(name: str | None) -> None:
            try:
                with self.reporting():
                    self._state.verify(share) if name is None else self._file(name).verify()
            except CorruptError as error:
                damage.append(str(error))

        run_tasks([partial(attempt, name) for name in sorted(self.record.files)[share]])
        attempt(None)
        if damage:
            raise CorruptError("\n".join(sorted(damage)))


def read(at: Location) -> StoredCheckpoint:
    """Opens the checkpoint. Its store is a `TrainerFiles`."""
    files = TrainerFiles(at)
    with files.parsing():
        return files.read()
