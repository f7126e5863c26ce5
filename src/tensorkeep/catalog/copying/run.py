"""Copies the steps of one of our runs that the destination lacks, and their metrics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from tensorkeep.catalog.copying.checkpoint import Vanished, copy_checkpoint, warn_of_rest
from tensorkeep.catalog.copying.identity import refuse_another_run
from tensorkeep.catalog.copying.outcome import Outcome
from tensorkeep.catalog.copying.shared_files import SharedFiles
from tensorkeep.errors import CorruptError, NotFoundError, warn
from tensorkeep.native import names
from tensorkeep.native.manifest import peek_id
from tensorkeep.steps import leases, metrics, rollbacks
from tensorkeep.steps.folder import Run, list_run, open_run, position_of, step_folders
from tensorkeep.storage import Folder

_MOST_ROUNDS = 5


def copy_run(folder: Folder, target: Folder, overwrite: bool, recheck: bool) -> Iterator[Outcome]:
    """Copies the steps, and yields an outcome for each.

    They go in the order in which they were saved, so that an interrupted copy is the run as it once was.
    """
    run = list_run(folder)
    refuse_another_run(run, there := open_run(target), overwrite)
    shared = SharedFiles(each for each in there.steps.values() if not run.abandons(position_of(each.path)))
    own = {metrics.FOLDER, leases.FOLDER, rollbacks.FOLDER, *(each.name for _, each in step_folders(folder))}
    warn_of_rest(folder, [name for name in run.names if name not in own and names.is_foreign(name)])
    done: set[str] = set()
    # A trainer's retention may delete steps meanwhile. It has then saved others, which the next round copies.
    for _ in range(_MOST_ROUNDS):
        due = {step: each for step, each in run.steps.items() if each.name not in done}
        for step, each in due.items():
            outcome = _copy_step(each, folder, target, recheck, shared)
            if outcome.result != "source deleted":
                done.add(each.name)
            yield outcome._replace(step=step)
        if all(each.name in done for each in due.values()):
            for rollback in run.rollbacks:
                rollback.record_in(target)
            return _warn_if_ahead(run, list_run(target))
        run = list_run(folder)
    raise NotFoundError(
        f"The steps of {folder} are deleted faster than they are copied. Keep more of them, or stop the job."
    )


def _copy_step(
    step: Folder, run_folder: Folder, target: Folder, recheck: bool, shared: SharedFiles
) -> Outcome:
    """Copies one step and its reports of metrics. Damage to the source is returned, not raised."""
    copy = target.child(step.name)
    save_id, before = peek_id(step), peek_id(copy)
    try:
        outcome = copy_checkpoint(step, copy, recheck, shared)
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
            metrics.Metrics(run_folder).copy_to(reports, save_id, copy_id)
    except CorruptError as error:
        return outcome._replace(damage=str(error))
    return outcome


def _warn_if_ahead(run: Run, there: Run) -> None:
    """Warns if the destination has a later step than the source, since a resume there would take it."""
    latest = [
        max((position_of(each.path) for each in one.steps.values()), default=()) for one in (run, there)
    ]
    if latest[1] > latest[0]:
        warn(
            f"{there.folder} has a later step of its own, {max(there.steps)}, which a resume takes. To go on "
            "from a copied step, use `tensorkeep rollback` there."
        )
