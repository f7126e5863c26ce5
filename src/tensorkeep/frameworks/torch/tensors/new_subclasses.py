"""Makes an unfilled tensor subclass for a stored one, where the state has none, as in a new optimizer.

That runs the class's own code, so a file cannot choose it: the program must have vouched for the class.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tensorkeep.contract.places import CannotTake, Plan, Walk
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors import contexts, dense
from tensorkeep.frameworks.torch.tensors.subclasses import header_of
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node, children_of
from tensorkeep.tree.values import Symbol

_MET = "the tensor subclasses that a walk has met"


def note_class(cls: type, walk: Walk) -> None:
    """Records that the state has a tensor of this class."""
    walk.shared.setdefault(_MET, set()).add(cls)
    walk.note_class(cls)


def is_vouched_for(cls: type, plan: Plan) -> bool:
    """Says whether the state has a tensor of this class, or `torch.load` has been told that it is safe."""
    return cls in plan.live.shared.get(_MET, ()) or cls in torch.serialization.get_safe_globals()


def blank_for(stored: Node, plan: Plan, trusts: Callable[[type], bool], device: Any = None) -> Any:
    """Returns an unfilled tensor of the stored class and context. Raises `CannotTake` if none can be made."""
    if isinstance(stored, Tensor):
        place = dense.new_tensor(stored.spec, device or dense.device_for(stored.spec, None))
        if place is None:
            raise CannotTake(f"it has a part of {stored.spec}, which torch cannot hold")
        return place.target.detach()
    header = header_of(stored)
    if header is None:
        raise CannotTake("a tensor subclass is stored without its class and context")
    name, cls = contexts.short_name(header["class"]), plan.find_class(str(header["class"]))
    if not (cls and issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_flatten__") and trusts(cls)):
        raise CannotTake(
            f"a {name} is stored, and the state has none there. Put one in the state, or allow its class "
            f"with torch.serialization.add_safe_globals([{name}])"
        )
    children = children_of(stored).items()
    inner = {
        part: blank_for(node, plan, trusts, device)
        for part, node in children
        if isinstance(node, Tensor) or header_of(node)
    }
    try:
        shape = torch.Size(header["shape"])
        strides = torch.empty(shape, device="meta").stride()
        if "context" in header:
            context = contexts.revived(header["context"], plan)
            return cls.__tensor_unflatten__(inner, context, shape, strides)  # type: ignore[attr-defined]
        dtype = plan.revive(Symbol("torch:constant", header["dtype"], None))
        like = torch.empty(shape, dtype=dtype, device="meta")
        tensor = private.empty_wrapper(like, next(iter(inner.values())).device, cls)
        for part, node in children:
            value = inner[part] if part in inner else contexts.revived(contexts.unpickled(node), plan)
            vars(tensor)[part] = value
        return tensor
    except Exception as error:
        raise CannotTake(
            f"a {name} is stored, and none can be made of its context ({error!s:.200}). Put one in the state"
        ) from error
