"""The matcher of a warm start: it casts floats, and may skip or overlap what has another shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkeep.source import derived
from tensorkeep.source.entry import Tensor
from tensorkeep.source.reshaping import overlaid
from tensorkeep.source.tree import Tree
from tensorkeep.state.adapter import Adapter
from tensorkeep.state.places import TensorPlace
from tensorkeep.state.plan import Plan
from tensorkeep.state.skip import Skip
from tensorkeep.state.walk import Walk


class WarmPlan(Plan):
    """`skipped` are the keys that an earlier plan found not to fit, with the reasons."""

    is_exacting = False
    is_warm = True

    def __init__(
        self, live: Walk, stored: Tree, skipped: dict[str, str], skip: Any, *, overlaps: bool
    ) -> None:
        super().__init__(live, stored)
        self.skip = Skip(skip, live.root, "", skipped)
        self.skipped = skipped
        self.casts: dict[str, str] = {}
        self.partial: dict[str, str] = {}
        self.has_misfits = False
        self.left_fresh = 0
        """The number of values outside the corners that are copied."""
        self._overlaps = overlaps
        self._corners: list[tuple[Tensor, TensorPlace]] = []

    def misfit(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        given = stored
        if derived.holds_floats(stored) and derived.holds_floats(place) and stored.dtype != place.dtype:
            given = derived.cast(stored, place.dtype, key)
        if place.accepts(given.spec):
            self.fills.append((given, place))
        elif (
            not self._overlaps
            or len(given.shape) != len(place.shape)
            or not given.spec.same_elements(place.spec)
        ):
            self.has_misfits = True
            return super().misfit(place, stored, key)
        elif not place.has_values:
            self.has_misfits = True
            return self.mismatch(
                key, f"{stored.spec} is stored, and the rest of {place.spec} is on the meta device"
            )
        else:
            self._corners.append((given, place))
            self.left_fresh += math.prod(place.shape) - math.prod(map(min, stored.shape, place.shape))
            self.partial[key] = f"{stored.shape} into {place.shape}"
        if given is not stored:
            self.casts[key] = f"{stored.dtype} to {place.dtype}"
        self.used.add(stored)
        self.restored.append(key)
        self.finds_tensors = True
        return None

    def copy_initial_values(self) -> None:
        """Before the plan is carried out, since a place may get new memory then."""
        self.fills += [(overlaid(place.read(), place, stored), place) for stored, place in self._corners]


def warm_plan(state: Any, adapters: Sequence[Adapter], stored: Tree, on_mismatch: str, skip: Any) -> WarmPlan:
    """With "overlap", what has no shape to overlap, such as a grown tensor's moments, is skipped."""
    skipped: dict[str, str] = {}
    while True:
        plan = WarmPlan(
            Walk(state, adapters, saving=False), stored, skipped, skip, overlaps=on_mismatch == "overlap"
        )
        plan.match_state()
        is_final = on_mismatch == "error" or (on_mismatch == "overlap" and plan.has_misfits)
        if is_final or plan.mismatches.keys() <= skipped.keys():
            return plan
        skipped = skipped | plan.mismatches
