"""Makes a tree of a parsed pickle, in the forms that a walk of the live objects would have given."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, ClassVar, TypeVar

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.formats.pickles import arrays, jax, standard, unknown
from tensorkeep.formats.pickles.inert import Global, Instance, Unfamiliar, is_mapping, pairs_of
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, join
from tensorkeep.tree.values import SCALARS

_AnyNode = TypeVar("_AnyNode", bound=Node)

# Work is counted in steps: one for each value, and one for each `_BYTES_PER_STEP` of its size. Only values
# that are shared can take more than a few steps for each stored byte.
_FREE_STEPS = 300_000
_STEPS_PER_STORED_BYTE = 4
_BYTES_PER_STEP = 64
_MOST_EQUAL_HASHES = 1000


class Converter:
    """Converts the records of one pickle, with a limit on the work that its size can ask for.

    A rule takes the converter and an `Instance`, and is found by the name that the pickle calls. Rules call
    the converter back for what their objects hold.
    """

    value_rules: ClassVar[Mapping[str, Callable[[Any, Instance], Any]]] = standard.VALUES | arrays.VALUES
    node_rules: ClassVar[Mapping[str, Callable[[Any, Instance], Node]]] = (
        standard.NODES | arrays.NODES | jax.NODES
    )

    def __init__(self, stored_size: int) -> None:
        self._most_steps = _FREE_STEPS + _STEPS_PER_STORED_BYTE * stored_size
        self._steps = self._values = self._depth = 0
        self._made: dict[int, tuple[Any, Node]] = {}

    def allow(self, stored_size: int) -> None:
        """Raises the limit on work, for further bytes that the tree is read from."""
        self._most_steps += _STEPS_PER_STORED_BYTE * stored_size

    def spend(self, size: int = 0) -> None:
        """Counts one piece of work on `size` bytes, and raises `UnsupportedError` past the limit."""
        self._steps += 1 + size // _BYTES_PER_STEP
        if self._steps > self._most_steps:
            raise UnsupportedError("its pickle repeats shared values until they expand past the limit")

    def spend_on(self, items: Sized) -> None:
        """Counts one pass over the items."""
        self.spend(_BYTES_PER_STEP * len(items))

    def deeper(self, convert: Callable[[Any], Any], obj: Any) -> Any:
        """Returns `convert(obj)`. Every recursion goes through here, and so has a limit."""
        self.spend()
        self._depth += 1
        self._values += 1
        try:
            limits.check_nesting(self._depth)
            limits.check_entries(self._values)
            return convert(obj)
        finally:
            self._depth -= 1

    def remember(self, obj: Any, node: _AnyNode) -> _AnyNode:
        """Makes later paths to a mutable object lead to this node. Call it before converting the children."""
        self._made[id(obj)] = obj, node  # The object is kept, so that its id is not reused.
        return node

    def node(self, obj: Any) -> Node:
        """Returns the node of a parsed object. A mutable one that is met again gives the same node."""
        if type(obj) in SCALARS:
            return Value(self.plain(obj))
        made = self._made.get(id(obj))
        return made[1] if made else self.deeper(self._new_node, obj)

    def _new_node(self, obj: Any) -> Node:
        if type(obj) in (list, tuple):
            return self._sequence(obj)
        try:
            if type(obj) is Instance and obj.name in self.node_rules:
                return self.remember(obj, self.node_rules[obj.name](self, obj))
            if type(obj) is Global or obj.name in self.value_rules:
                return Value(self._new_plain(obj))
        except Unfamiliar:
            pass
        return unknown.name_as_data(obj) if type(obj) is Global else self.other(obj)

    def _sequence(self, items: list[Any] | tuple[Any, ...]) -> Node:
        """Converts a list or a tuple, to one value if it holds only scalars, and else to a branch."""
        cls, node = type(items), Branch(type(items).__name__, {})
        if SCALARS.issuperset(map(type, items)):
            self.spend(sum(map(sys.getsizeof, items)))
            return self.remember(items, Value(items)) if cls is list else Value(items)
        if cls is list:
            self.remember(items, node)
        self.adopt_items(node, items)
        # Bytes, paths and complex numbers are scalars too, but are pickled as calls.
        values = [child.value for child in node.children.values() if type(child) is Value]
        if len(values) < len(items) or not SCALARS.issuperset(map(type, values)):
            return node
        return self.remember(items, Value(values)) if cls is list else Value(tuple(values))

    def plain(self, obj: Any) -> Any:
        """Returns a parsed object as a plain value, or raises `Unfamiliar`."""
        if type(obj) in SCALARS:
            self.spend(sys.getsizeof(obj))
            return obj
        return self.deeper(self._new_plain, obj)

    def _new_plain(self, obj: Any) -> Any:
        if type(obj) is Global:
            return self.constant(obj)
        if type(obj) is not Instance:
            return type(obj)([self.plain(item) for item in obj])
        if is_mapping(obj):
            pairs = pairs_of(obj)
            names = self.hashables(name for name, _ in pairs)
            return {name: self.plain(value) for name, (_, value) in zip(names, pairs, strict=True)}
        if obj.name not in self.value_rules:
            raise Unfamiliar
        return self.value_rules[obj.name](self, obj)

    def attributes(self, state: Any) -> dict[str, Any] | None:
        """Returns the attributes in an object's state, or `None` if that has an unusual form.

        The usual form is a dict, or a pair of that and another for the slots.
        """
        parts = state if type(state) is tuple and len(state) == 2 else (state,)
        if not all(part is None or is_mapping(part) for part in parts):
            return None
        pairs = [pair for part in parts if part is not None for pair in pairs_of(part)]
        self.spend_on(pairs)
        return dict(pairs) if all(type(name) is str for name, _ in pairs) else None

    def hashable(self, obj: Any) -> Any:
        """Returns a parsed object as a value that can be a key, or raises `Unfamiliar`."""
        value = self.plain(obj)
        try:
            hash(value)
        except TypeError:
            raise Unfamiliar from None
        return value

    def hashables(self, objects: Iterable[Any]) -> list[Any]:
        """Returns the keys of a dict or the members of a set, as `hashable` does for one."""
        return _with_spread_hashes([self.hashable(obj) for obj in objects])

    def adopt_items(self, branch: Branch, items: Iterable[Any]) -> Branch:
        """Converts the items into a branch's numbered children, and returns the branch."""
        branch.children.update(enumerate(map(self.node, items)))
        return branch

    def adopt(self, branch: Branch, pairs: Iterable[tuple[Any, Any]]) -> Branch:
        """Converts pairs of a key and a value into a branch's children, and returns the branch."""
        named = [
            (key, self.node(value)) if type(key) is str else self._under_other_key(position, key, value)
            for position, (key, value) in enumerate(pairs)
        ]
        _with_spread_hashes([name for name, _ in named])
        for name, child in named:
            self.add(branch, name, child)
        return branch

    def add(self, branch: Branch, name: Any, child: Node) -> None:
        """Adds a child, under a new name if need be: an object's item and attribute may have one name."""
        self.spend()
        while name in branch.children:
            name = f"{join('', name)}#{len(branch.children)}"
        branch.children[name] = child

    def _under_other_key(self, position: int, key: Any, value: Any) -> tuple[Any, Node]:
        """Returns the name and the node for an item whose key is not a string."""
        for name_for in (Converter.hashable, unknown.label):
            try:
                name = name_for(self, key)
            except Unfamiliar:
                continue
            return name, self.node(value)
        return f"#{position}", Branch("dict", {"key": self.node(key), "value": self.node(value)})

    # A format with classes of its own overrides these two.

    def constant(self, name: Global) -> Any:
        """Returns the plain value that a name stands for, or raises `Unfamiliar`."""
        raise Unfamiliar

    def other(self, instance: Instance) -> Node:
        """Converts an object that no rule takes."""
        return jax.other(self, instance) or unknown.object_as_data(self, instance)


def _with_spread_hashes(names: list[Any]) -> list[Any]:
    """Returns the names, but raises if too many of them have one hash.

    Numbers can be chosen so, and a dict of them takes time by the square of its size.
    """
    if len(names) > _MOST_EQUAL_HASHES and max(Counter(map(hash, names)).values()) > _MOST_EQUAL_HASHES:
        raise UnsupportedError(
            f"a dict or set in its pickle has over {_MOST_EQUAL_HASHES:,} keys of one hash"
        )
    return names
