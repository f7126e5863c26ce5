"""Tensor subclasses that name their inner tensors through `__tensor_flatten__`, as those of torchao do.

One is stored as a branch of those tensors and its context, and is filled through them, in place. Its own
operators are never used, since many lack `clone` or `copy_`, or round in them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Parameter

from tensorkeep.contract.places import Builder, CannotStore, Place, Plan, TensorPlace
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors import contexts
from tensorkeep.frameworks.torch.tensors.dense import TorchTensor
from tensorkeep.frameworks.torch.tensors.dtensors import DTensorPlace, is_dtensor
from tensorkeep.objects.containers import Group
from tensorkeep.objects.values import ValuePlace
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of, describe, edges, join
from tensorkeep.tree.values import class_name

Visit = Callable[[torch.Tensor, str], Place]
"""Returns the place of an inner tensor, given its name."""

_ADVICE = "Quantize both in the same way, before the restore"


def is_subclass(value: Any) -> bool:
    """Says whether the value is a tensor that keeps its values in inner ones, or a DTensor around one."""
    value = private.shard_of(value) if is_dtensor(value) else value
    cls = type(value)
    return (
        isinstance(value, torch.Tensor)
        and hasattr(cls, "__tensor_flatten__")
        and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and not value.is_nested
        and not private.is_pending(value)
    )


def copy_of(tensor: Any) -> Any:
    """Returns a copy of a subclass that shares no memory with it."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    for name, part in inner.items():
        if isinstance(part, torch.Tensor):
            inner[name] = copy_of(part) if is_subclass(part) else part.detach().clone()
    twin = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    for name, value in vars(tensor).items():  # One of these marks it as a parameter.
        vars(twin).setdefault(name, value)
    twin.requires_grad = tensor.requires_grad
    return twin


def header_of(stored: Node) -> dict[str, Any] | None:
    """Returns the `class`, `shape` and `dtype` of a stored subclass, or `None` for any other node.

    It also has the `context`, unless the subclass was pickled, which gives its attributes instead.
    """
    header = children_of(stored).get(roles.SUBCLASS_HEADER)
    found = header.value if isinstance(header, Value) else None
    if isinstance(stored, Branch) and header is None and type(outer := stored.notes.get("outer")) is dict:
        found = outer | {"class": stored.notes.get("class")}
    is_whole = type(found) is dict and found.keys() >= {"class", "shape", "dtype"}
    return found if is_whole and type(found["shape"]) is list else None  # type: ignore[index]


def described(stored: Node) -> str:
    """Names a stored node for an error, with its class if it is a subclass."""
    header = header_of(stored)
    return f"a {contexts.short_name(header['class'])}" if header else describe(stored)


