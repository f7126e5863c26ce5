"""One adapter for each framework. Nothing here knows of files."""

import importlib
import os
import sys
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks.numpy import NumpyAdapter
from tensorkeep.frameworks.python import PythonAdapter
from tensorkeep.state.adapter import Adapter
from tensorkeep.team import ALONE, Team

# In the order in which they are asked. A Keras model is also an object of its backend.
_ADAPTERS = {
    "keras": "KerasAdapter",
    "torch": "TorchAdapter",
    "tensorflow": "TensorflowAdapter",
    "jax": "JaxAdapter",
}
_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")  # as launchers set them


def active_adapters() -> list[Adapter]:
    """Those of the frameworks that the program has imported. No other can have objects in a state."""
    adapters = [PythonAdapter(), NumpyAdapter()]
    for framework, cls in _ADAPTERS.items():
        if sys.modules.get(framework) is not None:
            adapters.append(getattr(importlib.import_module(f"{__name__}.{framework}"), cls)())
    return adapters


def running_team() -> Team:
    """The processes of the job that has been set up, or else this one alone."""
    teams = [team for adapter in active_adapters() if (team := adapter.team(True))]
    return max(teams, key=lambda team: team.size, default=ALONE)


def team_for(distributed: Any) -> Team:
    """What the argument `distributed` stands for."""
    if distributed is False or distributed is None:
        return ALONE
    if distributed is not True:
        for adapter in active_adapters():
            if team := adapter.team(distributed):
                return team
        raise TypeError(f"distributed is True, False or a torch process group, not {distributed!r:.60}.")
    team = running_team()
    if team is ALONE and (name := next((each for each in _SIZES if os.environ.get(each, "1") != "1"), None)):
        raise UnsupportedError(
            f"distributed=True, and {name} is {os.environ[name]}, but no job has been set up. Call "
            "torch.distributed.init_process_group() or jax.distributed.initialize() first."
        )
    return team
