import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, data_files, flip_bit

import tensorkeep as tk


@pytest.fixture
def opened(tmp_path):
    def open_saved(state, **options):
        path = tmp_path / str(len(os.listdir(tmp_path)))
        tk.save(path, state, **options)
        return tk.open(path)

    return open_saved


def grid(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@pytest.fixture
def tree():
    tied = grid(2, 3)
    model = {"embed": tied, "layers": [{"w": grid(3)}, {"w": grid(3) + 1}], "head": {"w": tied}}
    return {"model": model, "state": {0: {"step": np.array(4)}, 1: {}}, "note": "x"}


def test_select_keeps_the_structure_and_the_aliases(opened, tree):
    source = opened(tree)
    for prefix in ("model", "model/"):
        assert_same(tk.load(source.select(prefix)), tree["model"])
    assert_same(tk.load(source.select("model.layers")), tree["model"]["layers"])
    assert_same(tk.load(source.select("state")), tree["state"])
    assert list(source.select("model/head")) == ["w"]
    assert source.select("model")["head/w"] is source["model/embed"]
    assert list(opened({"bert.a.w": grid(1), "bertha": grid(1)}).select("bert/")) == ["a.w"]


def test_keep_and_drop_go_by_each_key_and_never_move_an_item(opened, tree):
    source = opened(tree)
    assert list(source.keep("head|note")) == ["model/head/w", "note"]
    assert "model/embed" not in source.drop("embed")
    assert "model/head/w" in list(source.drop("embed"))
    assert_same(tk.load(source.drop("layers/0"))["model"]["layers"], {1: {"w": grid(3) + 1}})
    assert_same(tk.load(source.drop("^note")), {name: tree[name] for name in ("model", "state")})


def test_rename_moves_keys_and_aliases(opened, tree):
    source = opened(tree)
    moved = source.rename("^model/", "a/b/").rename(r"layers/(\d)/w", r"layers/\1/weight")
    assert moved["a/b/head/w"] is moved["a/b/embed"]
    assert_same(tk.load(moved)["a"]["b"]["layers"], [{"weight": grid(3)}, {"weight": grid(3) + 1}])
    assert list(source.rename("^model/layers/1/w", "note/w"))[2:4] == ["note/w", "state/0/step"]
    assert list(tk.load(opened({"a": grid(1)}).rename("^", "x/y/"))) == ["x/y/a"]
    with pytest.raises(tk.MismatchError, match=r"Both 'model/layers/0/w' and 'model/layers/1/w'"):
        source.rename(r"/\d/w", "/w")


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_key_views_agree_with_a_dict(opened, path, seed):
    rng = random.Random(seed)

    def random_tree(depth):
        if not depth or rng.random() < 0.3:
            return np.array(rng.random())
        if rng.random() < 0.3:
            return [random_tree(depth - 1) for _ in range(2)]
        return {name: random_tree(depth - 1) for name in rng.sample(["a", "b", "c/d", "e.f", 0], 3)}

    view = opened({"a": random_tree(3), "b": random_tree(3)})
    model = {key: float(entry.read()) for key, entry in view.items()}
    for _ in range(4):
        old, new = (
            rng.choice(["^a", "^", "b/", "/", "0", "d$", "/a$", r"\.", "$"]),
            rng.choice(["x", "y/z/", "", "/w", "a"]),
        )
        renamed = {re.sub(old, new, key): value for key, value in model.items()}
        if not any(re.search(old, key) for key in model) or len(renamed) < len(model) or "" in renamed:
            with pytest.raises(tk.MismatchError):
                view.rename(old, new)
            continue
        view, model = view.rename(old, new), renamed
        assert {key: float(entry.read()) for key, entry in view.items()} == model
    tk.save(path, view)
    assert {key: float(entry.read()) for key, entry in tk.open(path).items()} == model


@pytest.mark.parametrize(
    "view",
    [
        lambda source: source.select("mod"),
        lambda source: source.keep("nope"),
        lambda source: source.drop("nope"),
        lambda source: source.rename("nope", "x"),
        lambda source: source.transpose("note"),
        lambda source: source.transpose("embed", (0, 0)),
        lambda source: source.cast("float16", "nope"),
        lambda source: source.map("nope", abs),
        lambda source: source.split("embed", ["a", "b"], axis=1),
        lambda source: source.split("embed", ["a", "b"], groups=2),
        lambda source: source.split("embed", ["a", "a"]),
        lambda source: source.fuse(["embed", "layers/0/w"], "both"),
        lambda source: source.fuse([r"0/w", r"head/w"], "x"),
        lambda source: source.ema(),
    ],
)
def test_a_view_that_cannot_be_raises_at_once(opened, tree, view):
    with pytest.raises(tk.MismatchError):
        view(opened(tree))


def test_a_changed_value_stays_tied(opened, tree, path):
    view = opened(tree).transpose("head").cast(ml_dtypes.bfloat16).map("layers/1", np.flip)
    assert view["model/embed"] is view["model/head/w"]
    assert_same(view["model/embed"][1:, 0], grid(2, 3, dtype=ml_dtypes.bfloat16).T[1:, 0])
    tk.save(path, view)
    loaded = tk.load(path)
    assert_same(loaded["model"]["embed"], grid(2, 3, dtype=ml_dtypes.bfloat16).T)
    assert (loaded["model"]["layers"][1]["w"].tolist(), loaded["state"][0]["step"].dtype) == (
        [3, 2, 1],
        np.int64,
    )


def test_a_cast_in_several_windows(opened):
    values = np.linspace(-1, 1, 1_200_001)
    assert_same(opened({"w": values}).cast("float16")["w"].read(), values.astype(np.float16))
    with pytest.raises(ValueError, match="int8 is none"):
        opened({"w": values[:1]}).cast("int8")


def test_map_must_give_what_it_declares(opened):
    source = opened({"w": grid(2, 3), "s": np.array([[b"a", b"bc"]], object)})
    assert_same(
        source.map("w", lambda w: w.sum(0) > 4, shape=(3,), dtype=bool)["w"].read(),
        np.array([False, True, True]),
    )
    assert tk.load(source.transpose("s"))["s"].tolist() == [[b"a"], [b"bc"]]
    with pytest.raises(tk.MismatchError, match=r"gave float32\[3\] for 'w'"):
        source.map("w", lambda w: w[0])["w"].read()


@pytest.mark.parametrize("seed", range(12))
def test_split_then_fuse_is_the_identity(opened, seed):
    rng = random.Random(seed)
    groups, axis = rng.choice([1, 2, 4]), rng.choice([0, 1, -1])
    sizes = rng.choice([None, [8, 4, 4], [4, 0, 8]])
    shape = [2, 3, 5]
    shape[axis] = sum(sizes or [12])
    state = {"0": {"qkv": {"w": grid(*shape)}}, "1": {"qkv": {"w": -grid(*shape)}}, "other": grid(1)}
    parts = opened(state).split("qkv", ["q", "k", "v"], axis, sizes, groups)
    assert [parts[f"1/{name}/w"].shape[axis] for name in "qkv"] == (sizes or [4, 4, 4])
    assert_same(tk.load(parts.fuse(["/q/", "/k/", "/v/"], "/qkv/", axis, groups)), state)


def test_the_parts_of_real_attention_layers_give_the_same_outputs(opened):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXAttention

    x = torch.randn(2, 5, 8)

    def attend(view, mask=None):
        layers = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in "qkvo"})
        tk.restore(view, layers)
        q, k, v = (layers[name](x).unflatten(-1, (2, 4)).transpose(1, 2) for name in "qkv")
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return layers["o"](mixed.transpose(1, 2).flatten(2))

    blocks = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    view = opened(blocks).split("in_proj_", ["q/", "k/", "v/"]).rename("out_proj", "o")
    torch.testing.assert_close(attend(view), blocks(x, x, x)[0])

    config = transformers.GPTNeoXConfig(hidden_size=8, num_attention_heads=2, attn_implementation="eager")
    by_head = GPTNeoXAttention(config, 0)
    no_rotation = (torch.ones(2, 5, 2), torch.zeros(2, 5, 2))
    view = opened(by_head).split("query_key_value", ["q", "k", "v"], groups=2).rename("dense", "o")
    torch.testing.assert_close(attend(view), by_head(x, None, position_embeddings=no_rotation)[0])


