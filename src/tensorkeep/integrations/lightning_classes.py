"""Finds the class of a stored hyperparameter among those that the program has, and imports nothing."""

from __future__ import annotations

import dataclasses
import enum
import sys
from typing import Any


def name_of(cls: type) -> str:
    """Returns the name by which `find` finds a class."""
    return f"{cls.__module__}:{cls.__qualname__}"


def is_plain_dataclass(cls: Any) -> bool:
    """Says whether an instance of this dataclass is no more than its attributes."""
    if not isinstance(cls, type) or not dataclasses.is_dataclass(cls):
        return False
    has_own_ways = any(hasattr(cls, name) for name in ("state_dict", "__del__"))
    return cls.__new__ is object.__new__ and not has_own_ways


def find(name: str) -> Any:
    """Returns the enum or the plain dataclass with that name, or `None`."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` would let a lazy module import.
    if _is_wanted(found):
        return found
    # A function's class has no path. A script's class has another module when the script is imported.
    alike = [cls for cls in _all_classes() if cls.__qualname__ == path and _is_wanted(cls)]
    if same := [cls for cls in alike if cls.__module__ == module]:
        return same[-1]
    return alike[0] if len(alike) == 1 and module in ("__main__", "__mp_main__") else None


def _is_wanted(cls: Any) -> bool:
    return isinstance(cls, enum.EnumMeta) or is_plain_dataclass(cls)


def _all_classes() -> list[type]:
    classes: list[type] = [object]
    seen = set[int]()
    for cls in classes:
        children: list[type] = type.__subclasses__(cls)
        new = [each for each in children if id(each) not in seen]
        seen.update(map(id, new))
        classes += new
    return classes
