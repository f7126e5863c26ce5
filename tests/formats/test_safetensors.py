import json
import os
import random

import numpy as np
import pytest
from helpers import assert_same

import tensorkeep as tk

torch = pytest.importorskip("torch")
real = pytest.importorskip("safetensors.torch")

NAMES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
NARROW = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"


def random_tensors(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = {}
    for name in f"{NAMES} {NARROW}".split():
        dtype = getattr(torch, name)
        shape = [rng.randrange(4) for _ in range(rng.randrange("x2" in name, 4))]
        count = int(np.prod(shape)) * dtype.itemsize
        raw = torch.randint(
            2 if name == "bool" else 256, (count + 8,), dtype=torch.uint8, generator=generator
        )
        tensors[f"{name}.é/x"] = raw.view(dtype)[: count // dtype.itemsize].reshape(shape).clone()
    return dict(sorted(tensors.items()))


def bits(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist() if t.numel() else [])
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("seed", range(5))
def test_round_trips_with_the_real_package(tmp_path, seed):
    tensors = random_tensors(seed)
    real.save_file(tensors, tmp_path / "theirs")
    assert bits(tk.load(tmp_path / "theirs", framework="torch")) == bits(tensors)
    tk.save(tmp_path / "ours.safetensors", tensors)
    assert bits(real.load_file(tmp_path / "ours.safetensors")) == bits(tensors)


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3))
    model[2].weight = model[0].weight
    return model


def test_a_module_has_dotted_names_and_every_name_of_a_tie(tmp_path):
    model, file = tied_model(), tmp_path / "a.safetensors"
    tk.save(file, model)
    assert bits(real.load_file(file)) == bits(model.state_dict())
    tk.save(file, {"model": model, "extra": {"n": 1}})
    assert {"model.1.bias", "extra/n"} < real.load_file(file).keys()
    other = tied_model()
    tk.restore(file, {"model": other, "extra": {"n": 0}})
    assert_same(other.state_dict(), model.state_dict())


def test_a_tie_that_save_model_dropped_is_an_alias(path):
    model, other = tied_model(), tied_model()
    real.save_model(model, path)
    other[2].weight = torch.nn.Parameter(torch.zeros(3, 2))
    tk.restore(path, other)
    assert_same(other.state_dict(), model.state_dict())
    tk.save(path.parent / "converted.pt", tk.open(path))
    assert torch.load(path.parent / "converted.pt").keys() == model.state_dict().keys()


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_wrapped_model_takes_its_own_state_dict(path, is_nested):
    def make():
        model = torch.nn.DataParallel(
            torch.nn.Sequential(torch.nn.DataParallel(tied_model()), torch.nn.Linear(1, 1))
        )
        return model, {"model": model} if is_nested else model

    first = make()[0].state_dict()
    torch.save({"model": first} if is_nested else first, path)
    second, state = make()
    tk.restore(path, state, strict=False).run_restore_ops().assert_consumed()
    assert_same(second.state_dict(), first)


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def record(shape=(1,), offsets=(0, 1), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "data", "message"),
    [
        ({"a": record(), "b": record()}, b"x", "overlap"),
        ({"a": record(offsets=(1, 2))}, b"xy", "gap"),
        ({"a": record()}, b"xy", "after its last tensor"),
        ({"a": record((2**40,), (0, 2**40))}, b"x", "cut short"),
        ({"a": record((2,))}, b"x", "but has 1 bytes"),
        ({"a": record((-1, -1))}, b"x", "impossible"),
        ({"a": record((True,))}, b"x", "impossible"),
        ({"a": 5}, b"", "malformed"),
        (b'{"a":{},"a":{}}', b"", "name twice"),
        (b'{"a":' + b"[" * 100_000, b"", "nested too deeply"),
    ],
    ids=range(10),
)
def test_bad_headers(path, header, data, message):
    write_raw(path, header, data)
    with pytest.raises(tk.CheckpointError, match=message):
        tk.open(path)


