"""The ranks that share a manager, and how they agree on what to do at each step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from tensorkeep.distributed import Call, ProcessGroup
from tensorkeep.frameworks import process_group_for
from tensorkeep.util.arguments import positive_number


class StepFlags(NamedTuple):
    """What may have happened on only one rank at a step, and must be acted on by all."""

    is_due: bool = False  # by the clock, or by `force`
    signal: int = 0  # the number of a signal that was caught
    has_failed: bool = False  # whether a background save has failed
    should_stop: bool = False  # whether a listener has asked for that


class Ranks:
    """A manager's process group, with its timeout. Without `distributed`, that is this process alone.

    `asks_each_step` makes the ranks vote at every step, as they must if a clock or a signal can start a save.
    """

    def __init__(self, distributed: Any, timeout: float | None, *, asks_each_step: bool) -> None:
        self.distributed = distributed
        self._timeout = None if timeout is None else positive_number("timeout", timeout)
        self.options: dict[str, Any] = {"distributed": distributed, "timeout": timeout}
        self._votes_each_step = asks_each_step
        self._linger: Callable[[], object] | None = None
        self.is_saving = False
        """Whether any rank may be saving in the background. All ranks change it at the same step."""

    @cached_property
    def process_group(self) -> ProcessGroup:
        """The process group. It is found on first use, since the job may be set up after the manager."""
        process_group = process_group_for(self.distributed)
        # A finalizer also runs at exit, which covers a manager that is never closed.
        self._linger = weakref.finalize(self, process_group.linger)
        return process_group

    def call(self, label: str) -> Call:
        """Starts a collective call with the manager's timeout."""
        return self.process_group.call(label, self._timeout)

    def combine(self, own: StepFlags, is_saving: bool) -> StepFlags:
        """Returns the flags of all ranks, each at its highest value.

        A cheap vote comes first, and an exchange follows only if some rank has set a flag. If step numbers
        alone decide when to save, and no save is in flight, the ranks do not communicate at all.
        """
        if not (self._votes_each_step or self.is_saving):
            return own
        label = "maybe_save()"
        is_any_set, self.is_saving = self.process_group.vote((any(own), is_saving), label, self._timeout)
        if not is_any_set:
            return own
        with self.call(label) as call:
            return StepFlags(*call.exchange(own, _highest_for_all))

    def leave(self) -> None:
        """Waits until the other ranks have read the last vote, since the store may end with this process."""
        if self._linger:
            self._linger()


def _highest_for_all(flags_by_rank: list[Any]) -> list[Any]:
    highest = [max(values) for values in zip(*flags_by_rank, strict=True)]
    return [highest] * len(flags_by_rank)
