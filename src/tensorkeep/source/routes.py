"""Flattens a tree into routes, one for each path to a leaf, and builds a tree from routes again.

A view works on the routes in between: it drops some, or changes their keys or nodes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.tree import pretrained, roles
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.tree.nodes import Branch, Node, join, root_key

_MOST_ALIASES = 100_000

Step = tuple[Branch | None, Any]
"""One step of a path: a branch of the old tree, or `None` for a new one, and the name of a child in it."""


class Route(NamedTuple):
    """One path from the root to an entry or an empty branch. If `key` changes, `steps` stay the old ones."""

    key: str
    node: Node
    steps: tuple[Step, ...]

    @property
    def is_in_compound(self) -> bool:
        """Whether it leads to a part of a sparse or quantized tensor, which means nothing on its own."""
        return self.holder_role in (roles.TORCH_SPARSE, roles.TORCH_QUANTIZED, roles.TORCH_SUBCLASS)

    @property
    def holder_role(self) -> object:
        """The role of the branch that holds the node, if any."""
        holder = self.steps[-1][0] if self.steps else None
        return holder.role if holder else None

    def to(self, key: str | None = None, node: Node | None = None) -> Route:
        """Returns this route with another key, another node, or both."""
        return Route(self.key if key is None else key, node or self.node, self.steps)


def routes_of(root: Node) -> Iterator[Route]:
    """Yields every path that has no cycle, so a shared entry comes once under each of its keys."""
    if not isinstance(root, Branch):
        yield Route(root_key(root), root, ())
        return
    budget = _MOST_ALIASES
    seen: set[Node] = set()
    above = {root}
    stack: list[tuple[Branch, str, tuple[Step, ...], Any]] = [(root, "", (), iter(root.children.items()))]
    while stack:
        branch, key, steps, remaining = stack[-1]
        for name, child in remaining:
            budget -= child in seen and child not in above
            seen.add(child)
            if budget < 0:
                raise UnsupportedError(
                    f"Shared objects such as {key!r:.200} have over {_MOST_ALIASES:,} further paths, too "
                    "many for a view or a flat format. Use the whole checkpoint, in tensorkeep's own format."
                )
            route = Route(join(key, name), child, (*steps, (branch, name)))
            if not isinstance(child, Branch) or not child.children:
                yield route
            elif child not in above:
                above.add(child)
                stack.append((child, route.key, route.steps, iter(child.children.items())))
                break
        else:
            above.remove(stack.pop()[0])


def tree_from(routes: Iterable[Route]) -> Node:
    """Builds a tree from routes, and returns its root. Raises `MismatchError` if two entries have one key.

    It keeps the types of the old names, and the kinds and notes of the old branches, as far as the keys
    allow.
    """
    by_key: dict[str, Route] = {}
    for route in routes:
        first = by_key.setdefault(route.key, route)
        if first.node is not route.node and isinstance(route.node, Entry):
            if isinstance(first.node, Entry):
                raise MismatchError(
                    f"Both {_old_key(first)!r} and {_old_key(route)!r} would have the key {route.key!r}. "
                    "Give them different names, or drop one."
                )
            by_key[route.key] = route
    only = next(iter(by_key.values())) if len(by_key) == 1 else None
    if only and not only.steps and only.key == root_key(only.node):
        return only.node
    branches: dict[tuple[str, ...], Branch] = {(): Branch("dict", {})}
    for route in by_key.values():
        _insert(route, branches, by_key)
    for branch in branches.values():
        is_sequence = branch.kind in ("list", "tuple", "deque")
        if is_sequence and list(branch.children) != list(range(len(branch.children))):
            branch.kind, branch.notes = "dict", {}  # As a list, a gap would move the later items.
    return branches[()]


def _insert(route: Route, branches: dict[tuple[str, ...], Branch], taken: dict[str, Route]) -> None:
    """Adds a route's node to the tree, and to `branches` any branch that it needs on the way."""
    steps = _new_steps(route)
    texts: tuple[str, ...] = ()
    branch, key, held = branches[()], "", ""
    for number, (old, name) in enumerate(steps, 1):
        if old and not held and not branch.children:
            branch.kind, branch.notes = old.kind, _notes_after_view(old)
        key, name = join(key, name), join(held, name) if held else name
        if number == len(steps):
            node = route.node
            branch.children[name] = Branch(node.kind, {}, node.notes) if isinstance(node, Branch) else node
        elif key in taken:
            # An entry cannot be a branch too, so beside "w" the key "w/Adam" stays one name.
            held = join("", name)
        else:
            texts, held = (*texts, join("", name)), ""
            if texts not in branches:
                branches[texts] = branch.children[name] = Branch("dict", {})
            branch = branches[texts]


