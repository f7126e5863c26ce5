"""Orbax's checkpoints and runs, in folders that tensorstore has written."""

import json
import os
import random
import shutil
import struct

import cramjam
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, run_python
from orbax_files import Json, Key, kvstore, write_aggregate, write_array, write_step, write_tree

import tensorkeep as tk
from tensorkeep.cli import main
from tensorkeep.formats.common.crcs import crc32c
from tensorkeep.formats.orbax import engine, stores

pytest.importorskip("tensorstore")
pytestmark = pytest.mark.filterwarnings("ignore:.*were not checked")

GRID = np.arange(1, 49, dtype=np.float32).reshape(6, 8)
HALF_ZERO = GRID * (np.arange(6) >= 3)[:, None].astype(np.float32)
LAYOUTS = [{"ocdbt": ocdbt, "zarr3": zarr3} for ocdbt in (True, False) for zarr3 in (False, True)]
layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def edit(file, change):
    change(record := json.loads(file.read_text()))
    file.write_text(json.dumps(record))


def remove_chunk(path, layout, position):
    key = "/".join(["w", "c", *position]) if layout["zarr3"] else "w/" + ".".join(position)
    store = kvstore(path, layout["ocdbt"])
    assert key in store
    del store[key]


@layouts
def test_a_tree_comes_back_with_its_plain_values_and_empty_nodes(path, layout):
    tree = {
        "a.b": GRID,
        "m/~/n": {"w": GRID[0]},
        "list": [GRID[1], "text", None],
        "n": 3,
        "x": 0.5,
        "on": True,
    }
    tree |= {"dict": {}, "none": [], "tuple": (), "0-d": np.array(2, np.int8), "many": list(range(12))}
    write_tree(path, tree, **layout)
    assert_same(tk.load(path), tree)
    assert_same(tk.load(path / "_METADATA"), tree)


def test_a_restore_gives_the_types_of_the_live_state(path):
    saved = {"pair": (GRID, GRID[0]), "by_number": {7: GRID}, "count": 3, "betas": (0.9, 0.99), "none": ()}
    write_tree(path, saved)
    state = {"pair": (GRID * 0, GRID[0] * 0), "by_number": {7: GRID * 0}, "count": 0, "betas": (0.0, 0.0)}
    state["none"] = ()
    tk.restore(path, state).assert_consumed()
    assert_same(state, saved)


@pytest.mark.parametrize("zarr3", [False, True])
def test_each_dtype_keeps_its_bytes(path, zarr3):
    dtypes = [
        *"?bBhHiIlLefdFD",
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        ml_dtypes.int4,
    ]
    tree = [np.arange(-3, 4).astype(dtype) for dtype in dtypes]
    write_tree(path, tree, zarr3=zarr3)
    assert [(each.dtype, each.tobytes()) for each in tk.load(path)] == [(a.dtype, a.tobytes()) for a in tree]


@pytest.mark.parametrize(
    "metadata",
    [
        {"compressor": None, "order": "F"},
        {"compressor": {"id": "blosc"}, "dimension_separator": "/"},
        {"compressor": {"id": "gzip"}, "dtype": ">f4"},
        {"zarr3": True, "codecs": [{"name": "bytes"}], "chunk_key_encoding": {"name": "v2"}},
        {
            "zarr3": True,
            "codecs": [{"name": "transpose", "configuration": {"order": [1, 0]}}, "bytes", "gzip"],
        },
    ],
    ids=str,
)
def test_other_encodings_of_zarr(path, metadata):
    write_tree(path, {"w": GRID}, ocdbt=False, chunks={"w": (4, 3)}, **metadata)
    assert_same(tk.load(path)["w"], GRID)


