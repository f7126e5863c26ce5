"""Gives a rank what it had stored for itself, or what can be made of that on another number of ranks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from tensorkeep.errors import named_ranks
from tensorkeep.objects.stateful import Stateful
from tensorkeep.state.skip import Skip
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, Tree, join
from tensorkeep.tree.ranks import RankBranch, common_edges, is_per_rank, replaced


class Regrouping:
    """Makes `tree`, the stored tree as one rank is to see it. `remarks` say what that loses or repeats.

    `live` returns the walk of the state, which is needed only if the number of ranks has changed.
    """

    def __init__(
        self,
        stored: Tree,
        writers: int,
        live: Callable[[], StateWalk],
        skip: str | re.Pattern[str] | None,
        rank: int,
        size: int,
    ) -> None:
        self._rank, self._size = rank, size
        self._changes: dict[Node, Node | None] = {}
        self._spared = set(stored.spared)
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.remarks: list[str] = []
        by_key: dict[str, Any] = {key: node for key, node in common_edges(stored.root) if is_per_rank(node)}
        for node in by_key.values():
            ranks, child = _children_of(node)
            self._changes[node] = child(rank) if rank in ranks else None
        saved_size = next((node.notes["world_size"] for node in by_key.values()), writers)
        if saved_size != size:
            common = dict(common_edges(stored.root)) if saved_size == 1 else {}
            own, skipped = _own_places(live(), skip)
            for key, node in by_key.items():
                if key not in own and not skipped.covers(key):
                    self._spread(key, node, *_children_of(node))
            for key, place in own.items():
                if key in by_key:
                    self._carry_over(key, place, by_key[key], *_children_of(by_key[key]))
                elif key in common:
                    self._carry_over(key, place, common[key], [0], [common[key]].__getitem__)
        if self.remarks:
            change = f"The checkpoint was saved by {_ranks(saved_size)}, and is restored by {size}."
            self.remarks.insert(0, change)
        root = replaced(stored.root, self._changes) if self._changes else stored.root
        self.tree = Tree(root or Value(None), stored.aliases, omits_empty=stored.omits_empty)
        self.tree.spared = self._spared

    def _spread(self, key: str, node: Node, ranks: Sequence[int], child: Callable[[int], Node]) -> None:
        """Gives new ranks the first rank's value of a tensor that was stored by rank because it differed."""
        if not ranks or not isinstance(first := child(ranks[0]), Tensor):
            return
        gone = [rank for rank in ranks if rank >= self._size]
        new = sorted(set(range(self._size)).difference(ranks))
        if self._rank in new:
            self._changes[node] = first
        lines = [f"the value of {named_ranks(gone)} is not used"] if gone else []
        lines += [f"the value of rank {ranks[0]} is given to {named_ranks(new)}"] if new else []
        if lines:
            self.remarks.append(f"{key or 'The state'!r}: {'; '.join(lines)}.")

    def _carry_over(
        self, key: str, place: Any, node: Node, ranks: Sequence[int], child: Callable[[int], Node]
    ) -> None:
        """Decides what a `PerRank`, a loader or a generator takes on another number of ranks."""
        gone = [rank for rank in ranks if rank >= self._size]
        new = sorted(set(range(self._size)).difference(ranks))
        has_own = self._rank in ranks
        self.unused += [join(key, rank) for rank in gone]
        self.missing += [] if has_own else [key]
        lines = [f"the value of {named_ranks(gone)} is not used"] if gone else []
        recipe = place.recipe if isinstance(place, Stateful) else None
        first = child(ranks[0]) if recipe and recipe.regroup else None
        if recipe and recipe.regroup and isinstance(first, Branch) and first.role == recipe.role:
            own = child(self._rank) if has_own else None
            self._changes[node], line = recipe.regroup(place.target, own, first, self._rank, named_ranks(new))
            lines += [line] if line else []
        elif new:
            lines.append(f"on {named_ranks(new)} it is left as it is")
            if not has_own:
                self._changes[node] = None
                self._spared.add(key or "value")
        if lines:
            self.remarks.append(f"{key or 'The state'!r}: {'; '.join(lines)}.")


def _children_of(node: Branch) -> tuple[Sequence[int], Callable[[int], Node]]:
    if isinstance(node, RankBranch):
        return node.ranks, node.child
    return [name for name in node.children if type(name) is int], node.children.__getitem__


def _own_places(walk: StateWalk, skip: str | re.Pattern[str] | None) -> tuple[dict[str, Node], Skip]:
    """Returns the live places that each rank has of its own, by key, and the matcher of `skip`."""
    skipped = Skip(skip, walk.root, "")
    every_edge = common_edges(walk.root, walk.per_rank.__contains__)
    own = {key: node for key, node in every_edge if node in walk.per_rank and not skipped.covers(key, node)}
    return own, skipped


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
