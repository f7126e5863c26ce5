"""Stores the gradients that have been accumulated but not yet applied. Each rank stores its own.

Manifests record the path of the class `Gradients`, so it must stay in this module.
"""

from __future__ import annotations

import gc
import sys
import weakref
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

from tensorkeep.contract.places import Order, Plan, Walk
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors.dtensors import is_dtensor
from tensorkeep.objects.settings import CURRENT_RUN
from tensorkeep.objects.stateful import STATE_DICT, Stateful
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of
from tensorkeep.util.identity import ByIdentity

NAME = "accumulated"
# The name of an attribute on a gradient, which holds the gradient's version when the optimizer applied it.
_APPLIED = "_tensorkeep_applied"
_MOST_MARKED = 4  # A backward pass or `zero_grad` changes all gradients, so marking a few is enough.

_MARKED: ByIdentity[list[torch.Tensor]] = ByIdentity()
"""For each optimizer that is being watched, the parameters whose gradients its last step has marked."""

_ACCELERATORS: ByIdentity[Any] = ByIdentity()
"""For each of accelerate's optimizers, a weak reference to its `Accelerator`."""


def watch(optimizer: Optimizer) -> None:
    """Makes each step of the optimizer mark the gradients that it has applied.

    It does so only under a manager, and only until that is closed.
    """
    run = CURRENT_RUN.get()
    if run is None or _MARKED.get(optimizer) is not None or not private.takes_step_hooks(optimizer):
        return
    _MARKED.put(optimizer, [])
    _mark(optimizer)  # Nothing is known of the gradients that exist now, so they count as applied.
    hook = optimizer.register_step_post_hook(torch.compiler.disable(_mark))  # type: ignore[no-untyped-call]
    run.at_end += [hook.remove, _MARKED.remover(optimizer)]


def _mark(optimizer: Optimizer, *_: object) -> None:
    """Records the present version of a few gradients. A later version means a new backward pass."""
    if (marked := _MARKED.get(optimizer)) is not None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        marked[:] = islice((each for each in parameters if each.grad is not None), _MOST_MARKED)
        for each in marked:
            setattr(each.grad, _APPLIED, private.writes_to(each.grad))


class Gradients:
    """The gradients of an optimizer's parameters, as an object with a `state_dict()`.

    `parameters` has them by their names in the optimizer's state. `wrapper` is accelerate's optimizer, if
    there is one.
    """

    def __init__(self, optimizer: Optimizer, parameters: dict[Any, torch.Tensor], wrapper: Any) -> None:
        self.optimizer, self.parameters, self._wrapper = optimizer, parameters, wrapper
        self.is_accelerated = wrapper is not None and wrapper.gradient_state.num_steps > 1

    def are_pending(self) -> bool:
        """Says whether there are nonzero gradients that the optimizer is known not to have applied."""
        marked = _MARKED.get(self.optimizer)
        is_accumulating = self._wrapper is not None and not self._wrapper.gradient_state.sync_gradients
        if not is_accumulating and (marked is None or (marked and all(map(_is_applied, marked)))):
            return False
        return any(each.grad is not None and _local(each.grad).any() for each in self.parameters.values())

    def state_dict(self) -> dict[str, Any]:
        values = {name: _local(each.grad) for name, each in self.parameters.items() if each.grad is not None}
        return {"gradients": values, "batches": self._batches()}

    def _batches(self) -> int | None:
        """Returns the number of batches that accelerate has counted, or `None` if that is not known."""
        if (accelerator := self._accelerator()) or self._wrapper is None:
            return accelerator and int(accelerator.step)
        # The accelerator has been freed with the function that trained. Each batch after the first was added
        # to the gradients in place, so their version gives the count.
        gradients = (each.grad for each in self.parameters.values() if each.grad is not None)
        count = 1 + max(map(private.writes_to, gradients))
        return count if count < self._wrapper.gradient_state.num_steps else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self.parameters.items():
            gradient = state["gradients"].get(name)
            parameter.grad = None if gradient is None else _like(parameter, gradient)
        if state["batches"] is not None and (accelerator := self._accelerator()):
            accelerator.step = state["batches"]
            private.mark_accumulating(self._wrapper)

    def drop_if_pending(self) -> None:
        """Discards pending gradients, when restoring a step that had none.

        Otherwise the next update would apply the gradients of another step.
        """
        if self.are_pending():
            self.load_state_dict({"gradients": {}, "batches": None})
            if accelerator := self._accelerator():
                accelerator.step = 0

    def _accelerator(self) -> Any:
        """Returns the `Accelerator` that counts the batches of an update, if it still exists.

        Its optimizer has no reference to it, so it is searched for among all objects.
        """
        if self._wrapper is None:
            return None
        known = _ACCELERATORS.get(self._wrapper)
        if not (known and known()):
            cls = sys.modules["accelerate"].Accelerator
            found = (each for each in gc.get_objects() if issubclass(type(each), cls))
            owners = (each for each in found if self._wrapper in private.optimizers_of(each))
            known = _ACCELERATORS.put(self._wrapper, next(map(weakref.ref, owners), None))
        return known and known()


def _regroup(_: Any, own: Any, first: Branch, rank: int, new_ranks: str) -> tuple[Node, str]:
    """Returns the gradients that a rank takes when the number of ranks has changed, and what that loses."""
    return (
        own or first,
        "the update that was being accumulated is made of other samples than in an unbroken run",
    )


class GradientsPlace(Stateful):
    """The place of an optimizer's pending gradients. A checkpoint need not have any."""

    __slots__ = ()
    bookkeeping = True

    def __init__(self, gradients: Gradients) -> None:
        super().__init__(
            gradients, STATE_DICT._replace(role=roles.GRADIENTS, order=Order.OBJECT, regroup=_regroup)
        )

    def announce(self, key: str, walk: Walk) -> GradientsPlace:
        """Adds this place to the walk. Only a save visits the live gradients; a restore replaces them."""
        if walk.saving:
            self.unfold(key, walk)
        else:
            walk.per_rank.setdefault(self, None)
        return self

    def objection(self, stored: Branch, plan: Plan) -> str | None:
        batches = stored.children.get("batches")
        if self.target.is_accelerated and isinstance(batches, Value) and batches.read() is None:
            return "gradients were being accumulated, and it is not known of how many batches"
        for name, node in children_of(stored.children.get("gradients")).items():
            parameter = self.target.parameters.get(name)
            if parameter is None or (
                isinstance(node, Tensor) and node.shape != tuple(_local(parameter).shape)
            ):
                return f"the gradient of {name!r} was being accumulated, and no parameter here can take it"
        return None


def _is_applied(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and getattr(gradient, _APPLIED, None) == private.writes_to(gradient)


def _local(tensor: Any) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, or any other tensor as it is."""
    local: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return local


def _like(parameter: Any, gradient: torch.Tensor) -> torch.Tensor:
    """Returns a stored gradient in the form that `parameter.grad` needs."""
    if gradient.layout is not torch.strided:
        return gradient.to(parameter.device)
    # It gets the parameter's own strides and sharding, as autograd would give it.
    made: torch.Tensor = torch.empty_like(parameter, dtype=gradient.dtype, requires_grad=False)
    _local(made).copy_(gradient)
    return made
