"""Helps your own tests find the state that a training loop forgets to save."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from xxhash import xxh3_128

from tensorkeep import api
from tensorkeep.errors import MismatchError, first_few
from tensorkeep.native import plain
from tensorkeep.run.random_state import RandomState
from tensorkeep.saving.capture import captured
from tensorkeep.tree.entry import Entry, Tensor, Value
from tensorkeep.util.arguments import whole_number

__all__ = ["assert_resumes"]

_Fingerprints = dict[str, object]


def assert_resumes(
    build: Callable[[], Any],
    train_step: Callable[[Any, int], object],
    *,
    steps: int,
    stop_at: int | Iterable[int],
) -> None:
    """Checks that a run which is saved and resumed ends bit for bit as an unbroken one.

    For each step in `stop_at`, one run is saved after that step, built again and restored. Everything runs in
    this process. Every `build()` finds the global random generators as they are now, as a new process with
    the same seed would, but no other global state is reset.

    Args:
        build: Returns a fresh state, as the program makes it at its start.
        train_step: Is called as `train_step(state, step)` for the steps from 1 to `steps`, and advances the
            state in place.
        steps: The length of the run.
        stop_at: The step to stop after, or several. Each must be below `steps`.

    Raises:
        MismatchError: If a resumed run ends differently, or two unbroken runs already differ. It is an
            `AssertionError`, and names the first key that differs.
        ValueError: If `stop_at` is empty or out of range, or `train_step` never changes the state.

    Example:
        >>> def build():
        ...     return {"w": np.zeros(3), "random": tk.RandomState()}
        >>> def train_step(state, step):
        ...     state["w"] += np.random.rand(3)
        >>> tk.testing.assert_resumes(build, train_step, steps=5, stop_at=[1, 3])
    """
    steps = whole_number("steps", steps, least=1)
    given = stop_at if isinstance(stop_at, Iterable) else [stop_at]
    stops = [whole_number("stop_at", each, least=0) for each in given]
    if not stops or max(stops) >= steps:
        raise ValueError(f"stop_at needs one or more steps below steps={steps}, and has {stops}.")
    generators = RandomState()
    initial = generators.state_dict()

    def start() -> Any:
        generators.load_state_dict(initial)
        return build()

    def train(state: Any, first: int, last: int) -> dict[int, _Fingerprints]:
        history = {}
        for step in range(first, last + 1):
            train_step(state, step)
            history[step] = _fingerprints(state)
        return history

    try:
        unbroken = train(start(), 1, steps)
        if steps > 1 and all(each == unbroken[1] for each in unbroken.values()):
            raise ValueError(
                "train_step never changes the state. It must do so in place, not return a new one."
            )
        for stop in stops:
            with tempfile.TemporaryDirectory() as folder:
                before = train(state := start(), 1, stop)
                if stop and (keys := _differing(unbroken[stop], before[stop])):
                    raise MismatchError(
                        f"Two unbroken runs already differ after step {stop}, first in {keys[0]!r}. Seed "
                        "every generator, and keep no state outside what build() makes."
                    )
                api.save(folder, state)
                del state
                api.restore(folder, state := start())
            _compare(unbroken, train(state, stop + 1, steps), stop)
            del state
    finally:
        generators.load_state_dict(initial)


def _compare(unbroken: dict[int, _Fingerprints], resumed: dict[int, _Fingerprints], stop: int) -> None:
    """Raises if two runs end differently, naming the first step and key at which they differ."""
    last = max(resumed)
    if at_end := _differing(unbroken[last], resumed[last]):
        step, keys = next((n, keys) for n in resumed if (keys := _differing(unbroken[n], resumed[n])))
        raise MismatchError(
            f"A run that was stopped after step {stop} and resumed differs from an unbroken one, first in "
            f"{keys[0]!r} after step {step}. After step {last}, it differs in {first_few(at_end)}. The state "
            "lacks something that training depends on, such as RandomState() or the position in the data."
        )


def _differing(ours: _Fingerprints, theirs: _Fingerprints) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _fingerprints(state: Any) -> _Fingerprints:
    """Returns, for each key that a save would store, something that is equal only for equal values."""
    with captured(state) as (tree, _):
        return {key: _fingerprint(entry) for entry, key in tree.keys.items()}


def _fingerprint(entry: Entry) -> object:
    if isinstance(entry, Value):
        return entry.value if type(entry.value) in (set, frozenset) else repr(plain.encode(entry.value))
    assert isinstance(entry, Tensor)
    digest = xxh3_128(str(entry.spec).encode())
    for window in entry.windows():
        with entry.reading(*window) as data:
            digest.update(data)
    return digest.digest()
