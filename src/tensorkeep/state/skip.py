"""The `skip` argument of a restore."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from tensorkeep.arguments import regular_expression
from tensorkeep.errors import MismatchError
from tensorkeep.source.entry import Entry, Value
from tensorkeep.source.tree import Branch, Node, Tree, edges, root_key
from tensorkeep.source.values import COLLECTIONS
from tensorkeep.state.legacy import Renames

_NOTHING = re.compile("(?!)")


class Skip:
    """False if there is no pattern, so that the usual restore spends nothing on it."""

    def __init__(
        self, pattern: str | re.Pattern[str] | None, live_root: Node, key: str, exact: Collection[str] = ()
    ) -> None:
        self._pattern = _compile(pattern) or (_NOTHING if exact else None)
        self._exact = exact
        self._keys: list[str] = []
        self._kept: set[Any] = set()
        if self._pattern:  # a tied tensor is kept if any of its keys is skipped
            every_edge = edges(live_root, key or root_key(live_root))
            self._kept = {node for key, node in every_edge if isinstance(node, Entry) and self.covers(key)}

    def __bool__(self) -> bool:
        return self._pattern is not None

    def covers(self, key: str, node: Any = None) -> bool:
        """Whether the key is skipped. `node` is the live or the stored node there."""
        if self._pattern is None:
            return False
        search = self._pattern.search
        has_items = isinstance(node, Branch) or (isinstance(node, Value) and type(node.value) in COLLECTIONS)
        if search(key) or (has_items and search(key + "/")) or node in self._kept or key in self._exact:
            self._keys.append(key)
            return True
        return False

    def excused(self, stored: Tree, renamed: Renames, *, must_match: bool) -> Iterator[Node]:
        """The stored nodes that do not count as unused. For when all matching is done."""
        if self._pattern is None:
            return
        for key, node in edges(stored.root, root_key(stored.root)):
            self.covers(key, node)
        if must_match and not self._keys:
            raise MismatchError(
                f"skip={self._pattern.pattern!r} matches no key of the state or the checkpoint."
            )
        for key in set(self._keys):
            found = stored.spellings(renamed.apply(key))
            for _, top in (*found.nodes, (key, found.gathered)):
                yield from (node for _, node in edges(top, key))


def _compile(pattern: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    if pattern == "":
        raise ValueError("skip='' would skip every key. Pass None to skip nothing.")
    return None if pattern is None else regular_expression("skip", pattern)
