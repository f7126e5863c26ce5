"""Reads a folder's earlier event files, to find the points that a new log supersedes."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from tensorkeep.run.log.event_file import event_file_names, read_events, whole_name
from tensorkeep.storage import Folder
from tensorkeep.util.threads import run_tasks

SAVE_TAGS = ("checkpoint/size_bytes", "checkpoint/stall_seconds", "checkpoint/duration_seconds")


@dataclass(frozen=True)
class _EarlierLog:
    """What one earlier event file holds. `last_steps` has the highest step of each tag."""

    last_steps: dict[bytes, int]
    main_tags: set[bytes]
    """The tags that it logged most often. A log that writes them all is taken for the same job, restarted."""


class History:
    """The event files of a folder, as they are when this is made."""

    def __init__(self, folder: Folder) -> None:
        surveys: defaultdict[str, _Survey] = defaultdict(_Survey)
        reads = [partial(surveys[whole_name(name)].read, folder, name) for name in event_file_names(folder)]
        run_tasks(reads, on_threads=folder.is_remote)
        self._logs = [survey.result() for survey in surveys.values()]

    def overlapping(self, tags: set[bytes], step: int) -> set[bytes]:
        """Returns those of `tags` that have points at `step` or later."""
        return {tag for log in self._logs for tag in tags if log.last_steps.get(tag, -1) >= step}

    def inherited(self, logged: set[bytes], new_tags: set[bytes]) -> set[bytes]:
        """Returns all tags of each earlier log that the new one has just turned out to continue.

        It has if `new_tags` brings the last of that log's main tags that were not yet `logged`.
        """
        continued = [log for log in self._logs if set() < log.main_tags - logged <= new_tags]
        return {tag for log in continued for tag in log.last_steps}


class _Survey:
    """Counts the points of one event file, whose parts may be read side by side."""

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._last_steps: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def read(self, folder: Folder, name: str) -> None:
        for event in read_events(folder, name):
            # A point with only a tag is a purge.
            tags = [point.tag for point in event.summary.points if len(point.ListFields()) > 1]
            with self._lock:
                for tag in tags:
                    self._counts[tag] += 1
                    self._last_steps[tag] = max(event.step, self._last_steps.get(tag, 0))

    def result(self) -> _EarlierLog:
        # The last step breaks ties, or a short log's settings at step 0 would count as a main tag.
        tags = self._counts.keys() - map(str.encode, SAVE_TAGS)
        ranks = {tag: (self._counts[tag], self._last_steps[tag]) for tag in tags}
        highest = max(ranks.values(), default=None)
        return _EarlierLog(self._last_steps, {tag for tag, rank in ranks.items() if rank == highest})