def test_any_chunks_give_any_slice(tmp_path):
    rng = random.Random(0)
    for number in range(24):
        shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
        inner = [rng.randint(1, 4) for _ in shape]
        chunks = [length * rng.randint(1, 2) for length in inner]
        array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
        folder = tmp_path / str(number)
        write_tree(folder, {"w": array}, chunks={"w": chunks}, inner={"w": inner}, **LAYOUTS[number % 4])
        with tk.open(folder) as source:
            assert_same(source["w"].read(), array)
            index = tuple(slice(rng.randrange(length), None, rng.choice([1, 2, -1])) for length in shape)
            assert_same(source["w"][index], array[index])


@layouts
def test_a_slice_decodes_only_its_chunks(path, layout, monkeypatch):
    shards = (
        {"chunks": {"w": (6, 4)}, "inner": {"w": (2, 4)}} if layout["zarr3"] else {"chunks": {"w": (2, 4)}}
    )
    write_tree(path, {"w": GRID}, **shards, **layout)
    decoded, real = [], engine.decode
    monkeypatch.setattr(engine, "decode", lambda *given: decoded.append(given[2].size) or real(*given))
    with tk.open(path) as source:
        assert_same(source["w"][::4, 5], GRID[::4, 5])
    assert decoded == [8, 8]


@pytest.mark.parametrize("chunk", [(100, 1100), (2000, 100)])
def test_a_conversion_decodes_no_chunk_over_and_over(path, tmp_path, monkeypatch, chunk):
    array = np.arange(2000 * 1100, dtype=np.int32).reshape(2000, 1100) % 251
    write_tree(path, {"w": array}, chunks={"w": chunk})
    decoded, real = [], engine.decode
    monkeypatch.setattr(engine, "decode", lambda *given: decoded.append(given[2].size) or real(*given))
    assert main(["convert", str(path), str(tmp_path / "a.safetensors")]) == 0
    assert sum(decoded) <= 1.5 * array.size
    assert_same(tk.load(tmp_path / "a.safetensors")["w"], array)


@pytest.mark.parametrize("config", [{"max_decoded_node_bytes": 300}, {"manifest_kind": "numbered"}], ids=str)
def test_deep_and_numbered_databases(path, config):
    tree = {f"layer_{number}": {"w": GRID[:1] + number} for number in range(60)}
    write_tree(path, tree, config={"max_inline_value_bytes": 100, **config})
    assert_same(tk.load(path), tree)


def test_databases_of_processes_that_were_never_joined(path):
    write_tree(path, {"w": GRID})
    os.remove(path / "manifest.ocdbt")
    for process, rows in enumerate([np.s_[:3], np.s_[3:]]):
        write_array(kvstore(path / f"ocdbt.process_{process}"), "w", GRID, (3, 8), part=rows)
    assert_same(tk.load(path)["w"], GRID)
    shutil.rmtree(path / "ocdbt.process_1")
    with pytest.raises(tk.CorruptError, match=r"w/1\.0 is missing"):
        tk.load(path)


@layouts
def test_a_missing_chunk_is_an_error_before_anything_changes(path, layout, capsys):
    write_tree(path, {"b": GRID, "w": HALF_ZERO}, chunks={"w": (3, 8)}, **layout)
    remove_chunk(path, layout, "00")
    state = {"b": np.zeros_like(GRID), "w": np.ones_like(GRID)}
    for read in (tk.verify, lambda path: tk.restore(path, state), lambda path: tk.open(path)["w"][0]):
        with pytest.raises(tk.CorruptError, match=r"chunk w/.* is missing, which affects 'w'"):
            read(path)
    assert not state["b"].any()
    with tk.open(path) as source:
        assert_same(source["w"][3:], GRID[3:])
    main(["ls", str(path)])
    assert "damaged" in capsys.readouterr().out


