"""`tensorkeep health`, which says when and where a run went wrong."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from tensorkeep.catalog.health.measures import measure_all
from tensorkeep.catalog.health.series import series_of
from tensorkeep.catalog.health.verdict import Health, Jump, StepHealth, health_of
from tensorkeep.cli import DAMAGED, output
from tensorkeep.errors import first_few


def health(options: Namespace) -> int:
    """Prints a row for each step and the verdict, and returns the exit status."""
    found = health_of(measure_all(series_of(options.paths)))
    if options.json:
        output.report(_record(found))
    else:
        head = ["step", "state", "not finite", "metrics", "norms that jumped most"]
        rows = [head, *map(_row, found.steps)]
        if len(options.paths) > 1:
            paths = ["path", *(each.path for each in found.steps)]
            rows = [[*row, path] for row, path in zip(rows, paths, strict=True)]
        output.table(rows, right=[0, 2], shrinking=[4, 3])
        for line in verdict_on(found):
            output.say(line)
    return DAMAGED if any(each.state != "good" for each in found.steps) else 0


def _row(step: StepHealth) -> list[str]:
    jumps = "  ".join(map(_factor, step.jumps)) or "-"
    count = "-" if step.damage else f"{step.not_finite:,}"
    return [str(step.step), step.state, count, output.metrics(step.metrics), jumps]


def _factor(jump: Jump) -> str:
    factor = jump.norm / jump.before
    return f"{factor:.3g}x {jump.key}"


def verdict_on(found: Health) -> list[str]:
    """Returns the sentences that name the first bad step, what went bad in it, and the last good step."""
    lines = [
        f"Step {each.step} is damaged. {' '.join(each.damage.split())}" for each in found.steps if each.damage
    ]
    bad, keyed, good = found.first_bad, found.first_with_bad_keys, found.last_good
    if bad is None and not lines:
        return ["Every step is good."]
    if bad:
        metrics = f", where {first_few(bad.bad_metrics)} is not finite" if bad.bad_metrics else ""
        lines.append(f"The first bad step is {bad.step}{metrics}.")
    if keyed:
        when = "" if keyed is bad else f", in step {keyed.step}"
        lines.append(f"These keys went bad first{when}: {first_few(keyed.bad_keys)}.")
    return [*lines, f"The last good step is {good.step}." if good else "No step is good."]


def _record(found: Health) -> dict[str, Any]:
    bad, keyed, good = found.first_bad, found.first_with_bad_keys, found.last_good
    return {
        "first_bad_step": bad.step if bad else None,
        "last_good_step": good.step if good else None,
        "keys": keyed.bad_keys if keyed else [],
        "steps": [
            vars(each) | {"state": each.state, "jumps": [jump._asdict() for jump in each.jumps]}
            for each in found.steps
        ],
    }
