"""Checks checkpoints and whole runs for damage.

A trainer may be saving and deleting steps during a check, and that must never be reported as damage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tensorkeep.catalog.opening import open_stored, own_checkpoints, steps_of, trainer_run
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.native.manifest import peek_id
from tensorkeep.native.names import MANIFEST
from tensorkeep.native.reader import open_checkpoint
from tensorkeep.steps.folder import Run, list_run
from tensorkeep.steps.metrics import Metrics
from tensorkeep.storage import Folder, PathLike, locate, locate_parent
from tensorkeep.tree.entry import Store, Tensor
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.progress import bar

_MOST_LEVELS = 3

Check = Callable[[StoredCheckpoint], None]
"""How closely to look: `check_complete` or `check_values`."""


class Checked(NamedTuple):
    """The result of checking one checkpoint. It is whole if there is no `error`."""

    path: str
    error: Exception | None = None
    time: float | None = None
    size: int | None = None
    has_checksums: bool = True


def check_files(tensors: Iterable[Tensor]) -> None:
    """Raises `CorruptError` if a file that the tensors need is missing or truncated. Reads no values."""
    by_store: dict[Store, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_store[tensor.store].append(tensor)
    for store, group in by_store.items():
        store.check(group)


def check_complete(stored: StoredCheckpoint) -> None:
    """Raises `CorruptError` if a file of a checkpoint is missing or truncated. Reads no values."""
    tensors = (entry for entry in stored.values() if isinstance(entry, Tensor))
    # A tensor that this release cannot decode would raise, although it is no sign of damage.
    check_files(tensor for tensor in tensors if tensor.spec.traits.get("element") != "unreadable")
    stored.store.check_other_files()


def check_values(stored: StoredCheckpoint) -> None:
    """Reads every byte, and raises `CorruptError` for all that is damaged."""
    with bar("Verifying", "read", stored.tree.size):
        stored.store.verify()


def check_path(path: PathLike, check: Check, step: int | str | None = None) -> Checked:
    """Checks one checkpoint of any format. Only damage is returned, and any other error is raised."""
    return _only_damage([_checked(str(path), partial(open_stored, path, step), check)])[0]


def check_any(path: PathLike, check: Check) -> Checked:
    """Checks one checkpoint of any format, and returns any error that concerns it."""
    return _checked(str(path), partial(open_stored, path), check)


def check_step(step: Folder, check: Check) -> Checked | None:
    """Checks one step of our own run. Returns `None` if the step has been deleted meanwhile."""
    while True:
        try:
            save_id = peek_id(step)
        except PermissionError as error:
            return Checked(step.path, error)
        checked = _checked(step.path, partial(open_checkpoint, step), check)._replace(path=step.path)
        if not isinstance(checked.error, CorruptError | NotFoundError):
            return checked
        if not step.has(MANIFEST):
            return None
        # A new id means that the step was replaced during the check, so it is checked again.
        if peek_id(step) == save_id:
            return checked


def check_run(folder: Folder, check: Check) -> tuple[Run, dict[int, Checked]]:
    """Checks each step of our own run. Returns the run, less the steps deleted meanwhile, and the results."""
    while True:
        run = list_run(folder)
        found = {step: checked for step, each in run.steps.items() if (checked := check_step(each, check))}
        # If the latest step has gone, a later one has been saved, so the run is listed again.
        if not run.steps or next(reversed(run.steps)) in found:
            return run._replace(steps={step: run.steps[step] for step in found}), found


def check_foreign_run(path: PathLike, check: Check) -> dict[float, Checked]:
    """Checks each step of another tool's run. Returns the results by step, or none if `path` is no run."""
    steps = steps_of(path)
    found = {step: check_any(each, check) for step, each in steps.items()}
    still_there = steps_of(path) if any(each.error for each in found.values()) else steps
    return {step: each for step, each in found.items() if not each.error or step in still_there}


def verify_path(path: PathLike, step: int | str | None = None) -> list[Checked]:
    """Reads every byte of a checkpoint or a run, of any format, and returns a result for each checkpoint.

    With `step`, only that step of the run is read. Damage to a run's metrics or state file is one more
    result at the end. Only damage is returned, and any other error is raised.
    """
    if step is not None:
        return [check_path(path, check_values, step)]
    folder = locate(path)
    own = own_checkpoints(folder)
    if not own:
        return _verify_foreign(path)
    if own[0] is folder:
        return [check_path(path, check_values)]
    return _verify_own_run(path, folder)


def verify_all(path: PathLike) -> None:
    """Reads every byte of a checkpoint or a run, and raises one `CorruptError` for all the damage."""
    if damage := [str(each.error) for each in verify_path(path) if each.error]:
        raise CorruptError("\n".join(damage))


def _verify_own_run(path: PathLike, folder: Folder) -> list[Checked]:
    _, steps = check_run(folder, check_values)
    results = _only_damage(steps.values()) or [check_path(path, check_values)]
    try:
        Metrics(folder).verify()
    except CorruptError as error:
        results.append(Checked(folder.path, error))
    return results


def _runs_beneath(at: Location, levels: int) -> Iterator[PathLike]:
    """Yields the paths of the runs in a folder's subfolders, ours or a Trainer's, and of our checkpoints."""
    for inner in (at.inside(name) for name in at.names or () if levels and not name.startswith(".")):
        with suppress(NotFoundError):  # It is a save that has not finished.
            if inner.names and (own_checkpoints(inner.folder) or trainer_run(inner)):
                yield inner.folder.path
            else:
                yield from _runs_beneath(inner, levels - 1)


def _verify_foreign(path: PathLike) -> list[Checked]:
    from tensorkeep.catalog.trainer import checkpoint
    from tensorkeep.formats import huggingface

    results = _only_damage(check_foreign_run(path, check_values).values())
    if not results:
        at = Location(*locate_parent(path))
        # One file of weights makes a model's folder of any folder, even of one that also has runs in it.
        may_hold_runs = huggingface.recognises(at) and not checkpoint.recognises(at)
        inner = list(_runs_beneath(at, _MOST_LEVELS)) if may_hold_runs else []
        return [check_path(path, check_values), *(each for run in inner for each in verify_path(run))]
    if not any(each.error for each in results):
        # Every step may be whole while the state file names one that is missing.
        latest = check_any(path, lambda stored: None)
        if isinstance(latest.error, CorruptError):
            results.append(latest)
    return results


def _only_damage(results: Iterable[Checked]) -> list[Checked]:
    """Returns the results as a list, but raises the first error among them that is not damage."""
    results = list(results)
    for each in results:
        if each.error and not isinstance(each.error, CorruptError):
            raise each.error
    return results


def _checked(path: str, opener: Callable[[], StoredCheckpoint], check: Check) -> Checked:
    """Opens and checks a checkpoint, and returns an error that concerns it instead of raising it."""
    try:
        with opener() as stored:
            path = stored.path
            check(stored)
            store = stored.store
            return Checked(path, None, store.time, stored.tree.size(), store.unchecked is None)
    except (CorruptError, NotFoundError, UnsupportedError, PermissionError) as error:
        return Checked(path, error)
