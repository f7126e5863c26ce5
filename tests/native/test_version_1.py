"""The checkpoints in `data/version-1/` must open for ever. If a test fails, mend the code, not them."""

import argparse
import json
import random
import re
import runpy
import shutil
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
import version_1_states as states
from helpers import ROOT, assert_same, inodes
from ranks import on_ranks

import tensorkeep as tk

DATA = ROOT / "tests" / "data" / "version-1"
TABLE = np.arange(24, dtype="i2").reshape(6, 4)


def f32(values):
    return np.array(values, np.float32)


def bf16(values):
    return np.array(values, ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    "name",
    sorted({file.parent.name for file in DATA.glob("*/manifest.json")} | {"run", "shared-files", "trainer"}),
)
def test_every_byte_is_as_it_was_written(name):
    if name == "long-double" and np.finfo(np.longdouble).nmant != 63:
        pytest.skip("its long double is that of x86")
    tk.verify(DATA / name)


def test_they_have_just_what_the_format_page_lists():
    found = defaultdict(set)

    def note(record):
        found["Member | Contents"].update(record if len(record) == 1 else ())
        found["Note"].update(record.get("notes", ()))
        found["Trait"].update(record.get("traits", ()))
        found["Role"].update([record["role"]] if "role" in record else ())
        return record

    for file in DATA.rglob("manifest.json"):
        json.loads(file.read_bytes(), object_hook=note)

    def listed(heading):
        table = (ROOT / "docs" / "format.md").read_text("utf-8").split(f"\n| {heading} |")[1].split("\n\n")[0]
        return {name for row in table.splitlines()[2:] for name in re.findall("`(.+?)`", row.split("|")[1])}

    for heading in ("Note", "Role", "Trait"):
        assert found[heading] == listed(heading)
    assert found["Member | Contents"] >= listed("Member | Contents")


def test_plain_values_and_containers():
    loaded = tk.load(DATA / "values")
    cycle = loaded.pop("cycle")
    assert cycle["again"] is cycle
    assert loaded.pop("alias") is loaded["shared"]
    assert (loaded["recent"].maxlen, loaded["defaults"].default_factory) == (2, list)
    expected = {
        "json": [None, True, -7, 0.1, 1.0, -0.0, "é/.\n😀"],
        "numbers": (-(2**127), -np.inf, struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0], 1 - 2j),
        "bytes": b"\xff\0",
        "surrogate": "\udc80",
        "sets": [{1}, frozenset({(2, "3")})],
        "paths": [Path("a/b"), PurePosixPath("/a"), PureWindowsPath("C:/a")],
        "numpy": [np.int8(-3), ml_dtypes.bfloat16(1.5), np.str_("a"), np.bytes_(b"b"), np.dtype(">i2")],
        "names": {1: "int", "1.5": "text", None: "none", (2, b"x"): "tuple", "a/b": "slash"},
        "ordered": OrderedDict(b=1, a=2),
        "counter": Counter({3: 2}),
        "defaults": defaultdict(list, a=[1]),
        "recent": deque([1, 2]),
        "tuple": (np.array([0], "i1"), {}),
        "shared": [np.array([0, 1], "i1")],
    }
    assert_same(loaded, expected)
    with tk.open(DATA / "values") as source:
        assert source.metadata == {"note": "first", "sizes": (1, 2)}
        assert (source["names/a/b"].read(), source["alias/0"].shape) == ("slash", (2,))
    with tk.open(DATA / "one-value") as source:
        assert {key: entry.read() for key, entry in source.items()} == {"value": 5}


def test_values_of_the_standard_library():
    saved = runpy.run_path(str(DATA / "write_standard_values.py"))["STATE"]
    tk.restore(DATA / "standard-values", state := dict.fromkeys(saved))
    assert repr(state) == repr(saved)


def test_run_that_was_rolled_back_twice():
    assert tk.CheckpointManager(DATA / "rolled-back").steps == [1, 2]
    assert tk.load(DATA / "rolled-back")["w"] == 2
    assert tk.load(DATA / "rolled-back/step-00000002-branch-1-at-2")["w"] == 102


