"""Copies a checkpoint or a run between two places, without converting anything."""

from __future__ import annotations

import os
from collections.abc import Iterator

from tensorkeep import formats
from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.copying.checkpoint import copy_checkpoint, original_of
from tensorkeep.formats.copying.foreign import copy_foreign
from tensorkeep.formats.copying.outcome import Outcome
from tensorkeep.formats.copying.run import copy_run
from tensorkeep.formats.native.manifest import manifest_of, read_manifest
from tensorkeep.formats.runs.steps import is_step_name
from tensorkeep.storage import Folder, PathLike, locate


def copy(
    path: PathLike, target: PathLike, *, step: int | str | None, overwrite: bool, recheck: bool
) -> Iterator[Outcome]:
    """Yields as each checkpoint is done. With `recheck`, one that is there already is read in full."""
    folder, to = locate(path), locate(target)
    if _is_within(to, folder):
        raise ValueError(f"{to} is {folder} itself, or inside it. Choose another destination.")
    if not (own := formats.own_checkpoints(folder, step)):
        yield copy_foreign(path, step, target, overwrite)
    elif own[0] is not folder and step is None:
        yield from copy_run(folder, to, overwrite, recheck)
    else:
        _check_single_target(own[0], to, overwrite)
        yield copy_checkpoint(own[0], to, recheck, is_step=False)


def _check_single_target(folder: Folder, target: Folder, overwrite: bool) -> None:
    if formats.has_format_suffix(target.path):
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
    options = [getattr(each.path, "options", None) for each in (inner, outer)]  # two stores may share a URL
    return options[0] == options[1] and (inner.path + separator).startswith(outer.path + separator)
