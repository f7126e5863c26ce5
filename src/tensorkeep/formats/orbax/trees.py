"""Reads one pytree. Its structure is in `_METADATA`, or in early releases in the aggregate file.

The aggregate file is a Flax file that holds the small values itself, and a placeholder for each other one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats import flax
from tensorkeep.formats.common import documents, limits
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.tensors import Unreadable
from tensorkeep.formats.orbax import runs
from tensorkeep.formats.orbax.arrays import Array, array_named
from tensorkeep.formats.orbax.stores import Store, store_in
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, children_of, edges
from tensorkeep.util.threads import run_tasks

_SEQUENCE = 1  # the type of a key that is a position
_STRINGS = "_strings.json"
_ARRAY_RECORDS = "array_metadatas"


class _Nothing(Value):
    """`None`, which Orbax also writes for an empty named tuple, such as Optax's `EmptyState`."""

    __slots__ = ()
    is_placeholder = True

    def __init__(self) -> None:
        super().__init__(None)


_EMPTY: dict[str, Callable[[], Node]] = {
    "None": _Nothing,
    "NamedTuple": _Nothing,
    "Dict": lambda: Branch("dict", {}),
    "List": lambda: Branch("list", {}),
    "Tuple": lambda: Branch("tuple", {}),
}


class _Apart(Value):
    """A placeholder of the aggregate file. Its value is the name of an array."""

    __slots__ = ()


