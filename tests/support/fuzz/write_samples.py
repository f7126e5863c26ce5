"""Has the real tools write the small files in `samples`, from which all fuzzing starts.

The files are committed, so that fuzzing imports no framework. Run this only to change them.
"""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import io
import json
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import uuid
import zipfile

import ml_dtypes
import numpy as np

import tensorkeep as tk

HERE = pathlib.Path(__file__).resolve().parent
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
RECORDS = np.zeros(2, [("a", "<i2"), ("b", ">f4", (2,))])
FLAT = {"net/w": GRID, "net/b": np.ones(2, np.int8), "none": np.zeros((0, 2)), "step": np.array(3)}
Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")


def save_shard(rank, path):
    rows = tk.Shard(GRID[:, 2 * rank : 2 * rank + 2].copy(), (0, 2 * rank), GRID.shape)
    own = tk.PerRank({"seen": np.arange(rank + 1), "rank": rank})
    tk.save(path, {"split": rows, "own": own, "same": GRID}, distributed=True)


def write_native():
    sys.path.insert(0, str(HERE.parent))
    import torch
    from ranks import on_ranks

    values = [None, 2**70, float("nan"), 1j, b"b", "\udc80", (1, 2), {3}, pathlib.Path("a"), np.float16(1)]
    tk.save("values", {"values": values, (1, 2): Colour.RED, "type": np.dtype("f4")}, metadata={"a": 1})
    arrays = [GRID, GRID, GRID.astype(">f8"), RECORDS, np.array(["a", "bc"], object), np.zeros(1, "M8[s]")]
    tk.save("arrays", arrays)
    holders = [collections.deque([GRID], 2), collections.defaultdict(list), collections.Counter("a")]
    holders += [Point(GRID[0], 1), np.random.default_rng(0), holders]
    tk.save("holders", holders)
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9)
    net(torch.ones(2)).backward()
    optimizer.step()
    tk.save("torch", {"net": net, "optimizer": optimizer, "sparse": torch.eye(2).to_sparse()})
    on_ranks(2, save_shard, os.path.abspath("ranks"))


def write_flat():
    import safetensors.numpy

    safetensors.numpy.save_file(FLAT, "model.safetensors", {"format": "np"})
    tk.save("shards", FLAT, format="huggingface", max_shard_bytes=48)
    np.save("columns.npy", np.asfortranarray(GRID.astype(">f4")))
    np.save("records.npy", RECORDS)
    np.savez("stored.npz", w=GRID, text=np.array(["a", "bc"]), objects=np.array([None]))
    np.savez_compressed("deflated.npz", w=GRID.T, step=3)


def write_torch():
    import torch

    grid = torch.from_numpy(GRID)
    net = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(1))
    states = {
        "views": [grid, grid.T, grid[1:, ::2], grid[0].expand(2, 4), grid.bfloat16(), (grid * 1j).conj()],
        "compound": [
            grid.to_sparse(),
            grid.to_sparse_csr(),
            torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8),
            torch.quantize_per_channel(grid, torch.ones(3), torch.zeros(3).long(), 0, torch.quint8),
            torch.empty(2, device="meta"),
            grid.to(torch.float8_e4m3fn),
        ],
        "state": {"net": net.state_dict(), "optimizer": torch.optim.Adam(net.parameters()).state_dict()},
        "module": net[0],
        "numpy": [GRID.T, RECORDS, np.float32(1), np.array(["a", None]), np.random.default_rng(0)],
        "values": [
            *(
                2**70,
                1j,
                b"b",
                bytearray(2),
                {1},
                frozenset([2]),
                range(3),
                slice(1),
                Point(1, 2),
                Colour.RED,
            ),
            *(collections.Counter("a"), collections.defaultdict(list, a=[]), collections.deque([1], 2)),
            *(argparse.Namespace(a=1), pathlib.PurePosixPath("a"), datetime.datetime(2020, 1, 2)),
            *(datetime.timedelta(1), decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=1)),
            *(torch.Size([1]), torch.device("cpu"), torch.int8, {(1, 2): 3}),
        ],
    }
    for name, state in states.items():
        torch.save(state, f"{name}.pt")
    for name in ("numpy", "values"):
        torch.save(states[name], f"{name}-5.pt", pickle_protocol=5)
    torch.save(states["views"], "legacy.pt", _use_new_zipfile_serialization=False)


