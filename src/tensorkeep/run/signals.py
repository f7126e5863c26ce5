"""Notes a signal, so that the training loop can save at its next step."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any


class Signals:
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
        self.catch()

    def catch(self) -> None:
        """Also for a handler that has been installed over ours since. It still runs."""
        for number in self.numbers if _is_main_thread() and not self._is_released else ():
            current = signal.getsignal(number)
            # One of another manager's has ours beneath it.
            if number not in self._handlers or getattr(current, "__module__", None) != __name__:
                self._previous[number] = current
                self._handlers[number] = current = self._handler(current)
            signal.signal(number, current)  # always, since JAX installs its own where Python cannot see it

    def release(self) -> None:
        self._is_released = True
        for number, handler in self._handlers.items() if _is_main_thread() else ():
            if signal.getsignal(number) is handler:
                signal.signal(
                    number, signal.SIG_DFL if self._previous[number] is None else self._previous[number]
                )

    def _handler(self, previous: Any) -> Callable[[int, Any], None]:
        def handle(number: int, frame: Any) -> None:
            is_ours = not self._is_released and os.getpid() == self._pid
            if is_ours:
                self._notify(number)
            # Python's own for Ctrl-C would raise in the middle of the step.
            if callable(previous) and not (is_ours and previous is signal.default_int_handler):
                previous(number, frame)
            # A forked data worker must outlive a warning to the whole job, but still be terminable.
            elif (
                not is_ours and previous == signal.SIG_DFL and (self._is_released or number == signal.SIGTERM)
            ):
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        return handle


def _catchable(number: Any) -> int:
    uncatchable = [getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")]
    if number not in signal.valid_signals() or number in uncatchable:
        raise ValueError(f"{number!r} in save_on_signals is no signal that can be caught.")
    return int(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
