"""Records that a run has been rolled back: an empty file whose name says it all, so it appears in one step.

Each rollback begins a branch that goes on from any earlier checkpoint, so another can undo it.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.storage import Folder

FOLDER = "tensorkeep-rollbacks"
_NAME = re.compile(
    r"branch-([1-9]\d{0,5})-to-(\d{1,6})-(\d{1,30})-from-(\d{1,6})-(\d{1,30})-at-(\d{1,12})", re.ASCII
)


class Rollback(NamedTuple):
    """One rollback. `to` is the position of the step that it chose, and `before` that of the latest."""

    branch: int
    to: tuple[int, int]
    before: tuple[int, int]
    time: int  # in Unix seconds

    @property
    def name(self) -> str:
        return "branch-{}-to-{}-{}-from-{}-{}-at-{}".format(self.branch, *self.to, *self.before, self.time)

    def record_in(self, run: Folder) -> None:
        """Makes it take effect, durably."""
        folder = run.child(FOLDER)
        folder.make()
        with suppress(FileExistsError):
            folder.write(self.name, b"")
        folder.sync()


def rollbacks_in(run: Folder) -> list[Rollback]:
    """Returns a run's rollbacks, oldest first."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for match in filter(None, map(_NAME.fullmatch, run.child(FOLDER).names())):
            branch, *numbers, time = map(int, match.groups())
            if numbers[0] < branch:
                found.append(Rollback(branch, (numbers[0], numbers[1]), (numbers[2], numbers[3]), time))
    return sorted(found)
