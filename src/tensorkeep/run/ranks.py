"""The processes that share a manager, and how they agree on what a step calls for."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from tensorkeep.arguments import positive_number
from tensorkeep.frameworks import team_for
from tensorkeep.team import Call, Team


class News(NamedTuple):
    """What only one rank may know of."""

    is_due: bool = False
    signal: int = 0
    has_failed: bool = False


class Ranks:
    def __init__(self, distributed: Any, timeout: float | None, *, asks_each_step: bool) -> None:
        self.distributed = distributed
        self._timeout = None if timeout is None else positive_number("timeout", timeout)
        self.options: dict[str, Any] = {"distributed": distributed, "timeout": timeout}
        self._asks_each_step = asks_each_step
        self._farewell: Callable[[], object] | None = None
        self.is_saving = False
        """Whether any rank may be saving in the background. All ranks change it at the same step."""

    @cached_property
    def team(self) -> Team:
        """Found on first use, since the job may be set up after the manager is made."""
        team = team_for(self.distributed)
        # Also at exit, for a manager that is never closed.
        self._farewell = weakref.finalize(self, team.linger)
        return team

    def call(self, label: str) -> Call:
        return self.team.call(label, self._timeout)

    def share(self, own: News, is_saving: bool) -> News:
        """The news of all. Where steps alone decide, and no save is in flight, the ranks do not talk."""
        if not (self._asks_each_step or self.is_saving):
            return own
        has_news, self.is_saving = self.team.vote((any(own), is_saving), "maybe_save()", self._timeout)
        if not has_news:
            return own
        with self.call("maybe_save()") as call:
            return News(*call.meet(own, lambda each: [list(map(max, zip(*each, strict=True)))] * len(each)))

    def leave(self) -> None:
        if self._farewell:
            self._farewell()
