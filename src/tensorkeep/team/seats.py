"""A process's place at the store, and how the processes of one job find each other there."""

import os

from tensorkeep.team.board import Board, Patience


class Seat:
    """A restarted job may find the store as the last one left it. So rank 0 hands out a new `prefix`."""

    def __init__(self, board: Board, rank: int, size: int) -> None:
        self.board, self.rank, self.size = board, rank, size
        self._name = os.urandom(8).hex()
        self.prefix = self._name if rank == 0 else None
        self.has_met = False
        self._strangers: dict[int, bytes | None] = dict.fromkeys(range(1, size) if rank == 0 else ())

    def join(self, patience: Patience) -> bool:
        """Says whether rank 0 has answered in time."""
        if self.prefix is None:
            self.board.put(f"hello/{self.rank}", self._name.encode())
            patience.until(lambda: self.board.has(f"welcome/{self._name}"))
            self.prefix = (self.board.get(f"welcome/{self._name}") or b"").decode() or None
        return self.prefix is not None

    def welcome(self, rank: int) -> None:
        """Answers each new greeting, since the first may be that of an earlier job."""
        name = self.board.get(f"hello/{rank}") if rank in self._strangers else None
        if name and name != self._strangers[rank]:
            self.board.put(f"welcome/{name.decode()}", self._name.encode())
            self._strangers[rank] = name

    def has_heard(self, rank: int) -> None:
        self._strangers.pop(rank, None)
