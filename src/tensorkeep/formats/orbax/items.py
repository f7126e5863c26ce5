"""Makes one tree of a step's items, each of which is a folder that one of Orbax's handlers wrote."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tensorkeep.formats.common import documents, limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.tensors import BlobTensor
from tensorkeep.formats.orbax import runs
from tensorkeep.formats.orbax.trees import TreeReader
from tensorkeep.formats.pickles.keys import tell_keys_apart
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import Entry, Spec, Value
from tensorkeep.tree.nodes import Branch, Node, edges
from tensorkeep.tree.stored import StoredCheckpoint

_UNNAMED = ("default", "pytree")  # what Orbax calls the item of a user who has given it no name
_METRICS = "metrics"  # a name that the managers keep for themselves
_JSON_FILES = ("metadata", "data.json", _METRICS)
_BOOKKEEPING = (runs.STEP_METADATA, "commit_success.txt", "orbax.checkpoint", "descriptor")
_TREE_HANDLER = re.compile(r"\.(Base)?(PyTree|Standard)(Checkpoint)?Handler$")
_ARRAY_FILES = {".zarray", "zarr.json", "array_metadatas", "ocdbt.process_0"}
_MOST_LEVELS = 8


def read(files: Files, at: Location) -> StoredCheckpoint:
    """Opens a step, or an item by itself."""
    reader = _ItemReader(files)
    root = reader.item(at)
    metadata = reader.metadata
    aliases: dict[str, Entry] = {}
    if isinstance(root, Branch) and not runs.is_tree(at):
        # The tree is what Orbax would restore. The keys that the folders' names suggest work as well.
        items = root.children
        if len(items) > 1 and _METRICS in reader.json_items:
            aliases |= _entries(items.pop(_METRICS), _METRICS)
            metadata.setdefault(_METRICS, reader.json_items[_METRICS])
        if len(items) == 1 and (name := next(iter(items))) in _UNNAMED:
            root = items[name]
            aliases |= _entries(root, name)
    tell_keys_apart(root, lambda size: None)
    return files.source(root, metadata, aliases)


def _entries(node: Node, key: str) -> dict[str, Entry]:
    return {key: each for key, each in edges(node, key) if isinstance(each, Entry)}


def _is_item(at: Location, is_in_step: bool) -> bool:
    """Says whether to read a name. Outside a step, a folder beside a tree may be anything, such as data."""
    names = {*runs.names_in(at)} - {*_BOOKKEEPING}
    return bool(names) and (is_in_step or runs.is_tree(at) or names <= {*_JSON_FILES})


class _ItemReader:
    """Reads items, and gathers the user's metadata on the way."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.metadata: dict[str, Any] = {}
        self.json_items: dict[str, Any] = {}
        """What the step's own JSON items hold, by name."""

    def item(self, at: Location, handler: Any = None, depth: int = 0) -> Node:
        """Returns the tree of a folder. `handler` is the class that the step says has written it."""
        if depth > _MOST_LEVELS:  # Links could lead on for ever.
            raise Damage(f"{at.name} lies over {_MOST_LEVELS} folders deep")
        if runs.STEP_METADATA in (at.names or ()):
            record = documents.parsed_file(at.inside(runs.STEP_METADATA))
            handler = record.get("item_handlers") or handler
            self._note(record.get("custom_metadata"))
            self._note({_METRICS: record[_METRICS]} if record.get(_METRICS) else None)
        if runs.is_tree(at):
            tree = TreeReader(self._files, at)
            root = tree.root()
            self._note(tree.custom_metadata)
            return root
        names = [name for name in at.names or () if name not in _BOOKKEEPING]
        if _ARRAY_FILES.intersection(names) or (type(handler) is str and _TREE_HANDLER.search(handler)):
            raise Damage(f"the {runs.TREE_METADATA} of a tree is missing, at or above {at.name}")
        names = [name for name in names if not name.startswith(".")]
        if type(handler) is dict:
            return self._named_items(at, handler, depth)
        if not names:
            raise Damage(f"{at.name} has none of its files")
        file = at.inside(names[0])
        if len(names) == 1 and file.names is None and (file.name in _JSON_FILES or "Json" in str(handler)):
            self._files.open(file)
            value = documents.parsed_file(file, documents.MOST_NODES)
            if depth == 1:
                self.json_items[at.name] = value
            return documents.tree_of(value)
        if depth == 0 and handler is None:  # An early step does not list its items, but each is a folder.
            is_step = at.folder.name[-1:].isdigit() or runs.STEP_METADATA in (at.names or ())
            names = [name for name in names if _is_item(at.inside(name), is_step)]
        limits.check_entries(len(names))
        return Branch("dict", {name: self._file_or_item(at.inside(name), depth) for name in names})

    def _note(self, custom: Any) -> None:
        if custom is not None:
            self.metadata = (custom if type(custom) is dict else {"custom_metadata": custom}) | self.metadata

    def _named_items(self, at: Location, handlers: dict[str, Any], depth: int) -> Node:
        items = {}
        for name in sorted({*handlers, *{_METRICS}.intersection(at.names or ())} - {*_BOOKKEEPING}):
            if name not in (at.names or ()):
                raise Damage(f"its item {name!r:.80} is missing (each other item's folder opens by itself)")
            items[name] = self.item(at.inside(name), handlers.get(name), depth + 1)
        return Branch("dict", items)

    def _file_or_item(self, at: Location, depth: int) -> Node:
        """Returns the node for a name in the folder of any other handler, such as Grain's or a proto's."""
        if at.names is not None:
            return self.item(at, None, depth + 1) if at.names else Branch("dict", {})
        file = self._files.open(at)
        blob = Blob(file, 0, file.size)
        if at.name.endswith(".json"):
            return documents.tree_of(documents.parsed(blob, at.name, documents.MOST_NODES))
        if at.name.endswith((".pbtxt", ".txt")) and file.size <= documents.MOST_NODES:
            return Value(blob.read().decode(errors="surrogateescape"))
        return BlobTensor(self._files, Spec(np.dtype(np.uint8), (file.size,)), blob)
