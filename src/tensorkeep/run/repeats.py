"""Refuses the saves of a loop that forgets to put its new immutable arrays into the state.

Two steps may rightly have the very same arrays: they are frozen, a step was rejected, or the last state is
saved once more. So a refusal takes further evidence: the program holds newer arrays of the same shapes, or
nothing at all has changed in three saves. Once the loop has been seen to replace its arrays, it takes both.
"""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tensorkeep.contract.places import TensorPlace
from tensorkeep.errors import CheckpointError
from tensorkeep.frameworks import versions
from tensorkeep.native.plain import are_equal
from tensorkeep.tree.dtypes import DType, is_float
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Tree

if TYPE_CHECKING:
    from tensorkeep.frameworks.jax.live_arrays import Census

# Integers up to this size are a step count or a random key, which such a loop may well keep up to date.
_MOST_KEY_BYTES = 16


class Repeats:
    """Compares the immutable arrays of each save with those of the one before. It keeps none alive."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._arrays: dict[str, weakref.ref[Any]] = {}
        self._values: dict[str, Any] = {}
        self._census: Census | None = None
        self._has_replaced = False  # whether the loop has ever put new arrays into the state
        self._was_idle = False  # whether the last save had nothing new at all

    def note(self, step: int, tree: Tree) -> None:
        """Records a save's arrays, or raises `CheckpointError` if they are stale.

        A refused save is not recorded, so the same save is refused again.
        """
        trained = _trained_arrays(tree)
        entries = tree.keys if trained else {}
        arrays = {key: each.unboxed for each, key in entries.items() if _is_immutable(each)}  # type: ignore[attr-defined]
        values = {key: each.value for each, key in entries.items() if isinstance(each, Value)}
        is_later = bool(self._arrays) and step != self._step
        is_repeat = bool(trained) and is_later and self._has(trained)
        # A state with a mutable tensor never counts as idle, since that may have changed in place.
        is_idle = is_repeat and len(arrays) + len(values) == len(entries) and self._has(arrays)
        is_idle = is_idle and are_equal(values, self._values)
        if is_repeat:
            self._check(step, trained, is_idle)
        if is_later:
            self._has_replaced |= not is_repeat
            self._was_idle = is_idle
        self._step, self._values = step, values
        self._arrays = {key: weakref.ref(each) for key, each in arrays.items()}
        self._census = _census() if trained and (is_idle or not self._has_replaced) else None

    def _has(self, arrays: dict[str, Any]) -> bool:
        """Says whether the last save had these very objects under the same keys."""
        return all(key in self._arrays and self._arrays[key]() is each for key, each in arrays.items())

    def _check(self, step: int, arrays: dict[str, Any], is_idle: bool) -> None:
        """Raises if there is enough evidence that repeated arrays are a mistake."""
        key = self._census and self._census.first_outdated(_parts(arrays))
        stands_still = is_idle and self._was_idle
        if (key and stands_still) if self._has_replaced else (key or stands_still):
            sign = "the program holds newer ones" if key else "nothing else has changed either"
            raise CheckpointError(
                f"Step {step} has the very same arrays as step {self._step}, such as "
                f"{key or next(iter(arrays))!r}, and {sign}, so it was not saved. Put the new tree into the "
                "state: state['train'] = train_step(...). "
                f"Step {self._step} may then be stale too, so go back before it. If the arrays are meant to "
                "stay the same, save copies: jax.tree.map(jax.numpy.copy, tree)."
            )


def _census() -> Census | None:
    """Returns a record of the JAX arrays that exist now, or `None` if JAX is not in use."""
    if not versions.is_usable("jax"):
        return None
    from tensorkeep.frameworks.jax.live_arrays import Census

    return Census()


def _parts(arrays: dict[str, Any]) -> list[dict[str, Any]]:
    """Groups arrays by the first name in their keys, since one group may be frozen while another trains.

    Groups of only scalars are left out if there are others: any loss looks like a newer version of a scalar.
    """
    parts: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        parts.setdefault(key.partition("/")[0], {})[key] = array
    shaped = [part for part in parts.values() if any(each.shape for each in part.values())]
    return shaped or [arrays]


def _is_immutable(entry: Any) -> bool:
    return isinstance(entry, TensorPlace) and entry.is_immutable


def _trained_arrays(tree: Tree) -> dict[str, Any]:
    """Returns, by key, the immutable arrays of which training has to replace at least one."""
    immutable: dict[str, TensorPlace] = {}
    for entry, key in tree.keys.items():
        if isinstance(entry, TensorPlace) and entry.is_immutable:
            immutable[key] = entry
        # Beside weights that change in place, the immutable arrays may all be constants. A mutable tensor of
        # integers, such as a generator's, is no weight.
        elif isinstance(entry, TensorPlace) and _can_be_trained(entry.dtype):
            return {}
    trained = [
        key for key, each in immutable.items() if _can_be_trained(each.dtype) or each.nbytes > _MOST_KEY_BYTES
    ]
    return {key: immutable[key].unboxed for key in trained or immutable}


@lru_cache
def _can_be_trained(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"
