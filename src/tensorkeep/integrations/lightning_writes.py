"""Saves, links and removes Lightning's checkpoints in the order in which they are asked for.

Behind a background save, each of these waits its turn on a thread. A link or a removal is dropped if
something before it has failed, so the checkpoint that was to be replaced stays.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tensorkeep import api
from tensorkeep.distributed.calls import Call
from tensorkeep.native import leftovers
from tensorkeep.native.writer import delete_checkpoint
from tensorkeep.saving import in_flight
from tensorkeep.saving.background import Background
from tensorkeep.saving.capture import frozen_metadata
from tensorkeep.saving.destinations import NativeCheckpoint
from tensorkeep.saving.payload import Payload
from tensorkeep.saving.save import save as run_save
from tensorkeep.storage import PathLike, locate, urls

_QUEUE: list[tuple[Background, in_flight.BackgroundSave]] = []
"""What has been left to threads and not yet been waited for, oldest first."""

_MOST_BEFORE_A_SAVE = 2  # so that `last.ckpt` need not wait for the save and the removal of its own step


def save(
    checkpoint: dict[str, Any], path: PathLike, metadata: dict[str, Any], storage_options: Any, *, later: bool
) -> None:
    """Saves a checkpoint, with `later` in the background. Then it raises any earlier failure."""
    if later and storage_options is None:
        for thread, _ in _QUEUE[:-_MOST_BEFORE_A_SAVE]:  # Each waiting save holds a copy of the state.
            thread.join()
        destination = _InTurn(path, frozen_metadata(metadata), _earlier())
        _enqueue(path, lambda thread: run_save(checkpoint, destination, Call(), background=thread))
    else:
        join()
        options = {"format": "tensorkeep", "metadata": metadata, "storage_options": storage_options}
        _put_in_place(path, partial(api.save, state=checkpoint, **options))
    _raise_failures()


def remove(path: PathLike) -> None:
    """Deletes a checkpoint, a file or a link, once all earlier saves are durable."""
    _in_turn(path, partial(_remove, path))


def link(target: str, name: str) -> None:
    """Makes `name` a link to `target`, once that is durable."""
    beside = Path(name).with_name(f".{Path(name).name}.link")

    def work() -> None:
        beside.unlink(missing_ok=True)
        beside.symlink_to(os.path.relpath(target, os.path.dirname(name)))
        if os.path.isdir(name) and not os.path.islink(name):
            _remove(name)
        beside.replace(name)
        _sync_name(beside)

    _in_turn(beside, work)


def join() -> None:
    """Waits until all is done. A failure stays to be raised."""
    for thread, _ in list(_QUEUE):
        thread.join()


def wait() -> None:
    """Waits until all is done, and raises the first failure."""
    join()
    queue, _QUEUE[:] = list(_QUEUE), []
    failures = []
    for _, handle in queue:
        try:
            handle.wait()
        except Exception as failure:  # Each has been logged, and must not be raised again at the exit.
            failures.append(failure)
    if failures:
        raise failures[0]


def _raise_failures() -> None:
    if any(thread.failures for thread, _ in _QUEUE):
        wait()


def _earlier() -> list[Background]:
    """Returns the work that is still going on, or has failed."""
    _QUEUE[:] = [(thread, handle) for thread, handle in _QUEUE if thread.is_at_work or thread.failures]
    return [thread for thread, _ in _QUEUE]


def _enqueue(path: PathLike, start: Callable[[Background], object]) -> None:
    threads: list[Background] = []

    def note_and_start(thread: Background) -> None:
        threads.append(thread)
        start(thread)

    handle = in_flight.start(path, note_and_start)
    _QUEUE.append((threads[0], handle))


def _in_turn(path: PathLike, work: Callable[[], None]) -> None:
    earlier = _earlier()
    _raise_failures()

    def unless_failed() -> None:
        for thread in earlier:
            thread.join()
        if not any(thread.failures for thread in earlier):
            work()

    if earlier:
        _enqueue(path, lambda thread: thread.start(unless_failed, str(path)))
    else:
        work()


class _InTurn(NativeCheckpoint):
    """A checkpoint that is written after earlier work, since `last.ckpt` names the best checkpoints."""

    def __init__(self, path: PathLike, metadata: dict[Any, Any], earlier: list[Background]) -> None:
        super().__init__(locate(path), metadata)
        self._path, self._earlier = path, earlier

    def write(self, payload: Payload, call: Call) -> None:
        for thread in self._earlier:
            thread.join()
        _put_in_place(
            self._path, lambda at: NativeCheckpoint(locate(at), self._metadata).write(payload, call)
        )


def _remove(path: PathLike) -> None:
    if os.path.islink(path) or os.path.isfile(path):
        os.remove(path)
    else:
        delete_checkpoint(locate(path))


def _put_in_place(given: PathLike, write: Callable[[PathLike], object]) -> None:
    """Writes a new checkpoint under a hidden name beside its own, and then renames the folder.

    Lightning takes whatever has the name for a checkpoint, so a folder must get it only once it is whole.
    """
    if urls.as_url(given) or (os.path.isdir(given) and not os.path.islink(given)):
        write(given)
        return
    path = Path(given).expanduser()
    beside = path.with_name(f".{path.name}.new")
    # Saves that were killed have left their hidden folders.
    for earlier in path.parent.glob(".*.new"):
        with suppress(OSError):
            leftovers.sweep(locate(earlier))
    write(beside)
    path.unlink(missing_ok=True)  # It may be a link, or a file from before the plugin.
    try:
        beside.rename(path)
    except OSError:  # Some mounts cannot rename folders.
        write(path)
        delete_checkpoint(locate(beside))
    _sync_name(path)


def _sync_name(path: Path) -> None:
    """Makes a rename durable, before any older checkpoint is removed."""
    locate(path.parent).sync()
