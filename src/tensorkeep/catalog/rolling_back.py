"""Plans a rollback: finds the step that was asked for, in a run of the manager or of `TrainerMixin`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorkeep.catalog.health.measures import measure_all
from tensorkeep.catalog.health.series import series_of
from tensorkeep.catalog.health.verdict import health_of
from tensorkeep.catalog.opening import open_stored, trainer_run
from tensorkeep.catalog.trainer import checkpoint
from tensorkeep.catalog.trainer import rollbacks as trainer_rollbacks
from tensorkeep.catalog.trainer.run import TrainerRun, identity_of, is_finished
from tensorkeep.errors import NotFoundError, UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.steps.folder import Run, list_run, position_of, step_folders
from tensorkeep.steps.metrics import chosen_step
from tensorkeep.steps.rollbacks import Rollback
from tensorkeep.storage import Folder, PathLike, locate_parent
from tensorkeep.util.spellings import step_in
from tensorkeep.util.steps import require_step

UNDO = "undo"


class Plan(NamedTuple):
    """A rollback that has yet to be carried out."""

    step: int
    checkpoint: Folder
    latest: int
    """The step that a resume takes without it."""
    abandoned: list[int]
    carry_out: Callable[[], None] | None  # `None` if the run is at that checkpoint already


def plan_rollback(path: PathLike, to: str) -> Plan:
    """Returns the rollback to a step, its folder's name, "best", "last-good", or `UNDO`."""
    at = Location(*locate_parent(path))
    if to.strip().lower().replace("_", "-") == "last-good":
        to = _last_good(path)
    if at.names and ((run := list_run(at.folder)).steps or run.rollbacks):
        return _in_own_run(run, to)
    trainer = trainer_run(at)
    if trainer and checkpoint.recognises(trainer.choose(None)):
        return _in_trainer_run(trainer, to)
    open_stored(path).close()  # An unreadable path gives the more useful error.
    raise UnsupportedError(
        f"{path} is no run of a CheckpointManager or of TrainerMixin, so nothing would heed a rollback. Give "
        "your program the path of the earlier checkpoint instead."
    )


def _last_good(path: PathLike) -> str:
    found = health_of(measure_all(series_of([path]))).last_good
    if found is None:
        raise NotFoundError(
            f"No step of {path} is good. See `tensorkeep health`, and `ls` for abandoned steps."
        )
    return str(found.step)


def _nothing_to_undo(run: Folder) -> NotFoundError:
    return NotFoundError(f"{run} has not been rolled back, so there is nothing to undo.")


def _in_own_run(run: Run, to: str) -> Plan:
    folders = [each for _, each in step_folders(run.folder, run.names)]
    committed = {position_of(each.name): each for each in folders if each.name not in run.unfinished}
    named = [each for each in committed.values() if each.name == os.path.basename(to.rstrip("/"))]
    if to == UNDO:
        if not run.rollbacks:
            raise _nothing_to_undo(run.folder)
        if (target := committed.get(before := run.rollbacks[-1].before)) is None:
            raise NotFoundError(
                f"Step {before[1]} of {run.folder} has been deleted since the rollback. Choose another with "
                "--to."
            )
    elif named:
        target = named[0]
    else:
        # An abandoned step can be gone back to as well. Of several with its number, it is the last saved.
        abandoned = {position[1]: committed[position] for position in sorted(committed)}
        step = step_in(to)
        target = abandoned[step] if step in abandoned.keys() - run.steps else run.steps[chosen_step(run, to)]
    position = position_of(target.name)
    # If the step of the last rollback has been deleted, the run may have only abandoned ones.
    before = position_of(run.steps[max(run.steps)].name) if run.steps else run.rollbacks[-1].to
    # A job that is going back by itself may have made a folder of the next branch, and not yet committed.
    branch = 1 + max(len(run.cuts), *(position_of(each.name)[0] for each in folders))
    rollback = Rollback(branch, position, before, int(time.time()))
    after = run._replace(
        cuts=[*run.cuts, *[position[1] + 1] * (branch - len(run.cuts))], rollbacks=[*run.rollbacks, rollback]
    )
    left = [step for step, each in run.steps.items() if after.abandons(position_of(each.name))]
    carry_out = None if position == before else partial(rollback.record_in, run.folder)
    return Plan(position[1], target, before[1], left, carry_out)


def _in_trainer_run(run: TrainerRun, to: str) -> Plan:
    finished = {step: at for step, at in run.all.items() if is_finished(at)}
    if to == UNDO and not run.rollbacks:
        raise _nothing_to_undo(run.folder)
    step = run.rollbacks[-1].before if to == UNDO else step_in(os.path.basename(to.rstrip("/")))
    if not isinstance(step, int):
        step = next(number for number, at in run.steps.items() if at is run.choose(step))
    require_step(run.folder, step, finished)
    present, latest = {at.name: identity_of(at) for at in finished.values()}, max(run.steps)
    record = partial(trainer_rollbacks.record, run.folder, trainer_rollbacks.Rollback(step, latest, present))
    left = [each for each in run.steps if each > step]
    return Plan(step, finished[step].folder, latest, left, None if step == latest else record)