def test_pytree_whose_names_are_in_its_auxiliary_data():
    pytest.importorskip("jax")
    named = runpy.run_path(str(DATA / "write_labels_and_rollbacks.py"))["Named"]
    tk.restore(DATA / "labelled-pytree", state := {"node": named(a=np.zeros(1), b=np.zeros(1))})
    assert state["node"].values == {"a": 1, "b": 2}
    with pytest.raises(tk.MismatchError, match="were 'a', 'b', and are now 'b', 'a'"):
        tk.restore(DATA / "labelled-pytree", {"node": named(b=np.zeros(1), a=np.zeros(1))})


def test_arrays():
    loaded = tk.load(DATA / "arrays")
    has_string_dtype = hasattr(getattr(np, "dtypes", None), "StringDType")
    expected = {
        "void": np.array([b"ab", b"cd"], "V2"),
        "record": np.array([(7, (1, 2))], np.dtype([("id", "u1"), ("at", "f4", (2,))], align=True)),
        "bytes": np.array([b"", b"\xff\0"], object),
        "text": np.array([["é", ""]], object),
        "StringDType": np.array(["é"], np.dtypes.StringDType() if has_string_dtype else object),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), "f2"),
        "transposed": np.array([[0, 3], [1, 4], [2, 5]], "i2"),
        "__metadata__": np.array([9], "u1"),
        "k" * 1025: np.array([8], "u1"),
    }
    assert_same({name: loaded.pop(name) for name in expected}, expected)
    assert len(loaded) == 25
    for name, array in loaded.items():
        assert_same(array, np.array([0, 1, 3]).astype(vars(ml_dtypes).get(name, name)), name)


def test_long_doubles_open_only_on_their_platform():
    if np.finfo(np.longdouble).nmant == 63:
        with tk.open(DATA / "long-double") as source:
            assert_same(source["array"].read(), np.array([0, 1, 3], np.longdouble))
    else:
        with pytest.raises(tk.UnsupportedError, match="float128/63"):
            tk.load(DATA / "long-double")


def test_tensors_of_several_chunks(path):
    shutil.unpack_archive(DATA / "chunks.zip", path)
    assert_same(tk.load(path), {"even": np.full(300_000, 7, "i4"), "odd": np.full(400_000, b"abc")})


def test_objects():
    state = states.objects()
    tk.restore(DATA / "objects", state).assert_consumed()
    assert_same(vars(state["progress"]), {"step": 3, "losses": np.array([0.5, 0.25])})
    assert_same(state["point"], states.Point(np.array([1.0]), 2))
    assert_same([state["phase"], state["corners"]], [states.Phase.MAIN, {states.Point(1, 2)}])
    assert_same([state["meter"].state, state["bare"].state], [{"total": np.array([4]), "count": 2}, 5])
    assert vars(state["options"]) == {"rate": 0.1}
    assert [state[name].text for name in ("text", "diary", "other diary")] == ["é", "one\n", "two"]
    assert_same([state["root"].step, state["root"].net.itself.tied], [7, f32([1, 2])])
    assert state["python"].random() == 0.13436424411240122
    assert state["generator"].random() == state["legacy"].random() == 0.5118216247002567
    assert state["bits"].random_raw() == np.random.Philox(1).random_raw()
    assert (state["data"].epoch, list(state["data"])) == (1, [11, 12])


def test_a_run_with_a_branch_goes_on(path):
    shutil.copytree(DATA / "run", path)
    state = {"w": np.array([0])}
    with tk.CheckpointManager(path, keep_last=1, keep_best=tk.Best("loss"), keep_every_hours=24) as manager:
        assert (manager.steps, manager.best_step) == ([1, 3, 4], 3)
        assert (manager.resume(state), state["w"][0]) == (4, 40)
        manager.save(5, {"w": np.array([50])})
    assert manager.steps == [1, 3, 5]
    assert tk.load(path)["w"][0] == 50
    with tk.open(DATA / "run", step="best") as source:  # by the stored rules
        assert source["w"].read()[0] == 3


def test_a_run_with_shared_files_goes_on_sharing_them(path):
    shutil.copytree(DATA / "shared-files", path)
    state = {"base": np.zeros(9000, "i2"), "w": np.array([0])}
    with tk.CheckpointManager(path) as manager:
        assert manager.resume(state) == 3
        manager.save(4, state)
    assert_same(tk.load(path), {"base": np.arange(9000, dtype="i2"), "w": np.array([3])})
    assert inodes(path / "step-00000004").keys() & inodes(path / "step-00000002").keys()


