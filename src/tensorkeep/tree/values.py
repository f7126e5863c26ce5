"""Plain values: what is stored in the tree itself rather than as a tensor."""

from collections.abc import Callable
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple

PATHS = (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, *PATHS})
COLLECTIONS = frozenset({list, tuple, set, frozenset})
STANDARD = frozenset(
    {
        *("datetime:datetime", "datetime:date", "datetime:time", "datetime:timedelta"),
        *("decimal:Decimal", "fractions:Fraction", "uuid:UUID", "builtins:range", "builtins:slice"),
    }
)
"""Further immutable values, by `class_name`, so that a save need not import their modules."""


class Symbol(NamedTuple):
    """A value whose class only the program can supply: an enum's member, `torch.float16`."""

    class_name: str
    name: str
    plain: Any  # the value to use where the class is not at hand


def thaw(value: Any, revive: Callable[[Symbol], Any] | None = None) -> Any:
    """Returns a copy of a stored value that the caller may change.

    Each `Symbol` is replaced by what `revive` makes of it, or else by its plain value.
    """
    kind = type(value)
    if kind is Symbol:
        return revive(value) if revive else thaw(value.plain)
    if kind in COLLECTIONS:
        return kind([item if type(item) in SCALARS else thaw(item, revive) for item in value])
    if kind is dict:
        return {thaw(name, revive): thaw(item, revive) for name, item in value.items()}
    return value


def class_name(cls: type) -> str:
    """Returns the name under which a class is recorded in a checkpoint."""
    return f"{cls.__module__}:{cls.__qualname__}"
