"""The errors that tensorkeep raises. An `OSError` from the disk passes through as it is."""

import os
import sys
import warnings
from collections.abc import Sequence


class CheckpointError(Exception):
    """The base class of every error of tensorkeep.

    Example:
        >>> try:
        ...     tk.load("nothing")
        ... except tk.CheckpointError:
        ...     print("no checkpoint to use")
        no checkpoint to use
    """


class NotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at that path or step. It is also a `FileNotFoundError`.

    Example:
        >>> try:
        ...     tk.load("nothing")
        ... except tk.NotFoundError:
        ...     print("starting anew")
        starting anew
    """


class CorruptError(CheckpointError):
    """A file of the checkpoint is damaged, cut short or missing.

    Example:
        >>> tk.save("checkpoint", {"w": np.ones(2)})
        >>> with open("checkpoint/manifest.json", "a") as file:
        ...     _ = file.write("damage")
        >>> try:
        ...     tk.verify("checkpoint")
        ... except tk.CorruptError:
        ...     print("damaged")
        damaged
    """


class MismatchError(CheckpointError, AssertionError):
    """The checkpoint does not fit the state. It is also an `AssertionError`.

    Example:
        >>> tk.save("checkpoint", {"w": np.ones(2)})
        >>> try:
        ...     tk.restore("checkpoint", {"w": np.ones(3)})
        ... except tk.MismatchError:
        ...     print("another shape")
        another shape
    """


class UnsupportedError(CheckpointError):
    """tensorkeep cannot work with this value, format or path.

    Example:
        >>> try:
        ...     tk.save("checkpoint", {"function": print})
        ... except tk.UnsupportedError:
        ...     print("cannot be stored")
        cannot be stored
    """


def first_few(items: Sequence[object], limit: int = 8) -> str:
    """Lists items for a message, without flooding it."""
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def named_ranks(ranks: Sequence[int]) -> str:
    """Lists ranks for a message, as "rank 1" or "ranks 1, 2". It is empty if there are none."""
    return f"rank{'s' * (len(ranks) > 1)} {first_few(ranks)}" if ranks else ""


def printable(text: str) -> str:
    """Returns text from a file with every character that a terminal might act on escaped."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def warn(message: str) -> None:
    """Warns at the line of the user's code that led here."""
    home, frame, level = os.path.dirname(__file__), sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(home) or "contextlib" in frame.f_code.co_filename
    ):
        frame, level = frame.f_back, level + 1
    # A thread of ours has no such line, and one of Python's own would look like a crash.
    warnings.warn(message, stacklevel=2 if frame.f_globals.get("__name__") == "threading" else level)
