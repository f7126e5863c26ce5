"""Objects that a manager tells of its saves and resumes."""

from collections.abc import Iterable

_EVENTS = ("before_save", "after_save", "after_restore")


class Listeners:
    def __init__(self, listeners: Iterable[object]) -> None:
        if not isinstance(listeners, Iterable):
            raise TypeError(f"listeners takes a list, not a {type(listeners).__name__}.")
        self._listeners = list(listeners)
        for each in self._listeners:
            if not any(callable(getattr(each, event, None)) for event in _EVENTS):
                raise TypeError(f"The listener {each!r} has none of the methods {', '.join(_EVENTS)}.")

    def have(self, event: str) -> bool:
        return any(hasattr(each, event) for each in self._listeners)

    def tell(self, event: str, *arguments: object, with_logs: bool) -> None:
        """Of many ranks, only one keeps the run's log."""
        for each in self._listeners:
            if (method := getattr(each, event, None)) and (with_logs or not hasattr(each, "_record_save")):
                method(*arguments)
