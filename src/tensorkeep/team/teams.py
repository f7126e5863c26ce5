"""The processes of a job, as the rest of the library sees them."""

import itertools
from typing import Any

from tensorkeep.team.board import Board
from tensorkeep.team.calls import Call, Collective
from tensorkeep.team.seats import Seat
from tensorkeep.team.votes import Votes, Wishes

_TIMEOUT = 1800.0
_NO_BOARD: Any = None


class Team:
    """All must make the same calls in the same order, from one thread."""

    def __init__(self, board: Board, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._seat = Seat(board, rank, size)
        self._votes = Votes(self._seat)
        self._numbers = itertools.count()

    def call(self, label: str, timeout: float | None = None) -> Call:
        """`label` says what is being done. It must be the same on every rank."""
        if self.size == 1:
            return Call()
        return Collective(self._seat, next(self._numbers), label, timeout or _TIMEOUT)

    def vote(self, wishes: Wishes, label: str, timeout: float | None) -> Wishes:
        """For each wish, whether any rank has it."""
        if self.size == 1:
            return wishes
        if not self._seat.has_met:
            with self.call(label, timeout):
                pass
        return self._votes.cast(next(self._numbers), wishes, label, timeout or _TIMEOUT)

    def linger(self) -> None:
        """Waits until all have read the last vote: this process may host the store, and be about to end."""
        self._votes.linger()


ALONE = Team(_NO_BOARD, 0, 1)
