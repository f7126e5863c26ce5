"""The saves that `tensorkeep.save` has left to a thread. Each path has at most one at a time."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from tensorkeep.storage import PathLike, locate

if TYPE_CHECKING:
    from tensorkeep.saving.background import Background

_MOST_IN_FLIGHT = 4  # Each holds a copy of its state.


class BackgroundSave:
    """What `tensorkeep.save` returns with `background=True`."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._failure: BaseException | None = None

    def wait(self) -> None:
        """Returns when the checkpoint is durable, or raises the save's error, as often as it is called."""
        self._background.join()
        self._failure = next(iter(self._background.failures), self._failure)
        self._background.wait()
        if self._failure:
            raise self._failure


_STARTED: list[tuple[str, Background, weakref.ref[BackgroundSave]]] = []
"""The saves that may be at work or have failed, oldest first, each with its path and its handle."""


def wait_for(path: PathLike) -> None:
    """Waits for the saves to this path, into it, or to what holds it. Their errors stay theirs."""
    if _STARTED:
        wanted = locate(path).path
        for each, background, _ in list(_STARTED):
            if _holds(each, wanted) or _holds(wanted, each):
                background.join()


def _holds(outer: str, inner: str) -> bool:
    """Says whether `inner` is `outer`, is in that folder, or is one of the files with that prefix."""
    return f"{inner}/".startswith((f"{outer}/", f"{outer}{os.sep}", f"{outer}."))


def raise_unclaimed() -> None:
    """Raises the error of a save whose handle has been dropped, since no `wait` can raise it any more."""
    for started in list(_STARTED):
        _, background, handle = started
        if not background.is_at_work and not (background.failures and handle()):
            with suppress(ValueError):  # Another thread may have come first.
                _STARTED.remove(started)
            background.wait()


def start(path: PathLike, save: Callable[[Background], object]) -> BackgroundSave:
    """Calls `save` with the thread and the memory for a new background save, and returns its handle."""
    from tensorkeep.saving.background import Background  # Importing it registers handlers for the exit.

    at_work = [background for _, background, _ in _STARTED if background.is_at_work]
    for earlier in at_work[: 1 - _MOST_IN_FLIGHT]:
        earlier.join()
    whole = locate(path).path
    handle = BackgroundSave(background := Background(keeps_stage=False))
    try:
        save(background)
    finally:  # After Ctrl-C, the thread may be at work all the same.
        _STARTED.append((whole, background, weakref.ref(handle)))
    return handle
