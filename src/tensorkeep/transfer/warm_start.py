"""Carries out a warm start."""

from __future__ import annotations

import logging
from typing import Any

from tensorkeep.errors import MismatchError, first_few
from tensorkeep.frameworks import active_adapters
from tensorkeep.source.assignment import Assignment, AssignmentMap, assigned
from tensorkeep.source.routes import slashed
from tensorkeep.source.source import Source
from tensorkeep.source.tree import lies_in
from tensorkeep.state.build import Builder
from tensorkeep.state.report import Report
from tensorkeep.state.verdict import check_root, conflicts, finds_tensors
from tensorkeep.state.warm_plan import WarmPlan, warm_plan
from tensorkeep.transfer.accord import Accord
from tensorkeep.transfer.fill import carry_out
from tensorkeep.transfer.restoration import overtake_pending

logger = logging.getLogger("tensorkeep")

_ADVICE = {
    "error": "Pass on_mismatch='skip' or 'overlap', or change the source with a view such as transpose().",
    "overlap": "Pass on_mismatch='skip', or change the source with its views.",
    "skip": "Drop one of them from the source.",
}


def warm_start(
    accord: Accord,
    state: Any,
    assignment_map: AssignmentMap | None,
    on_mismatch: str,
    dry_run: bool,
    skip: Any,
) -> Report:
    if on_mismatch not in _ADVICE:
        raise ValueError(f"on_mismatch is 'error', 'skip' or 'overlap', not {on_mismatch!r}.")
    source = accord.source
    tree, assignments = (
        (source._tree, []) if assignment_map is None else assigned(source._tree, assignment_map)
    )
    plan = warm_plan(state, active_adapters(), tree, on_mismatch, skip)
    accord.pool(plan)
    report = Report(plan, source._tree, dry_run=dry_run)
    if lines := conflicts(plan):
        raise _refusal(source, *lines, _ADVICE[on_mismatch])
    _check_assignments(assignments, plan, report, accord)
    (takes_nothing,) = accord.on_all([plan.trivial.issuperset(plan.restored)])
    if takes_nothing or (plan.lacks_tensors and not finds_tensors(plan)):
        sides = f"The state has {first_few([*plan.missing, *plan.skipped], 3) or 'nothing'}"
        raise _refusal(
            source, f"Nothing matches. {sides}, and the source {first_few(list(source), 3)}.", *report._hints
        )
    check_root(plan)
    accord.go_ahead(plan)
    if not dry_run:
        plan.copy_initial_values()
        carry_out(Builder(plan, in_place=True), source._with(tree))
        overtake_pending(plan)
    for row in report._rows:
        logger.info("%s", row)
    for line in report._closing_lines():
        logger.log(logging.WARNING if report._is_poor else logging.INFO, "%s", line)
    return report


def _check_assignments(assignments: list[Assignment], plan: WarmPlan, report: Report, accord: Accord) -> None:
    reached = {slashed(plan.renamed.apply(key)) for key in (*plan.restored, *plan.skipped)}
    idle = [not any(lies_in(slashed(route.key), reached) for route in each.routes) for each in assignments]
    for each, is_idle in zip(assignments, accord.on_all(idle), strict=True):
        if is_idle:
            has = first_few([*plan.missing, *plan.restored], 5)
            raise _refusal(
                accord.source, f"{each} matches nothing in the state, which has {has}.", *report._hints
            )


def _refusal(source: Source, *lines: str) -> MismatchError:
    return MismatchError(
        "\n  ".join([f"Cannot warm start from {source._path}, so nothing was changed.", *lines])
    )
