"""Keeps the norm of each tensor over the steps, and its change, in a bounded number of columns."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkeep.catalog.health.measures import Measured
from tensorkeep.catalog.health.verdict import StepHealth
from tensorkeep.tree.dtypes import Array

MOST_COLUMNS = 120


class Grid(NamedTuple):
    """Arrays with a column for each step or group of steps. NaN stands for no value."""

    norms: Array  # the logarithm to base 10
    changes: Array  # the logarithm of the factor since the step before
    bad: Array

    def merged(self, groups: Iterable[Sequence[int]]) -> Grid:
        """Returns a row for each group of rows, with its extremes, so that no outlier is averaged away."""
        rows = []
        for group in map(list, groups):
            changes = self.changes[group]
            strongest = _stronger(np.fmax.reduce(changes), np.fmin.reduce(changes))
            rows.append((np.fmax.reduce(self.norms[group]), strongest, self.bad[group].any(axis=0)))
        return Grid(*map(np.stack, zip(*rows, strict=True)))


class Norms:
    """Takes in a series of `count` steps, one at a time."""

    def __init__(self, count: int) -> None:
        self.steps_per_column = -(-count // MOST_COLUMNS)
        self.rows: dict[str, int] = {}
        self._columns: list[tuple[Array, Array]] = []
        self._latest: Array = np.empty(0)
        self._count = 0

    def add(self, step: Measured) -> None:
        rows = [self.rows.setdefault(key, len(self.rows)) for key in step.tensors]
        norms = np.full(len(self.rows), np.nan)
        with np.errstate(all="ignore"):
            norms[rows] = np.log10(np.fmin([each.norm for each in step.tensors.values()], sys.float_info.max))
            before = self._padded(self._latest)
            changes = np.where(norms == before, 0, norms - before)  # Two zeros would give NaN.
        self._latest = np.where(np.isnan(norms), before, norms)
        if self._count % self.steps_per_column:
            earlier_norms, earlier_changes = map(self._padded, self._columns.pop())
            norms, changes = np.fmax(earlier_norms, norms), _stronger(earlier_changes, changes)
        self._columns.append((norms.astype(np.float32), changes.astype(np.float32)))
        self._count += 1

    def grid(self, steps: Sequence[StepHealth]) -> Grid:
        """Returns a row for each of `rows`, given the verdict on each step that was added."""
        norms, changes = (
            np.stack(list(map(self._padded, each)), axis=1) for each in zip(*self._columns, strict=True)
        )
        bad = np.zeros(norms.shape, bool)
        for number, step in enumerate(steps):
            bad[[self.rows[key] for key in step.bad_keys], number // self.steps_per_column] = True
        return Grid(norms, changes, bad)

    def _padded(self, column: Array) -> Array:
        """Lengthens a column for the keys that have appeared since."""
        return np.pad(column, (0, len(self.rows) - len(column)), constant_values=np.nan)


def _stronger(one: Array, other: Array) -> Array:
    return np.where(np.isnan(one) | (np.abs(other) > np.abs(one)), other, one)