def test_views_read_only_what_is_asked_for(opened, tmp_path):
    source = opened({"a": grid(4, 2), "z": grid(4, 2)})
    flip_bit(data_files(tmp_path / "0")[0])
    view = source.transpose(".").cast("float64").split("(a|z)", [r"\g<1>0", r"\g<1>1"])
    assert view["a1"].read().tolist() == [[1, 3, 5, 7]]
    with pytest.raises(tk.CorruptError, match="'z'"):
        view["z0"].read()


def test_a_view_keeps_its_files_open_and_closes_only_itself(opened):
    with opened({"a": {"w": grid(2)}}) as source:
        source.select("a").close()
        assert source["a/w"].read().size == 2
        view = source.select("a").cast("float64")
    assert view["w"].read().size == 2


def test_too_many_paths_are_refused(opened):
    node = {"w": grid(1)}
    for _ in range(40):
        node = {"a": node, "b": node}
    node["cycle"] = node
    with pytest.raises(tk.UnsupportedError, match="further paths"):
        opened(node).keep("w")


def test_tensorflows_own_spellings_follow_their_entries(opened):
    source = opened(tk.Checkpoint(net={"w": grid(2, 3), "b": grid(1)}), format="tensorflow")
    suffix = "/.ATTRIBUTES/VARIABLE_VALUE"
    view = source.select("net").transpose("w$").rename("^w", "kernel").drop("^b$")
    assert view["kernel" + suffix] is view["kernel"]
    assert (list(view), view["kernel"].shape, "b" + suffix in view) == (["kernel"], (3, 2), False)
    assert list(source.keep(r"b/\.ATTRIBUTES")) == ["net/b"]


