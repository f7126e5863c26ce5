"""Finds out what is at a path, and opens it. Other programs' formats are imported only when needed."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.formats import registry
from tensorkeep.formats.common.location import Location
from tensorkeep.native import names
from tensorkeep.native.manifest import read_manifest
from tensorkeep.native.reader import open_checkpoint
from tensorkeep.steps.folder import list_run
from tensorkeep.steps.metrics import chosen_step
from tensorkeep.storage import Folder, PathLike, locate, locate_parent, with_options
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.spellings import step_in
from tensorkeep.util.steps import require_no_step

if TYPE_CHECKING:
    from tensorkeep.catalog.trainer.run import TrainerRun


def own_checkpoints(folder: Folder, step: int | str | None = None) -> list[Folder]:
    """Returns the checkpoints in our format at a path, which are none for any other format.

    For a single checkpoint, the one item is `folder` itself. For a run, the items are its steps in ascending
    order, or only that of `step`. Raises `NotFoundError` for a save that never finished.
    """
    try:
        present = folder.names()
    except (FileNotFoundError, NotADirectoryError):
        return []
    run = list_run(folder, present)
    if run.steps:
        return list(run.steps.values()) if step is None else [run.steps[chosen_step(run, step)]]
    has_our_files = any(map(names.save_id_of, present))
    if names.MANIFEST in present and (has_our_files or len(present) == 1 or _has_our_manifest(folder)):
        return [folder if step is None else run.steps[chosen_step(run, step)]]
    if has_our_files:
        raise NotFoundError(
            f"{folder} has no {names.MANIFEST}, so its save or its copy never finished. "
            "Copy it again, or use an earlier checkpoint."
        )
    return []


def _has_our_manifest(folder: Folder) -> bool:
    """Says whether the folder's manifest is ours, damaged or not, rather than another tool's file."""
    try:
        with suppress(CorruptError):
            read_manifest(folder)
    except NotFoundError:
        return False
    return True


def folder_meant(path: PathLike) -> PathLike:
    """Returns the checkpoint's folder for the path of its manifest or record, and any other path as it is."""
    if str(path).endswith((names.MANIFEST, "tensorkeep.json")):
        at = Location(*locate_parent(path))
        is_ours = at.name == "tensorkeep.json" or (at.name == names.MANIFEST and own_checkpoints(at.parent))
        if is_ours and at.head is not None:
            return at.parent.path
    return path


def open_stored(path: PathLike, step: int | str | None = None) -> StoredCheckpoint:
    """Opens a checkpoint of any format. For a run, it opens `step` (a number or "best") or the latest."""
    folder, step = locate(path := folder_meant(path)), step_in(step)
    while found := own_checkpoints(folder, step):
        try:
            return open_checkpoint(found[-1])
        except NotFoundError:
            # A trainer's retention may remove the latest step between the listing and the opening.
            if [each.path for each in own_checkpoints(folder, step)[-1:]] == [found[-1].path]:
                raise
    at = Location(*locate_parent(path))
    if names.save_id_of(at.name) and at.head is not None:
        raise UnsupportedError(
            f"{at} is only one file of a checkpoint, and can be neither checked nor put together without the "
            "others. Give the path of the checkpoint's folder."
        )
    if at.names and (stored := _open_of_trainer(at, step)) is not None:
        return stored
    if isinstance(step, str):
        registry.open_file(at).close()  # An unreadable path gives the more useful error.
        raise NotFoundError(
            f"{folder} has no step {step!r}: only the runs of tensorkeep and Trainer have metrics. Give a "
            "step's number, or no step."
        )
    return registry.open_file(at, step)


def path_of_step(path: PathLike, step: int | str | None) -> PathLike:
    """Returns the path of a run's step, or for the latest the run's own. It raises as `open_stored` would."""
    if (step := step_in(step)) is None:
        return path
    if own := own_checkpoints(locate(path), step):
        return own[0].path
    with open_stored(path, step) as stored:
        return with_options(stored.path, getattr(path, "options", None))


def latest_step(path: PathLike) -> Any:
    """Returns the number of the step that a run of any format opens at, or `None` if `path` is no run."""
    if not (steps := steps_of(path)):
        return None
    with suppress(CorruptError), open_stored(path) as stored:  # TensorFlow's state file may name a lower one.
        return next((step for step, each in steps.items() if each == stored.path), max(steps))
    return max(steps)


def _open_of_trainer(at: Location, step: int | str | None) -> StoredCheckpoint | None:
    """Opens a checkpoint of `TrainerMixin`, or a step of any Trainer. Returns `None` for any other folder."""
    from tensorkeep.catalog.trainer import checkpoint

    if checkpoint.recognises(at):
        require_no_step(at, step)
        return checkpoint.read(at)
    # `save_model` puts the final weights beside the steps, and those may be the best and not the latest.
    if (step is None and registry.reader_for(at)) or not (run := trainer_run(at)):
        return None
    return open_stored(run.choose(step).folder.path)


def trainer_run(at: Location) -> TrainerRun | None:
    """Returns the listing of a Trainer's `output_dir`, or `None` if the folder has no step of one."""
    from tensorkeep.catalog.trainer.run import TrainerRun

    run = TrainerRun(at.folder, at.names) if at.names else None
    return run if run and run.steps else None


def steps_of(path: PathLike) -> dict[float, str]:
    """Returns the path of each step of a run of any format, ascending, or nothing if `path` is no run."""
    at = Location(*locate_parent(path))
    if at.names is None:
        return {}
    if own := list_run(at.folder).steps:
        return {step: folder.path for step, folder in own.items()}
    if run := trainer_run(at):
        return {step: each.folder.path for step, each in run.steps.items()}
    reader = registry.reader_for(at)
    found = reader.steps_in(at) if hasattr(reader, "steps_in") else {}
    return {step: str(found[step]) for step in sorted(found)}
