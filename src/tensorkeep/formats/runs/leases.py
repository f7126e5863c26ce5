"""Leases, by which a follower keeps checkpoints. Each is an empty file whose name says it all."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from tensorkeep.formats.native.names import new_save_id
from tensorkeep.formats.runs.steps import Position
from tensorkeep.storage import Folder

FOLDER = "tensorkeep-leases"
_LEASE = re.compile(r"from-(\d+)-(\d+)-until-(\d+)-[0-9a-f]{16}", re.ASCII)


def take_lease(run_folder: Folder, start: Position, until: float) -> str:
    """Spares the checkpoint at `start` and all later ones. Returns the lease's name."""
    folder, name = (
        run_folder.child(FOLDER),
        f"from-{start[0]}-{start[1]}-until-{math.ceil(1000 * until)}-{new_save_id()}",
    )
    if not run_folder.has(FOLDER):
        folder.make()
    folder.touch(name)
    return name


def end_lease(run_folder: Folder, name: str) -> None:
    run_folder.child(FOLDER).remove(name)


def leased_from(run_folder: Folder, now: float, *, sweeps: bool = False) -> Position | None:
    """The earliest position that any lease spares. `sweeps` removes those that have run out."""
    starts = []
    with suppress(FileNotFoundError):
        for match in filter(None, map(_LEASE.fullmatch, run_folder.child(FOLDER).names())):
            if int(match[3]) > 1000 * now:
                starts.append((int(match[1]), int(match[2])))
            elif sweeps:
                end_lease(run_folder, match[0])
    return min(starts, default=None)
