"""The tree that both a stored checkpoint and a live state are, and how its keys are spelled.

A node may hang under several branches, or under itself. Its first path is its key; the others
are aliases.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Container, Iterator, Mapping
from functools import cached_property
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.source.entry import Entry, Tensor, Value
from tensorkeep.source.values import Symbol, thaw

MOST_LEVELS = 150  # far beyond any model, and within Python's limit on recursion


class Branch:
    """A container. `kind` is the plain one that it reads back as; `notes` is bookkeeping."""

    __slots__ = ("children", "kind", "notes")

    def __init__(self, kind: str, children: dict[Any, Any], notes: dict[str, Any] | None = None) -> None:
        self.kind = kind
        self.children = children
        self.notes = notes or {}


Node = Branch | Entry


def join(key: str, name: Any) -> str:
    if type(name) is not str:
        name = name.name if type(name) is Symbol else _spell(thaw(name))
    return f"{key}/{name}" if key else name


def _spell(name: Any) -> str:
    if isinstance(name, frozenset):  # whose order differs from process to process
        return "{" + ", ".join(sorted(map(_spell, name))) + "}"
    return hex(name) if type(name) is int and name.bit_length() > 4096 else str(name)


def lies_in(key: str, keys: Container[str]) -> bool:
    """Whether `key` is one of `keys`, or beneath one."""
    while key and key not in keys:
        key = key.rpartition("/")[0]
    return key in keys


def root_key(root: Node) -> str:
    return "" if isinstance(root, Branch) else "array" if root.is_tensor else "value"


def edges(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    """`node` and every edge beneath it, depth first. A branch is entered only the first time.

    One that lies very deep is put off, since a list of linked objects also has short paths to each.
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


def children_of(node: Node | None) -> Mapping[Any, Node]:
    """A branch's children, or the items of a list that was stored as one value."""
    if isinstance(node, Branch):
        return node.children
    if isinstance(node, Value) and type(node.value) in (list, tuple):
        return {position: Value(item) for position, item in enumerate(node.value)}
    return {}


class Tree:
    """`aliases` are further spellings of keys, which only a lookup finds."""

    spared: Collection[str] = ()
    """Keys of a state that are to keep their live values, since only other ranks' are stored."""

    def __init__(
        self, root: Node, aliases: Mapping[str, Entry] | None = None, *, omits_empty: bool = False
    ) -> None:
        self.root = root
        self.omits_empty = omits_empty  # its format has no record of an empty dict
        self.aliases = dict(aliases or {})

    @cached_property
    def keys(self) -> dict[Entry, str]:
        """The key of each entry, in order. Raises if two entries share a key."""
        keys: dict[Entry, str] = {}
        owners: dict[str, Entry] = {}
        for key, node in edges(self.root, root_key(self.root)):
            if isinstance(node, Entry):
                keys.setdefault(node, key)
                if owners.setdefault(key, node) is not node:
                    raise UnsupportedError(f"Two values have the one key {key!r}. Rename either of them.")
        return keys

    def size(self) -> int:
        """The bytes of its tensors, without reading any. Strings count as their least."""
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
        """All that is stored at or beneath `key`, by any path, with "." read as "/"."""
        found = self._top
        for segment in _SEPARATOR.split(key) if key else ():
            found = found.children.get(segment) or Spellings()
        return found

    def find(self, key: str) -> Node | None:
        """The node that has exactly this key or alias."""
        return next((node for spelled, node in self.spellings(key).nodes if spelled == key), None)


_SEPARATOR = re.compile(r"[./]")


class Spellings:
    """One step of a key, unfolded on demand so that cycles and huge trees cost nothing."""

    def __init__(self) -> None:
        self.nodes: list[tuple[str, Node]] = []  # those whose key ends here
        self.passing: list[tuple[str, str, Node]] = []  # key, the rest of the name, node

    @cached_property
    def children(self) -> dict[str, Spellings]:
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
        """Flat names that go on beneath this key, as the branch that they imply."""
        return Branch("dict", {rest: node for _, rest, node in self.passing}, {"flat": True})
