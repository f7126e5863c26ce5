"""Calls the objects that a manager tells of its saves and resumes."""

from collections.abc import Iterable

import numpy as np

_EVENTS = ("begin", "before_save", "after_save", "after_restore", "end")


class Listeners:
    """A manager's listeners. Each has one or more of the methods in `_EVENTS`."""

    def __init__(self, listeners: Iterable[object]) -> None:
        if not isinstance(listeners, Iterable):
            raise TypeError(f"listeners takes a list, not a {type(listeners).__name__}.")
        self._listeners = list(listeners)
        for each in self._listeners:
            if not any(callable(getattr(each, event, None)) for event in _EVENTS):
                raise TypeError(f"The listener {each!r} has none of the methods {', '.join(_EVENTS)}.")

    def have(self, event: str) -> bool:
        """Says whether any listener has the method `event`."""
        return any(callable(getattr(each, event, None)) for each in self._listeners)

    def tell(self, event: str, *arguments: object, with_logs: bool) -> bool:
        """Calls the method `event` of each listener that has it, and says whether any has returned `True`.

        Without `with_logs`, a `RunLog` is left out, since only one of many ranks keeps the run's log.
        """
        answers = [
            method(*arguments)
            for each in self._listeners
            if callable(method := getattr(each, event, None))
            and (with_logs or not hasattr(each, "_record_save"))
        ]
        # A comparison of NumPy's numbers or of 0-d tensors gives no bool, and is meant as one.
        return any(each is True or each is np.True_ or _is_true_tensor(each) for each in answers)


def _is_true_tensor(answer: object) -> bool:
    return (
        tuple(getattr(answer, "shape", (1,))) == ()
        and "bool" in str(getattr(answer, "dtype", ""))
        and bool(answer)
    )