def _notes_after_view(old: Branch) -> dict[str, Any]:
    """Returns a branch's notes. A model's gain its tensors' shapes, which show what views have changed."""
    record = pretrained.record_of(old) if pretrained.NOTE in old.notes else None
    if not record or record.shapes or (record.library == pretrained.PEFT and not record.is_read):
        return old.notes
    tensors = ((key, node) for key, node, _ in routes_of(old) if isinstance(node, Tensor))
    shapes = {key.replace("/", "."): list(node.shape or ()) for key, node in tensors}
    return old.notes | {pretrained.NOTE: old.notes[pretrained.NOTE] | {"shapes": shapes}}


def _new_steps(route: Route) -> list[Step]:
    """Returns the steps of a route's key: the old ones at its beginning and end, and new ones between."""
    old, rest = list(route.steps), route.key
    if rest == _old_key(route) and old:
        return old
    tail: list[Step] = []
    while old and (text := join("", old[-1][1])) and f"/{rest}".endswith(f"/{text}"):
        tail.insert(0, old.pop())
        rest = rest[: -len(text) - 1] if rest != text else ""
    head: list[Step] = []
    while len(old) > 1 and rest.startswith((text := join("", old[0][1])) + "/"):
        head.append(old.pop(0))
        rest = rest[len(text) + 1 :]
    names = rest.split("/") if len(route.steps) > 1 and "" not in rest.split("/") else [rest]
    middle: list[Step] = [(None, name) for name in names] if rest or not tail else []
    if len(route.steps) == 1 and tail and middle:  # A flat table stays flat.
        return [(route.steps[0][0], route.key)]
    if middle and old:
        middle[0] = (old[0][0], middle[0][1])
    steps = [*head, *middle, *tail]
    return steps if _old_key(Route("", route.node, tuple(steps))) == route.key else [(None, route.key)]


def _old_key(route: Route) -> str:
    key = ""
    for _, name in route.steps:
        key = join(key, name)
    return key


def slashed(key: str) -> str:
    """Returns a key with each "." as "/", the form in which keys are compared loosely."""
    return key.replace(".", "/")


class Index:
    """Finds routes by key or by prefix. As in matching, "." is read as "/", and the exact spelling wins."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes
        self._sorted = sorted((slashed(route.key), number) for number, route in enumerate(routes))

    def named(self, key: str) -> list[Route]:
        """Returns the routes with exactly this key, or else those that differ only in "." and "/"."""
        found = self._between(slashed(key), slashed(key) + "\0")
        return [route for route in found if route.key == key] or found

    def beneath(self, prefix: str) -> list[Route]:
        """Returns the routes under a prefix, with the prefix taken off their keys."""
        prefix = prefix[:-1] if prefix.endswith(("/", ".")) else prefix
        if not prefix:
            return list(self._routes)
        # "0" is the character after "/", so the range holds all keys that begin with the prefix and a slash.
        found = self._between(slashed(prefix) + "/", slashed(prefix) + "0")
        start = len(prefix) + 1
        exact = {route.key[start:] for route in found if route.key.startswith(prefix + "/")}
        return [
            route.to(route.key[start:])
            for route in found
            if route.key.startswith(prefix + "/") or route.key[start:] not in exact
        ]

    def _between(self, low: str, high: str) -> list[Route]:
        chosen = self._sorted[bisect_left(self._sorted, (low,)) : bisect_left(self._sorted, (high,))]
        return [self._routes[number] for number in sorted(number for _, number in chosen)]
