"""Children that were once stored under other names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from tensorkeep.tree.nodes import Node, Tree, join

_Class = TypeVar("_Class", bound=type)


class Legacy(NamedTuple):
    """The old names of one class's children."""

    read: dict[str, str]  # The old name of each new one.
    written: dict[str, str]  # Those of them that a save writes.


def legacy_names(names: Mapping[str, str], *, write_old: bool = False) -> Callable[[_Class], _Class]:
    """Returns a class decorator that lets renamed children load from checkpoints with their old names.

    Args:
        names: Maps each child's present name to the one that older checkpoints have. Both load.
        write_old: Saves use the old names too, so that older programs can read them.

    Raises:
        ValueError: A name appears twice, so that an old checkpoint would look like a new one.

    Example:
        >>> @tk.legacy_names({"weight": "kernel"})
        ... class Layer(tk.AutoTrackable):
        ...     def __init__(self):
        ...         self.weight = np.zeros(2)
        >>> tk.save("old", {"kernel": np.ones(2)})
        >>> status = tk.restore("old", layer := Layer())
        >>> layer.weight.tolist()
        [1.0, 1.0]
    """
    if not isinstance(names, Mapping) or not all(
        type(n) is str and n for pair in names.items() for n in pair
    ):
        raise TypeError("legacy_names takes a dict from new names to old ones, as {'weight': 'kernel'}.")

    def decorate(cls: _Class) -> _Class:
        inherited = getattr(cls, "_tensorkeep_legacy", Legacy({}, {}))
        read = inherited.read | dict(names)
        if len({*read, *read.values()}) != 2 * len(read):
            raise ValueError(
                f"A name appears twice in {read}, so an old checkpoint would look like a new one. Use each "
                "name once."
            )
        kept = {new: old for new, old in inherited.written.items() if new not in names}
        cls._tensorkeep_legacy = Legacy(read, kept | (dict(names) if write_old else {}))  # type: ignore[attr-defined]
        return cls

    return decorate


def legacy_of(target: Any) -> Legacy | None:
    """Returns the old names that the object's class has declared, or `None`."""
    return getattr(type(target), "_tensorkeep_legacy", None)


def with_new_names(cls: type, state: dict[Any, Any]) -> dict[Any, Any]:
    """Returns a stored state under the names that the class has now."""
    legacy: Legacy | None = getattr(cls, "_tensorkeep_legacy", None)
    if legacy is None:
        return state
    new_names = {old: new for new, old in legacy.read.items() if new not in state}
    if new_names.keys().isdisjoint(state):
        return state
    return {new_names.get(name, name): item for name, item in state.items()}


class Renames:
    """Maps live keys to stored ones, where an old name or a wrapper makes them differ."""

    NOWHERE = "\0"

    def __init__(self) -> None:
        self.prefixes: dict[str, str] = {}
        self.followed: set[str] = set()  # The keys that have been redirected into a wrapper.

    def apply(self, key: str) -> str:
        """Returns the stored key for a live one."""
        head = key
        while self.prefixes and head:
            if head in self.prefixes:
                return self.prefixes[head] + key[len(head) :]
            head = head.rpartition("/")[0]
        return (join(self.prefixes[""], key) if key else self.prefixes[""]) if "" in self.prefixes else key

    def follow(self, legacy: Legacy, offered: Mapping[Any, Node], tree: Tree, key: str) -> dict[Any, Node]:
        """Returns the stored children under the object's present names, and notes the renames."""
        offered, stored_key = dict(offered), self.apply(key)

        def is_stored(name: str) -> bool:
            found = tree.spellings(join(stored_key, name))
            return bool(found.nodes or found.passing)

        for new, old in legacy.read.items():
            if is_stored(old) and not is_stored(new):
                self.prefixes[join(key, new)] = join(stored_key, old)
                # A child that now has the old name is another one, and must not take this value.
                self.prefixes[join(key, old)] = self.NOWHERE
                if old in offered:
                    offered[new] = offered.pop(old)
        return offered
