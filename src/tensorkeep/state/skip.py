"""The `skip` argument of a restore."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from tensorkeep.errors import MismatchError
from tensorkeep.objects.legacy import Renames
from tensorkeep.tree.entry import Entry, Value
from tensorkeep.tree.nodes import Branch, Node, Tree, edges, root_key
from tensorkeep.tree.values import COLLECTIONS
from tensorkeep.util.arguments import regular_expression

_NOTHING = re.compile("(?!)")


class Skip:
    """Decides which keys keep their live values. `exact` are further keys to skip, beside the pattern.

    It is false if there is nothing to skip, so that the usual restore spends no time on it.
    """

    def __init__(
        self, pattern: str | re.Pattern[str] | None, live_root: Node, key: str, exact: Collection[str] = ()
    ) -> None:
        self._pattern = _compile(pattern) or (_NOTHING if exact else None)
        self._exact = exact
        self._keys: list[str] = []
        self._kept: set[Any] = set()
        if self._pattern:  # A tied tensor is kept if any of its keys is skipped.
            every_edge = edges(live_root, key or root_key(live_root))
            self._kept = {node for key, node in every_edge if isinstance(node, Entry) and self.covers(key)}

    def __bool__(self) -> bool:
        return self._pattern is not None

    def covers(self, key: str, node: Any = None) -> bool:
        """Says whether the key is skipped. `node` is the live or the stored node there."""
        if self._pattern is None:
            return False
        search = self._pattern.search
        has_items = isinstance(node, Branch) or (isinstance(node, Value) and type(node.value) in COLLECTIONS)
        if search(key) or (has_items and search(key + "/")) or node in self._kept or key in self._exact:
            self._keys.append(key)
            return True
        return False

    def complaints(self) -> list[str]:
        """Returns a line if the pattern has matched nothing. Call it once all matching is done."""
        if not self._pattern or self._pattern is _NOTHING or set(self._keys).difference(self._exact):
            return []
        return [
            f"skip={self._pattern.pattern!r} matches no key of the state or the checkpoint. It is a regular "
            "expression, and the state's keys are joined with '/'. `tensorkeep show` lists the stored ones."
        ]

    def excused(self, stored: Tree, renamed: Renames, *, must_match: bool) -> Iterator[Node]:
        """Yields the stored nodes that are skipped, and so not unused. Call it once all matching is done."""
        if self._pattern is None:
            return
        for key, node in edges(stored.root, root_key(stored.root)):
            self.covers(key, node)
        if must_match and not self._keys:
            raise MismatchError(*self.complaints())
        for key in set(self._keys):
            found = stored.spellings(renamed.apply(key))
            for _, top in (*found.nodes, (key, found.gathered)):
                yield from (node for _, node in edges(top, key))


def _compile(pattern: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    if pattern == "":
        raise ValueError("skip='' would skip every key. Pass None to skip nothing.")
    return None if pattern is None else regular_expression("skip", pattern)
