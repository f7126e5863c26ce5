"""Collective calls. Each is a series of meetings, at which rank 0 hears every rank and answers each.

So the traffic grows with the number of ranks, not with its square. A rank that fails says so at the next
meeting, and all raise there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tensorkeep.errors import CheckpointError, first_few
from tensorkeep.team.board import MOST_FAREWELL_SECONDS, Patience, Unreachable, receive, send
from tensorkeep.team.failures import Failure, cut_off, name_rank, timed_out
from tensorkeep.team.seats import Seat

_Result = TypeVar("_Result")
Decide = Callable[[list[Any]], Sequence[Any] | None]
"""Runs on rank 0. It takes each rank's message, and gives each rank's answer. Both are JSON data."""


class Call:
    """That of a process on its own. As a context manager it ends with a meeting, for any last error."""

    rank = 0
    size = 1

    def meet(self, message: Any = None, decide: Decide | None = None) -> Any:
        answers = decide([message]) if decide else None
        return answers[0] if answers else None

    def led(self, work: Callable[[], _Result]) -> _Result:
        """Rank 0 does the work, once all have come. All get its result."""
        result: _Result = self.meet(None, lambda messages: [work()] * len(messages))
        return result

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error in the block is raised on every rank, and ends the call."""
        yield

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...


class Collective(Call):
    def __init__(self, seat: Seat, number: int, label: str, timeout: float) -> None:
        self.rank, self.size = seat.rank, seat.size
        self._seat, self._board = seat, seat.board
        self._number, self._label, self._timeout = number, label, timeout
        self._meetings = 0
        self._is_over = False

    def meet(self, message: Any = None, decide: Decide | None = None) -> Any:
        return self._meet({"says": message}, decide)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._meet({"says": None}, None, is_last=True)
        else:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Tells the others. If one of them has a graver error, that is raised instead."""
        if self._is_over:
            return
        own = Failure.of(error, self.rank)
        if not isinstance(error, Exception):  # Ctrl-C or an exit, which must not wait
            self._timeout = 0
        try:
            self._meet({"failure": own}, None)
        except CheckpointError as agreed:
            # A resume goes on after these two, and must not do so alone.
            if own.kind in ("corrupt", "not found") and Failure.of(agreed, self.rank).kind != own.kind:
                raise agreed from error
        name_rank(error, self.rank)

    def _meet(self, post: dict[str, Any], decide: Decide | None, *, is_last: bool = False) -> Any:
        self._meetings += 1
        self._is_over = True  # unless all goes well
        post["label"] = self._label
        try:
            answer = self._lead(post, decide, is_last) if self.rank == 0 else self._follow(post)
        except Unreachable as reason:
            answer = {"failure": cut_off(self._label, reason)}
        if "failure" in answer:
            raise Failure(*answer["failure"]).error()
        self._is_over, self._seat.has_met = is_last, True
        return answer["says"]

    def _key(self, direction: str, rank: int) -> str:
        return f"{self._seat.prefix}/{self._number}/{self._meetings}/{direction}/{rank}"

    def _follow(self, post: dict[str, Any]) -> Any:
        # A little longer than rank 0 waits, since only that can say who is absent.
        patience = Patience(self._timeout + min(self._timeout / 8, 5), self.size)
        late = {"failure": timed_out("Rank 0, or a rank that it waits for,", self._label, self._timeout)}
        answers: list[Any] = []

        def is_answered() -> bool:
            answers[:] = [receive(self._board, self._key("to", self.rank))]
            return answers[0] is not None

        def talk() -> Any:
            if not self._seat.join(patience):
                return late
            send(self._board, self._key("from", self.rank), post)
            if patience.until(is_answered):
                return answers[0]
            send(self._board, self._key("from", self.rank), late | post | {"has_left": True})
            return late

        return patience.bounds(talk)

    def _lead(self, own: dict[str, Any], decide: Decide | None, is_last: bool) -> Any:
        posts = self._hear(own)
        present = [rank for rank, post in posts.items() if rank and "has_left" not in post]
        if failure := self._objection(posts):
            self._answer([{"failure": failure}] * self.size, present)
            return {"failure": failure}
        try:
            answers = decide([posts[rank]["says"] for rank in range(self.size)]) if decide else None
        except BaseException as error:
            with suppress(Unreachable):
                self._answer([{"failure": Failure.of(error, 0)}] * self.size, present)
            name_rank(error, 0)
            raise
        replies = [{"says": each} for each in answers or [None] * self.size]
        self._answer(replies, present if is_last else [])
        return replies[0]

    def _hear(self, own: dict[str, Any]) -> dict[int, Any]:
        posts, awaited = {0: own}, list(range(1, self.size))

        def have_all_come() -> bool:
            for rank in awaited:
                self._seat.welcome(rank)
                if post := receive(self._board, self._key("from", rank)):
                    posts[rank] = post
                    self._seat.has_heard(rank)
            awaited[:] = [rank for rank in awaited if rank not in posts]
            return not awaited

        patience = Patience(self._timeout, self.size)
        patience.bounds(lambda: patience.until(have_all_come))
        return dict(sorted(posts.items()))

    def _objection(self, posts: dict[int, Any]) -> Failure | None:
        failures = [Failure(*post["failure"]) for post in posts.values() if "failure" in post]
        if absent := [rank for rank in range(self.size) if rank not in posts]:
            who = f"Rank{'s' * (len(absent) > 1)} {first_few(absent)}"
            failures.append(timed_out(who, self._label, self._timeout))
        if odd := next((rank for rank, post in posts.items() if post["label"] != self._label), 0):
            calls = f"rank {odd} came to {posts[odd]['label']}, and rank 0 to {self._label}"
            return Failure("other", f"The ranks are out of step: {calls}. Make the same calls on every rank.")
        return Failure.gravest(failures) if failures else None

    def _answer(self, replies: list[Any], listeners: list[int]) -> None:
        """Waits until the `listeners` have read: this process may host the store, and be about to end."""

        def send_all() -> None:
            for rank in range(1, self.size):  # an absent rank that comes late finds its answer too
                send(self._board, self._key("to", rank), replies[rank])

        def have_all_read() -> bool:
            while listeners and not self._board.has(self._key("to", listeners[-1])):
                listeners.pop()
            return not listeners

        Patience(self._timeout, self.size).bounds(send_all)
        if listeners:
            patience = Patience(min(self._timeout, MOST_FAREWELL_SECONDS), self.size)
            with suppress(Unreachable):
                patience.bounds(lambda: patience.until(have_all_read))
