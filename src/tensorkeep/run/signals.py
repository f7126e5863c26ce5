"""Catches signals, so that the training loop can save at its next step."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tensorkeep.run import workers


class Signals:
    """A manager's signal handlers. Each calls `notify` with the signal's number, then the older handler."""

    def __init__(self, wanted: Iterable[int], notify: Callable[[int], None]) -> None:
        if isinstance(wanted, int | str):
            raise TypeError(f"save_on_signals takes a list, such as [signal.SIGTERM], not {wanted!r}.")
        self.numbers = [_catchable(each) for each in wanted]
        self._notify = notify
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        self._handlers: dict[int, Any] = {}
        self._is_released = False
        if self.numbers and not _is_main_thread():
            raise ValueError("save_on_signals needs the manager to be made in the main thread.")
        if signal.SIGTERM in self.numbers:
            workers.shield_from_sigterm(self, lambda signals: not signals._is_released)
        self.catch()

    def catch(self) -> None:
        """Installs the handlers, also over one that has replaced ours since. That one still runs."""
        if self._is_released or not _is_main_thread():
            return
        for number in self.numbers:
            current = signal.getsignal(number)
            # Another manager's handler already calls ours, so it is not wrapped again.
            if number not in self._handlers or getattr(current, "__module__", None) != __name__:
                self._previous[number] = current
                self._handlers[number] = current = self._handler(current)
            # It is installed even if it seems to be in place, since JAX installs its own where Python cannot
            # see it.
            signal.signal(number, current)

    def release(self) -> None:
        """Puts the older handlers back. Where it cannot, ours stays and only passes the signal on."""
        self._is_released = True
        if not _is_main_thread():
            return
        for number, handler in self._handlers.items():
            if signal.getsignal(number) is handler:
                previous = self._previous[number]
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _handler(self, previous: Any) -> Callable[[int, Any], None]:
        def handle(number: int, frame: Any) -> None:
            is_ours = not self._is_released and os.getpid() == self._pid
            if is_ours:
                self._notify(number)
                workers.begin_stopping()
            # Python's own handler for Ctrl-C is skipped, since it would raise in the middle of the step.
            if callable(previous) and not (is_ours and previous is signal.default_int_handler):
                previous(number, frame)
            # A forked data worker must survive a signal such as SIGUSR1 to the whole job, but SIGTERM must
            # still end it.
            elif (
                not is_ours and previous == signal.SIG_DFL and (self._is_released or number == signal.SIGTERM)
            ):
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        return handle


def _catchable(number: Any) -> int:
    uncatchable = [getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")]
    if number not in signal.valid_signals() or number in uncatchable:
        raise ValueError(
            f"{number!r} in save_on_signals is no signal that can be caught. Use one such as signal.SIGTERM."
        )
    return int(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
