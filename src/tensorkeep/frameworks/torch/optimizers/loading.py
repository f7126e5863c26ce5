"""Loads an optimizer's state exactly as it was stored, which `Optimizer.load_state_dict` does not do."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.tensors.subclasses import is_subclass


def load_exactly(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Does as `optimizer.load_state_dict`, but changes none of the values.

    torch casts state to its parameter's dtype, garbles strings, and copies a tensor learning rate.
    """
    if (
        type(optimizer).load_state_dict is not Optimizer.load_state_dict
        or "load_state_dict" in vars(optimizer)
        or private.has_load_hooks(optimizer)
    ):
        _load_through_hooks(optimizer, state_dict)
        return
    # With no code of the user's to run, this is all that is left of torch's load.
    parameters = dict(_numbered(optimizer, state_dict))
    state = defaultdict(
        dict, {parameters.get(name, name): each for name, each in state_dict["state"].items()}
    )
    groups = [
        given | {"params": live["params"]}
        for given, live in zip(state_dict["param_groups"], optimizer.param_groups, strict=True)
    ]
    for group in groups:
        if not (group.get("fused") or group.get("capturable")):
            continue
        # These kernels need the step count on the parameter's device.
        for parameter in group["params"]:
            if torch.is_tensor(step := state.get(parameter, {}).get("step")):
                state[parameter]["step"] = step.to(parameter.device)
    # The containers are updated in place, since a wrapper and the optimizer that it steps may share them.
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        live.update(group)
    optimizer.state.clear()
    optimizer.state.update(state)
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def _load_through_hooks(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Runs the optimizer's own load, for the sake of the user's hooks or override.

    Two hooks of ours run innermost. They hide the values from torch and then put them back, so that the
    user's hooks see them intact.
    """
    intact = state_dict

    def set_aside(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        nonlocal intact
        intact = given
        states = dict(given["state"])
        for number, parameter in _numbered(optimizer, given):
            if isinstance(states.get(number), dict):
                states[number] = {name: _stand_in(value, parameter) for name, value in states[number].items()}
        return {**given, "state": states}

    def put_back(_: Optimizer) -> None:
        for number, parameter in _numbered(optimizer, intact):
            state = intact["state"].get(number)
            if isinstance(state, dict):
                # torch knows where a step count belongs, and may make tensors of an old release's numbers.
                optimizer.state[parameter].update(
                    (name, value)
                    for name, value in state.items()
                    if not isinstance(value, int | float) and not (name == "step" and torch.is_tensor(value))
                )
            elif state is not None:
                optimizer.state[parameter] = state
        for group, given in zip(optimizer.param_groups, intact["param_groups"], strict=True):
            group.update((name, value) for name, value in given.items() if torch.is_tensor(value))

    if not private.takes_load_hooks(optimizer):
        # A wrapper around the real optimizer has no hooks of its own.
        optimizer.load_state_dict(state_dict)
        if hasattr(optimizer, "state"):
            put_back(optimizer)
        return
    with (
        optimizer.register_load_state_dict_pre_hook(set_aside),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        optimizer.load_state_dict(state_dict)


def _numbered(optimizer: Optimizer, state_dict: dict[str, Any]) -> list[tuple[int, torch.Tensor]]:
    """Returns each live parameter with the number that `state_dict` has for it."""
    groups = zip(state_dict["param_groups"], optimizer.param_groups, strict=True)
    return [pair for given, live in groups for pair in zip(given["params"], live["params"], strict=True)]


def _stand_in(value: Any, parameter: torch.Tensor) -> Any:
    """Returns what torch's load gets instead of a value.

    That spares the memory of a cast, and hides the containers that torch cannot rebuild.
    """
    if isinstance(value, torch.Tensor):
        is_hidden = is_subclass(value) or (value.dtype != parameter.dtype and value.numel() > 1)
        return torch.empty(0, dtype=parameter.dtype, device=parameter.device) if is_hidden else value
    return value if isinstance(value, int | float) else None
