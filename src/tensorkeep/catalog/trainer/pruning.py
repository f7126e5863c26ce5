"""Finds what could be deleted from a Trainer's `output_dir`, for the command."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tensorkeep.catalog.checking import Check, check_any
from tensorkeep.catalog.trainer import commit
from tensorkeep.catalog.trainer.run import TrainerRun, metrics_of
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.steps.pruning import LEFTOVERS, Removal
from tensorkeep.steps.retention import Facts, Rules
from tensorkeep.steps.space import statuses
from tensorkeep.storage import FileStatus, Folder


def facts_of(run: TrainerRun) -> dict[int, Facts]:
    """Returns what the retention rules need to know of each step."""
    return {
        step: Facts("", at.folder.time_of("trainer_state.json"), metrics_of(at), Rules())
        for step, at in run.steps.items()
        if at.folder.has("trainer_state.json")
    }


def removals(run: TrainerRun, rules: Rules, facts: Mapping[int, Facts], check: Check) -> list[Removal]:
    """Returns the steps that a resume would pass over, those that no rule keeps, and dead saves' folders.

    The step that the Trainer has named as the best stays, and so does a folder that it may still be writing.
    """
    if run.folder.is_remote:
        raise UnsupportedError(
            f"{run.folder} is a Trainer's folder in a bucket, which cannot be pruned there. Delete its old "
            "steps with the bucket's own tools."
        )
    errors = {step: check_any(at.folder.path, check).error for step, at in run.steps.items()}
    whole = [step for step in run.steps if not errors[step]]
    if not whole:
        raise CorruptError(f"No step of {run.folder} is whole, so nothing is deleted. See `tensorkeep ls`.")
    kept = rules.kept(whole, {step: facts[step] for step in whole if step in facts})
    spared = {run.best_step(whole[-1]), *(step for steps in kept.values() for step in steps)}
    # An abandoned step goes first, since it would come back if the step that has abandoned it went.
    reasons = dict.fromkeys(sorted(run.abandoned), "abandoned")
    reasons |= {step: "damaged" for step in errors if isinstance(errors[step], CorruptError | NotFoundError)}
    reasons |= {step: LEFTOVERS for step in run.all if step < whole[-1] and step not in {*errors, *reasons}}
    reasons |= {step: "no rule keeps it" for step in whole if step not in spared}
    named = [(step, run.all[step].name, reason) for step, reason in reasons.items()]
    return [
        Removal(step, inner.path, reason, partial(commit.delete, run.folder, [name]), _files_beneath(inner))
        for step, name, reason in [*named, *((None, name, LEFTOVERS) for name in commit.deserted(run.folder))]
        if not (inner := run.folder.child(name)).is_link()
    ]


def _files_beneath(folder: Folder) -> list[FileStatus]:
    paths = (path for path in Path(folder.path).rglob("*") if path.is_file())
    return statuses(folder, [str(path.relative_to(folder.path)) for path in paths])
