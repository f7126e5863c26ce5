"""Lease files, by which a follower keeps retention from deleting steps that it has yet to read.

A file's name says from which step on, and until when. Its content gives the lease's length and its process.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from contextlib import closing, suppress

from tensorkeep.native.names import new_save_id
from tensorkeep.steps.folder import Position
from tensorkeep.storage import Folder, owners

FOLDER = "tensorkeep-leases"
_LEASE = re.compile(r"from-(\d+)-(\d+)-until-(\d+)-[0-9a-f]{16}", re.ASCII)
_CONTENT = re.compile(rb"(\d{1,15}) ([\w-]+)\n")


def take_lease(run_folder: Folder, start: Position, seconds: float) -> str:
    """Protects the checkpoint at `start` and all later ones for `seconds`. Returns the lease's name."""
    folder, until = run_folder.child(FOLDER), math.ceil(1000 * (time.time() + seconds))
    if not run_folder.has(FOLDER):
        folder.make()
    name = f"from-{start[0]}-{start[1]}-until-{until}-{new_save_id()}"
    folder.write(name, f"{math.ceil(1000 * seconds)} {owners.signature()}\n".encode())
    return name


def end_lease(run_folder: Folder, name: str) -> None:
    """Removes a lease that `take_lease` has returned."""
    run_folder.child(FOLDER).remove(name)


def leased_from(
    run_folder: Folder, now: float, *, storage_clock: Callable[[], float] = time.time, sweeps: bool = False
) -> Position | None:
    """Returns the earliest position that any lease protects. With `sweeps`, it removes expired leases.

    `now` may be ahead of the follower's clock, so a lease must have expired by the storage's clock too.
    """
    starts, folder = [], run_folder.child(FOLDER)
    with suppress(FileNotFoundError):
        for match in filter(None, map(_LEASE.fullmatch, folder.names())):
            if int(match[3]) > 1000 * now or _is_fresh(folder, match[0], storage_clock):
                starts.append((int(match[1]), int(match[2])))
            elif sweeps:
                with suppress(PermissionError):  # The lease belongs to another user.
                    end_lease(run_folder, match[0])
    return min(starts, default=None)


def _is_fresh(folder: Folder, name: str, storage_clock: Callable[[], float]) -> bool:
    """Says whether a lease is still valid by its file's time, and its process is not known to be dead."""
    try:
        with closing(folder.open(name)) as file:
            content, written = _CONTENT.fullmatch(file.read(0, min(file.size, 256))), file.time
    except FileNotFoundError:  # It has just been renewed, under a name that the listing may lack.
        return True
    except PermissionError:
        return False
    if not content or owners.is_running(content[2].decode()) is False:
        return False
    return 1000 * (storage_clock() - written) < int(content[1])
