"""The warning for a loop that forgets to put its new tree into the state."""

import gc
import warnings
import weakref

import numpy as np
import pytest

import tensorkeep as tk

jax = pytest.importorskip("jax")
pytest.importorskip("flax")

from flax import linen, nnx  # noqa: E402
from jax import numpy as jnp  # noqa: E402


def complaints(path, state, advance=lambda state: None, steps=(1, 2, 3), **options):
    with warnings.catch_warnings(record=True) as caught, tk.CheckpointManager(path, **options) as manager:
        warnings.simplefilter("always")
        for step in steps:
            advance(state)
            manager.save(step, state)
    assert manager.steps == sorted(set(steps))
    return [each for each in caught if "very same" in str(each.message)]


def replace(name):
    return lambda state: state.update({name: state[name] + 1})


@pytest.mark.parametrize("background", [True, False])
def test_it_names_the_steps_a_key_and_the_users_line(path, background):
    first, second = complaints(path, {"train": {"w": jnp.ones(8)}}, background=background)
    assert "Step 2 is saved with the very same arrays as step 1, such as 'train/w'" in str(first.message)
    assert "Step 3" in str(second.message)
    assert first.filename == __file__


FORGOTTEN = {
    "a scalar": lambda: jnp.ones(()),
    "only integers": lambda: jnp.arange(2),
    "bfloat16": lambda: jnp.ones(2, jnp.bfloat16),
    "partitioned": lambda: linen.Partitioned(jnp.ones(8), ("data",)),
    "an NNX module": lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
    "an NNX state": lambda: nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))),
    "TensorFlow's tensors": lambda: pytest.importorskip("tensorflow").ones(8),
}


@pytest.mark.parametrize("name", FORGOTTEN)
def test_whatever_holds_the_arrays(path, name):
    assert len(complaints(path, {"train": FORGOTTEN[name]()})) == 2


def test_counters_keys_and_generators_that_move_on_do_not_hide_it(path):
    torch = pytest.importorskip("torch")  # whose loaders feed many a JAX loop
    state = {"w": jnp.ones(8), "step": jnp.array(0), "key": jax.random.key(0), "epoch": 0}
    state |= {"rng": tk.RandomState(), "shuffle": torch.Generator(), "order": np.arange(100)}

    def advance(state):
        state.update(step=state["step"] + 1, key=jax.random.split(state["key"])[0], epoch=state["epoch"] + 1)

    assert len(complaints(path, state, advance)) == 2


def test_it_comes_when_a_loop_stops_updating_and_ends_when_it_goes_on(path):
    changes = iter([True, True, False, True])
    (only,) = complaints(path, {"w": jnp.ones(8)}, lambda s: next(changes) and replace("w")(s), (1, 2, 3, 4))
    assert "Step 3" in str(only.message)


def add_in_place(state):
    state["head"][...] += 1


SOUND = {
    "new arrays": (lambda: jnp.ones(8), replace("head")),
    "new arrays with equal values": (lambda: jnp.ones(8), lambda state: state.update(head=jnp.ones(8))),
    "one trained scalar": (lambda: jnp.ones(()), replace("head")),
    "a table of counts": (lambda: jnp.arange(8), replace("head")),
    "a ref": (lambda: jax.new_ref(jnp.ones(8)), add_in_place),
    "an NNX variable": (lambda: nnx.Param(jnp.ones(8)), add_in_place),
    "NumPy's weights": (lambda: np.ones(8), add_in_place),
    "torch's weights": (lambda: pytest.importorskip("torch").ones(8), add_in_place),
    "a growing list": (list, lambda state: state["head"].append(jnp.ones(8))),
}


@pytest.mark.parametrize("name", SOUND)
def test_it_is_silent_beside_a_frozen_part(path, name):
    make, advance = SOUND[name]
    assert not complaints(path, {"frozen": jnp.ones(8), "head": make()}, advance)


def test_it_is_silent_when_a_step_is_saved_again(path):
    assert not complaints(path, {"w": jnp.ones(8)}, steps=(1, 1))


@pytest.mark.parametrize("state", [{"epoch": 1}, {"w": np.ones(8)}, {"order": np.arange(8)}])
def test_it_is_silent_without_immutable_arrays(path, state):
    assert not complaints(path, state)


def test_it_keeps_no_array_alive(path):
    state = {"w": jnp.ones(8) + 1}
    with tk.CheckpointManager(path) as manager:
        manager.save(1, state)
        manager.wait()
        array = weakref.ref(state.pop("w"))
        gc.collect()
        assert array() is None
