"""Reads Orbax's checkpoints and its managers' folders, without Orbax.

A run (`runs`) has steps. A step has items (`items`), most of which are trees (`trees`). A tree's arrays are
in zarr's format (`arrays`, `chunks`), with their values in files or in an OCDBT database (`stores`).
tensorstore decodes those (`engine`), from bytes that are read here, so it never opens a file itself.
"""

from tensorkeep.errors import NotFoundError
from tensorkeep.formats import registry
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.orbax import runs
from tensorkeep.formats.orbax.runs import steps_in
from tensorkeep.storage import locate_parent
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.steps import require_no_step, require_step

__all__ = ["read", "recognises", "steps_in"]


def recognises(at: Location) -> bool:
    """Says whether the path is an Orbax checkpoint, one of its items or its metadata, or a run of them."""
    if at.names is None:
        return at.name in runs.MARKS and at.head is not None
    return runs.is_run(at) or runs.is_checkpoint(at)


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens a checkpoint, or one step of a run."""
    from tensorkeep.formats.orbax import items

    if at.names is None:
        at = Location(*locate_parent(at.parent.path))
    if not runs.is_run(at):
        require_no_step(at, step)
        if runs.is_unfinished(at):
            raise runs.unfinished_error(at)
    else:
        steps = steps_in(at)
        if step is not None:
            require_step(at, step, steps)
        if not steps:
            raise NotFoundError(f"The run {at} has no step that Orbax has finished saving. Check the path.")
        at = steps[max(steps) if step is None else step]
        if at.names is None:  # Flax's files have the same names, in a run that has changed its format.
            return registry.open_file(at)
    files = Files(at, runs.FORMAT)
    files.unchecked = "Orbax stores no checksums of its arrays"
    with files.parsing():
        return items.read(files, at)
