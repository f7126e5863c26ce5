"""Lists a run's steps, with their states and why each is kept."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import datetime

from tensorkeep.catalog.health.verdict import Jump, StepHealth
from tensorkeep.catalog.listing import Listed
from tensorkeep.cli import output
from tensorkeep.cli.page.curves import importance
from tensorkeep.cli.page.findings import Findings
from tensorkeep.cli.page.markup import heading, note, text

MOST_STEPS = 5000
_MOST_METRICS = 6
_HEAD = ("step", "state", "kept for", "metrics", "not finite", "largest jump", "saved", "size", "name")


def table(found: Findings) -> str:
    """Returns the section of the steps."""
    steps: list[tuple[Listed, StepHealth | None]] = [*zip(found.steps, found.health.steps, strict=True)]
    steps += [(each, None) for each in found.others]
    steps.sort(key=lambda each: (each[0].step or 0, each[1] is not None))
    section = heading("Steps")
    if len(steps) > MOST_STEPS:
        section += note(f"These are the latest {MOST_STEPS:,} of {len(steps):,}. `tensorkeep ls` has all.")
    names = [os.path.basename(each.path) for each, _ in steps]
    # Checkpoints such as a/model.pt and b/model.pt differ only in their folders.
    names = names if len(set(names)) == len(names) else [each.path for each, _ in steps]
    rows = "".join(_row(*each, name) for each, name in list(zip(steps, names, strict=True))[-MOST_STEPS:])
    head = "".join(f"<th>{each}</th>" for each in _HEAD)
    return f'{section}<div class="steps"><table><thead><tr>{head}</tr></thead>{rows}</table></div>'


def _row(step: Listed, health: StepHealth | None, name: str) -> str:
    state = health.state if health else step.state
    names = sorted(step.metrics, key=importance)
    more = f" and {len(names) - _MOST_METRICS} more" if names[_MOST_METRICS:] else ""
    jump = health.jumps[0] if health and health.jumps else None
    cells = [
        step.step,
        state,
        ", ".join(step.kept) or "-",
        output.metrics({each: step.metrics[each] for each in names[:_MOST_METRICS]}) + more,
        f"{health.not_finite:,}" if health and not health.damage else "-",
        factor(jump) if jump else "-",
        _time(step.time),
        "-" if step.size is None else output.size(step.size),
        name,
    ]
    return f'<tr class="{state}">{"".join(f"<td>{text(each)}</td>" for each in cells)}</tr>\n'


def factor(jump: Jump) -> str:
    """Returns text such as "2.5x model/bias"."""
    return f"{jump.norm / jump.before:.3g}x {jump.key}"


def _time(seconds: float | None) -> str:
    with suppress(ValueError, OverflowError, OSError):  # A file may give any number.
        if seconds is not None:
            return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    return "-"