def test_zeros_that_an_early_release_left_out_are_given_only_if_that_is_certain(tmp_path):
    old = {"zarr3": True, "omits_zeros": True, "inner": {"w": (3, 8)}}
    write_tree(tmp_path / "listed", {"w": HALF_ZERO}, chunks={"w": (3, 8)}, **old)
    write_tree(tmp_path / "indexed", {"w": HALF_ZERO}, ocdbt=False, **old)
    write_tree(tmp_path / "unsure", {"w": HALF_ZERO}, chunks={"w": (3, 8)}, ocdbt=False, **old)
    assert "w/c/0/0" not in kvstore(tmp_path / "listed")
    for name in ("listed", "indexed"):
        assert_same(tk.load(tmp_path / name)["w"], HALF_ZERO)
    with pytest.raises(tk.UnsupportedError, match="tells such a chunk from a lost one"):
        tk.load(tmp_path / "unsure")
    edit(tmp_path / "indexed" / "_METADATA", lambda it: it.update(store_array_data_equal_to_fill_value=True))
    with pytest.raises(tk.CorruptError, match="is missing"):
        tk.load(tmp_path / "indexed")


@pytest.mark.parametrize("ocdbt", [True, False])
def test_version_2_never_left_out_a_chunk(path, ocdbt):
    write_tree(path, {"w": HALF_ZERO}, chunks={"w": (3, 8)}, ocdbt=ocdbt, omits_zeros=True)
    assert_same(tk.load(path)["w"], HALF_ZERO)
    remove_chunk(path, {"ocdbt": ocdbt, "zarr3": False}, "00")
    with pytest.raises(tk.CorruptError, match="is missing"):
        tk.load(path)


@layouts
def test_the_loss_of_any_file_is_an_error_or_harmless(path, layout):
    items = {"state": {"w": GRID, "name": "a"}, "config": Json({"rate": 0.1})}
    write_step(path, items, chunks={"state": (3, 8)}, config={"max_inline_value_bytes": 9}, **layout)
    whole, harmless = tk.load(path), []
    for file in [each for each in path.rglob("*") if each.is_file()]:
        data = file.read_bytes()
        file.unlink()
        try:
            assert_same(tk.load(path), whole)
            harmless.append(file.name)
        except tk.CheckpointError:
            pass
        file.write_bytes(data)
    assert harmless == ["_CHECKPOINT_METADATA"]


def spec_for(name):
    return {"driver": "zarr", "kvstore": {"driver": "gcs", "path": f"elsewhere/{name}"}}


@pytest.mark.parametrize("placeholder", ["PLACEHOLDER://{}".format, spec_for])
def test_the_aggregate_file(path, placeholder):
    tree = {"params": {"w": GRID, "b": GRID[0]}, "opt": ([GRID * 2], None, (1, 2)), "name": "a"}
    write_aggregate(path, tree, {"params.w", "opt.0.0"}, placeholder)
    assert_same(tk.load(path), tree)


def test_the_aggregate_file_beside_metadata_and_alone(path):
    write_tree(path, {"w": GRID, "small": None, "step": None}, ocdbt=False)
    records = lambda it: it["tree_metadata"]["('small',)"]["value_metadata"]  # noqa: E731
    edit(path / "_METADATA", lambda it: records(it).update(value_type="np.ndarray"))
    with pytest.raises(tk.CorruptError, match="'small' belongs in the file checkpoint"):
        tk.open(path)
    write_aggregate(path, {"w": "PLACEHOLDER://w", "small": GRID[0], "step": 7}, ())
    assert_same(tk.load(path), {"w": GRID, "small": GRID[0], "step": 7})
    with pytest.raises(tk.UnsupportedError, match=r"'w'.*open the folder"):
        tk.load(path / "checkpoint")


def test_items_of_other_handlers_and_an_unknown_leaf(path):
    write_step(path, {"state": {"w": GRID, "odd": None}})
    odd = {"value_type": "Mine", "skip_deserialize": False}
    edit(path / "state" / "_METADATA", lambda it: it["tree_metadata"]["('odd',)"].update(value_metadata=odd))
    edit(path / "_CHECKPOINT_METADATA", lambda it: it["item_handlers"].update(data="grain.Handler"))
    edit(path / "_CHECKPOINT_METADATA", lambda it: it.update(custom_metadata={"note": 1}))
    for folder in ("data", ".ipynb_checkpoints"):
        (path / folder).mkdir()
    (path / "data" / "process_0-of-1.json").write_text('{"next": 5}')
    (path / "data" / "blob").write_bytes(b"\1\2")
    with tk.open(path) as source:
        assert (source["data/process_0-of-1.json/next"].read(), source.metadata) == (5, {"note": 1})
        assert source["data/blob"].read().tolist() == [1, 2]
        assert_same(source["state/w"].read(), GRID)
        with pytest.raises(tk.UnsupportedError, match="'Mine'"):
            source["state/odd"].read()