def test_ema_of_shadow_variables(opened):
    source = opened(
        {"w": grid(2), "w/ExponentialMovingAverage": grid(2) + 5, "b": grid(2), "w/Adam": grid(2)}
    )
    assert_same(tk.load(source.ema()), tk.load(source) | {"w": grid(2) + 5})


@pytest.mark.parametrize("format", ["tensorkeep", "torch", "safetensors"])
def test_ema_of_an_averaged_model(opened, format):
    torch = pytest.importorskip("torch")
    model, plain = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)) for _ in range(2))
    averaged = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(3):
        model[0].weight.data += 1
        averaged.update_parameters(model)
    source = opened({"model": model, "ema": averaged}, format=format)
    tk.restore(source.ema("ema/module", "model").select("model"), plain)
    assert_same(plain.state_dict(), averaged.module.state_dict())
    for implied in (source.ema(), source.ema(weights="model")):
        assert_same(tk.load(implied.select("model"), like=plain).state_dict(), plain.state_dict())
    with pytest.raises(tk.MismatchError, match="'ema/module' holds the averages"):
        source.ema("model", "ema/module")
    with pytest.raises(tk.MismatchError, match="under 'ema/module'"):
        opened({"student": model, "teacher": plain, "ema": averaged}, format=format).ema()


def test_a_weight_without_an_average_keeps_its_value_and_each_keeps_its_dtype(opened):
    source = opened({"w": {"a": grid(2, dtype=np.float16), "b": grid(2)}, "avg": {"a": grid(2) + 1}})
    assert_same(tk.load(source.ema("avg", "w"))["w"], {"a": grid(2, dtype=np.float16) + 1, "b": grid(2)})
    with pytest.raises(tk.MismatchError, match="its average"):
        opened({"w": {"a": grid(2)}, "avg": {"a": grid(3)}}).ema("avg", "w")


