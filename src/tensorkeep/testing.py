"""For your own tests: finds the state that a training loop forgets to save."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from xxhash import xxh3_128

from tensorkeep import api
from tensorkeep.arguments import whole_number
from tensorkeep.errors import MismatchError, first_few
from tensorkeep.formats.native import plain
from tensorkeep.run.random_state import RandomState
from tensorkeep.source.entry import Entry, Tensor, Value
from tensorkeep.transfer.capture import tree_of

__all__ = ["assert_resumes"]

_Fingerprints = dict[str, object]


def assert_resumes(
    build: Callable[[], Any],
    train_step: Callable[[Any, int], object],
    *,
    steps: int,
    stop_at: int | Iterable[int],
) -> None:
    """Raises `MismatchError`, an `AssertionError`, unless a resumed run ends bit for bit as an unbroken one.

    `build()` returns a fresh state, and `train_step(state, step)` advances it in place, for the steps 1 to
    `steps`. For each step in `stop_at`, one run is saved after that step, built again and restored.
    Every `build()` meets the global random generators as they are now, as a new process with one seed would.
    """
    steps = whole_number("steps", steps, least=1)
    stops = [
        whole_number("stop_at", each, least=0)
        for each in (stop_at if isinstance(stop_at, Iterable) else [stop_at])
    ]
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
    last = max(resumed)
    if at_end := _differing(unbroken[last], resumed[last]):
        step, keys = next((n, keys) for n in resumed if (keys := _differing(unbroken[n], resumed[n])))
        raise MismatchError(
            f"A run that was stopped after step {stop} and resumed differs from an unbroken one, first in "
            f"{keys[0]!r} after step {step}. After step {last}, it differs in {first_few(at_end)}. The "
            "state lacks something that training depends on, such as RandomState() or the place in the data."
        )


def _differing(ours: _Fingerprints, theirs: _Fingerprints) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _fingerprints(state: Any) -> _Fingerprints:
    with tree_of(state) as tree:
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
