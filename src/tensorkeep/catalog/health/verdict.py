"""Says which steps of a series are bad, and which keys went bad first.

A tensor is bad once it has more positive infinities than when it was first seen, or its first negative one.
A NaN is bad from the start too, unless later steps have fewer, as in a buffer that is being filled.
A step is bad if a tensor is, or if a loss is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from heapq import nlargest
from typing import NamedTuple

from tensorkeep.catalog.health.measures import Measure, Measured
from tensorkeep.steps.retention import bad_losses

_MOST_JUMPS = 3


class Jump(NamedTuple):
    """A tensor's norm, and what it was in the step before."""

    key: str
    before: float
    norm: float


@dataclass
class StepHealth:
    """The findings on one step."""

    step: float
    path: str
    metrics: Mapping[str, float]
    not_finite: int  # the number of such values, also in tensors that are not bad
    jumps: list[Jump]
    damage: str | None
    bad_metrics: list[str]
    bad_keys: list[str] = field(default_factory=list)

    @property
    def is_bad(self) -> bool:
        return bool(self.bad_keys or self.bad_metrics)

    @property
    def state(self) -> str:
        return "damaged" if self.damage else "bad" if self.is_bad else "good"


class Health(NamedTuple):
    """The findings on a series."""

    steps: list[StepHealth]

    @property
    def first_bad(self) -> StepHealth | None:
        return next((each for each in self.steps if each.is_bad), None)

    @property
    def last_good(self) -> StepHealth | None:
        return next((each for each in reversed(self.steps) if each.state == "good"), None)

    @property
    def first_with_bad_keys(self) -> StepHealth | None:
        """The step in which tensors first went bad. A loss may have turned a step before them."""
        return next((each for each in self.steps if each.bad_keys), None)


def health_of(series: Iterable[Measured]) -> Health:
    """Judges the steps. It keeps the measures of only one, and those that are not finite."""
    steps: list[StepHealth] = []
    odd: list[dict[str, Measure]] = []
    first: dict[str, Measure] = {}
    latest: dict[str, Measure] = {}
    for member, tensors, damage, *_ in series:
        odd.append({key: each for key, each in tensors.items() if each.not_finite})
        for key in tensors.keys() - first.keys():
            # What training adds later, such as an optimizer's moments, does not begin as infinity.
            start = tensors[key]._replace(positive_infinities=0) if latest else tensors[key]
            first[key] = Measure() if key in member.once_finite else start
        count = sum(each.not_finite for each in odd[-1].values())
        losses = bad_losses({**member.numbers, **member.metrics})
        jumps = _largest_jumps(latest, tensors)
        steps.append(StepHealth(member.step, str(member.path), member.metrics, count, jumps, damage, losses))
        latest = latest if damage else tensors
    filling = {key for key, each in first.items() if key in latest and latest[key].nans < each.nans}
    for step, found in zip(steps, odd, strict=True):
        step.bad_keys = [key for key, each in found.items() if _is_bad(each, first[key], key in filling)]
    return Health(steps)


def _is_bad(now: Measure, first: Measure, is_being_filled: bool) -> bool:
    if now.nans > (first.nans if is_being_filled else 0):
        return True
    is_first_negative = now.negative_infinities > 0 and not first.negative_infinities  # A mask may grow.
    return is_first_negative or now.positive_infinities > first.positive_infinities


def _largest_jumps(before: Mapping[str, Measure], now: Mapping[str, Measure]) -> list[Jump]:
    """Returns the tensors whose norms have changed by the largest factor, up or down."""
    jumps = (
        Jump(key, before[key].norm, each.norm)
        for key, each in now.items()
        # An optimizer's count of steps is a float, and would lead the list at the start of a run.
        if key in before and each[1:] == before[key][1:] and not key.endswith("/step")
    )
    moved = (each for each in jumps if 0 < min(each[1:]) < max(each[1:]) < math.inf)
    return nlargest(_MOST_JUMPS, moved, key=lambda each: abs(math.log(each.norm) - math.log(each.before)))
