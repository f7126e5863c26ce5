"""The adapter for PyTorch. This package is imported only once the program has imported torch.

`TorchAdapter` sends each object to `tensors/`, `modules/`, `optimizers/` or `generators.py`, and itself
handles constants such as dtypes.
"""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tensorkeep.contract.places import Describe, Place, Plan, TensorPlace, Walk
from tensorkeep.distributed import ProcessGroup
from tensorkeep.frameworks.base import FrameworkAdapter
from tensorkeep.frameworks.torch import generators, process_groups
from tensorkeep.frameworks.torch.modules.module import describe_module
from tensorkeep.frameworks.torch.optimizers import schedulers, zero
from tensorkeep.frameworks.torch.optimizers.optimizer import describe_optimizer
from tensorkeep.frameworks.torch.tensors import (
    accelerators,
    dense,
    describe_tensor,
    new_subclasses,
    place_apart,
    sparse_and_quantized,
)
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Spec
from tensorkeep.tree.nodes import Node, Tree
from tensorkeep.tree.values import Symbol

_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)


class TorchAdapter(FrameworkAdapter):
    """The adapter for torch's tensors, modules, optimizers, schedulers, gradient scalers and generators."""

    name = "torch"

    def __init__(self) -> None:
        self.generators = {torch.Generator: generators.GENERATOR}
        self.rebuilders = {roles.TORCH_GENERATOR: generators.new_generator, **sparse_and_quantized.REBUILDERS}

    def class_describer(self, cls: type) -> Describe | None:
        if issubclass(cls, torch.Tensor):
            return describe_tensor
        if issubclass(cls, torch.nn.Module):
            return describe_module
        if issubclass(cls, torch.optim.Optimizer):
            return zero.describe_zero if zero.is_zero(cls) else describe_optimizer
        if issubclass(cls, LRScheduler | ReduceLROnPlateau) or schedulers.is_accelerated(cls):
            return schedulers.describe_scheduler
        return schedulers.SCALER.describe if issubclass(cls, torch.amp.GradScaler) else None

    def finds_trackables(self, cls: type) -> bool:
        return issubclass(cls, torch.nn.Module)

    def symbol(self, value: Any) -> Symbol | None:
        if isinstance(value, _CONSTANTS):
            return Symbol("torch:constant", str(value), str(value))
        if isinstance(value, torch.device):
            return Symbol("torch:device", str(value), str(value))
        if isinstance(value, torch.Size):
            return Symbol("torch:Size", str(tuple(value)), tuple(value))
        return None

    def revive(self, symbol: Symbol) -> Any:
        if symbol.class_name == "torch:constant":
            value = vars(torch).get(symbol.name.removeprefix("torch."))
            return value if isinstance(value, _CONSTANTS) else None
        if symbol.class_name == "torch:device":
            return torch.device(symbol.name)
        return torch.Size(symbol.plain) if symbol.class_name == "torch:Size" else None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace | None:
        return dense.new_tensor(spec, "cpu" if on_host else dense.device_for(spec, near))

    def new_subclass(self, plan: Plan, stored: Node) -> Place:
        blank = new_subclasses.blank_for(stored, plan, lambda cls: new_subclasses.is_vouched_for(cls, plan))
        return place_apart(blank, plan.live)

    def converted(self, stored: Tree, live: Walk) -> Tree:
        from tensorkeep.frameworks.torch.modules.transformers_weights import (
            converted,  # It is imported here because most programs never need it.
        )

        return converted(stored, live)

    def synchronize(self) -> None:
        accelerators.wait_for_queued_copies()

    def process_group(self, group: Any) -> ProcessGroup | None:
        return process_groups.process_group_of(group)

    def random_state(self) -> Any:
        return generators.global_state()

    def set_random_state(self, state: Any) -> None:
        generators.set_global_state(state)

    def seed_random_state(self, seed: int) -> None:
        torch.manual_seed(seed)