def test_average_sums_widely_and_takes_the_rest_from_the_last(opened, tmp_path):
    def state(n):
        tied = np.full(3, 60_000 - 32 * n, np.float16)
        return {
            "w": tied,
            "tied": tied,
            "large": np.full(600_000, n, np.float32),
            "count": np.array(n),
            "step": n,
        }

    sources = [opened(state(n)) for n in range(5)]
    mean = tk.average([tmp_path / "0", *sources[1:]])
    assert_same(tk.load(mean), state(2) | {"count": np.array(4), "step": 4})
    assert mean["tied"] is mean["w"]
    assert tk.average(sources[:3], [0, 1, 3])["large"][-1] == 1.75


@pytest.mark.parametrize(
    "other", [{}, {"w": grid(3)}, {"w": grid(2, dtype=int)}, {"w": grid(2), "more": grid(1)}]
)
def test_sources_that_differ_cannot_be_averaged(opened, other):
    for sources in ([opened({"w": grid(2)}), opened(other)], [opened(other), opened({"w": grid(2)})]):
        with pytest.raises(tk.MismatchError, match="cannot be averaged"):
            tk.average(sources)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights(opened, weights):
    with pytest.raises(ValueError, match="weights"):
        tk.average([opened({"w": grid(1)})] * 2, weights)


def test_an_entry_outlives_its_view_and_closing_a_chain_closes_the_files(opened, tmp_path):
    opened({"a": {"w": grid(2)}}).close()
    assert tk.average([tmp_path / "0"])["a/w"].read().size == 2
    with tk.open(tmp_path / "0").select("a").cast("float64") as view:
        assert view["w"].read().size == 2
    with pytest.raises(tk.CheckpointError, match="closed"):
        view["w"].read()


def test_select_takes_both_spellings(opened):
    source = opened({"m.body.w": grid(1), "m/head": grid(2), "m.head": grid(3), "m0": grid(1)})
    assert {key: entry.shape for key, entry in source.select("m").items()} == {"body.w": (1,), "head": (2,)}


def test_slices_of_a_transposed_tensor(opened):
    entry, expected = (
        opened({"w": grid(2, 3, 4)}).transpose("w", (2, 0, 1))["w"],
        grid(2, 3, 4).transpose(2, 0, 1),
    )
    for index in (1, np.s_[::-2, 1], np.s_[:, :, -1], np.s_[3, 1, 2], np.s_[..., None, 0]):
        assert_same(entry[index], expected[index])


def test_views_of_views_of_large_tensors_do_not_wait_for_each_other(opened, monkeypatch):
    monkeypatch.setattr("tensorkeep.tree.derived._WINDOW_BYTES", 3 << 20)
    state = {name: np.ones((1100, 1000), np.float32) for name in "qk"}
    mean = tk.average([opened(state).transpose(".").cast("bfloat16")] * 2).fuse(["q", "k"], "qk")
    assert tk.load(mean)["qk"].astype(np.float32).sum() == 2_200_000


def test_average_follows_each_key_of_a_tie_and_neither_overflows_nor_ignores_complex_numbers(opened):
    big, tied = np.array([1.7e308]), np.array([2.0])
    first = opened({"a": np.array([0.0]), "b": np.array([10.0]), "big": big, "c": np.array([2j])})
    last = opened({"a": tied, "b": tied, "big": big, "c": np.array([4j])})
    assert tk.load(tk.average([first, last], [1e308] * 2)) == {
        "a": 1,
        "b": 6,
        "big": pytest.approx(big),
        "c": 3j,
    }


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_the_parts_of_sparse_and_quantized_tensors_are_never_changed_alone(opened):
    torch = pytest.importorskip("torch")
    sparse = opened({"w": torch.eye(2).to_sparse()})
    for view in (lambda: tk.average([sparse, sparse]), lambda: sparse.transpose("w")):
        with pytest.raises(tk.UnsupportedError, match="sparse or quantized"):
            view()
    assert tk.load(sparse.cast("float16"), framework="torch")["w"].dtype == torch.float32
    ones = [
        opened(
            {
                "w": torch.quantize_per_channel(
                    torch.ones(1, 1), torch.tensor([scale]), torch.zeros(1).long(), 0, torch.qint8
                )
            }
        )
        for scale in (1.0, 1 / 64)
    ]
    assert tk.load(tk.average(ones), framework="torch")["w"].dequantize() == 1
