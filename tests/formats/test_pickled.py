"""Plain pickles, the pickles inside NumPy's files, and the archives of Stable-Baselines."""

import collections
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from helpers import assert_same, flip_bit

import tensorkeep as tk

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
TREE = {"mlp/~/linear": {"w": GRID, "b": GRID[0].copy()}, "layers": [(GRID.T.copy(), 1), ()], "step": 3}
Moments = collections.namedtuple("Moments", "count mean")
Trace = collections.namedtuple("Trace", "trace")


def dumped(path, value, protocol=None):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_of_arrays(path, protocol):
    assert_same(tk.load(dumped(path, TREE, protocol)), TREE)


def test_nothing_is_run(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.save(tmp_path / "a.npy", {"w": GRID, "trap": Trap()})
    for file in (dumped(path, {"w": GRID, "trap": Trap()}), tmp_path / "a.npy"):
        assert_same(tk.load(file)["w"], GRID)
    assert not (tmp_path / "made").exists()


def test_what_a_pickle_cannot_give_is_named(path):
    path.write_bytes(pickle.dumps(TREE) * 2)
    with pytest.raises(tk.UnsupportedError, match="several dumps"):
        tk.open(path)
    with pytest.raises(tk.UnsupportedError, match=r"torch\.save did not write it"):
        tk.open(dumped(path, {"w": pytest.importorskip("torch").ones(2)}))


def test_a_named_tuple_restores_by_position_only_into_its_own_class(path):
    state = {"moments": Moments(0, np.zeros_like(GRID))}
    tk.restore(dumped(path, {"moments": Moments(2, GRID)}), state).assert_consumed()
    assert_same(state, {"moments": Moments(2, GRID)})
    state = {"trace": Trace({"w": np.zeros_like(GRID)})}
    tk.restore(dumped(path.with_name("trace"), {"trace": Trace({"w": GRID})}), state).assert_consumed()
    assert_same(state, {"trace": Trace({"w": GRID})})
    other = collections.namedtuple("Other", "size total")
    with pytest.raises(tk.MismatchError):
        tk.restore(path, {"moments": other(0, np.zeros_like(GRID))})


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_state_of_a_jax_program(path, protocol):
    jax, flax, optax = map(pytest.importorskip, ("jax", "flax", "optax"))

    def state_of(seed):
        params = flax.core.freeze({"dense": {"kernel": jax.device_put((GRID + seed).astype("bfloat16"))}})
        states = [tx.init(params) for tx in (optax.adamw(0.1), optax.sgd(0.1, 0.9), optax.rprop(0.1))]
        states = jax.tree.map(lambda it: jax.device_put(np.full_like(it, seed)), states)
        return {
            "params": params,
            "opt": states,
            "key": jax.random.key(seed),
            "rate": jax.numpy.asarray(seed / 2),
        }

    saved, state = state_of(1), state_of(2)
    with tk.open(dumped(path, saved, protocol)) as source:
        assert {"params/dense/kernel", "opt/0/0/mu/dense/kernel", "opt/1/0/trace/dense/kernel"} < set(source)
    tk.restore(path, state).assert_consumed()
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), saved, state))
    assert state["rate"].weak_type
    assert tk.load(path, framework="jax")["key"] == saved["key"]


def test_the_variables_of_flax(path):
    jax, nn, nnx = map(pytest.importorskip, ("jax", "flax.linen", "flax.nnx"))
    saved, model = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    tk.restore(dumped(path, nnx.state(saved)), model).assert_consumed()
    assert (model.kernel[...] == saved.kernel[...]).all()
    assert list(tk.open(dumped(path, {"w": nn.Partitioned(jax.device_put(GRID), ("a", None))}))) == ["w"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_objects_in_numpy_files(tmp_path, save):
    np.save(tmp_path / "a.npy", TREE)
    assert_same(tk.load(tmp_path / "a.npy"), TREE)
    ragged, names = np.array([GRID, GRID[0, :1]], object), np.array(["a", "bc"], object)
    zeros = {"w": np.zeros(30 << 20 if save is np.savez_compressed else 1, np.uint8)}
    save(tmp_path / "a.npz", params=TREE, ragged=ragged, names=names, none=None, w=GRID, zeros=zeros)
    wanted = {"params": TREE, "ragged": list(ragged), "names": names, "none": None, "w": GRID, "zeros": zeros}
    assert_same(tk.load(tmp_path / "a.npz"), wanted)


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_agent_of_stable_baselines3(path, compression, is_zipped):
    torch = pytest.importorskip("torch")
    saved, model = torch.nn.Linear(40, 30), torch.nn.Linear(40, 30)
    optimizers = [torch.optim.SGD(each.parameters(), momentum=0.9) for each in (saved, model)]
    saved(torch.ones(40)).sum().backward()
    optimizers[0].step()
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("data", json.dumps({"gamma": 0.99, "space": {":serialized:": "gAWV", "shape": [4]}}))
        for name, part in {"policy": saved, "policy.optimizer": optimizers[0]}.items():
            torch.save(part.state_dict(), data := io.BytesIO(), _use_new_zipfile_serialization=is_zipped)
            archive.writestr(f"{name}.pth", data.getvalue())
        archive.writestr("_stable_baselines3_version", "2.3.0")
    state = {"policy": model, "policy.optimizer": optimizers[1], "data": {}}
    tk.restore(path, state).assert_consumed()
    assert torch.equal(model.weight, saved.weight)
    assert torch.equal(optimizers[1].state[model.bias]["momentum_buffer"], saved.bias.grad)
    assert state["data"]["gamma"] == 0.99
    tk.verify(path)
    flip_bit(path, 3000)
    for read in (tk.verify, tk.load):
        with pytest.raises(tk.CorruptError):
            read(path)


def test_an_agent_of_its_predecessor(path):
    np.savez(data := io.BytesIO(), **{"model/pi/w:0": GRID})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("parameters", data.getvalue())
    assert_same(tk.load(path)["parameters"], {"model/pi/w:0": GRID})
