"""A question that is cheap enough for every training step. Each rank adds to one counter, and none leads."""

from contextlib import suppress

from tensorkeep.team.board import MOST_FAREWELL_SECONDS, Patience, Unreachable
from tensorkeep.team.failures import cut_off, timed_out
from tensorkeep.team.seats import Seat

_VOTER_BITS = 28  # then a bit for each wish. JAX's counters have 32.
_VOTERS = (1 << _VOTER_BITS) - 1

Wishes = tuple[bool, bool]


class Votes:
    def __init__(self, seat: Seat) -> None:
        self._seat, self._board = seat, seat.board
        self._last_key: str | None = None

    def cast(self, number: int, wishes: Wishes, label: str, timeout: float) -> Wishes:
        key, size = f"{self._seat.prefix}/{number}/votes", self._seat.size
        patience = Patience(timeout, size)
        try:
            total = patience.bounds(lambda: self._count(key, wishes, patience))
        except Unreachable as reason:
            raise cut_off(label, reason).error() from None
        if absent := size - (total & _VOTERS):
            raise timed_out(f"{absent} of the {size} ranks", label, timeout).error()
        return bool(total >> _VOTER_BITS & 1), bool(total >> _VOTER_BITS & 2)

    def _count(self, key: str, wishes: Wishes, patience: Patience) -> int:
        board, size = self._board, self._seat.size
        firsts = [at for at, wish in enumerate(wishes) if wish and board.add(f"{key}-{at}", 1) == 1]
        total = board.add(key, 1 + sum(1 << _VOTER_BITS + at for at in firsts))

        def is_complete() -> bool:
            nonlocal total
            total = total if total & _VOTERS == size else board.add(key, 0)
            return total & _VOTERS == size

        if not patience.until(is_complete):
            total = board.add(key, -1) + 1  # takes its vote back, or a rank that comes late would go on alone
            if total & _VOTERS != size:
                return total
            board.add(key, 1)
        self._close(key)
        return total

    def _close(self, key: str) -> None:
        if self._seat.rank:
            self._board.add(f"{key}-read", 1)
            return
        if self._last_key:  # which all have read, since they have come to this one
            for suffix in ("", "-read", "-0", "-1"):
                self._board.remove(self._last_key + suffix)
        self._last_key = key

    def linger(self) -> None:
        if key := self._last_key:
            others, patience = self._seat.size - 1, Patience(MOST_FAREWELL_SECONDS, self._seat.size)
            with suppress(Unreachable):
                patience.bounds(lambda: patience.until(lambda: self._board.add(f"{key}-read", 0) == others))
