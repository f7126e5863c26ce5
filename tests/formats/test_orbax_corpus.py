"""Training goes on from the checkpoints of the corpus, which Orbax itself wrote."""

import numpy as np
import pytest
from corpus import CASES, CORPUS, assert_matches, described, expected, needs_corpus, path_of
from helpers import run_python

import tensorkeep as tk

pytest.importorskip("tensorstore")
pytestmark = needs_corpus


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("orbax")])
def test_plain_values_and_earlier_steps(case):
    wanted = expected(case)
    with tk.open(path_of(case)) as source:
        assert sorted(key for key, entry in source.items() if entry.is_tensor) == sorted(wanted["tensors"])
        assert {key: source[key].read() for key in wanted.get("values", {})} == wanted.get("values", {})
    for path, tensors in wanted.get("earlier", {}).items():
        with tk.open(CORPUS / case / path) as source:
            assert_matches(source, tensors)


def assert_holds(state, case, path, suffix=""):
    """Compares a live state with the corpus's answers, by way of a save."""
    tk.save(path, state)
    with tk.open(path) as source:
        for key, wanted in expected(case)["tensors"].items():
            assert described(source[key.removesuffix(suffix)]) == wanted, key


def test_a_train_state_trains_on(path):
    jax, optax, nn = map(pytest.importorskip, ("jax", "optax", "flax.linen"))
    from flax.training.train_state import TrainState

    model = nn.Sequential([nn.Dense(24, param_dtype="bfloat16"), nn.Dense(2)])
    inputs = np.ones((1, 32), np.float32)
    params = jax.tree.map(
        lambda it: np.zeros(it.shape, it.dtype), jax.eval_shape(model.init, jax.random.key(0), inputs)
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
    train = TrainState.create(apply_fn=model.apply, params=jax.device_put(params["params"]), tx=tx)
    state = {"train": train, "host": np.zeros(3, np.int64), "loss": 0.0, "nothing": None, "empty": {}}
    state |= {"key": jax.random.key(9), "old_key": jax.random.PRNGKey(9)}
    state["keys"] = jax.random.split(jax.random.key(9, impl="rbg"), 3)
    tk.restore(path_of("orbax/ocdbt_train_state"), state).assert_consumed()
    assert_holds(state, "orbax/ocdbt_train_state", path)

    @jax.jit
    def step(train):
        loss, grads = jax.value_and_grad(
            lambda it: ((train.apply_fn({"params": it}, inputs) - 50) ** 2).sum()
        )(train.params)
        return train.apply_gradients(grads=grads), loss

    train, first = step(state["train"])
    train, second = step(train)
    assert second < first
    assert (train.step, train.opt_state[1][0].count) == (3, 3)


def test_an_nnx_model_trains_on(path):
    optax, nnx = map(pytest.importorskip, ("optax", "flax.nnx"))
    if not hasattr(nnx, "List"):
        pytest.skip("the corpus has the state of Flax 0.12")

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(3, 4, rngs=rngs)])
            self.norm = nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, inputs):
            return self.dropout(self.norm(self.layers[0](inputs)))

    model = Net(nnx.Rngs(9))
    state = {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}
    tk.restore(path_of("orbax/nnx_state"), state).assert_consumed()
    assert_holds(state, "orbax/nnx_state", path, "/value")

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda it: (it(np.eye(3, dtype="f4")) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    before = int(state["optimizer"].step[...])
    losses = [step(**state) for _ in range(6)]
    assert losses[-1] < losses[0] / 2
    assert state["optimizer"].step[...] == before + 6


@pytest.mark.processes
def test_a_conversion_needs_no_framework(tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["orbax", "jax", "flax", "torch", "safetensors", "msgpack"]))
        from tensorkeep.cli import main
        sys.exit(main(["convert", *sys.argv[1:]]))
    """
    run_python(code, path_of("orbax/ocdbt_train_state"), tmp_path / "a.safetensors")
    with tk.open(tmp_path / "a.safetensors") as source:
        assert_matches(source, expected("orbax/ocdbt_train_state")["tensors"])