def test_several_writers_open_in_one_process():
    expected = {
        "rows": TABLE,
        "columns": TABLE,
        "replicated": TABLE[0],
        "step": 7,
        "own": {n: {"seen": np.full(n + 1, n, "i1"), "name": f"rank {n}"} for n in range(3)},
        "last stage": TABLE[5],
        "last's own": {2: 9},
    }
    assert_same(tk.load(DATA / "three-writers"), expected)
    assert_same(tk.load(DATA / "two-writers"), {"seen": {0: np.array([0], "i1"), 1: np.array([1], "i1")}})


def restore_rank(rank):
    alike = {"seen": tk.PerRank(np.array([9], "i1"))}
    tk.restore(DATA / "two-writers", alike, distributed=True)
    unlike = {"columns": tk.Shard(np.zeros((3, 4), "i2"), (3 * rank, 0), (6, 4))}
    tk.restore(DATA / "three-writers", unlike, strict=False, distributed=True)
    return [alike["seen"].obj, unlike["columns"].local]


@pytest.mark.processes
def test_several_writers_restore_into_a_job():
    pytest.importorskip("torch")
    expected = [[np.array([0], "i1"), TABLE[:3]], [np.array([1], "i1"), TABLE[3:]]]
    assert_same(on_ranks(2, restore_rank), expected)


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("torch", "model/2/weight", f32([[1, 2], [3, 4]])),
        ("torch", "optimizer/state/model/0/bias/exp_avg", f32([1, 1])),
        ("torch", "loose/constants/0", "torch.bfloat16"),
        ("jax", "train/opt_state/0/trace/kernel", bf16([1, 2])),
        ("launched", "counter/total", f32([3])),
        ("jax", "loose/key", np.array([0, 7], "u4")),
        ("keras", "model/optimizer/state/model/layers/1/bias/momentum", f32([-3, -4])),
        ("tensorflow", "net/table/table-keys", np.array([b"a"], object)),
        ("lightning", "state_dict/net.weight", f32([1])),
        ("global-generators", "rng/tensorflow/generator/state", [1, 0, 0]),
    ],
)
def test_those_of_frameworks_open_with_numpy_alone(name, key, expected):
    assert tk.load(DATA / name)
    with tk.open(DATA / name) as source:
        assert_same(source[key].read(), expected)


@pytest.mark.filterwarnings("ignore:.*(Sparse CSR|quantize_per_tensor|TypedStorage)")
def test_torch():
    torch = pytest.importorskip("torch")
    state = states.of_torch()
    tk.restore(DATA / "torch", state).assert_consumed()
    model, optimizer, loose = state["model"], state["optimizer"], state["loose"]
    assert (model[2].weight.tolist(), model[0].bias.tolist()) == ([[1, 2], [3, 4]], [5, 6])
    assert model[1].num_batches_tracked == 7
    moments = {"step": torch.tensor(1.0), "exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}
    assert_same(optimizer.state[model[0].bias], moments)
    assert state["schedule"].get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.25]
    assert state["generator"].initial_seed() == 1
    assert loose["parameter"].requires_grad
    assert loose["state_dict"]._metadata == {"": {"version": 2}}
    del loose["state_dict"]
    dense = torch.tensor([[0.0, 1], [2, 0]])
    expected = {
        "on a gpu": torch.tensor([1, 2], dtype=torch.int16),
        "parameter": torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16)),
        "element": torch.tensor([1, 2], dtype=torch.uint8).view(torch.bits8),
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(dense, 1, 0, torch.qint8),
        "by channel": torch.quantize_per_tensor(dense, 1, 0, torch.quint8),
        "constants": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
    }
    assert_same(loose, expected)


def test_jax():
    jax, *_ = map(pytest.importorskip, ["jax", "flax", "optax", "equinox"])
    state = states.of_jax()
    tk.restore(DATA / "jax", state).assert_consumed()
    train, loose = state["train"], state["loose"]
    arrays = [train.params["kernel"], train.opt_state[0].trace["kernel"], state["nnx"].kernel[...]]
    assert_same(list(map(np.asarray, arrays)), [bf16([-1, -2]), bf16([1, 2]), f32([[3, 4]])])
    assert (train.step, state["equinox"].weight.tolist()) == (1, [[5], [6]])
    assert loose["key"] == jax.random.key(7)
    assert (loose["weak"], loose["weak"].weak_type) == (0.5, True)


