"""The global random generators, as something that a state can hold."""

import warnings
from typing import Any

from tensorkeep.frameworks import active_adapters
from tensorkeep.state.stateful import STATE_DICT, Order


class RandomState:
    """Stands for the global generators of Python, NumPy and each framework that has been imported.

    They are restored last, so nothing else that is being restored can disturb them.
    """

    _tensorkeep_recipe = STATE_DICT._replace(role="random_state", order=Order.GENERATOR, is_global=True)

    def state_dict(self) -> dict[str, Any]:
        states = {adapter.name: adapter.random_state() for adapter in active_adapters()}
        return {name: state for name, state in states.items() if state is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        adapters = {adapter.name: adapter for adapter in active_adapters()}
        for name, stored in state.items():
            if name in adapters:
                adapters[name].set_random_state(stored)
            else:
                warnings.warn(
                    f"The random state of {name} was not restored: import {name} first.", stacklevel=2
                )
