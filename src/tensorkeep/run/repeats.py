"""Notices a loop that forgets to put its new immutable arrays into the state."""

from __future__ import annotations

import weakref
from typing import Any

from tensorkeep.errors import warn
from tensorkeep.source.entry import Tensor
from tensorkeep.source.tree import Tree

_MOST_KEY_BYTES = 16  # a step count or a random key, which such a loop may well keep up to date


class Repeats:
    def __init__(self) -> None:
        self._step: int | None = None
        self._arrays: dict[str, Any] = {}

    def note(self, step: int, tree: Tree) -> None:
        tensors: Any = [entry for entry in tree.keys if isinstance(entry, Tensor)]
        fixed = [each for each in tensors if getattr(each, "is_immutable", False)]
        # With variables in the state, arrays that stay the same are just constants.
        if not fixed or any(
            each.spec.traits.get("framework") != "numpy" for each in set(tensors) - set(fixed)
        ):
            self._arrays = {}
            return
        arrays = {tree.keys[each]: each.target for each in fixed if each.spec.nbytes > _MOST_KEY_BYTES}
        arrays = arrays or {tree.keys[each]: each.target for each in fixed}
        if step != self._step and all(
            key in self._arrays and self._arrays[key]() is each for key, each in arrays.items()
        ):
            warn(
                f"Step {step} is saved with the very same arrays as step {self._step}, such as "
                f"{next(iter(arrays))!r}. Put the new tree into the state: state['train'] = train_step(...)."
            )
        self._step, self._arrays = step, {key: weakref.ref(each) for key, each in arrays.items()}
