"""Records the global generators for a loader that shares them with the training loop.

A replay does not make the loop's draws, so without this record it would give the loader other numbers.
"""

import pickle
import random
import sys
from typing import Any

import numpy as np

from tensorkeep.run.loading.sketches import Sketch, sketch

_MOST_DRAWS = 8
_MOST_BATCHES = 4  # This is fewer, since a loader may draw for a batch before it hands out the one before.


class SharedDraws:
    """Records the generators' states before the last few fetches, and sketches of the last few batches.

    If the loader's draws only augment, a replay that is given these states ends on the same batches. If they
    decide the order, the earlier draws have already led it elsewhere, which the sketches show. The records go
    into `start`, the snapshot of the epoch.
    """

    def __init__(self, start: dict[str, Any]) -> None:
        self._start = start
        self.has_drawn = False
        """Whether the loader may make its batches with a global generator."""
        self._used_by_loop = {name for states in start.get("draws", {}).values() for name in states}
        self._states = global_states()

    def before_fetch(self) -> None:
        """Notes which generators the loop has drawn from since the last fetch."""
        self._used_by_loop.update(self._moved())

    def after_fetch(self, number: int, batch: Any) -> None:
        """Records the generators that both the loop and this fetch have drawn from, and the batch."""
        moved = self._moved()
        # A `DataLoader` draws a seed for its first batch, so only the later ones tell.
        self.has_drawn = bool(moved) or (self.has_drawn and number > 2)
        shared = {name: state for name, state in moved.items() if name in self._used_by_loop}
        if shared:
            self._keep("draws", number, shared, _MOST_DRAWS)
        if "draws" in self._start:
            self._keep("last_batches", number, sketch(batch), _MOST_BATCHES)

    def _keep(self, name: str, number: int, value: Any, most: int) -> None:
        self._start[name] = dict([*self._start.get(name, {}).items(), (number, value)][-most:])

    def _moved(self) -> dict[str, Any]:
        """Returns the earlier states of the generators that have been drawn from since the last call."""
        before, self._states = self._states, global_states()
        return {name: state for name, state in before.items() if _differ(state, self._states[name])}


def repeat_draws(start: dict[str, Any], number: int) -> Sketch | None:
    """Sets the generators as they were before batch `number`. Returns its sketch, if that was recorded."""
    states = start.get("draws", {}).get(number, {})
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
    known: Sketch | None = start.get("last_batches", {}).get(number)
    return known


def global_states() -> dict[str, Any]:
    """Returns the states of the generators that a loader may draw from, as `repeat_draws` takes them."""
    states: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def _differ(one: Any, other: Any) -> bool:
    return pickle.dumps(one) != pickle.dumps(other) if isinstance(one, dict) else bool(one != other)
