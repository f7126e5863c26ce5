"""Copies a checkpoint or a run between disks and buckets, without converting anything."""

from __future__ import annotations

import os
from collections.abc import Iterator

from tensorkeep.catalog.copying.checkpoint import copy_checkpoint
from tensorkeep.catalog.copying.foreign import copy_foreign
from tensorkeep.catalog.copying.outcome import Outcome
from tensorkeep.catalog.copying.run import copy_run
from tensorkeep.catalog.opening import folder_meant, own_checkpoints
from tensorkeep.catalog.writing import has_format_suffix
from tensorkeep.errors import UnsupportedError
from tensorkeep.native.manifest import manifest_of, original_of, read_manifest
from tensorkeep.steps.folder import is_step_name
from tensorkeep.storage import Folder, PathLike, locate


def copy(
    path: PathLike, target: PathLike, *, step: int | str | None, overwrite: bool, recheck: bool
) -> Iterator[Outcome]:
    """Copies whatever is at `path`, and yields an outcome as each checkpoint is done.

    With `recheck`, a checkpoint that the target already has is read in full before it is trusted.
    """
    folder, to = locate(path := folder_meant(path)), locate(target)
    if _is_within(to, folder):
        raise ValueError(f"{to} is {folder} itself, or inside it. Choose another destination.")
    if not (own := own_checkpoints(folder, step)):
        yield copy_foreign(path, step, target, overwrite)
    elif own[0] is not folder and step is None:
        yield from copy_run(folder, to, overwrite, recheck)
    else:
        _check_single_target(own[0], to, overwrite)
        yield copy_checkpoint(own[0], to, recheck)


def _check_single_target(folder: Folder, target: Folder, overwrite: bool) -> None:
    """Raises if one checkpoint's copy would get a false suffix, or replace another save's step."""
    if has_format_suffix(target.path):
        raise UnsupportedError(
            f"Cannot copy to {target}: its suffix names another format. Use `tensorkeep convert` for that."
        )
    there = manifest_of(target) if is_step_name(target.name) and not overwrite else None
    if there and original_of(there) != original_of(read_manifest(folder)):
        raise UnsupportedError(
            f"Cannot copy to {target}: it is a step of a run. Choose another path, or pass --overwrite."
        )


def _is_within(inner: Folder, outer: Folder) -> bool:
    separator = "/" if outer.is_remote else os.sep
    # Two object stores may have the same URL, and differ only in their options.
    options = [getattr(each.path, "options", None) for each in (inner, outer)]
    return options[0] == options[1] and (inner.path + separator).startswith(outer.path + separator)
