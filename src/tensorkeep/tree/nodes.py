"""The branches of a tree, and how the keys of its nodes are spelled and looked up.

A node may hang under several branches, or under itself. Its first path is its key; the others are aliases.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Container, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.tree.entry import Entry, Tensor, Value
from tensorkeep.tree.values import Symbol, thaw

MOST_LEVELS = 150  # far beyond any model, and within Python's limit on recursion


class Branch:
    """A container of nodes. `kind` names the plain type that it reads back as; `notes` say what it was."""

    __slots__ = ("children", "kind", "notes")

    def __init__(self, kind: str, children: dict[Any, Any], notes: dict[str, Any] | None = None) -> None:
        self.kind = kind
        self.children = children
        self.notes = notes or {}

    @property
    def role(self) -> str | None:
        """What kind of object it was (see `roles.py`), or `None` for a plain container."""
        role: str | None = self.notes.get("role")
        return role


Node = Branch | Entry


def role_of(node: object) -> str | None:
    """Returns the role of a branch, and `None` for anything else."""
    return node.role if isinstance(node, Branch) else None


def join(key: str, name: Any) -> str:
    """Returns the key of the child `name` of the branch at `key`."""
    if type(name) is not str and not (type(name) is int and -(2**63) < name < 2**63):
        name = name.name if type(name) is Symbol else _spell(thaw(name))
    return f"{key}/{name}" if key else str(name)


def _spell(name: Any) -> str:
    if isinstance(name, frozenset):  # A set's order differs from process to process.
        return "{" + ", ".join(sorted(map(_spell, name))) + "}"
    return hex(name) if type(name) is int and name.bit_length() > 4096 else str(name)


def lies_in(key: str, keys: Container[str]) -> bool:
    """Says whether `key` is one of `keys`, or lies beneath one."""
    while key and key not in keys:
        key = key.rpartition("/")[0]
    return key in keys


def root_key(root: Node) -> str:
    """Returns the key of the root, which is empty unless the root is a lone tensor or value."""
    if isinstance(root, Branch):
        return ""
    return "array" if root.is_tensor else "value"


def edges(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    """Yields `node` and every edge beneath it, depth first, each as a key and a node.

    A branch is entered only the first time. A very deep one is put off, because a list of linked objects also
    has a short path to each of them.
    """
    entered: set[Node] = set()
    put_off = deque([(key, node)] if isinstance(node, Branch) else [])
    yield key, node
    while put_off:
        key, branch = put_off.popleft()
        stack = [] if branch in entered else [(key, iter(branch.children.items()))]
        entered.add(branch)
        while stack:
            parent, remaining = stack[-1]
            for name, child in remaining:
                child_key = join(parent, name)
                yield child_key, child
                if isinstance(child, Branch) and child not in entered:
                    if len(stack) > MOST_LEVELS:
                        put_off.append((child_key, child))
                        continue
                    entered.add(child)
                    stack.append((child_key, iter(child.children.items())))
                    break
            else:
                stack.pop()


def _branches(root: Node) -> Iterator[Branch]:
    """Yields each branch at or beneath `root` once."""
    entered, waiting = set(), [root] if isinstance(root, Branch) else []
    while waiting:
        if (branch := waiting.pop()) not in entered:
            entered.add(branch)
            yield branch
            waiting += [child for child in branch.children.values() if isinstance(child, Branch)]


def _are_plain(names: Collection[Any]) -> bool:
    """Says whether each of a branch's names is sure to be spelled as one segment, and unlike the others."""
    kinds = set(map(type, names))
    if kinds <= {int}:
        return not names or -(2**63) < min(names) <= max(names) < 2**63
    return kinds == {str} and "" not in names and "/" not in "".join(names)


def _add_plain_keys(
    branch: Branch, start: str, keys: dict[Any, str], entered: set[Branch], levels: int
) -> bool:
    """A shortcut for `Tree.keys`. It gives up on deep trees, and where keys could collide."""
    if not levels or not _are_plain(branch.children):
        return False
    for name, child in branch.children.items():
        if not isinstance(child, Branch):
            if child not in keys and isinstance(child, Entry):
                keys[child] = f"{start}{name}"
        elif child not in entered:
            entered.add(child)
            if not _add_plain_keys(child, f"{start}{name}/", keys, entered, levels - 1):
                return False
    return True


def children_of(node: Node | None) -> Mapping[Any, Node]:
    """Returns a branch's children, or the items of a list that was stored as one value."""
    if isinstance(node, Branch):
        return node.children
    if isinstance(node, Value) and type(node.value) in (list, tuple):
        return {position: Value(item) for position, item in enumerate(node.value)}
    return {}


def kind_of(node: Node) -> str:
    """Returns the name of the plain type that the node reads back as."""
    if isinstance(node, Branch):
        return node.kind
    return type(node.value).__name__ if isinstance(node, Value) else "tensor"


