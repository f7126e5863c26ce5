"""Words the refusal of an object that cannot be stored, with the lines that would make it storable."""

from __future__ import annotations

import datetime
import inspect
import io
from collections.abc import Callable
from functools import partial
from typing import Any

_METHODS = [("get_state", "set_state"), ("getstate", "setstate"), ("__getstate__", "__setstate__")]
_MOST_ATTRIBUTES = 12
_IMMUTABLE = (str, bytes, int, float, tuple, datetime.datetime, datetime.date, datetime.timedelta)


def refusal(value: Any, can_store: Callable[[Any], bool]) -> str:
    """Returns why the value cannot be stored, and what to do. `can_store` is asked about its attributes."""
    cls = type(value)
    start = f"it is or holds a {cls.__module__}.{cls.__qualname__}, and nothing is pickled."
    if inspect.isroutine(value) or isinstance(value, type | partial) or inspect.ismodule(value):
        return f"{start} It is code, which the program makes again. Store its name instead:\n    obj.__name__"
    if isinstance(value, io.IOBase):
        return f"{start} Store its path and its position instead:\n    (obj.name, obj.tell())"
    if inspect.isgenerator(value) or (
        hasattr(cls, "__next__") and cls.__module__ in ("builtins", "itertools")
    ):
        return f"{start} Put what it iterates over into the state:\n    tk.ResumableLoader(iterable)"
    if any(base.__name__ == "DataLoader" for base in cls.__mro__):
        return f"{start} Wrap it, and iterate over the wrapper:\n    tk.ResumableLoader(loader)"
    if any(base.__name__ == "DatasetV2" for base in cls.__mro__):
        return f"{start} Store its iterator, and take the batches from that:\n    iter(dataset)"
    if any(base.__module__ == "accelerate.accelerator" for base in cls.__mro__):
        return f"{start} Leave it out: what its prepare() returns has all of its state, except its scaler."
    # Registering its attributes would lose the value itself, which cannot be set in place.
    if base := next((base for base in cls.__mro__ if base in _IMMUTABLE), None):
        return f"{start} Store it as a plain {base.__name__}, and any attributes under keys of their own."
    functions = _by_methods(cls) or _by_attributes(value, can_store)
    if functions is None:
        return f"{start} Convert it to tensors and plain values, or name its class in register_type()."
    is_importable = cls.__module__ not in ("__main__", "builtins") and "<" not in cls.__qualname__
    lines = [f"from {cls.__module__} import {cls.__qualname__.partition('.')[0]}"] * is_importable
    name = cls.__qualname__.rpartition("<locals>.")[2]
    lines += ["tk.register_type(", f"    {name},", *(f"    {each}," for each in functions), ")"]
    shown = "".join(f"\n    {line}" for line in lines)
    return (
        f"{start} Give it state_dict() and load_state_dict(), or run this before saving and restoring:{shown}"
    )


def _by_methods(cls: type) -> tuple[str, str] | None:
    for get, put in _METHODS:
        if hasattr(cls, get) and hasattr(cls, put):
            return f"lambda obj: obj.{get}()", f"lambda obj, state: obj.{put}(state)"
    return None


def _by_attributes(value: Any, can_store: Callable[[Any], bool]) -> tuple[str, str] | None:
    slots = [name for base in type(value).__mro__ for name in _slots_of(base) if hasattr(value, name)]
    attributes = dict(getattr(value, "__dict__", {})) | {name: getattr(value, name) for name in slots}
    names = [name for name, each in attributes.items() if name.isidentifier() and can_store(each)]
    if not names:
        return None
    others = [name for name in attributes if name not in names]
    if len(names) > _MOST_ATTRIBUTES and not slots:
        get = (
            f"{{name: each for name, each in vars(obj).items() if name not in {others}}}"
            if others
            else "vars(obj).copy()"
        )
    else:
        get = "{" + ", ".join(f"{name!r}: obj.{name}" for name in names) + "}"
    put = "[setattr(obj, *item) for item in state.items()]" if slots else "vars(obj).update(state)"
    return f"lambda obj: {get}", f"lambda obj, state: {put}"


def _slots_of(cls: type) -> list[str]:
    slots = vars(cls).get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if not name.startswith("__")]
