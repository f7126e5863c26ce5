"""Tells Orbax's folders by their files, and a finished save from an unfinished one."""

from __future__ import annotations

from contextlib import suppress

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.formats import flax
from tensorkeep.formats.common import documents
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.runs import only_run, runs_in
from tensorkeep.storage.open_files import Damage

FORMAT = "orbax"

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
AGGREGATE = "checkpoint"
MANIFEST = "manifest.ocdbt"
MARKS = frozenset({STEP_METADATA, TREE_METADATA, MANIFEST, "_sharding"})

_COMMITTED = "commit_success.txt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_MOST_FOLDERS = 20  # how many names of an unmarked folder are looked into


def names_in(at: Location) -> list[str]:
    """Lists a folder that may be anything. One that may not be listed has no names."""
    with suppress(PermissionError):
        return at.names or []
    return []


def is_tree(at: Location) -> bool:
    """Says whether a folder holds one tree, whole or not."""
    names = names_in(at)
    if MARKS.intersection(names) - {STEP_METADATA}:
        return True
    return AGGREGATE in names and flax.is_flax_file(at.inside(AGGREGATE))


def _is_marked(at: Location) -> bool:
    return STEP_METADATA in names_in(at) or is_tree(at)


def is_checkpoint(at: Location) -> bool:
    """Says whether a folder is one checkpoint. A step of an early release is told only by its items."""
    inner = map(at.inside, [name for name in names_in(at) if "." not in name][:_MOST_FOLDERS])
    return _is_marked(at) or any(STEP_METADATA not in names_in(each) and is_tree(each) for each in inner)


def is_run(at: Location) -> bool:
    """Says whether a folder is a manager's, even if no step in it is finished."""
    if _is_marked(at):
        return False
    if runs_in(at, is_checkpoint):
        return True
    # Without any finished step, only the temporary names tell. An item's name has no number.
    return any(name.partition(_TEMPORARY)[0][-1:].isdigit() for name in names_in(at) if _TEMPORARY in name)


def steps_in(at: Location) -> dict[float, Location]:
    """Returns the location of each finished step, or nothing if the path is no run."""
    runs = {} if _is_marked(at) else runs_in(at, is_checkpoint)
    steps: dict[float, Location] = {}
    marks_commits = False
    for step, each in sorted(only_run(at, runs, "Orbax").items()) if runs else ():
        names = names_in(each)
        # A bucket has no rename, so a step is written under its final name, and then gets one more file.
        lacks_mark = marks_commits and _COMMITTED not in names and bool(names)
        if not is_unfinished(each) and not (lacks_mark and (at.folder.is_remote or not is_checkpoint(each))):
            steps[step] = each
        marks_commits |= _COMMITTED in names
    return steps


def is_unfinished(at: Location) -> bool:
    """Says whether a folder shows by itself that its save has not been committed."""
    names = names_in(at)
    if _TEMPORARY in at.folder.name:
        return True
    if _COMMITTED in names:
        return False
    if STEP_METADATA in names:
        with suppress(
            Damage, CorruptError, UnsupportedError, RecursionError, AttributeError
        ):  # A read tells.
            record = documents.parsed_file(at.inside(STEP_METADATA))
            return bool(record.get("init_timestamp_nsecs")) and not record.get("commit_timestamp_nsecs")
    return any(_TEMPORARY in name for name in names) or (not names and _is_empty(at))


def _is_empty(at: Location) -> bool:
    with suppress(PermissionError):
        return at.names == []
    return False


def unfinished_error(at: Location) -> NotFoundError:
    """Returns the error for a folder of which `is_unfinished` holds."""
    mend = (
        f"take {_TEMPORARY} from its name" if _TEMPORARY in at.folder.name else f"create {_COMMITTED} in it"
    )
    return NotFoundError(
        f"{at} is a save that Orbax never finished. Use an earlier checkpoint. If you know that this one is "
        f"whole, {mend}."
    )
