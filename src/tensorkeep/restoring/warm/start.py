"""The policy of a warm start, and the checks that keep it from loading something wrong."""

from __future__ import annotations

import re
from typing import Any

from tensorkeep.errors import MismatchError, first_few
from tensorkeep.frameworks import active_adapters
from tensorkeep.restoring.coordinator import RankCoordinator
from tensorkeep.restoring.fit import check_root, conflicts
from tensorkeep.restoring.policy import Policy
from tensorkeep.restoring.status import Status
from tensorkeep.restoring.warm.near_misses import near_misses
from tensorkeep.restoring.warm.plan import WarmPlan, warm_plan
from tensorkeep.restoring.warm.report import WarmReport, WarmStatus
from tensorkeep.source.assignment import Assignment, AssignmentMap, assigned
from tensorkeep.source.routes import Route, routes_of, slashed
from tensorkeep.source.scales import scaled_weights
from tensorkeep.tree.casts import check_casts
from tensorkeep.tree.derived import origins
from tensorkeep.tree.nodes import lies_in
from tensorkeep.tree.stored import StoredCheckpoint

_ADVICE = {
    "error": "Pass on_mismatch='skip' or 'overlap', or change the source with a view such as transpose().",
    "overlap": "Pass on_mismatch='skip', or change the source with its views.",
    "skip": "Drop one of them from the source.",
}
_ADVICE_ON_MISSES = (
    "Give the stored tensors the state's names with a view such as rename(), split() or fuse(). If the "
    "state's are meant to be new, name them in skip=, or pass on_mismatch='skip'."
)
_MOST_REASONS = 6


class WarmStart(Policy[WarmPlan, Status]):
    """`warm_start(source, state)`: fills what matches, and leaves the rest as it was initialised."""

    def __init__(
        self,
        state: Any,
        skip: str | re.Pattern[str] | None,
        assignment_map: AssignmentMap | None,
        on_mismatch: str,
        *,
        dry_run: bool,
    ) -> None:
        super().__init__(state, skip)
        self.is_dry_run = dry_run
        self._assignment_map, self._on_mismatch = assignment_map, on_mismatch
        self._assignments: list[Assignment] = []

    def plan(self, stored: StoredCheckpoint) -> WarmPlan:
        # This is checked inside the collective call, so that one rank's error reaches the others.
        if self._on_mismatch not in _ADVICE:
            raise ValueError(f"on_mismatch is 'error', 'skip' or 'overlap', not {self._on_mismatch!r}.")
        tree = stored.tree
        if self._assignment_map is not None:
            tree, self._assignments = assigned(tree, self._assignment_map)
        for adapter in active_adapters():
            tree = adapter.converted(tree, self.live)
        return warm_plan(self.state, self.live, tree, self._on_mismatch, self.skip)

    def check(self, plan: WarmPlan, ranks: RankCoordinator) -> None:
        stored, misses = ranks.stored, near_misses(plan)
        report = self._report = WarmReport(plan, stored.tree, misses, dry_run=self.is_dry_run)
        if lines := conflicts(plan):
            raise _refusal(stored, *lines, *report.complaints, _ADVICE[self._on_mismatch])
        _check_assignments(self._assignments, plan, report, ranks)
        _check_any_match(plan, report, ranks)
        _check_scales(plan, stored)
        _check_moments(self._assignments, plan, stored)
        if misses and self._on_mismatch != "skip":
            raise _refusal(stored, *_worded(misses), *report.hints, *report.complaints, _ADVICE_ON_MISSES)
        check_root(plan)
        check_casts(plan.taken_tensors())
        if not self.is_dry_run:
            plan.copy_initial_values()

    def result(self, plan: WarmPlan, root: Any) -> Status:
        self._report.log()
        return WarmStatus(self._report)


def _check_any_match(plan: WarmPlan, report: WarmReport, ranks: RankCoordinator) -> None:
    (takes_nothing,) = ranks.on_all([plan.trivial.issuperset(plan.restored)])
    if takes_nothing or (plan.lacks_tensors and not plan.finds_tensors):
        ours, theirs = first_few([*plan.missing, *plan.skipped], 3), first_few(list(ranks.stored), 3)
        finding = f"Nothing matches. The state has {ours or 'nothing'}, and the source {theirs}."
        raise _refusal(ranks.stored, finding, *report.hints)


def _check_assignments(
    assignments: list[Assignment], plan: WarmPlan, report: WarmReport, ranks: RankCoordinator
) -> None:
    """Raises for an entry of `assignment_map` that reaches nothing in any rank's state."""
    reached = {slashed(plan.stored_key(key)) for key in (*plan.restored, *plan.skipped)}
    placed = (
        {(slashed(route.key), route.node) for route in routes_of(plan.stored.root)} if assignments else ()
    )

    def is_reached(route: Route) -> bool:
        key = slashed(route.key)
        is_converted = (key, route.node) not in placed and route.node in plan.sources_used
        return is_converted or lies_in(key, reached)

    idle = [not any(map(is_reached, each.routes)) for each in assignments]
    for each, is_idle in zip(assignments, ranks.on_all(idle), strict=True):
        if is_idle:
            has = first_few([*plan.missing, *plan.restored], 5)
            raise _refusal(
                ranks.stored, f"{each} matches nothing in the state, which has {has}.", *report.hints
            )


def _check_scales(plan: WarmPlan, stored: StoredCheckpoint) -> None:
    """Raises if a quantized weight would be loaded without its scale."""
    scaled = list(scaled_weights(stored.tree))
    if not scaled:
        return
    taken = {each for stored in plan.taken_tensors() for each in origins(stored)}
    for each in scaled:
        if each.weight in taken and each.scale not in plan.sources_used:
            raise _refusal(
                stored,
                f"{each.key!r} is quantized, and the state has no tensor for its scale {each.scale_key!r}.",
                "Use a quantized model, or multiply the two with source.map() and drop() the scale.",
            )


def _check_moments(assignments: list[Assignment], plan: WarmPlan, stored: StoredCheckpoint) -> None:
    """Raises if a parameter is remapped but its optimizer state, which lies under its key, is not."""
    moved = {
        slashed(route.key)
        for each in assignments
        for route in each.routes
        if plan.stored.find(route.key) is route.node and stored.find_loosely(route.key) is not route.node
    }
    for key in map(slashed, plan.restored) if moved else ():
        optimizer, _, rest = key.partition("/state/")
        if (parameter := rest.rpartition("/")[0]) in moved and key not in moved:
            raise _refusal(
                stored,
                f"assignment_map gives {parameter!r} other weights than those that its state in "
                f"{optimizer!r} belongs to.",
                "Leave the optimizer out, with skip= or from the map.",
            )


def _worded(misses: dict[str, str]) -> list[str]:
    """Returns a line for each reason, with the keys that it applies to."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in misses.items():
        by_reason.setdefault(reason, []).append(key)
    lines = [f"{first_few(keys, 3)}: {reason}." for reason, keys in by_reason.items()]
    more = len(lines) - _MOST_REASONS
    return lines if more <= 0 else [*lines[:_MOST_REASONS], f"And {more} more."]


def _refusal(stored: StoredCheckpoint, *lines: str) -> MismatchError:
    return MismatchError(
        "\n  ".join([f"Cannot warm start from {stored.path}, so nothing was changed.", *lines])
    )
