"""Objects that are nothing but their fields: dataclasses, namespaces, and models of attrs and pydantic.

All are stored alike, with the role `dataclass`. No library is imported for that, and no constructor is run.
"""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

from tensorkeep.tree.values import SCALARS, class_name

_NAMESPACES = {"argparse:Namespace", "types:SimpleNamespace"}
_PYDANTIC = {"pydantic.main:BaseModel", "pydantic.v1.main:BaseModel"}


def _derives_from(cls: type, bases: set[str]) -> bool:
    return any(class_name(base) in bases for base in cls.__mro__)


def is_namespace(cls: type) -> bool:
    """Says whether the class has no fields of its own, and takes any."""
    return not dataclasses.is_dataclass(cls) and _derives_from(cls, _NAMESPACES)


def declared_fields(cls: Any) -> list[str] | None:
    """Returns the names of a record class's fields, or `None` for any other class."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    if _derives_from(cls, _PYDANTIC):
        return list(cls.model_fields if hasattr(cls, "model_fields") else cls.__fields__)
    return [] if is_namespace(cls) else None


def takes_any_field(cls: Any) -> bool:
    """Says whether an instance may have fields that its class does not declare."""
    return is_namespace(cls) or getattr(cls, "model_config", {}).get("extra") == "allow"


def fields_of(record: Any) -> dict[str, Any]:
    """Returns the fields that a record has, by name."""
    if is_namespace(type(record)):
        return dict(vars(record))
    names = declared_fields(type(record)) or ()
    fields = {name: getattr(record, name) for name in names if hasattr(record, name)}
    return fields | (_pydantic_part(record, "extra") or {})


def other_attributes(record: Any) -> dict[str, Any]:
    """Returns what a record holds beside its fields."""
    attributes, fields = (
        getattr(record, "__dict__", {}) | (_pydantic_part(record, "private") or {}),
        fields_of(record),
    )
    return {name: value for name, value in attributes.items() if name not in fields}


def _pydantic_part(record: Any, part: str) -> dict[str, Any] | None:
    name = f"__pydantic_{part}__"
    return getattr(record, name, None) if hasattr(type(record), name) else None


def is_frozen(record: Any) -> bool:
    """Says whether a record is meant never to change."""
    cls = type(record)
    if dataclasses.is_dataclass(cls):
        return bool(record.__dataclass_params__.frozen)
    if hasattr(cls, "__attrs_attrs__"):
        return "frozen" in getattr(cls.__setattr__, "__name__", "")
    return bool(getattr(cls, "model_config", {}).get("frozen"))


def set_field(record: Any, name: str, value: Any) -> None:
    """Sets a field without the class's validation, which the value has passed once."""
    for other, cached in list(getattr(record, "__dict__", {}).items()):
        # A cached number may have been computed from the old value. A cached object may be state.
        if type(cached) in SCALARS and isinstance(getattr(type(record), other, None), cached_property):
            del record.__dict__[other]
    if name in getattr(type(record), "__private_attributes__", ()):
        setattr(record, name, value)
    elif (extra := _pydantic_part(record, "extra")) is not None and name not in record.__pydantic_fields__:
        extra[name] = value
    else:
        object.__setattr__(record, name, value)


def can_be_made(cls: Any) -> bool:
    """Says whether `blank` gives a whole instance. pydantic's private attributes need their class's code."""
    return not getattr(cls, "__private_attributes__", None)


def blank(cls: Any) -> Any:
    """Returns an instance without fields."""
    if is_namespace(cls):
        return next(base for base in cls.__mro__ if class_name(base) in _NAMESPACES).__new__(cls)
    record = object.__new__(cls)
    if hasattr(cls, "__pydantic_extra__"):
        object.__setattr__(record, "__pydantic_fields_set__", set(cls.model_fields))
        object.__setattr__(record, "__pydantic_extra__", {} if takes_any_field(cls) else None)
        object.__setattr__(record, "__pydantic_private__", None)
    elif _derives_from(cls, _PYDANTIC):
        object.__setattr__(record, "__fields_set__", set(cls.__fields__))
    return record