def test_keras():
    _, keras = map(pytest.importorskip, ["tensorflow", "keras"])
    state = states.of_keras()
    tk.restore(DATA / "keras", state).assert_consumed()
    model = state["model"]
    bins, dense, dropout = model.layers
    assert_same(dense.get_weights(), [f32([[1, 2]]), f32([3, 4])])
    variables = [*model.optimizer.variables, dropout.seed_generator.state, state["mean"].result()]
    values = [keras.ops.convert_to_numpy(each).tolist() for each in variables]
    assert values == [1, 1, [[-1, -2]], [-3, -4], [7, 3], 1.5]
    assert (bins.bin_boundaries, state["words"].get_vocabulary()) == ([0.5], ["[UNK]", "b", "a"])


def test_tensorflow():
    tf, _ = map(pytest.importorskip, ["tensorflow", "tf_keras"])
    state = states.of_tensorflow()
    tk.restore(DATA / "tensorflow", state).assert_consumed()
    net, loose = state["net"], state["loose"]
    slots = [*state["optimizer"].variables, state["legacy"].get_slot(net.kernel, "momentum")]
    assert [each.numpy().tolist() for each in (net.kernel, *slots)] == [[-4, -6], 1, [-1, -2], [-3, -4]]
    assert (net.names[0].numpy(), net.table.lookup(tf.constant("a"))) == (b"\xff", 5)
    assert net.noise.state.numpy().tolist() == [7, 0, 0]
    assert (state["words"].get_vocabulary(), next(state["data"])) == (["[UNK]", "b", "a"], 1)
    assert loose["variable"].trainable
    assert_same(loose["variable"].numpy(), bf16([1, 2]))
    assert (loose["quantized"].dtype, loose["quantized"].numpy().tolist()) == (tf.qint8, [3])
    assert loose["constants"] == [tf.float16, tf.TensorShape([None, 2])]


def test_the_record_of_a_launch():
    _, _ = map(pytest.importorskip, ["torch", "keras"])
    tk.restore(DATA / "launched", state := states.launched()).assert_consumed()
    layer = state["model"][1]
    assert state["optimizer"].param_groups[0]["lr"] == state["keras"].momentum == 0.25
    assert (layer.merged, layer.bias.grad, state["loop"].step, state["counter"].total) == (True, 2, 7, 3)
    (state := states.launched())["model"].requires_grad_(True)
    with pytest.raises(tk.MismatchError, match="0/weight/requires_grad was False"):
        tk.restore(DATA / "launched", state)


def test_the_place_of_a_loader():
    tk.restore(DATA / "loader-place", data := tk.ResumableLoader([10, 11, 12]))
    assert list(data) == [11, 12]


def test_lightning():
    pytest.importorskip("lightning")
    from tensorkeep.integrations import LightningCheckpointIO

    checkpoint = LightningCheckpointIO().load_checkpoint(DATA / "lightning")
    moment = checkpoint["optimizer_states"][0]["state"][0]["exp_avg"]
    assert (moment.tolist(), moment.stride()) == ([[0, 3], [1, 4], [2, 5]], (1, 3))
    assert checkpoint["hyper_parameters"] == {"width": 2, "options": argparse.Namespace(rate=0.1)}


def test_the_global_generators():
    torch, tf, keras = map(pytest.importorskip, ["torch", "tensorflow", "keras"])
    before = tk.RandomState().state_dict()
    try:
        tk.restore(DATA / "global-generators", {"rng": tk.RandomState()})
        assert (np.random.random(), torch.initial_seed()) == (0.417022004702574, 1)
        assert random.getstate()[1][:2] == (2145931878, 2812664348)
        assert tf.random.get_global_generator().state.numpy().tolist() == [1, 0, 0]
        assert keras.src.random.seed_generator.global_seed_generator().state.numpy().tolist() == [
            826786,
            5387,
        ]
    finally:
        tk.RandomState().load_state_dict(before)
