"""Writes one log's events, each after the purges that keep its curves free of doubled steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkeep.run.log import purges
from tensorkeep.run.log.event_file import event_file_names, records_of
from tensorkeep.run.log.history import History
from tensorkeep.run.log.messages import Event
from tensorkeep.run.log.uploads import BucketWriter
from tensorkeep.run.log.writer import DiskWriter, EventWriter
from tensorkeep.storage import Folder


class EventStream:
    """The events of one `RunLog`, for one thread at a time. A write after `close` starts another file."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._writer: EventWriter = BucketWriter(folder) if folder.is_remote else DiskWriter(folder)
        self._history: History | None = None
        self._resumed_step: int | None = None
        self._saved_step: int | None = None
        self._owes_purge = False
        self._logged: set[bytes] = set()

    def resume(self, step: int) -> None:
        """Notes that the run has resumed at `step`, so that the points after it are to be purged."""
        self.close()
        self._resumed_step, self._saved_step, self._history = step, None, None
        self._logged = set()
        self._writer.gives_way = False
        self._owes_purge = bool(event_file_names(self._folder))

    def _purge_after_resume(self) -> None:
        """Writes the purge for a resume, if that is still to be done.

        It waits until the run goes on, since a resume alone may only be a look at an earlier step.
        """
        if self._owes_purge and self._resumed_step is not None:
            self.close()
            self._writer.append(records_of(purges.of_every_tag(self._resumed_step + 1)), resumed=True)
            self._owes_purge = False

    def add_summaries(self, summaries: Sequence[Sequence[Any]], step: int) -> None:
        """Writes one event for each list of points."""
        if self._resumed_step is not None and step > self._resumed_step:
            self._purge_after_resume()
        events = [Event(step=step, summary={"points": points}) for points in summaries if points]
        new_tags = {point.tag for points in summaries for point in points} - self._logged
        purge = self._purge_for(new_tags, step) if new_tags else []
        if events:
            self._append(purge + events)
        self._logged |= new_tags

    def add_save(self, points: Sequence[Any], step: int) -> None:
        """Writes the points that describe the save of a step."""
        self._purge_after_resume()
        if step == self._saved_step:  # The checkpoint was replaced, so its figures are too.
            self._append(purges.of_tags((point.tag for point in points), step))
        self.add_summaries([points], step)
        self._saved_step = step

    def add_graph(self, graph: bytes) -> None:
        self._append([Event(graph=graph)])

    def flush(self) -> None:
        """Makes the events so far durable. Unlike the other methods, any thread may call it at any time."""
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _purge_for(self, new_tags: set[bytes], step: int) -> list[Any]:
        """Returns the events that purge what is superseded when these tags first appear, at `step`."""
        if self._resumed_step is not None and step > self._resumed_step:
            return []  # The resume has purged them already.
        self._history = self._history or History(self._folder)
        tags = new_tags
        if self._resumed_step is None:
            tags = tags | self._history.inherited(self._logged, new_tags)
        stale = self._history.overlapping(tags - self._logged, step)
        return purges.of_tags(stale, step) if stale else []

    def _append(self, events: Sequence[Any]) -> None:
        self._writer.append(records_of(events))
