"""Lists the checkpoints of a run of any format, without reading their tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.catalog.checking import (
    Checked,
    check_any,
    check_complete,
    check_foreign_run,
    check_path,
    check_run,
    check_step,
)
from tensorkeep.catalog.opening import trainer_run
from tensorkeep.catalog.trainer.run import TrainerRun, is_finished, metrics_of
from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.steps import space
from tensorkeep.steps.folder import position_of, step_folders
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.pruning import reasons_to_keep
from tensorkeep.steps.signs import lost_steps
from tensorkeep.storage import Folder, PathLike, litter, locate_parent


class Listed(NamedTuple):
    """One row of `tensorkeep ls`."""

    step: float | None
    path: str
    state: str  # "complete", "abandoned", "unfinished", "damaged", "unsupported" or "unreadable"
    time: float | None = None
    size: int | None = None
    added: int | None = None  # the bytes of its files, less those that it shares with a step before it
    metrics: Mapping[str, float] = {}
    kept: Sequence[str] = ()  # the reasons; without any, the next save deletes it


def listing(path: PathLike) -> list[Listed]:
    """Returns a row for each step of a run, in order. A single checkpoint gives one row."""
    at = Location(*locate_parent(path))
    listed = _own_steps(at.folder) if at.names else []
    if not listed and (run := trainer_run(at)):
        return _trainer_steps(run)
    if all(each.state == "unfinished" for each in listed):
        listed += [_listed(step, each) for step, each in check_foreign_run(path, check_complete).items()]
    if not listed:
        return [_listed(None, check_path(path, check_complete))._replace(path=str(at))]
    return sorted(listed, key=lambda each: (each.step, each.path))


def _own_steps(folder: Folder) -> list[Listed]:
    """Returns the rows of one of our runs, including its abandoned and unfinished steps."""
    run, checked = check_run(folder, check_complete)
    metrics = Metrics(folder)
    facts, reasons = metrics.facts(run.steps), reasons_to_keep(run, metrics)
    listed = [
        _listed(step, each)._replace(metrics=facts[step].metrics if step in facts else {}, kept=reasons[step])
        for step, each in checked.items()
    ]
    lost = lost_steps(run)
    for step, each in step_folders(folder, run.names):
        if each.name in run.unfinished:
            if not is_vacated(each):
                listed.append(Listed(step, each.path, "damaged" if each.name in lost else "unfinished"))
        elif run.abandons(position_of(each.path)) and (found := check_step(each, check_complete)):
            listed.append(_listed(step, found, "abandoned"))
    if folder.is_remote:  # Every step has objects of its own there.
        return listed
    listed.sort(key=lambda each: position_of(each.path))
    added = space.added(space.statuses(folder.child(os.path.basename(each.path))) for each in listed)
    return [each._replace(added=size) for each, size in zip(listed, added, strict=True)]


def is_vacated(step: Folder) -> bool:
    """Says whether a deleted step's folder has stayed only for what Git or an editor had put there."""
    names = Location(step, "").names
    return bool(names) and all(map(litter.is_incidental, names or ()))


def _trainer_steps(run: TrainerRun) -> list[Listed]:
    """Returns the rows of a Trainer's run, less the steps that it deletes meanwhile."""
    latest, best, listed = max(run.steps), None, []
    with suppress(CorruptError, UnsupportedError):
        best = run.best_step()
    for step, at in run.all.items():
        path, state = at.folder.path, "abandoned" if step in run.abandoned else "complete"
        if not is_finished(at):
            listed.append(Listed(step, path, "unfinished"))
        elif not (checked := check_any(path, check_complete)).error or at.folder.exists():
            kept = ["latest"] * (step == latest) + ["best"] * (step == best)
            listed.append(_listed(step, checked, state)._replace(metrics=metrics_of(at), kept=kept))
    return listed


def _listed(step: float | None, checked: Checked, state: str = "complete") -> Listed:
    """Makes a row of a check's result. An error in that overrides `state`."""
    if isinstance(checked.error, UnsupportedError):
        state = "unsupported"
    elif checked.error:
        state = "unreadable" if isinstance(checked.error, PermissionError) else "damaged"
    return Listed(step, checked.path, state, checked.time, checked.size, checked.size)
