"""The plan of a warm start, which casts floats, and may skip or partly copy what has another shape."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from tensorkeep.contract.places import TensorPlace
from tensorkeep.source.reshaping import overlaid
from tensorkeep.state.plan import RestorePlan
from tensorkeep.state.skip import Skip
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree import casts, derived
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node, Tree


class WarmPlan(RestorePlan):
    """Matches for a warm start. `skipped` has the keys that did not fit an earlier plan, with reasons."""

    is_exacting = False
    is_warm = True

    def __init__(
        self, live: StateWalk, stored: Tree, skipped: dict[str, str], skip: Any, *, overlaps: bool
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
            given = casts.cast(stored, place.dtype, key)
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
        self.has_match = True
        return None

    @cached_property
    def sources_used(self) -> set[Node]:
        """The stored nodes that are used, and those that views compute them from. Match first."""
        return self.used.union(*map(derived.origins, self.used))

    def is_excused(self, place: Any) -> bool:
        """Says whether a place is not expected in the source, as the base model is not in an adapter's."""
        return place in self._excused and place not in self.taken

    def taken_tensors(self) -> list[Tensor]:
        """Returns every stored tensor that will be read."""
        return [*(stored for stored, _ in (*self.fills, *self._corners)), *self.claims.tensors]

    def copy_initial_values(self) -> None:
        """Copies the live values of the tensors that are filled only in part, and plans to fill those.

        Call it before the plan is carried out, since a place may get new memory then.
        """
        self.fills += [(overlaid(place.read(), place, stored), place) for stored, place in self._corners]


def warm_plan(state: Any, live: StateWalk, stored: Tree, on_mismatch: str, skip: Any) -> WarmPlan:
    """Matches `state`, whose walk is `live`. Where keys may be skipped, it matches again without the misfits.

    With "overlap", that is for what has no shape to overlap, such as the moments of a tensor that has grown.
    """
    skipped: dict[str, str] = {}
    while True:
        plan = WarmPlan(live, stored, skipped, skip, overlaps=on_mismatch == "overlap")
        plan.match_state()
        is_final = on_mismatch == "error" or (on_mismatch == "overlap" and plan.has_misfits)
        if is_final or plan.mismatches.keys() <= skipped.keys():
            return plan
        skipped, live = skipped | plan.mismatches, StateWalk(state, live.frameworks, saving=False)
