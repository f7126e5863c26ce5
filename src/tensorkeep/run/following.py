"""For an evaluator in another process: each new checkpoint of a run, and a way to report on it."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any

from tensorkeep.arguments import positive_number, whole_number
from tensorkeep.errors import CorruptError, NotFoundError, warn
from tensorkeep.formats.native.manifest import peek_id
from tensorkeep.formats.native.reader import open_checkpoint
from tensorkeep.formats.runs.leases import end_lease, take_lease
from tensorkeep.formats.runs.metrics import Metrics, checked_metrics
from tensorkeep.formats.runs.steps import Position, open_run, position_of
from tensorkeep.source.source import Source
from tensorkeep.storage import Folder, PathLike, StorageOptions, locate

logger = logging.getLogger("tensorkeep")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_LONGEST_REMOTE_PAUSE = 5.0  # each look at a bucket is paid for

_AT_HAND: dict[tuple[str, int], str | None] = {}
"""By run and step, the ids of the saves that this process's followers are looking at."""


def report_metrics(
    directory: PathLike, step: int, metrics: Mapping[str, Any], *, storage_options: StorageOptions = None
) -> None:
    """Durably adds metrics to a saved step, from any process. A name that it has gets the new value."""
    folder, numbers = locate(directory, storage_options), checked_metrics(metrics)
    run, step = open_run(folder), whole_number("step", step, least=0)
    seen = _AT_HAND.get((folder.path, step))
    if seen and (step not in run.steps or peek_id(run.steps[step]) != seen):
        warn(f"Step {step} of {folder} has been replaced, abandoned or deleted, so its metrics are dropped.")
    else:
        Metrics(folder).add(run.checkpoint(step), numbers)


def follow(
    directory: PathLike,
    *,
    timeout: float | None = None,
    after: int | None = None,
    lease_seconds: float = 300,
    storage_options: StorageOptions = None,
) -> Generator[tuple[int, Source], None, None]:
    """Yields `(step, source)` for each checkpoint that a run has or gets, in the order of their saving.

    It ends when `timeout` seconds bring no new one. Steps up to `after` are left out. From this call on,
    retention spares the current and all later steps, until `lease_seconds` after the process has died.
    """
    folder = locate(directory, storage_options)
    timeout = None if timeout is None else positive_number("timeout", timeout, or_zero=True)
    first = 0 if after is None else whole_number("after", after, least=0) + 1
    run = open_run(folder)
    later = (position_of(each.path) for step, each in run.steps.items() if step >= first)
    start = next(later, (len(run.cuts), first))
    lease = _Lease(folder, start, positive_number("lease_seconds", lease_seconds))
    checkpoints = _checkpoints(folder, start, timeout, lease)
    weakref.finalize(checkpoints, lease.end)
    next(checkpoints)  # into its `try`, so that closing it ends the lease
    return checkpoints


def _checkpoints(
    folder: Folder, start: Position, timeout: float | None, lease: _Lease
) -> Generator[Any, None, None]:
    try:
        yield None
        idle_since, pause = time.monotonic(), _SHORTEST_PAUSE
        while True:
            run = open_run(folder)
            if len(run.cuts) < start[0]:  # its branch has been pruned, so the run goes on from an older one
                lease.move(start := (len(run.cuts), max(run.steps, default=-1) + 1))
            later = (each for each in run.steps.values() if position_of(each.path) >= start)
            if checkpoint := next(later, None):
                branch, step = position_of(checkpoint.path)
                lease.move((branch, step))
                _AT_HAND[folder.path, step] = peek_id(checkpoint)
                try:
                    if (source := _opened(checkpoint)) is not None:
                        yield step, source
                finally:
                    _AT_HAND.pop((folder.path, step), None)
                del source
                lease.move(start := (branch, step + 1))
                idle_since, pause = time.monotonic(), _SHORTEST_PAUSE
                continue
            longest = _LONGEST_REMOTE_PAUSE if folder.is_remote else _LONGEST_PAUSE
            left = longest if timeout is None else idle_since + timeout - time.monotonic()
            if left <= 0:
                return
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, longest)
    finally:
        lease.end()


def _opened(checkpoint: Folder) -> Source | None:
    try:
        source = open_checkpoint(checkpoint)
        source._store.check([entry for entry in source.values() if entry.is_tensor])
    except NotFoundError:  # it was being deleted as the lease was taken
        return None
    except CorruptError as error:
        warn(f"Passing over a step. {error}")
        return None
    # At once, not at the next collection: an open file keeps its space after retention has deleted it.
    weakref.finalize(source, source._users.leave, None)
    return source


class _Lease:
    """A thread renews it, however long an evaluation takes."""

    def __init__(self, folder: Folder, start: Position, seconds: float) -> None:
        self._folder, self._start, self._seconds = folder, start, seconds
        self._name: str | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        try:
            self._renew()
        except OSError as error:
            warn(f"Cannot take a lease in {folder} ({error}), so steps may be deleted before they are seen.")
            self._has_ended.set()
        else:
            threading.Thread(target=self._keep_alive, name="tensorkeep-lease", daemon=True).start()

    def move(self, start: Position) -> None:
        if start != self._start:
            self._start = start
            self._try_to_renew()

    def end(self) -> None:
        if os.getpid() != self._pid:  # a forked child does not own it
            return
        with self._lock, suppress(OSError):
            self._has_ended.set()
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
                old, self._name = (
                    self._name,
                    take_lease(self._folder, self._start, time.time() + self._seconds),
                )
                if old:
                    end_lease(self._folder, old)
