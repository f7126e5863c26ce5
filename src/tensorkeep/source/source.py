"""The public face of a stored checkpoint."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from tensorkeep.source import views
from tensorkeep.source.entry import Entry, Store
from tensorkeep.source.tree import Node, Tree
from tensorkeep.source.values import thaw
from tensorkeep.source.views import Pattern, Table


class Source(Mapping[str, Entry]):
    """A stored checkpoint: a read-only table from key to entry, which reads values on demand.

    Iteration lists each entry once. Lookup also takes aliases, the other paths to a shared object.
    Several threads may read at once. Get one from `tensorkeep.open`.

    Each view returns a new lazy source. A `pattern` is a regular expression that is searched in keys and
    aliases; one that matches nothing raises `MismatchError`. A view that changes a value does so under
    all the keys of a tie.
    """

    def __init__(self, tree: Tree, store: Store, *, format: str, path: str, metadata: dict[Any, Any]) -> None:
        self.format = format
        self.metadata: dict[Any, Any] = thaw(metadata)
        self._tree = tree
        self._store = store
        self._path = path
        self._users = _Users(store)
        weakref.finalize(self, self._users.present.discard, None)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return {key: entry for entry, key in self._tree.keys.items()}

    def __getitem__(self, key: str) -> Entry:
        found: Any = self._entries.get(key) or self._tree.aliases.get(key)
        found = found or (self._tree.find(key) if isinstance(key, str) else None)
        if not isinstance(found, Entry):
            raise KeyError(key)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def select(self, prefix: str) -> Source:
        """The entries under `prefix`, without it."""
        return self._with(views.select(Table(self._tree), prefix))

    def keep(self, pattern: Pattern) -> Source:
        return self._with(views.keep(Table(self._tree), pattern))

    def drop(self, pattern: Pattern) -> Source:
        return self._with(views.drop(Table(self._tree), pattern))

    def rename(self, pattern: Pattern, replacement: str | Callable[[re.Match[str]], str]) -> Source:
        """`re.sub` on each key. Two entries with one new key raise."""
        return self._with(views.rename(Table(self._tree), pattern, replacement))

    def transpose(self, pattern: Pattern, axes: Sequence[int] | None = None) -> Source:
        """By default the axes are reversed."""
        return self._with(views.transpose(Table(self._tree), pattern, axes))

    def cast(self, dtype: Any, pattern: Pattern | None = None) -> Source:
        """Changes only floats. Reading warns if a value is beyond the new range."""
        return self._with(views.cast(Table(self._tree), dtype, pattern))

    def map(
        self,
        pattern: Pattern,
        function: Callable[[Any], Any],
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> Source:
        """`function` takes a NumPy array, and must give `shape` and `dtype`, by default the old ones."""
        return self._with(views.map_tensors(Table(self._tree), pattern, function, shape, dtype))

    def split(
        self,
        pattern: Pattern,
        replacements: Sequence[str],
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        groups: int = 1,
    ) -> Source:
        """Cuts each tensor into one part for each replacement, of equal `sizes` by default.

        With `groups`, the axis has that many groups, such as heads, each with its share of every part.
        """
        return self._with(views.split(Table(self._tree), pattern, replacements, axis, sizes, groups))

    def fuse(self, patterns: Sequence[Pattern], replacement: str, axis: int = 0, groups: int = 1) -> Source:
        """The reverse of `split`: joins the tensors whose keys become one under `replacement`."""
        return self._with(views.fuse(Table(self._tree), patterns, replacement, axis, groups))

    def ema(self, averages: str | None = None, weights: str | None = None) -> Source:
        """Gives each weight the value of its moving average, if it has one.

        By default the average of `K` is `K/ExponentialMovingAverage`. Otherwise two prefixes say where
        the averages and the weights are, as in `ema("ema/module", "model")`.
        """
        return self._with(views.ema(Table(self._tree), averages, weights))

    def _spelled(self, key: str, excluding: Container[str] = ()) -> Node | None:
        """What has that key, or else the only one that differs in "." and "/" and is not excluded."""
        if key in self:
            return self[key]
        found = {node for spelled, node in self._tree.spellings(key).nodes if spelled not in excluding}
        return found.pop() if len(found) == 1 else None

    def _with(self, tree: Tree, others: Sequence[Source] = ()) -> Source:
        store = _Viewed([each._users for each in (*others, self)])
        return Source(tree, store, format=self.format, path=self._path, metadata=self.metadata)

    def close(self) -> None:
        """Releases the files, once no view or pending restore needs them. What was read stays valid."""
        self._users.leave(None)

    def _hold(self) -> Callable[[], None]:
        """Keeps the files open until the returned function is called."""
        self._users.present.add(user := object())
        return partial(self._users.leave, user)

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Source {self._path!r}: {self.format}, {len(self)} entries>"


class _Users:
    """Who needs a store open. The last to leave closes it.

    One that is only dropped does not, since its entries may still be read. The files close with those.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.present: set[object] = {None}  # the source itself

    def leave(self, user: object) -> None:
        self.present.discard(user)
        if not self.present:
            self.store.close()


class _Viewed(Store):
    def __init__(self, sources: Sequence[_Users]) -> None:
        self._sources = sources
        self._user = object()
        last = sources[-1].store
        self.save_id, self.writers, self.has_ranks = last.save_id, last.writers, last.has_ranks
        for users in sources:
            users.present.add(self._user)
            weakref.finalize(self, users.present.discard, self._user)

    def verify(self) -> None:
        for users in self._sources:
            users.store.verify()

    def close(self) -> None:
        for users in self._sources:
            users.leave(self._user)