def test_an_unknown_dtype_spoils_only_its_tensor(path):
    write_raw(path, {"a": record(dtype="F6_E2M3"), "b": record(offsets=(1, 2))}, b"xy")
    with tk.open(path) as source:
        assert source["b"].read() == ord("y")
        with pytest.raises(tk.UnsupportedError, match=r"'a' of .*F6_E2M3"):
            tk.save(path.parent / "copy", source)


@pytest.mark.parametrize("size", [None, 700])
def test_round_trips_with_transformers(tmp_path, size):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=4)
    model, other = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    model.save_pretrained(tmp_path, **({"max_shard_size": size} if size else {}))
    tk.restore(tmp_path, other)
    assert_same(other.state_dict(), model.state_dict())
    for new_size in (700, None):
        other = transformers.GPT2LMHeadModel(config)
        tk.save(tmp_path, other, format="huggingface", max_shard_bytes=new_size)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
        assert_same(loaded.state_dict(), other.state_dict())
        assert loaded.lm_head.weight is loaded.transformer.wte.weight


@pytest.fixture
def folder(tmp_path):
    tk.save(tmp_path / "model", {"a": np.ones(9), "b": np.zeros(9)}, format="huggingface", max_shard_bytes=99)
    return tmp_path / "model"


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "name", ["diffusion_pytorch_model.safetensors.index.json", "m.safetensors.index.fp16.json", "x.json"]
)
def test_the_index_may_have_any_name(folder, name):
    text = (folder / INDEX).read_text()
    (folder / INDEX).unlink()
    (folder / name).write_text(text, encoding="utf-8-sig")
    (folder / "config.json").write_text("{}")
    assert list(tk.open(folder)) == list(tk.open(folder / name)) == ["a", "b"]


def test_the_links_of_a_cache_are_followed(folder, tmp_path):
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert tk.load(folder)["a"].sum() == tk.load(folder / INDEX)["a"].sum() == 9


@pytest.mark.parametrize(
    "name", ["../outside", "/outside", "sub/../../outside", "..\\outside", "C:outside", "", 5]
)
def test_an_index_never_leads_outside(folder, name):
    tk.save(folder.parent / "outside", {"a": np.ones(1)}, format="safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(tk.CorruptError, match="not inside its folder"):
        tk.open(folder)


@pytest.mark.parametrize("name", ["a" * 256, "é" * 128, "a/" * 3000 + "a"], ids=["name", "bytes", "path"])
def test_a_name_too_long_for_a_disk_is_damage(folder, name):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(tk.CorruptError, match="too long"):
        tk.open(folder)


def test_an_index_that_is_no_json_is_called_that(folder):
    (folder / INDEX).write_text("// edited\n" + (folder / INDEX).read_text())
    with pytest.raises(tk.CorruptError, match="is not JSON"):
        tk.open(folder)


def test_half_a_download_is_named(folder):
    first, second = sorted(folder.glob("*.safetensors"))
    os.replace(first, second)
    with pytest.raises(tk.CorruptError, match=f"{first.name} is missing"):
        tk.open(folder)
    first.write_bytes(second.read_bytes())
    with pytest.raises(tk.CorruptError, match=f"says that {second.name} has 'b'"):
        tk.open(folder)
    (folder / INDEX).unlink()
    with pytest.raises(tk.CorruptError, match="index is missing"):
        tk.open(folder)


def test_a_folders_weights_are_chosen_as_from_pretrained_would(path):
    path.mkdir()
    torch.save({"not weights": 1}, path / "training_args.bin")
    names = ["m.fp16.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "model.safetensors"]
    for number, name in enumerate(names):
        tk.save(path / name, {"n": np.array(number)}, format="torch" if ".bin" in name else None)
        assert tk.load(path)["n"] == number
    (path / "model.safetensors").rename(path / "other.safetensors")
    (path / "pytorch_model.bin").unlink()
    with pytest.raises(tk.UnsupportedError, match="several sets of weights"):
        tk.open(path)
