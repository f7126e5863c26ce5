"""Encodes the values of the standard library's other modules, which are imported only to decode one."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep.native.checks import require

_LONGEST_NUMBER = 100_000  # digits


class Codec(NamedTuple):
    """A type's name in a manifest, and its way to and from plain parts."""

    tag: str
    parts: Callable[[Any], Any]
    made: Callable[[Any], Any]


def _type(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _clock_parts(value: Any) -> list[Any]:
    """Returns a time's ISO text, which has its offset, then its zone's name if it has one, and its fold."""
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _clock(name: str, parts: Any) -> Any:
    text, zone, fold = parts
    value = _type("datetime", name).fromisoformat(text).replace(fold=fold)
    try:
        zoned = value.replace(tzinfo=_type("zoneinfo", "ZoneInfo")(zone)) if zone else value
    except (
        LookupError,
        ValueError,
        OSError,
    ):  # This machine lacks the zone. The offset gives the same moment.
        return value
    # A zone's rules may have changed since.
    return zoned if zoned.utcoffset() == value.utcoffset() else value


def _decimal(text: Any) -> Any:
    require(type(text) is str and len(text) <= _LONGEST_NUMBER, "a decimal is no short text")
    try:
        return _type("decimal", "Decimal")(text)
    except ArithmeticError:
        raise ValueError("a decimal is malformed") from None


def _fraction(parts: Any) -> Any:
    require(list(map(type, parts)) == [int, int] and parts[1] > 0, "a fraction is malformed")
    return _type("fractions", "Fraction")(*parts)


def _span_parts(span: Any) -> list[Any]:
    return [span.start, span.stop, span.step]


CODECS = {
    "datetime:datetime": Codec("datetime", _clock_parts, lambda parts: _clock("datetime", parts)),
    "datetime:time": Codec("time", _clock_parts, lambda parts: _clock("time", parts)),
    "datetime:date": Codec("date", str, lambda text: _type("datetime", "date").fromisoformat(text)),
    "datetime:timedelta": Codec(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: _type("datetime", "timedelta")(*parts),
    ),
    "decimal:Decimal": Codec("decimal", str, _decimal),
    "fractions:Fraction": Codec("fraction", lambda value: [value.numerator, value.denominator], _fraction),
    "uuid:UUID": Codec("uuid", str, lambda text: _type("uuid", "UUID")(text)),
    "builtins:range": Codec("range", _span_parts, lambda parts: range(*parts)),
    "builtins:slice": Codec("slice", _span_parts, lambda parts: slice(*parts)),
}
"""By the names in `tree.values.STANDARD`."""
