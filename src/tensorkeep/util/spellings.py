"""Reads and writes numbers as people do, and finds what a mistyped name may have meant."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal

Step = int | Literal["best"] | None

_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.(\d{1,12}))?(?:e\+?(\d{1,2}))?\s*([a-z]*)"
_COUNTS = {"": 1, "k": 10**3, "m": 10**6}
_BYTES = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _BYTES |= {_letter: 1000**_power, f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}
# The names of the folders of tensorkeep, the Trainer, Flax, TensorFlow and others.
_FOLDER = re.compile(r"(?:global_step|step|checkpoint|ckpt)[-_=]?(\d{1,18})(?:-branch-\d+-at-\d+)?/?")


def _scaled(text: str, units: dict[str, int]) -> int | None:
    match = re.fullmatch(_NUMBER, text.strip().lower()[:100], re.ASCII)
    if not match or match[4] not in units:
        return None
    whole, decimals, exponent, unit = match.groups("")
    # Without a unit, "10.000" is ten to some and ten thousand to others.
    if decimals and not (exponent or units[unit] > 1):
        return None
    scaled = int(whole.replace(",", "") + decimals) * 10 ** int(exponent or 0) * units[unit]
    number, rest = divmod(scaled, 10 ** len(decimals))
    return None if rest and units is _COUNTS else int(number)


def count_in(text: str) -> int | None:
    """Returns the whole number in a text such as "10,000", "10_000", "10k" or "1e4", or `None`."""
    return _scaled(text, _COUNTS)


def bytes_in(text: str) -> int | None:
    """Returns the number of bytes in a text such as "5GB", "500 MB" or "1.5GiB", or `None`."""
    return _scaled(text, _BYTES)


def step_in(step: object) -> Step:
    """Returns a `step` argument as a number, "best", or `None` for the latest. Only a text is looked at."""
    if not isinstance(step, str):
        return step  # type: ignore[return-value]
    text = step.strip().lower()
    if text == "best":
        return "best"
    if text in ("latest", "last"):
        return None
    folder = _FOLDER.fullmatch(text)
    if (number := count_in(folder[1] if folder else text)) is None:
        raise ValueError(f"A step is a number such as 10000 or 10k, 'best' or 'latest', not {step!r:.60}.")
    return number


def near_names(name: str, known: Collection[str], most: int = 3) -> list[str]:
    """Returns the known names that are most like a mistyped one, the nearest first."""
    import difflib

    by_case = {each.lower(): each for each in list(known)[:5000] if len(each) < 1000}
    close = difflib.get_close_matches(name.lower()[:1000], by_case, most)
    close += [each for each in by_case if name.lower() in each and each not in close]
    return [by_case[each] for each in close[:most]]


def did_you_mean(name: str, known: Collection[str]) -> str:
    """Returns a question to end a message with, after a space, or nothing if no name is near."""
    near = near_names(name, known)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def size_text(count: int) -> str:
    """Returns a number of bytes as text, such as "512 B" or "24.3 kB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
