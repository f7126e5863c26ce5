"""The context of a tensor subclass: all that it is made of beside its inner tensors, such as a block size.

A context may hold any object. It is stored as one plain value, and compared with the live tensor's.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import numpy as np
import torch

from tensorkeep.contract.places import CannotStore, Plan
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, join
from tensorkeep.tree.values import SCALARS, Symbol, class_name, thaw

_OBJECT = "object"  # The name of a symbol whose plain value has an object's attributes.
_DEVICE = "torch:device"
_MOST_LEVELS = 16
_MOST_VALUES = 4096

# These say where a tensor is and whether it learns, but not what its values are.
_CIRCUMSTANCES = ("device", "requires_grad")


def frozen(value: Any, depth: int = 0) -> Any:
    """Returns a context as a plain value. Raises `CannotStore` if something in it cannot be compared."""
    cls = type(value)
    if depth > _MOST_LEVELS:
        raise CannotStore(
            "the context that __tensor_flatten__ gives holds itself, or is nested too deeply. Give only its "
            "settings."
        )
    if cls in SCALARS:
        return value
    if isinstance(value, enum.Enum):
        return Symbol(class_name(cls), value.name or str(value.value), frozen(value.value, depth + 1))
    if isinstance(value, torch.dtype | torch.layout | torch.qscheme | torch.memory_format | torch.device):
        return Symbol(_DEVICE if cls is torch.device else "torch:constant", str(value), str(value))
    if isinstance(value, dict):
        return {frozen(name, depth + 1): frozen(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [frozen(item, depth + 1) for item in value]
        if cls is torch.Size or hasattr(cls, "_fields"):
            return Symbol(class_name(cls), str(tuple(items)) if cls is torch.Size else "", tuple(items))
        return next(base for base in (list, tuple, set, frozenset) if isinstance(value, base))(items)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | np.ndarray):
        if np.prod(value.shape) > _MOST_VALUES or getattr(value, "is_meta", False):
            raise CannotStore(
                "the context that __tensor_flatten__ gives has a tensor. Name that among the inner tensors "
                "instead."
            )
        return Symbol(class_name(cls), "values", value.tolist())
    if hasattr(value, "__qualname__"):  # It is a class or a function.
        return Symbol(class_name(cls), "name", {"name": f"{value.__module__}:{value.__qualname__}"})
    slots = [name for base in cls.__mro__ for name in getattr(base, "__slots__", ()) if hasattr(value, name)]
    attributes = getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots}
    if not attributes and " at 0x" not in repr(value) and not dataclasses.is_dataclass(cls):
        return Symbol(class_name(cls), "text", repr(value))
    return Symbol(class_name(cls), _OBJECT, frozen(attributes, depth + 1))


def unpickled(node: Node, depth: int = 0) -> Any:
    """Returns what `frozen` would have made of an attribute that a file of `torch.save` has."""
    if isinstance(node, Value):
        return node.value
    if not isinstance(node, Branch) or depth > _MOST_LEVELS:
        return Symbol("torch:Tensor", "values", "a tensor")
    items = {name: unpickled(child, depth + 1) for name, child in node.children.items()}
    cls = node.notes.get("class")
    if node.kind not in ("list", "tuple"):
        return Symbol(cls, _OBJECT, items) if cls else items
    values = list(items.values())
    if cls:  # An enum's member is pickled as a call on its value, and a named tuple as one on its fields.
        return Symbol(cls, "", values[0] if len(values) == 1 else tuple(values))
    return values if node.kind == "list" else tuple(values)


def difference(stored: Any, live: Any, path: str = "") -> str | None:
    """Returns the first way in which two frozen contexts differ, as the reason for a mismatch, or `None`."""
    if type(stored) is type(live) is Symbol:
        if stored.class_name == live.class_name == _DEVICE:
            return None
        if stored.name == live.name == _OBJECT and short_name(stored.class_name) != short_name(
            live.class_name
        ):
            return _worded(path, short_name(stored.class_name), short_name(live.class_name))
        if stored.name and live.name and stored.name != live.name and stored.plain == live.plain:
            return _worded(path, stored.name, live.name)  # An enum has been renumbered.
    stored, live = (each.plain if type(each) is Symbol else each for each in (stored, live))
    pairs: dict[Any, tuple[Any, Any]]
    if type(stored) is type(live) is dict:
        # A library's later release may add an option, which changes nothing while it is off.
        pairs = {
            name: (stored.get(name), live.get(name))
            for name in stored | live
            if name not in _CIRCUMSTANCES
            and ((name in stored and name in live) or not _is_off(stored.get(name, live.get(name))))
        }
    elif {type(stored), type(live)} <= {list, tuple} and len(stored) == len(live):
        pairs = dict(enumerate(zip(stored, live, strict=True)))
        if SCALARS.issuperset(map(type, (*stored, *live))) and not all(map(_are_equal, stored, live)):
            return _worded(path, list(stored), list(live))
    else:
        return None if _are_equal(stored, live) else _worded(path, thaw(stored), thaw(live))
    found = (difference(*pair, join(path, name)) for name, pair in pairs.items())
    return next(filter(None, found), None)


def revived(value: Any, plan: Plan) -> Any:
    """Returns the live form of a frozen context. Raises `LookupError` for what only code could make."""

    def revive(symbol: Symbol) -> Any:
        cls = plan.find_class(symbol.class_name)
        if not symbol.name and cls and issubclass(cls, enum.Enum):  # A pickle has only a member's value.
            symbol = next((symbol._replace(name=m.name) for m in cls if m.value == symbol.plain), symbol)
        if symbol.name != _OBJECT or not dataclasses.is_dataclass(cls):
            return plan.revive(symbol)
        record = object.__new__(cls)
        for name, item in thaw(symbol.plain, revive).items():
            object.__setattr__(record, name, item)
        return record

    return thaw(value, revive)


def short_name(name: Any) -> str:
    """Returns a stored class name without its module, since libraries move their classes."""
    return str(name).rpartition(":")[2].rpartition(".")[2]


def _is_off(value: Any) -> bool:
    return value is None or value is False


def _are_equal(one: Any, other: Any) -> bool:
    return bool(one == other) or (one != one and other != other)  # NaN differs from itself.


def _worded(path: str, stored: Any, live: Any) -> str:
    return f"its {path} is stored as {stored!s:.80}, but the state has {live!s:.80}"
