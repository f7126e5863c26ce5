"""Finds the steps of another program's run, whose names are a prefix and a number."""

from __future__ import annotations

import re
from collections.abc import Callable

from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.formats.common.location import Location

_STEP_NAME = re.compile(r"(.*?)((?:(?<=_)-)?\d{1,30}(?:\.\d+)?(?:e[-+]\d+)?)")
_USUAL_PREFIX = "checkpoint_"

Runs = dict[str, dict[float, str]]
"""The names by step, for each prefix."""


def runs_in(at: Location, is_step: Callable[[Location], bool]) -> Runs:
    """Returns the series of names of which the first or one of the last is a step, damaged steps and all."""
    runs: Runs = {}
    for name in at.names or ():
        if (match := _STEP_NAME.fullmatch(name)) and not re.search(r"^\.|tmp-?$", match[1]):
            prefix, step = match.groups()
            runs.setdefault(prefix, {})[int(step) if step.lstrip("-").isdigit() else float(step)] = name
    return {
        prefix: steps
        for prefix, steps in runs.items()
        if any(is_step(at.inside(steps[step])) for step in {min(steps), *sorted(steps)[-8:]})
    }


def only_run(at: Location, runs: Runs, program: str) -> dict[float, Location]:
    """Returns the location of each step. Raises if there are several prefixes, and none is the usual one."""
    if len(runs) != 1 and _USUAL_PREFIX not in runs:
        raise UnsupportedError(
            f"{at} has {program} checkpoints with the prefixes {first_few(list(runs))}. Give the path of one."
        )
    names = runs.get(_USUAL_PREFIX) or next(iter(runs.values()))
    return {step: at.inside(name) for step, name in names.items()}