class SubclassPlace(Group):
    """The place of a subclass. It is open, since its parts mean something only together."""

    __slots__ = ("_context", "header")
    keeps_identity = True

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, notes={"role": roles.TORCH_SUBCLASS, "class": class_name(type(tensor))})
        self.closed = False
        self.header = {"class": self.notes["class"], "shape": list(tensor.shape), "dtype": str(tensor.dtype)}

    def unfold(self, visit: Visit) -> SubclassPlace:
        """Makes its children, and returns the place."""
        self._add_parts(visit)
        self.children[roles.SUBCLASS_HEADER] = ValuePlace(self.header, self.header)
        if isinstance(self.target, Parameter):
            for _, part in edges(self, ""):
                if isinstance(part, TorchTensor | DTensorPlace):
                    part.is_weight = True
        return self

    def _add_parts(self, visit: Visit) -> None:
        tensor = self.target
        names, self._context = tensor.__tensor_flatten__()
        self.header["context"] = contexts.frozen(self._context)
        for name in names:
            part = getattr(tensor, name)
            if not isinstance(part, torch.Tensor):
                self.header[name] = contexts.frozen(part)
            elif part is not (again := getattr(tensor, name)) and (
                is_subclass(part) or not part.is_set_to(again)
            ):
                raise CannotStore(
                    f"its {name} is made anew each time, so that it could not be restored. Keep that tensor "
                    "in an attribute."
                )
            elif name not in private.SUBCLASS_CACHES:
                self.children[name] = visit(part, name)

    @property
    def parts(self) -> dict[str, Any]:
        """The places of its inner tensors."""
        return {name: child for name, child in self.children.items() if name != roles.SUBCLASS_HEADER}

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        pairs = pair(self, stored, key)
        if not isinstance(pairs, str) and any(plan.skips(at, place) for place, _, at in pairs):
            pairs = "its parts can only be restored together. Skip all of it, or nothing"
        if isinstance(pairs, str):
            return plan.mismatch(key, pairs)
        for place, node, at in pairs:
            plan.offer(place, node, at)
        plan.take_whole(stored, key)
        return None

    def pair(self, stored: Node, key: str) -> Pairs | str:
        """Does as the function `pair`."""
        header, children = header_of(stored), children_of(stored)
        ours = contexts.short_name(self.header["class"])
        if header is None or contexts.short_name(header["class"]) != ours:
            return f"{described(stored)} is stored, but the state has a {ours}. {_ADVICE}"
        theirs = set(children) - {roles.SUBCLASS_HEADER}
        settings = header | {"class": None}, self.header | {"class": None}
        if "context" not in header:
            theirs = {name for name in theirs if _is_part(children[name])} - self._caches().keys()
            settings = settings[0] | self._pickled(children), settings[1] | self._attributes()
            del settings[1]["context"]
        if theirs != self.parts.keys():
            return f"its parts {sorted(theirs, key=str)} are stored, but the state has {sorted(self.parts)}"
        if difference := contexts.difference(*settings):
            return f"{difference}. {_ADVICE}"
        pairs: Pairs = []
        for name, part in self.parts.items():
            found = pair(part, children[name], join(key, name))
            if isinstance(found, str):
                return f"in its {name}, {found}"
            pairs += found
        return pairs

    def _made_anew(self) -> dict[str, Any]:
        """Returns the attributes that its class makes of its parts and context, except for the parts."""
        tensor = self.target
        inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        twin = type(tensor).__tensor_unflatten__(inner, self._context, tensor.shape, tensor.stride())
        return {name: value for name, value in vars(twin).items() if name not in self.children}

    def _caches(self) -> dict[str, Any]:
        """Returns the tensors that it holds beside its parts."""
        held = vars(self.target).items()
        return {name: each for name, each in held if torch.is_tensor(each) and name not in self.children}

    def _attributes(self) -> dict[str, Any]:
        made = self._made_anew().items()
        return {name: contexts.frozen(value) for name, value in made if not torch.is_tensor(value)}

    def _pickled(self, children: Mapping[Any, Node]) -> dict[str, Any]:
        return {name: contexts.unpickled(children[name]) for name in self._attributes() if name in children}

    def result(self, builder: Builder) -> Any:
        if self in builder.plan.taken:
            self.settle()
        return self.target

    def settle(self) -> None:
        """Brings the outer tensor into line with its parts, once they have been filled."""
        tensor = self.target
        for part in self.parts.values():
            if isinstance(part, SubclassPlace):
                part.settle()
        if tensor.is_meta and self.parts:
            device = next(iter(self.parts.values())).target.device
            private.swap_contents(tensor, private.empty_wrapper(tensor, device))
        torch.autograd.graph.increment_version(tensor)
        if caches := self._caches():  # They may have been computed from the old values.
            vars(tensor).update(item for item in self._made_anew().items() if item[0] in caches)

    def stands_for(self, stored: Node) -> bool:
        return header_of(stored) is not None

    def copy_into(self, copies: dict[int, Any]) -> None:
        if id(self.target) not in copies:
            copies[id(self.target)] = copy_of(self.target)


Pairs = list[tuple[Place, Node, str]]
"""Each innermost tensor's place, with its stored node and its key."""


def pair(place: Any, stored: Node, key: str) -> Pairs | str:
    """Returns what goes where, or else the reason why the stored node does not fit exactly."""
    if isinstance(place, SubclassPlace):
        return place.pair(stored, key)
    if isinstance(place, TensorPlace) and not (isinstance(stored, Tensor) and place.accepts(stored.spec)):
        return f"{described(stored)} is stored, but the state has {place.spec}. {_ADVICE}"
    return [(place, stored, key)]


def _is_part(node: Node) -> bool:
    return isinstance(node, Tensor) or header_of(node) is not None