def save_with_dcp(rank, folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.chdir(folder)  # the path is recorded
    mesh = init_device_mesh("cpu", (2,))
    state = {f"by{axis}": distribute_tensor(torch.from_numpy(GRID), mesh, [Shard(axis)]) for axis in (0, 1)}
    dcp.save(state, checkpoint_id="ranks")


def write_dcp():
    sys.path.insert(0, str(HERE.parent))
    import torch
    import torch.distributed.checkpoint as dcp
    from ranks import on_ranks

    state = {"state": {0: {"m": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
    dcp.save(state, checkpoint_id="nested", no_dist=True)
    on_ranks(2, save_with_dcp, os.getcwd())


def write_tensorflow():
    import tensorflow as tf

    net = tf.Module()
    net.w, net.words = tf.Variable(GRID), tf.Variable(["a", "bc"])
    net.parts = [net.w, {"a/b": tf.Variable(True)}]
    optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
    optimizer.apply_gradients([(tf.ones_like(net.w), net.w)])
    root = tf.train.Checkpoint(net=net, optimizer=optimizer)
    tf.train.CheckpointManager(root, "objects", 1).save()

    arrays = [
        GRID[:1],
        GRID[1:],
        np.array([b"a", b"bc"], object),
        np.array([-1, 300]),
        np.ones(2, np.float16),
    ]
    named = {
        "tensor_names": ["w", "w", "words", "numbers", "halves"],
        "tensors": [tf.constant(array) for array in arrays],
    }
    slices = ["3 4 0,1:-", "3 4 1,2:-", "", "", ""]
    os.mkdir("v1")
    tf.raw_ops.SaveSlices(
        filename="v1/ckpt",
        tensor_names=named["tensor_names"],
        shapes_and_slices=slices,
        data=named["tensors"],
    )
    tf.raw_ops.SaveV2(prefix="names/ckpt", shape_and_slices=slices, **named)
    tf.train.Checkpoint(data=iter(tf.data.Dataset.range(2))).write("variant/ckpt")


def write_flax():
    from flax import serialization

    tree = {"net": {"w": GRID, "b": np.ones(2, ml_dtypes.bfloat16)}, "all": [1, 0.5, None, "a", b"b", 1j]}
    pathlib.Path("tree.msgpack").write_bytes(serialization.msgpack_serialize(tree | {"step": np.int32(3)}))
    serialization.MAX_CHUNK_SIZE = 20
    pathlib.Path("chunks.msgpack").write_bytes(serialization.to_bytes({"kernel": GRID, "pair": (1, 2)}))


def write_keras():
    import h5py

    for version in ("earliest", "latest"):
        with h5py.File(f"plain-{version}.h5", "w", libver=version) as file:
            file.update({"net/w": GRID, "soft": h5py.SoftLink("/net"), "half": np.ones(2, "V2")})
            file.attrs["keras_version"], file["half"].attrs["dtype"] = "3.0.0", "bfloat16"
        with h5py.File(f"decoded-{version}.h5", "w", libver=version) as file:
            file.create_dataset("w", data=GRID, chunks=(2, 3), compression="gzip", shuffle=True)
            file.update(words=["a", "bc"], records=RECORDS)
    with h5py.File("lzf.h5", "w") as file:
        file.create_dataset("w", data=np.arange(64, dtype=np.int16) // 8, compression="lzf", fletcher32=True)
    os.mkdir("shards")
    with h5py.File("shards/net_00000.weights.h5", "w") as file:
        file["vars/0"] = GRID
    index = {"weight_map": {"/vars": ["net_00000.weights.h5"]}}
    pathlib.Path("shards/net.weights.json").write_text(json.dumps(index))
    with zipfile.ZipFile("model.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.0.0"}')
        archive.writestr("config.json", "{}")
        archive.write("shards/net_00000.weights.h5", "model.weights.h5")


def write_orbax():
    sys.path.insert(0, str(HERE.parent))
    import orbax_files

    tree = {"w": GRID, "more": [orbax_files.Key(np.ones(2, np.uint32)), None, {}], "name": "a", "step": 3}
    chunks = {"w": (2, 2)}
    items = {"state": tree, "config": orbax_files.Json({"rate": [0.1, {"a": None}]})}
    orbax_files.write_step(pathlib.Path("step"), items, chunks=chunks, config={"compression": None})
    orbax_files.write_tree(pathlib.Path("plain"), tree, chunks=chunks, ocdbt=False)
    old = {"ocdbt": False, "zarr3": True, "omits_zeros": True}
    orbax_files.write_tree(pathlib.Path("shards"), {"w": GRID}, chunks={"w": (4, 4)}, inner=chunks, **old)
    orbax_files.write_aggregate(pathlib.Path("old"), {"w": GRID, "b": (GRID[0], None), "step": 3}, {"w"})


def write_pickles():
    import flax
    import jax
    import optax
    import torch
    from flax import nnx

    params = flax.core.freeze({"w": jax.numpy.ones(2, "bfloat16")})
    state = [params, optax.adam(0.1).init(params), jax.random.key(0), nnx.State({"a": nnx.Param(GRID)})]
    pathlib.Path("jax.pkl").write_bytes(pickle.dumps(state))
    np.save("dict.npy", {"conv": [GRID, GRID[0]]})
    np.savez("objects.npz", ragged=np.array([GRID, None], object), names=np.array(["a"], object))
    torch.save({"w": torch.ones(2)}, part := io.BytesIO())
    with zipfile.ZipFile("agent.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", json.dumps({"gamma": 0.9, "space": {"shape": [2]}}))
        archive.writestr("policy.pth", part.getvalue())


def write_run():
    rules = {"keep_last": 2, "keep_best": tk.Best("loss"), "keep_every_hours": 1, "keep_every_steps": 1}
    with tk.CheckpointManager("run", background=False, **rules) as manager:
        for step in (1, 2):
            manager.save(step, {"step": step}, metrics={"loss": 1 / step})
        for _ in range(2):  # the second branch replaces all of the first
            manager.resume({"step": 0}, step=1)
            manager.save(2, {"step": 2}, metrics={"loss": 2})
    for folder in pathlib.Path("run").glob("step-00000002*"):
        if "branch-2" not in folder.name:
            shutil.rmtree(folder)
    tk.report_metrics("run", 1, {"loss": float("inf"), "count": 3})
    with tk.RunLog("log") as log:
        log.add_summary({"loss": 0.5, "note": "text"}, 1)
        log.add_summary({"loss": 0.25}, 2)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        shutil.rmtree(folder := HERE / "samples" / sys.argv[1], ignore_errors=True)
        folder.mkdir(parents=True)
        os.chdir(folder)
        globals()[f"write_{folder.name}"]()
    else:  # each framework in a process of its own
        for name in [name[6:] for name in globals() if name.startswith("write_")]:
            subprocess.run([sys.executable, __file__, name], check=True)
