"""Gathers all that is known of each metric: at the saves, between them, and on abandoned branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkeep.catalog.listing import Listed
from tensorkeep.cli.page.logs import Trace
from tensorkeep.run.log.history import SAVE_TAGS
from tensorkeep.tree.dtypes import Array


@dataclass
class Curve:
    """One metric. Each line is an array of two rows: the steps, and the values."""

    saved: Array = field(default_factory=lambda: np.empty((2, 0)))
    logged: Array = field(default_factory=lambda: np.empty((2, 0)))
    abandoned: list[Array] = field(default_factory=list)


def curves_of(
    steps: Sequence[Listed], branches: Sequence[Sequence[Listed]], logged: Mapping[str, Trace]
) -> dict[str, Curve]:
    """Returns the curves, those that matter most first. `branches` are the abandoned stretches of steps."""
    curves: defaultdict[str, Curve] = defaultdict(Curve)
    for name, line in _lines_of(steps).items():
        curves[name].saved = line
    for name, trace in logged.items():
        curves[name].logged = np.array([trace.steps, trace.values])
        curves[name].abandoned = [np.array(each) for each in trace.abandoned]
    for branch in branches:
        for name, line in _lines_of(branch).items():
            if name not in logged or not logged[name].abandoned:
                curves[name].abandoned.append(line)
    return {name: curves[name] for name in sorted(curves, key=importance)}


def importance(name: str) -> tuple[bool, ...]:
    """Sorts losses first, then the norms of gradients, and the log's figures on the saves last."""
    return "loss" not in name.lower(), "grad" not in name.lower(), name in SAVE_TAGS


def _lines_of(steps: Sequence[Listed]) -> dict[str, Array]:
    points = defaultdict(list)
    for each in steps:
        for name, value in each.metrics.items():
            points[name].append((each.step, value))
    return {name: np.array(some, float).T for name, some in points.items()}