def test_folders_beside_a_tree_are_left_alone_outside_a_step(path):
    write_tree(path / "params", {"w": GRID})
    (path / "data").mkdir()
    (path / "data" / "broken.json").write_text("{")
    assert list(tk.open(path)) == ["params/w"]


def test_an_unnamed_item_is_the_tree_itself(path):
    write_step(path, {"default": {"w": GRID}, "metrics": Json({"loss": 0.5})})
    with tk.open(path) as source:
        assert (list(source), source.metadata) == (["w"], {"metrics": {"loss": 0.5}})
        assert (source["default/w"], source["metrics/loss"].read()) == (source["w"], 0.5)
    for state in ({"w": np.zeros_like(GRID)}, {"default": {"w": np.zeros_like(GRID)}}):
        tk.restore(path, state).assert_consumed()
        assert_same(state.get("default", state), {"w": GRID})


def write_run(path, name="{}", steps=(2, 9, 10)):
    for step in steps:
        write_step(path / name.format(step), {"default": {"w": GRID * step}})


@pytest.mark.parametrize("name", ["{}", "{:08d}", "checkpoint_{}", "ckpt_{:04d}"])
def test_a_run_opens_at_its_latest_finished_step(path, name):
    write_run(path, name)
    late = {"default": {"w": GRID}}
    write_step(path / f"{name.format(11)}.orbax-checkpoint-tmp", late)
    write_step(path / f"{name.format(12)}.orbax-checkpoint-tmp-1700", late)
    write_step(path / name.format(13), late, is_committed=False)
    (path / name.format(14)).mkdir()
    (path / name.format(15) / "default.orbax-checkpoint-tmp-3").mkdir(parents=True)
    assert_same(tk.load(path)["w"], GRID * 10)
    assert_same(tk.open(path, step=9)["w"].read(), GRID * 9)
    with pytest.raises(tk.NotFoundError, match=r"has the steps 2, 9, 10\."):
        tk.open(path, step=13)
    for unfinished in (f"{name.format(11)}.orbax-checkpoint-tmp", name.format(13)):
        with pytest.raises(tk.NotFoundError, match="never finished"):
            tk.open(path / unfinished)
    (path / name.format(13) / "commit_success.txt").touch()
    assert_same(tk.load(path)["w"], GRID)


def test_a_run_without_a_finished_step(path):
    write_run(path, "{}.orbax-checkpoint-tmp", [1])
    with pytest.raises(tk.NotFoundError, match="no step that Orbax has finished"):
        tk.open(path)


def test_an_earlier_step_never_stands_in_for_a_damaged_one(path):
    write_run(path)
    shutil.rmtree(path / "10" / "default" / "d")
    with pytest.raises(tk.CorruptError, match=r"10 is damaged: d/\w+ is missing"):
        tk.open(path)


def test_a_run_of_early_steps_and_of_flax_files(path):
    write_aggregate(path / "checkpoint_1", {"step": 1}, ())
    os.rename(path / "checkpoint_1" / "checkpoint", path / "checkpoint_0")
    write_aggregate(path / "checkpoint_1" / "default", {"step": 2, "w": GRID}, {"w"})
    assert (tk.load(path)["step"], tk.open(path, step=0)["step"].read()) == (2, 1)


def test_a_manager_does_not_start_afresh_in_an_early_run(path):
    write_aggregate(path / "100" / "default", {"w": GRID}, ())
    with pytest.raises(tk.CheckpointError, match="100"), tk.CheckpointManager(path) as manager:
        manager.resume({"w": GRID.copy()})


