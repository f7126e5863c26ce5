"""Copies the steps of one of our runs that the destination lacks, and their metrics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few, warn
from tensorkeep.formats.copying.checkpoint import (
    Vanished,
    copy_checkpoint,
    original_of,
    warn_of_rest,
)
from tensorkeep.formats.copying.outcome import Outcome
from tensorkeep.formats.native import names
from tensorkeep.formats.native.manifest import manifest_of, peek_id
from tensorkeep.formats.runs import leases, metrics
from tensorkeep.formats.runs.steps import Run, list_run, open_run, position_of, step_folders
from tensorkeep.storage import Folder

_MOST_ROUNDS = 5


def copy_run(folder: Folder, target: Folder, overwrite: bool, recheck: bool) -> Iterator[Outcome]:
    """In the order of their saving, so that an interrupted copy is the run as it once was."""
    run = list_run(folder)
    _refuse_another_run(run, open_run(target), overwrite)
    own = {metrics.FOLDER, leases.FOLDER, *(each.name for _, each in step_folders(folder))}
    warn_of_rest(folder, [name for name in run.names if name not in own and names.is_foreign(name)])
    done: set[str] = set()
    for _ in range(_MOST_ROUNDS):  # a trainer's retention may delete steps, but then it has saved others
        due = {step: each for step, each in run.steps.items() if each.name not in done}
        for step, each in due.items():
            outcome = _copy_step(each, folder, target, recheck)
            if outcome.result != "source deleted":
                done.add(each.name)
            yield outcome._replace(step=step)
        if all(each.name in done for each in due.values()):
            return _warn_if_ahead(run, list_run(target))
        run = list_run(folder)
    raise NotFoundError(
        f"The steps of {folder} are deleted faster than they are copied. Keep more of them, or stop the job."
    )


def _copy_step(step: Folder, run_folder: Folder, target: Folder, recheck: bool) -> Outcome:
    copy = target.child(step.name)
    save_id, before = peek_id(step), peek_id(copy)
    try:
        outcome = copy_checkpoint(step, copy, recheck, is_step=True)
    except Vanished:
        return Outcome(copy.path, "source deleted")
    except CorruptError as error:
        return Outcome(copy.path, "source damaged", damage=str(error))
    reports, copy_id = metrics.Metrics(target), peek_id(copy)
    if before and before != copy_id:
        with suppress(OSError):
            reports.forget(copy, before)
    try:
        if save_id and copy_id and peek_id(step) in (save_id, None):
            metrics.Metrics(run_folder).copy_to(reports, {save_id: copy_id})
    except CorruptError as error:
        return outcome._replace(damage=str(error))
    return outcome


def _refuse_another_run(run: Run, there: Run, overwrite: bool) -> None:
    if any(ours != theirs for ours, theirs in zip(run.cuts, there.cuts, strict=False)):
        raise UnsupportedError(
            f"Cannot copy to {there.folder}: it has gone back to other steps than {run.folder} has, so the "
            "two cannot be one run. Choose another destination."
        )
    if overwrite:
        return
    if lost := [step for step, each in there.steps.items() if _would_be_lost(each, run)]:
        raise UnsupportedError(
            f"Cannot copy to {there.folder}: it has other checkpoints of the steps {first_few(lost)}, so it "
            "may be another run. Choose another destination, or pass --overwrite."
        )


def _would_be_lost(checkpoint: Folder, run: Run) -> bool:
    """Whether copying the run would replace or abandon it, though the run itself has done neither."""
    branch, step = position_of(checkpoint.path)
    if any(step >= cut for cut in run.cuts[branch:]):
        theirs, latest = manifest_of(checkpoint), manifest_of(run.steps[max(run.steps)])
        return bool(theirs and latest and theirs["time"] > latest["time"])
    if step not in run.steps or run.steps[step].name != checkpoint.name:
        return False
    theirs, ours = manifest_of(checkpoint), manifest_of(run.steps[step])
    if not theirs or not ours:
        return False
    replaced = (ours.get("run") or {}).get("parent")  # if the step has been saved again
    return original_of(theirs) != original_of(ours) and replaced not in (theirs["id"], original_of(theirs))


def _warn_if_ahead(run: Run, there: Run) -> None:
    latest = [
        max((position_of(each.path) for each in one.steps.values()), default=()) for one in (run, there)
    ]
    if latest[1] > latest[0]:
        warn(f"{there.folder} has a later step of its own, {max(there.steps)}, which a resume takes.")
