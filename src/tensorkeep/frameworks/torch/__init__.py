"""PyTorch. This package is imported only once the program has imported torch."""

import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tensorkeep.frameworks.torch import compound, modules, optimizers, schedules, teams, tensors, zero
from tensorkeep.source.entry import Spec
from tensorkeep.source.values import Symbol
from tensorkeep.state.adapter import Adapter, Describe
from tensorkeep.state.places import TensorPlace
from tensorkeep.state.stateful import Order, Recipe
from tensorkeep.team import Team

_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)

_GENERATOR = Recipe(
    "torch.Generator",
    lambda generator: {"device": generator.device.type, "state": generator.get_state()},
    lambda generator, parts: generator.set_state(parts["state"]),
    Order.GENERATOR,
    fixed=("device",),
)


def _new_generator(parts: dict[str, Any]) -> Any:
    if not tensors.is_available(parts["device"]):
        return parts
    return torch.Generator(parts["device"]).set_state(parts["state"])


class TorchAdapter(Adapter):
    name = "torch"

    def __init__(self) -> None:
        self.generators = {torch.Generator: _GENERATOR}
        self.rebuilders = {_GENERATOR.role: _new_generator, **compound.REBUILDERS}

    def describer(self, cls: type) -> Describe | None:
        if issubclass(cls, torch.Tensor):
            return tensors.describe_tensor
        if issubclass(cls, torch.nn.Module):
            return modules.describe_module
        if issubclass(cls, torch.optim.Optimizer):
            return zero.describe_zero if zero.is_zero(cls) else optimizers.describe_optimizer
        if issubclass(cls, LRScheduler | ReduceLROnPlateau):
            return schedules.describe_scheduler
        return schedules.SCALER.describe if issubclass(cls, torch.amp.GradScaler) else None

    def finds_trackables(self, cls: type) -> bool:
        return issubclass(cls, torch.nn.Module)

    def symbol(self, value: Any) -> Symbol | None:
        if isinstance(value, _CONSTANTS):
            return Symbol("torch:constant", str(value), str(value))
        if isinstance(value, torch.device):
            return Symbol("torch:device", str(value), str(value))
        return (
            Symbol("torch:Size", str(tuple(value)), tuple(value)) if isinstance(value, torch.Size) else None
        )

    def revive(self, symbol: Symbol) -> Any:
        if symbol.class_name == "torch:constant":
            value = vars(torch).get(symbol.name.removeprefix("torch."))
            return value if isinstance(value, _CONSTANTS) else None
        if symbol.class_name == "torch:device":
            return torch.device(symbol.name)
        return torch.Size(symbol.plain) if symbol.class_name == "torch:Size" else None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace | None:
        return tensors.new_tensor(spec, "cpu" if on_host else tensors.device_for(spec, near))

    def settle(self) -> None:
        # A pinned CPU tensor may be the end of a queued copy. Memory in use proves a context on this device.
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().synchronize()

    def team(self, group: Any) -> Team | None:
        return teams.team_of(group)

    def random_state(self) -> Any:
        state: dict[str, Any] = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            state["cuda"] = torch.cuda.get_rng_state_all()
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
        return state

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state["cpu"])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])
        if "cuda" in state:
            present = torch.cuda.device_count()
            if present != len(state["cuda"]):
                warnings.warn(
                    f"The random state is of {len(state['cuda'])} CUDA devices, and there are {present}. "
                    "Random draws on the GPU may differ from those of the saved run.",
                    stacklevel=2,
                )
            if present:
                torch.cuda.init()  # type: ignore[no-untyped-call]  # or a pending manual_seed would come later, and win
                torch.cuda.set_rng_state_all(state["cuda"][:present])

    def seed_random_state(self, seed: int) -> None:
        torch.manual_seed(seed)