def test_the_commands_take_a_run(path, tmp_path, capsys):
    write_run(path)
    run, copy, mean = str(path), str(tmp_path / "copy"), str(tmp_path / "mean")
    for command in (["ls", run], ["show", run], ["verify", run], ["copy", run, copy], ["diff", run, copy]):
        assert main(command) == 0
    assert capsys.readouterr().out.count("complete") >= 3
    assert main(["diff", f"{run}/9", f"{run}/10"]) == 1
    assert main(["average", f"{run}/2", f"{run}/10", "-o", mean]) == 0
    assert_same(tk.load(mean)["w"], GRID * 6)
    assert main(["copy", run, str(tmp_path / "one"), "--step", "9"]) == 0
    assert_same(tk.load(tmp_path / "one")["w"], GRID * 9)


@layouts
def test_a_checkpoint_that_replaces_an_open_one_is_not_mixed_in(path, layout):
    write_tree(path, {"w": GRID}, chunks={"w": (3, 8)}, **layout)
    with tk.open(path) as source:
        shutil.rmtree(path)
        write_tree(path, {"w": -GRID}, chunks={"w": (3, 8)}, **layout)
        assert_same(source["w"].read(), GRID)


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3]], ids=str)
def test_a_run_in_a_bucket(path, s3, layout):
    for step in (1, 2, 3):
        write_step(path / str(step), {"default": {"w": GRID * step}}, chunks={"w": (3, 8)}, **layout)
    for step in (1, 2):
        (path / str(step) / "commit_success.txt").touch()
    assert main(["copy", str(path), s3.url]) == 0
    assert_same(tk.load(s3.url)["w"], GRID * 2)  # In a bucket, only that file commits a step.
    with tk.open(s3.url, step=1) as source:
        assert_same(source["w"][4], GRID[4])


def test_no_file_leads_outside_the_folder(tmp_path):
    write_tree(tmp_path / "plain", {"w": GRID}, ocdbt=False)
    shutil.copytree(tmp_path / "plain" / "w", tmp_path / "beside")
    for name in ("../beside", str(tmp_path / "beside")):
        record = json.loads((tmp_path / "plain" / "_METADATA").read_text())
        record["tree_metadata"]["('w',)"]["key_metadata"][0]["key"] = name
        (tmp_path / "plain" / "_METADATA").write_text(json.dumps(record))
        with pytest.raises(tk.CorruptError, match="not inside its folder"):
            tk.open(tmp_path / "plain")
    folder = tmp_path / "ocdbt"
    write_tree(folder, {"w": GRID}, config={"compression": None})
    (node,) = (folder / "d").iterdir()
    node.rename(tmp_path / node.name[1:])
    body = (folder / "manifest.ocdbt").read_bytes()[:-4].replace(b"d/" + node.name[:1].encode(), b"../")
    (folder / "manifest.ocdbt").write_bytes(body + struct.pack("<I", crc32c(body, 0)))
    with pytest.raises(tk.CorruptError, match="not inside its folder"):
        tk.open(folder)


def test_two_arrays_of_one_name_are_refused(path):
    write_tree(path, {"a": {"b": GRID}})
    twin = {"key_metadata": [{"key": "a.b", "key_type": 2}], "value_metadata": {"value_type": "np.ndarray"}}
    edit(path / "_METADATA", lambda it: it["tree_metadata"].update(twin=twin))
    with pytest.raises(tk.CorruptError, match="written over each other"):
        tk.open(path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"shape": [2**30, 2**30]}, tk.CorruptError, "is missing"),
        ({"shape": [2**20, 2**20], "chunks": [2**20, 2**20]}, tk.UnsupportedError, "past the limit"),
        ({"chunks": [2**20, 2**20]}, tk.UnsupportedError, "past the limit"),
        ({"shape": [2, 2], "chunks": [2, 2]}, tk.CorruptError, "cannot be decoded"),
        ({"filters": [{"id": "pickle"}]}, tk.UnsupportedError, "pickle"),
        ({"order": "\udc80"}, tk.CorruptError, "cannot be decoded"),
        ({"dtype": "|O"}, tk.UnsupportedError, "not a number's"),
    ],
    ids=str,
)
def test_an_array_that_claims_too_much(path, change, error, message):
    write_tree(path, {"w": GRID}, ocdbt=False)
    edit(path / "w" / ".zarray", lambda it: it.update(change))
    with pytest.raises(error, match=message):
        tk.load(path)


