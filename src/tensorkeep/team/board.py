"""The key-value store of a job, and messages of any size on it."""

from __future__ import annotations

import json
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

MOST_FAREWELL_SECONDS = 10.0
"""How long the store's host waits for the others to read its last word."""

_PART_BYTES = 1 << 20  # the stores refuse values of a few megabytes
_GRACE_SECONDS = 2.0

_Result = TypeVar("_Result")


class Board(Protocol):
    """No method waits for another process."""

    def put(self, key: str, value: bytes) -> None: ...

    def has(self, key: str) -> bool: ...

    def get(self, key: str) -> bytes | None:
        """Only for a key that no other process removes: torch's store would wait for it to come back."""

    def add(self, key: str, amount: int) -> int:
        """Adds to a counter that starts at 0, and returns the sum."""

    def remove(self, key: str) -> None: ...


class Unreachable(Exception):
    """The store does not answer."""


def send(board: Board, key: str, message: Any) -> None:
    data = zlib.compress(json.dumps(message, separators=(",", ":")).encode(), 1)
    starts = range(_PART_BYTES, len(data), _PART_BYTES)
    for number, start in enumerate(starts):
        board.put(f"{key}+{number}", data[start : start + _PART_BYTES])
    # Last, so that it is never half there.
    board.put(key, len(starts).to_bytes(4, "little") + data[:_PART_BYTES])


def receive(board: Board, key: str) -> Any:
    """Takes a message off the board, or returns `None` if it has not come."""
    first = board.get(key)
    if first is None:
        return None
    further = [f"{key}+{number}" for number in range(int.from_bytes(first[:4], "little"))]
    data = b"".join([first[4:], *(board.get(each) or b"" for each in further)])
    with suppress(Exception):  # the store's host may leave as soon as its last message has been taken
        for each in (*further, key):
            board.remove(each)
    return json.loads(zlib.decompress(data))


class Patience:
    """Polls until a deadline. A blocking read would hold the connection that other threads share."""

    def __init__(self, seconds: float, processes: int) -> None:
        self._start = time.monotonic()
        self._end = self._start + seconds
        self._least_pause = 20e-6 * processes  # one thread serves them all

    def until(self, is_done: Callable[[], object]) -> bool:
        while not is_done():
            now = time.monotonic()
            if now >= self._end:
                return False
            time.sleep(max(self._least_pause, min((now - self._start) / 32, 0.1)))
        return True

    def bounds(self, talk: Callable[[], _Result]) -> _Result:
        """Runs `talk` on a thread that can be left behind, since a frozen store never answers."""
        outcome: list[Any] = []
        done = threading.Event()

        def run() -> None:
            try:
                outcome.append(talk())
            except Exception as error:
                outcome.append(Unreachable(str(error).partition("\n")[0]))
            done.set()

        try:
            threading.Thread(target=run, name="tensorkeep-team", daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down
            run()
        try:
            if not done.wait(max(0, self._end - time.monotonic()) + _GRACE_SECONDS):
                raise Unreachable("it does not answer")
        except BaseException:
            self._end = 0
            raise
        if isinstance(outcome[0], Unreachable):
            raise outcome[0]
        result: _Result = outcome[0]
        return result