def describe(node: Node) -> str:
    """Names the node for an error message, as in "float32[2, 3]" or "a module"."""
    if isinstance(node, Tensor):
        return str(node.spec)
    if isinstance(node, Value):
        return f"a plain {type(node.read()).__name__}"
    return f"a {node.notes.get('role', node.kind)}" if isinstance(node, Branch) else "an unknown object"


class Tree:
    """A root node with lookup by key. `aliases` are further spellings of keys, which are not listed."""

    spared: Collection[str] = ()
    """Keys of a state that keep their live values: a frozen base's, or those that only other ranks have."""

    weights: str | None = None
    """The child that a lone model is restored from, in a checkpoint that is also a folder of its weights."""

    def __init__(
        self, root: Node, aliases: Mapping[str, Entry] | None = None, *, omits_empty: bool = False
    ) -> None:
        self.root = root
        self.omits_empty = omits_empty  # Its format cannot record an empty dict.
        self.aliases = dict(aliases or {})

    @cached_property
    def keys(self) -> dict[Entry, str]:
        """The key of each entry, in order. Raises if two entries share a key."""
        keys: dict[Entry, str] = {}
        if isinstance(self.root, Branch) and _add_plain_keys(self.root, "", keys, {self.root}, MOST_LEVELS):
            return keys
        keys.clear()
        owners: dict[str, Entry] = {}
        for key, node in edges(self.root, root_key(self.root)):
            if isinstance(node, Entry):
                keys.setdefault(node, key)
                if owners.setdefault(key, node) is not node:
                    raise UnsupportedError(f"Two values have the one key {key!r}. Rename either of them.")
        return keys

    def check_keys(self) -> None:
        """Raises if two entries share a key. It makes `keys` only if the names could allow that."""
        if not self._has_plain_names:
            self.keys  # noqa: B018

    def keys_outside(self, nodes: Container[Node]) -> dict[Entry, str]:
        """Returns the part of `keys` for the entries that are not among `nodes`.

        Usually there are none, and then it does without `keys`, which would outweigh small tensors.
        """
        children = (child for branch in _branches(self.root) for child in branch.children.values())
        if all(each in nodes or isinstance(each, Branch) for each in chain([self.root], children)):
            self.check_keys()
            return {}
        return {entry: key for entry, key in self.keys.items() if entry not in nodes}

    @cached_property
    def _has_plain_names(self) -> bool:
        return all(_are_plain(branch.children) for branch in _branches(self.root))

    def weights_alone(self) -> Tree:
        """Returns the tree of the child that `weights` names."""
        tree = Tree(children_of(self.root)[self.weights])
        tree.spared = {key.removeprefix(f"{self.weights}/") for key in self.spared}
        return tree

    def size(self) -> int:
        """Returns the size of its tensors in bytes, without reading any. A string counts as 8 bytes."""
        return sum(entry.spec.nbytes for entry in self.keys if isinstance(entry, Tensor))

    @cached_property
    def _top(self) -> Spellings:
        top, key = Spellings(), root_key(self.root)
        if key:
            top.passing.append((key, key, self.root))
        else:
            top.nodes.append((key, self.root))
        top.passing += [(alias, alias, entry) for alias, entry in self.aliases.items()]
        return top

    def spellings(self, key: str) -> Spellings:
        """Returns all that is stored at or beneath `key`, by any path, with "." read as "/"."""
        found = self._top
        for segment in _SEPARATOR.split(key) if key else ():
            found = found.children.get(segment) or Spellings()
        return found

    def find(self, key: str) -> Node | None:
        """Returns the node that has exactly this key or alias, or `None`."""
        return next((node for spelled, node in self.spellings(key).nodes if spelled == key), None)


_SEPARATOR = re.compile(r"[./]")


class Spellings:
    """What is stored at one key, whether its segments are parted by "." or by "/".

    Its children are worked out on demand, so that cycles and huge trees cost nothing.
    """

    def __init__(self) -> None:
        self.nodes: list[tuple[str, Node]] = []  # the nodes whose keys end here
        # Each node whose flat name goes on beyond here comes with its key and the rest of that name.
        self.passing: list[tuple[str, str, Node]] = []

    @cached_property
    def children(self) -> dict[str, Spellings]:
        """What is stored beneath it, by the next segment of the key."""
        onward = list(self.passing)
        for key, node in self.nodes:
            onward += [(join(key, name), join("", name), child) for name, child in children_of(node).items()]
        children: dict[str, Spellings] = {}
        for key, name, node in onward:
            segment, *rest = _SEPARATOR.split(name, maxsplit=1)
            step = children.get(segment) or children.setdefault(segment, Spellings())
            if rest:
                step.passing.append((key, rest[0], node))
            else:
                step.nodes.append((key, node))
        return children

    @cached_property
    def gathered(self) -> Branch:
        """A branch of the flat names that go on beneath this key, as "a.b" does beneath "a"."""
        return Branch("dict", {rest: node for _, rest, node in self.passing}, {"flat": True})
