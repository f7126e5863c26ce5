"""Sorts the keys into the rows of the heat maps."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

MOST_ROWS = 400  # of the weights, and again of the optimizer's state

_SLOT = re.compile(
    r"[/.]((?:max_)?exp_(?:avg|inf)\w*|momentum_buffer|square_avg|grad_avg|acc_delta|state[12])$"
)
_OPTIMIZER = re.compile(
    r"(?i)optimi[sz]er|(?:^|[/._])(?:optims?|opt_?states?)(?:[/._\d]|$)|^(?:\w+_)?(?:opt|adamw?|sgd)(?:_\w+|\d*)/"
)
_PART = re.compile(r"[^/.]*[/.]|[^/.]+")
_NUMBER = re.compile(r"(\d{1,18})", re.ASCII)


class Row(NamedTuple):
    """One tensor, or several that are drawn as one."""

    label: str
    keys: list[str]


def sections_of(keys: Iterable[str]) -> dict[str, list[Row]]:
    """Returns the rows under each title. Only names tell an optimizer's state in every format."""
    weights: list[str] = []
    state: list[str] = []
    for key in _in_order(list(keys)):
        (state if _OPTIMIZER.search(key) or _SLOT.search(key) else weights).append(key)
    sections = {"Weights": _rows_of(weights), "Optimizer state": _rows_of(state)}
    # Moments of one kind have like norms, so an odd layer stands out among them.
    sections["Optimizer state"].sort(key=lambda row: (row.label.endswith("/step"), _SLOT.findall(row.label)))
    return {title: rows for title, rows in sections.items() if rows}


def _in_order(keys: list[str]) -> list[str]:
    """Keeps the stored order of names, but puts layer 2 before layer 10, which many formats do not."""
    seen: dict[str, int] = {}

    def rank(key: str) -> list[int]:
        ranks, pattern = [], ""
        for part in _PART.findall(key):
            pattern += _NUMBER.sub("0", part)
            ranks += [seen.setdefault(pattern, len(seen)), *map(int, _NUMBER.findall(part))]
        return ranks

    return sorted(keys, key=rank)


def _rows_of(keys: list[str]) -> list[Row]:
    """Groups by the longest beginnings that give few enough rows, or else in runs of neighbours."""
    if len(keys) <= MOST_ROWS:
        return [Row(key, [key]) for key in keys]
    parts = [_PART.findall(key) for key in keys]
    groups: dict[str, list[str]] = {}
    for depth in range(1, max(map(len, parts))):
        finer: dict[str, list[str]] = {}
        for key, each in zip(keys, parts, strict=True):
            finer.setdefault("".join(each[:depth]), []).append(key)
        if len(finer) > MOST_ROWS:
            break
        groups = finer
    if groups and max(map(len, groups.values())) <= len(keys) // 10:
        return [Row(f"{start}*" if some[1:] else some[0], some) for start, some in groups.items()]
    size = -(-len(keys) // MOST_ROWS)
    runs = (keys[at : at + size] for at in range(0, len(keys), size))
    return [Row(f"{some[0]} …" if some[1:] else some[0], some) for some in runs]
