"""Reads a run once, and keeps what its page shows."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkeep.catalog.health.measures import Measured, measure_all
from tensorkeep.catalog.health.series import Events, Member, events_of
from tensorkeep.catalog.health.verdict import Health, health_of
from tensorkeep.catalog.listing import Listed, listing
from tensorkeep.catalog.trainer.run import step_of
from tensorkeep.cli.page.curves import Curve, curves_of
from tensorkeep.cli.page.grids import Norms
from tensorkeep.cli.page.logs import Trace, event_scalars, trainer_scalars
from tensorkeep.errors import NotFoundError
from tensorkeep.formats.common.location import Location
from tensorkeep.steps.folder import is_step_name, position_of
from tensorkeep.steps.metrics import Metrics
from tensorkeep.storage import locate, locate_parent


class Findings(NamedTuple):
    """All that a page is made of."""

    paths: Sequence[str]
    health: Health
    steps: list[Listed]  # one for each of the steps of `health`
    others: list[Listed]  # the steps whose tensors were not read, such as abandoned ones
    events: Events
    curves: dict[str, Curve]
    norms: Norms

    @property
    def first_bad_keys(self) -> list[str]:
        return step.bad_keys if (step := self.health.first_with_bad_keys) else []


def findings_on(paths: Sequence[str], series: Sequence[Member]) -> Findings:
    """Reads the series that these paths stand for."""
    is_run = series[0].is_of_a_run
    # These come before the long read, so that they agree with the series even while the run goes on.
    listed, events = listing(paths[0]) if is_run else [], events_of(paths)
    by_name = {_name(each): each for each in listed}
    norms, steps = Norms(len(series)), []

    def noting() -> Iterator[Measured]:
        for each in measure_all(series):
            norms.add(each)
            row = Listed(each.member.step, str(each.member.path), "complete", each.time, each.size)
            steps.append(by_name.pop(_name(row), row)._replace(metrics=each.member.metrics))
            yield each

    health = health_of(noting())
    if not steps:
        raise NotFoundError(f"Every step of {paths[0]} was deleted before it could be read. Try again.")
    read = {each.step for each in steps}
    others = [each for each in by_name.values() if each.state != "complete" or each.step not in read]
    others = _with_metrics(others, paths[0])
    abandoned = [each for each in others if each.state == "abandoned"]
    logged = _logged(paths[0] if is_run else None, steps[-1], abandoned, events)
    curves = curves_of(steps, _branches(steps, abandoned), logged)
    return Findings(paths, health, steps, others, events, curves, norms)


def _name(step: Listed) -> str:
    return os.path.basename(step.path)


def _with_metrics(steps: list[Listed], run: str) -> list[Listed]:
    """Adds the metrics of our own abandoned steps, which a listing leaves out."""
    folders = {
        number: locate(each.path)
        for number, each in enumerate(steps)
        if each.state == "abandoned" and is_step_name(_name(each))
    }
    facts = Metrics(locate(run)).facts(folders) if folders else {}
    return [each._replace(metrics=facts[n].metrics) if n in facts else each for n, each in enumerate(steps)]


def _branches(steps: list[Listed], abandoned: list[Listed]) -> list[list[Listed]]:
    """Returns the abandoned steps of each branch, after the last of its steps that still counts."""

    def branch_of(step: Listed) -> int:
        return position_of(step.path)[0] if is_step_name(_name(step)) else 0

    branches = defaultdict(list)
    for each in sorted(abandoned, key=lambda each: each.step or 0):
        branches[branch_of(each)].append(each)
    for number, some in branches.items():
        first = some[0].step or 0
        some[:0] = [each for each in steps if branch_of(each) == number and (each.step or 0) < first][-1:]
    return list(branches.values())


def _logged(run: str | None, latest: Listed, abandoned: list[Listed], events: Events) -> dict[str, Trace]:
    traces = event_scalars(locate(run)) if run else {}
    for before, to in events.rollbacks[-1:]:
        for trace in traces.values():
            # A log hears of a rollback only when the run is resumed.
            if to == latest.step and to < before and trace.steps and trace.steps[-1] >= before:
                trace.abandon_from(to + 1)
    if step_of(_name(latest)) is not None:
        other = Location(*locate_parent(abandoned[-1].path)) if abandoned else None
        traces |= trainer_scalars(Location(*locate_parent(latest.path)), other)
    return traces