class TreeReader:
    """Reads the tree in one folder."""

    def __init__(self, files: Files, at: Location) -> None:
        self._files, self._at = files, at
        self._names = set(at.names or ())
        self._record: dict[str, Any] = {}
        self._arrays: dict[str, Array] = {}
        if runs.TREE_METADATA in self._names:
            files.open(at.inside(runs.TREE_METADATA))
            self._record = documents.parsed_file(at.inside(runs.TREE_METADATA))
        self.custom_metadata = self._record.get("custom_metadata")

    def root(self) -> Node:
        """Returns the tree, and opens the files of its arrays."""
        if runs.TREE_METADATA in self._names:
            root = self._from_metadata()
        elif self._aggregate is not None:
            root = self._from_aggregate(self._aggregate)
        else:
            raise Damage(f"the {runs.TREE_METADATA} of {self._at.name} is missing")
        is_remote = self._at.folder.is_remote
        if self._arrays and (self._store.reuses_names or not is_remote):
            run_tasks([each.hold_files for each in self._arrays.values()], on_threads=is_remote)
        return root

    @cached_property
    def _store(self) -> Store:
        return store_in(self._files, self._at, self._record.get("use_ocdbt"))

    @cached_property
    def _aggregate(self) -> Node | None:
        at = self._at.inside(runs.AGGREGATE)
        if runs.AGGREGATE not in self._names or at.head is None:  # A lone array's folder has that name too.
            return None
        return flax.tree_in(self._files, self._files.open(at), _Apart)

    def _from_aggregate(self, node: Node) -> Node:
        """Returns a node of the aggregate file, with arrays for its placeholders."""
        if name := node.value if type(node) is _Apart else _name_in_spec(node):
            return self._array(name, {})
        if isinstance(node, Branch):
            node.children = {name: self._from_aggregate(child) for name, child in node.children.items()}
        return _Nothing() if type(node) is Value and node.value is None else node

    def _from_metadata(self) -> Node:
        top = Branch("dict", {"": None})
        for leaf in self._record["tree_metadata"].values():
            limits.check_nesting(len(leaf["key_metadata"]))
            path = [str(step["key"]) for step in leaf["key_metadata"]]
            parent, name = top, ""
            for text, step in zip(path, leaf["key_metadata"], strict=True):
                child = parent.children.get(name)
                if not isinstance(child, Branch) or not child.children:
                    _require_vacant(child, path)
                    child = Branch("list" if step["key_type"] == _SEQUENCE else "dict", {})
                    parent.children[name] = child
                parent, name = child, int(text) if child.kind == "list" else text  # type: ignore[assignment]
            node = self._leaf(path, leaf["value_metadata"])
            # A partial save may leave the record of an empty node beside those of its later children.
            if parent.children.get(name) is None or not _is_vacant(node):
                _require_vacant(parent.children.get(name), path)
                parent.children[name] = node
        root: Node = top.children[""] or Branch("dict", {})
        for _, each in list(edges(root, "")):
            if isinstance(each, Branch) and each.kind == "list":
                each.children = dict(sorted(each.children.items()))
                if list(each.children) != list(range(len(each.children))):  # Early releases left out `None`.
                    each.kind = "dict"
        return root

    def _leaf(self, path: list[str], record: dict[str, Any]) -> Node:
        name, kind = ".".join(path), record["value_type"]
        inline = self._aggregate
        for step in path if inline else ():
            children = children_of(inline)
            inline = children.get(step) or children.get(int(step) if step.isdecimal() else step)
        if inline is not None and type(inline) is not _Apart:
            return self._from_aggregate(inline)
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if record.get("skip_deserialize"):
            raise Damage(f"{name!r:.200} belongs in the file {runs.AGGREGATE}, which is missing or lacks it")
        if kind == "string" or kind.endswith(".StringLeafHandler"):
            return Value(self._string(name))
        if kind == "scalar" or kind.endswith(".ScalarLeafHandler"):
            array = self._array(name, {})
            return Value(array.read().item()) if isinstance(array, Array) and not array.shape else array
        if kind == "jax.Array" or kind.endswith(".ArrayLeafHandler"):
            return self._array(name, {"framework": "jax"} | self._key_traits.get(name, {}))
        if kind == "np.ndarray" or kind.endswith(".NumpyLeafHandler"):
            return self._array(name, {"framework": "numpy"})
        if any(self._store.find(name, file) for file in (".zarray", "zarr.json")):
            return self._array(name, {})
        return Unreadable(
            self._files,
            f"a program's own handler has stored it, as the type {kind!r:.80}. Restore it with that program, "
            "or leave it out",
        )

    def _array(self, name: str, traits: dict[str, Any]) -> Node:
        if name in self._arrays:  # Orbax gives {"a.b": x} and {"a": {"b": y}} one name.
            raise Damage(f"two of its arrays were written over each other, under the name {name!r:.200}")
        keeps_all = bool(self._record.get("store_array_data_equal_to_fill_value"))
        try:
            self._arrays[name] = array_named(self._files, self._store, name, traits, keeps_all)
        except UnsupportedError as error:
            if str(error).endswith("."):  # It is about the whole checkpoint.
                raise
            return Unreadable(self._files, str(error))
        return self._arrays[name]

    @cached_property
    def _strings(self) -> Any:
        return documents.parsed_file(self._at.inside(_STRINGS))

    def _string(self, name: str) -> str:
        """Returns a string. Its name has been taken for a JSON pointer, in which "/" and "~" are special."""
        found = self._strings
        for step in [name] if name in found else name.split("/"):
            found = found.get(step if step in found else step.replace("~1", "/").replace("~0", "~"), {})
        if type(found) is not str:
            raise Damage(f"{_STRINGS} lacks {name!r:.200}")
        return found

    @cached_property
    def _key_traits(self) -> dict[str, dict[str, str]]:
        """The traits of the arrays that are typed random keys. Each process has recorded the same."""
        folder, traits = self._at.inside(_ARRAY_RECORDS), {}
        for file in [name for name in folder.names or () if name.startswith("process_")][:1]:
            for each in documents.parsed_file(folder.inside(file))["array_metadatas"]:
                record = each["array_metadata"]
                if impl := (record.get("ext_metadata") or {}).get("random_key_impl"):
                    # Some releases of JAX spell it as in "PRNGSpec('rbg')".
                    traits[record["param_name"]] = {"key_impl": re.findall(r"\w+", impl)[-1]}
        return traits


def _is_vacant(node: Node | None) -> bool:
    return node is None or type(node) is _Nothing or (isinstance(node, Branch) and not node.children)


def _require_vacant(node: Node | None, path: list[str]) -> None:
    if not _is_vacant(node):
        raise Damage(f"{runs.TREE_METADATA} has two values at {'/'.join(path)!r:.200}")


def _name_in_spec(node: Node) -> str | None:
    """Returns the name of the array that a tensorstore spec stands for, as in T5X and the first Orbax.

    Only the last part of its path is used, so that the array is looked for in this folder alone.
    """
    driver = children_of(node).get("driver")
    path = children_of(children_of(node).get("kvstore")).get("path")
    if isinstance(driver, Value) and driver.value == "zarr" and isinstance(path, Value):
        return str(path.value).rstrip("/").rpartition("/")[2]
    return None
