"""Rules that convert the pickled types of Python's standard library."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any
from uuid import UUID

from tensorkeep.formats.pickles.inert import (
    Global,
    Instance,
    Unfamiliar,
    count,
    is_mapping,
    members_of,
    pairs_of,
)
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node

if TYPE_CHECKING:
    from tensorkeep.formats.pickles.converter import Converter

_FACTORIES = {
    **{f"builtins:{name}": name for name in ("bool", "int", "float", "str", "list", "set", "dict")},
    "builtins:long": "int",  # protocol 2 has Python 2's names
    "builtins:unicode": "str",
}


def _bytes(converter: Converter, call: Instance) -> bytes:
    """Converts bytes. A bytearray becomes bytes too, since it is no plain value."""
    match [converter.plain(arg) for arg in call.args]:
        case []:
            return b""
        case [bytes(data)]:
            return data
        case [str(text), "latin1" | "latin-1"]:
            return text.encode("latin-1")
    raise Unfamiliar


def _complex(converter: Converter, call: Instance) -> complex:
    match call.args:
        case (float(real), float(imaginary)):
            return complex(real, imaginary)
    raise Unfamiliar


def _path(cls: type[PurePath], converter: Converter, call: Instance) -> PurePath:
    parts = converter.plain(call.args)
    if not all(type(part) is str for part in parts):
        raise Unfamiliar
    return cls(*parts)


def _frozenset(converter: Converter, call: Instance) -> frozenset[Any]:
    converter.spend_on(members := members_of(call))
    return frozenset(converter.hashables(members))


def _set(converter: Converter, call: Instance) -> Node:
    return Value(set(_frozenset(converter, call)))


def _mapping(kind: str, converter: Converter, call: Instance) -> Node:
    """Converts a dict or one of its kin to a branch of this `kind`, with any attributes as further items."""
    given = call.args[0] if call.args else None
    attributes = converter.attributes(call.state)
    has_usual_arguments = len(call.args) < 2 and (
        given is None or type(given) is list or is_mapping(given) or kind == "defaultdict"
    )
    if attributes is None or call.items or not has_usual_arguments:
        raise Unfamiliar
    branch = Branch(kind, {})
    if kind == "defaultdict" and given is not None:
        branch.notes["factory"] = (
            _FACTORIES.get(given.name, "unknown") if type(given) is Global else "unknown"
        )
    # The state_dict of a torch module has its submodules' versions in this attribute.
    if kind == "ordered_dict" and is_mapping(attributes.get("_metadata")):
        branch.notes["module_metadata"] = converter.plain(attributes.pop("_metadata"))
    return converter.adopt(converter.remember(call, branch), [*pairs_of(call), *attributes.items()])


def _deque(converter: Converter, call: Instance) -> Node:
    converter.spend_on(members := members_of(call))
    most = call.args[1] if len(call.args) > 1 else None
    if most is not None and count(most) < len(members):
        raise Unfamiliar
    return converter.adopt_items(converter.remember(call, Branch("deque", {}, {"maxlen": most})), members)


def _span(cls: type, converter: Converter, call: Instance) -> Any:
    """Converts a range or a slice."""
    parts = converter.plain(call.args)
    if len(parts) != 3 or not all(type(part) in (int, type(None)) for part in parts):
        raise Unfamiliar
    return _made(cls, *parts)


def _made(cls: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return cls(*arguments, **options)
    except (TypeError, ValueError, ArithmeticError):
        raise Unfamiliar from None


def _moment(cls: type, size: int, converter: Converter, call: Instance) -> Any:
    """Converts a date or a time, which a pickle has as so many packed bytes, and perhaps its zone."""
    packed, *zone = converter.plain(call.args[:1]) + call.args[1:] if call.args else (None,)
    if type(packed) is not bytes or len(packed) != size:
        raise Unfamiliar
    value = _made(cls, packed)
    _made(value.replace)  # Packed bytes are taken unchecked, and this checks them.
    return value.replace(tzinfo=_zone(converter, zone[0])) if zone else value


def _zone(converter: Converter, call: Any) -> datetime.timezone:
    if not isinstance(call, Instance) or call.name != "datetime:timezone" or not call.args:
        raise Unfamiliar
    zone: datetime.timezone = _made(datetime.timezone, converter.plain(call.args[0]))
    return zone


def _of_numbers(cls: type, converter: Converter, call: Instance) -> Any:
    numbers = converter.plain(call.args)
    if not all(type(each) is int for each in numbers):
        raise Unfamiliar
    return _made(cls, *numbers)


def _decimal(converter: Converter, call: Instance) -> Any:
    match call.args:
        case (str(text),) if len(text) < 10_000:
            return _made(Decimal, text)
    raise Unfamiliar


def _uuid(converter: Converter, call: Instance) -> Any:
    number = (converter.attributes(call.state) or {}).get("int")
    if type(number) is not int:
        raise Unfamiliar
    return _made(UUID, int=number)


VALUES: dict[str, Callable[[Any, Instance], Any]] = {
    **dict.fromkeys(["_codecs:encode", "builtins:bytes", "builtins:bytearray"], _bytes),
    "builtins:complex": _complex,
    "builtins:frozenset": _frozenset,
    **dict.fromkeys(["builtins:range", "builtins:xrange"], partial(_span, range)),
    "builtins:slice": partial(_span, slice),
    "datetime:datetime": partial(_moment, datetime.datetime, 10),
    "datetime:date": partial(_moment, datetime.date, 4),
    "datetime:time": partial(_moment, datetime.time, 6),
    "datetime:timedelta": partial(_of_numbers, datetime.timedelta),
    "decimal:Decimal": _decimal,
    "fractions:Fraction": partial(_of_numbers, Fraction),
    "uuid:UUID": _uuid,
    "pathlib:PurePosixPath": partial(_path, PurePosixPath),
    "pathlib:PureWindowsPath": partial(_path, PureWindowsPath),
    # A concrete path of another system cannot be made.
    "pathlib:PosixPath": partial(_path, PurePosixPath if os.name == "nt" else Path),
    "pathlib:WindowsPath": partial(_path, Path if os.name == "nt" else PureWindowsPath),
}

NODES: dict[str, Callable[[Any, Instance], Node]] = {
    "builtins:dict": partial(_mapping, "dict"),
    "collections:OrderedDict": partial(_mapping, "ordered_dict"),
    "collections:Counter": partial(_mapping, "counter"),
    "collections:defaultdict": partial(_mapping, "defaultdict"),
    "collections:deque": _deque,
    "builtins:set": _set,
}
