"""What each process has stored for itself, and the tree as one process is to see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkeep.source.tree import Branch, Node, join

ROLE = "per_rank"


class RankBranch(Branch):
    """Has a child for each of `ranks`. Each lies in its own writer's index, and is read when it is needed."""

    __slots__ = ("_all", "child", "ranks")

    def __init__(self, ranks: Sequence[int], world_size: int, child: Callable[[int], Node]) -> None:
        self.kind = "dict"
        self.notes = {"role": ROLE, "world_size": world_size}
        self.ranks = ranks
        self.child = child
        self._all: dict[int, Node] | None = None

    @property
    def children(self) -> dict[Any, Any]:  # type: ignore[override]
        if self._all is None:
            self._all = {rank: self.child(rank) for rank in self.ranks}
        return self._all


def is_per_rank(node: Node) -> bool:
    """Also of the plain branch that a view makes of one."""
    return isinstance(node, Branch) and node.notes.get("role") == ROLE and "world_size" in node.notes


def common_edges(root: Node, is_own: Callable[[Node], bool] = is_per_rank) -> Iterator[tuple[str, Node]]:
    """The root and every edge, breadth first, without entering what belongs to single ranks."""
    waiting, entered = [("", root)], set()
    for key, node in waiting:
        yield key, node
        if isinstance(node, Branch) and node not in entered and not is_own(node):
            entered.add(node)
            waiting += [(join(key, name), child) for name, child in node.children.items()]


def replaced(root: Node, changes: dict[Node, Node | None]) -> Node | None:
    """A copy of the branches, with other nodes in the place of some. `None` leaves one out."""
    branches = {
        node: Branch(node.kind, {}, node.notes)
        for _, node in common_edges(root, changes.__contains__)
        if isinstance(node, Branch) and node not in changes
    }
    new: dict[Node, Node | None] = {**branches, **changes}  # type: ignore[dict-item]
    for old, branch in branches.items():
        children = ((name, new.get(child, child)) for name, child in old.children.items())
        branch.children = {name: child for name, child in children if child is not None}
    return new.get(root, root)