def test_the_limits_on_indexes(path, monkeypatch):
    write_tree(path, {"w": GRID}, chunks={"w": (1, 1)})
    monkeypatch.setattr(stores, "MOST_KEYS", 40)
    with pytest.raises(tk.UnsupportedError, match="over 40 chunks"):
        tk.open(path)
    monkeypatch.setattr(stores, "_MOST_NODE_BYTES", 1 << 20)
    swollen = bytes(12) + b"\0\1" + bytes(cramjam.zstd.compress(bytes(2 << 20))) + bytes(4)
    (path / "manifest.ocdbt").write_bytes(swollen)
    with pytest.raises(tk.UnsupportedError, match="one part of it over 1,048,576"):
        tk.open(path)
    (path / "_METADATA").write_text("[" + "{}," * 2_000_001)
    with pytest.raises(tk.UnsupportedError, match="over 4,000,000 items"):
        tk.open(path)


def test_random_keys_keep_their_generator(path):
    jax = pytest.importorskip("jax")
    keys = {"a": jax.random.key(1), "b": jax.random.split(jax.random.key(2, impl="rbg"))}
    impls = {"a": "threefry2x32", "b": "PRNGSpec('rbg')"}
    write_tree(path, {name: Key(jax.random.key_data(key), impls[name]) for name, key in keys.items()})
    assert all((key == keys[name]).all() for name, key in tk.load(path, framework="jax").items())


def test_none_stands_for_an_empty_state_after_a_conversion_too(path, tmp_path):
    optax = pytest.importorskip("optax")
    write_tree(path, {"opt": [{"trace": {"w": GRID}}, None]})
    for target in ("own", "flat.safetensors", "torch.pt"):
        assert main(["convert", str(path), str(tmp_path / target)]) == 0
        state = {"opt": optax.sgd(0.1, momentum=0.9).init({"w": GRID})}
        tk.restore(tmp_path / target, state).assert_consumed()
        assert_same(np.asarray(state["opt"][0].trace["w"]), GRID)
        assert state["opt"][1] == optax.EmptyState()


@pytest.mark.processes
def test_without_tensorstore_with_an_old_one_and_after_a_fork(path, tmp_path):
    write_tree(path, {"w": GRID})
    code = """
        import os, sys, warnings
        import tensorkeep as tk
        warnings.simplefilter("ignore")

        def attempt():
            try:
                print(tk.load(sys.argv[1])["w"].sum(), flush=True)
            except tk.UnsupportedError as error:
                print(error, flush=True)

        sys.modules["tensorstore"] = None
        attempt()
        del sys.modules["tensorstore"]
        sys.path.insert(0, sys.argv[2])
        attempt()
        del sys.path[0]
        attempt()
        if not os.fork():
            attempt()
            os._exit(0)
        print(os.wait()[1], {"orbax", "jax"} & set(sys.modules))
    """
    (installed := tmp_path / "old" / "tensorstore-0.1.9.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: tensorstore\nVersion: 0.1.9\n")
    absent, old, read, forked, end = run_python(code, path, installed.parent).stdout.splitlines()
    assert old.endswith("or later, and this is 0.1.9. Upgrade it.")
    assert "pip install 'tensorkeep[orbax]'" in absent
    assert (read, "'spawn'" in forked, end) == (str(GRID.sum()), True, "0 set()")
