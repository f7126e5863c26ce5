"""The global random generators, as something that a state can hold."""

import warnings
from typing import Any

from tensorkeep.frameworks import active_adapters
from tensorkeep.run.fingerprints import fingerprint
from tensorkeep.source.entry import Value
from tensorkeep.source.tree import Branch, Node
from tensorkeep.state.stateful import STATE_DICT, Order

_DERIVED_FOR = "derived_for_rank"


def _regroup(_: Any, own: Any, first: Branch, rank: int, new_ranks: str) -> tuple[Node, str | None]:
    line = f"new streams are derived for {new_ranks}" if new_ranks else None
    return own or Branch(first.kind, {**first.children, _DERIVED_FOR: Value(rank)}, first.notes), line


class RandomState:
    """Stands for the global generators of Python, NumPy and each framework that has been imported.

    They are restored last, so nothing else that is being restored can disturb them. Each rank has its own.
    """

    _tensorkeep_recipe = STATE_DICT._replace(
        role="random_state", order=Order.GENERATOR, is_global=True, regroup=_regroup
    )

    def state_dict(self) -> dict[str, Any]:
        states = {adapter.name: adapter.random_state() for adapter in active_adapters()}
        return {name: state for name, state in states.items() if state is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        adapters = {adapter.name: adapter for adapter in active_adapters()}
        for name, stored in state.items():
            if name == _DERIVED_FOR:
                continue
            if name in adapters and _DERIVED_FOR in state:
                adapters[name].seed_random_state(int(fingerprint([stored, state[_DERIVED_FOR]]), 16) >> 65)
            elif name in adapters:
                adapters[name].set_random_state(stored)
            else:
                warnings.warn(
                    f"The random state of {name} was not restored: import {name} first.", stacklevel=2
                )
