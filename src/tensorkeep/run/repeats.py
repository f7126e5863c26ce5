"""Notices a loop that forgets to put its new immutable arrays into the state."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import Any

from tensorkeep.errors import warn
from tensorkeep.source.dtypes import DType, is_float
from tensorkeep.source.tree import Tree
from tensorkeep.state.places import TensorPlace

_MOST_KEY_BYTES = 16  # a step count or a random key, which such a loop may well keep up to date


class Repeats:
    def __init__(self) -> None:
        self._step: int | None = None
        self._arrays: dict[str, weakref.ref[Any]] = {}

    def note(self, step: int, tree: Tree) -> None:
        arrays = _telling_arrays(tree)
        are_same = all(key in self._arrays and self._arrays[key]() is each for key, each in arrays.items())
        if arrays and are_same and step != self._step:
            warn(
                f"Step {step} is saved with the very same arrays as step {self._step}, such as "
                f"{next(iter(arrays))!r}. Put the new tree into the state: state['train'] = train_step(...)."
            )
        self._step, self._arrays = step, {key: weakref.ref(each) for key, each in arrays.items()}


def _telling_arrays(tree: Tree) -> dict[str, Any]:
    """By key, those of which training has to replace at least one."""
    fixed: dict[str, TensorPlace] = {}
    for entry, key in tree.keys.items():
        if isinstance(entry, TensorPlace) and entry.is_immutable:
            fixed[key] = entry
        # Beside weights that change in place, they may all be constants. Generators have only integers.
        elif isinstance(entry, TensorPlace) and _can_be_trained(entry.dtype):
            return {}
    telling = [
        key for key, each in fixed.items() if _can_be_trained(each.dtype) or each.nbytes > _MOST_KEY_BYTES
    ]
    return {key: fixed[key].unboxed for key in telling or fixed}


@lru_cache
def _can_be_trained(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"
