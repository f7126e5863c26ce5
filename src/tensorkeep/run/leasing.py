"""Holds a follower's lease, which a thread renews however long an evaluation takes."""

from __future__ import annotations

import logging
import os
import threading
from contextlib import suppress

from tensorkeep.errors import warn
from tensorkeep.steps.folder import Position
from tensorkeep.steps.leases import end_lease, take_lease
from tensorkeep.storage import Folder

logger = logging.getLogger("tensorkeep")


class Lease:
    """Keeps retention from deleting the steps from `start` on, until it is ended or its process dies."""

    def __init__(self, folder: Folder, start: Position, seconds: float) -> None:
        self._folder, self._start, self._seconds = folder, start, seconds
        self._name: str | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        try:
            self._renew()
        except OSError as error:
            warn(
                f"Cannot take a lease in {folder} ({error}), so steps may be deleted before they are seen. "
                "Let this process write there, or keep more steps."
            )
            self._has_ended.set()
        else:
            threading.Thread(target=self._keep_alive, name="tensorkeep-lease", daemon=True).start()

    def move(self, start: Position) -> None:
        """Makes the lease begin at another position, which releases the steps before it."""
        if start != self._start:
            self._start = start
            self._try_to_renew()

    def end(self) -> None:
        """Removes the lease and stops its renewal. It may be called more than once."""
        if os.getpid() != self._pid:  # A forked child must not end its parent's lease.
            return
        # A second call may come as Python shuts down, when the thread may have been stopped with the lock.
        if self._has_ended.is_set():
            return
        self._has_ended.set()
        with self._lock, suppress(OSError):
            if self._name:
                end_lease(self._folder, self._name)

    def _keep_alive(self) -> None:
        while not self._has_ended.wait(self._seconds / 4):
            self._try_to_renew()

    def _try_to_renew(self) -> None:
        try:
            self._renew()
        except OSError as error:
            logger.warning("Cannot renew the lease in %s: %r", self._folder, error)

    def _renew(self) -> None:
        with self._lock:
            if not self._has_ended.is_set():
                # The new lease is taken first, so that the steps are never unprotected.
                old = self._name
                self._name = take_lease(self._folder, self._start, self._seconds)
                if old:
                    end_lease(self._folder, old)
