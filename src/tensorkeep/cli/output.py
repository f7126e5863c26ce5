"""Prints for the commands. All text is escaped here, so that nothing from a file can act on a terminal."""

from __future__ import annotations

import json
import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from tensorkeep.errors import printable
from tensorkeep.tree.dtypes import STRING
from tensorkeep.tree.entry import Tensor
from tensorkeep.util.spellings import size_text

_NARROWEST_COLUMN = 14
_WIDEST_COLUMN = 100  # Longer cells are not counted, so that one long key does not widen every line.

size = size_text


def say(line: str = "") -> None:
    """Prints a line to the standard output."""
    print(printable(line))


def complain(message: str) -> None:
    """Prints an error or a warning to the standard error, as one line."""
    print("tensorkeep:", printable(" ".join(line.strip() for line in message.splitlines())), file=sys.stderr)


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = (), shrinking: Sequence[int] = ()) -> None:
    """Prints rows in columns. `right` has the numbers of the columns that are aligned to the right.

    To fit a terminal, the first two columns of `shrinking` are cut short. Then the others are left out, and
    last those.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    if shrinking and sys.stdout.isatty():
        cells = _fitted(cells, shrinking, shutil.get_terminal_size().columns)
    widths = [_width(cells, n, n in right) for n in range(max(map(len, cells), default=0))]
    for row in cells:
        padded = [
            cell.rjust(widths[n]) if n in right else set_cell_size(cell, max(widths[n], cell_len(cell)))
            for n, cell in enumerate(row)
        ]
        print("  ".join(each for each, width in zip(padded, widths, strict=False) if each or width).rstrip())


def fits(rows: Sequence[Sequence[str]]) -> bool:
    """Says whether a table is no wider than the terminal. A pipe takes any."""
    widths = [max(cell_len(printable(cell)) for cell in column) + 2 for column in zip(*rows, strict=True)]
    return not sys.stdout.isatty() or sum(widths) - 2 <= shutil.get_terminal_size().columns


def _fitted(rows: list[list[str]], shrinking: Sequence[int], room: int) -> list[list[str]]:
    """Returns the rows with cells cut or emptied, so that no line is wider than `room`."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for least in (_NARROWEST_COLUMN, 0):
        for column in shrinking[:2] if least else [*shrinking[2:], *shrinking[:2]]:
            excess = sum(width + 2 for width in widths if width) - 2 - room
            if excess > 0:
                widths[column] = min(widths[column], max(least, widths[column] - excess)) if least else 0
    return [[_cut(cell, width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…" if width else ""


def _width(rows: list[list[str]], column: int, is_right: bool) -> int:
    """Returns a column's width. A cell that ends its row needs no padding, unless it is aligned right."""
    least_cells = column + 1 if is_right else column + 2
    lengths = (cell_len(row[column]) for row in rows if len(row) >= least_cells)
    return max((length for length in lengths if length <= _WIDEST_COLUMN), default=0)


def report(data: Any) -> None:
    """Prints the result of a command as JSON."""
    print(json.dumps(jsonable(data), indent=2, allow_nan=False))


def jsonable(value: Any) -> Any:
    """Converts a value for JSON. Whatever JSON lacks, including NaN and the infinities, becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(float).tolist() if value.dtype.type is np.longdouble else value.tolist()
    if isinstance(value, dict):
        return {
            name if isinstance(name, str) else text_of(name): jsonable(item) for name, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_small = isinstance(value, int) and value.bit_length() <= 4096
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if value is None or isinstance(value, str) or is_small or is_finite else text_of(value, str)


def text_of(value: Any, spell: Any = repr) -> str:
    """Returns `spell(value)`, or a stand-in if Python refuses to spell the value."""
    try:
        return str(spell(value))
    except ValueError:  # Python refuses to spell a very large int in decimal.
        return hex(value) if isinstance(value, int) else f"<{type(value).__name__}>"


def metrics(values: Mapping[str, float]) -> str:
    """Returns a step's metrics as one cell."""
    return " ".join(f"{name}={value:.6g}" for name, value in values.items()) or "-"


def dtype_of(tensor: Tensor) -> str:
    """Returns the name to show for a tensor's elements."""
    return str(tensor.spec.traits.get("element") or ("string" if tensor.dtype == STRING else tensor.dtype))


def counted(count: int, noun: str) -> str:
    """Returns text such as "1 key" or "1,200 keys"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
