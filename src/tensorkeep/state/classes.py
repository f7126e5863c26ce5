"""Finds the classes that a checkpoint names, among those that the program already has."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from typing import Any

from tensorkeep.objects import extras, records
from tensorkeep.objects.legacy import with_new_names
from tensorkeep.objects.values import find_member
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node
from tensorkeep.tree.values import SCALARS, Symbol, thaw


class Classes:
    """Looks up stored class names. `on_lack` is called with each that the program does not have.

    With `plain`, only the frameworks' constants are looked up, and all else stays plain data.
    """

    def __init__(self, live: StateWalk, on_lack: Callable[[str], object], *, plain: bool = False) -> None:
        self._on_lack = on_lack
        self._live = live
        self._plain = plain

    def revive(self, symbol: Symbol) -> Any:
        """Returns the constant, enum member or named tuple of a symbol, or else its plain value."""
        for adapter in self._live.frameworks:
            if (value := adapter.revive(symbol)) is not None:
                return value
        if not self._plain:
            cls: Any = self.find_class(symbol.class_name)
            if cls and issubclass(cls, enum.Enum) and (member := find_member(cls, symbol)) is not None:
                return member
            if cls and issubclass(cls, tuple) and len(getattr(cls, "_fields", ())) == len(symbol.plain):
                return tuple.__new__(cls, thaw(symbol.plain, self.revive))
            self._on_lack(f"{symbol.class_name} {symbol.name}")
        return thaw(symbol.plain, self.revive)

    def record_class(self, stored: Branch) -> Any:
        """Returns the class of a stored dataclass or named tuple, if the program has it with those fields."""
        cls: Any = self.find_class(str(stored.notes.get("class")))
        names = set(with_new_names(cls, stored.children)).difference(extras.names_in(stored))
        if cls and stored.role == roles.DATACLASS:
            fields = records.declared_fields(cls) if records.can_be_made(cls) else None
            if (
                fields is not None
                and records.takes_any_field(cls)
                and all(type(each) is str for each in names)
            ):
                fields += names
        else:
            fields = getattr(cls, "_fields", None) if cls and issubclass(cls, tuple) else None
        if fields is not None and set(fields) == names:
            return cls
        self._on_lack(str(stored.notes.get("class")))
        return None

    def find_class(self, name: str) -> type | None:
        """Looks among the state's own classes and the imported modules. A file cannot make it import any."""
        module, _, path = name.partition(":")
        known = self._live.classes
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if module.startswith("tensorkeep."):  # Our public classes, such as `Best`, may move between releases.
            found = getattr(sys.modules["tensorkeep"], path, found)
        moved = (cls for cls in known.values() if cls.__qualname__ == path)
        return known.get(name) or (found if isinstance(found, type) else next(moved, None))


def refuse(what: str) -> None:
    """An `on_lack` that raises."""
    raise LookupError(f"this program has no {what}")


def lacking_class(stored: Node, live: StateWalk) -> str | None:
    """Returns a class that the node cannot be made without and that the program lacks, or `None`."""
    lacking: list[str] = []
    if isinstance(stored, Value) and type(stored.value) not in SCALARS:
        thaw(stored.value, Classes(live, lacking.append).revive)
    elif isinstance(stored, Branch) and stored.role in roles.RECORDS:
        Classes(live, lacking.append).record_class(stored)
    return next(iter(lacking), None)
