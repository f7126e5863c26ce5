"""Writes folders as Orbax lays them out. tensorstore writes the arrays, as it does for Orbax."""

import json
from typing import Any, NamedTuple

import numpy as np
import pytest

HANDLERS = "orbax.checkpoint._src.handlers."
EMPTY = {type(None): "None", dict: "Dict", list: "List", tuple: "Tuple"}


class Json(NamedTuple):
    value: Any


class Key(NamedTuple):
    data: Any
    impl: str = "threefry2x32"


def kvstore(path, ocdbt=True, config=None):
    ts = pytest.importorskip("tensorstore")
    spec = {"driver": "file", "path": f"{path}/"}
    spec = (
        {"driver": "ocdbt", "base": spec, "config": {"max_inline_value_bytes": 1024} | (config or {})}
        if ocdbt
        else spec
    )
    return ts.KvStore.open(spec, context=ts.Context({"file_io_sync": False})).result()


def write_array(store, name, array, chunk=None, inner=None, zarr3=False, omits_zeros=False, **metadata):
    """`metadata` is zarr's, but for `part`, which is the index of all that is to be written."""
    ts = pytest.importorskip("tensorstore")
    part = metadata.pop("part", ...)
    chunk = list(chunk or [max(1, length) for length in array.shape])
    if zarr3:
        little = {"name": "bytes", "configuration": {"endian": "little"}}
        options = {"chunk_shape": list(inner or chunk), "codecs": [little, {"name": "zstd"}]}
        options["index_codecs"] = [little, {"name": "crc32c"}]
        usual = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "codecs": [{"name": "sharding_indexed", "configuration": options}],
        }
    else:
        usual = {"chunks": chunk, "compressor": {"id": "zstd"}}
    spec = {"driver": "zarr3" if zarr3 else "zarr", "metadata": usual | metadata}
    spec["store_data_equal_to_fill_value"] = not omits_zeros
    opened = ts.open(spec, kvstore=store / f"{name}/", create=True, dtype=array.dtype, shape=array.shape)
    opened.result()[part].write(array[part]).result()


def _leaves(tree, path=()):
    if type(tree) is dict and tree:
        for name, child in tree.items():
            yield from _leaves(child, (*path, {"key": str(name), "key_type": 2}))
    elif type(tree) in (list, tuple) and tree:
        for number, child in enumerate(tree):
            yield from _leaves(child, (*path, {"key": str(number), "key_type": 1}))
    else:
        yield path, tree


def write_tree(path, tree, *, ocdbt=True, chunks=None, inner=None, config=None, **options):
    """`chunks` and `inner` have shapes by name. `options` are those of `write_array`."""
    path.mkdir(parents=True, exist_ok=True)
    store, records, strings, keys = kvstore(path, ocdbt, config), {}, {}, []
    ts = pytest.importorskip("tensorstore")
    staged = ts.KvStore.open("memory://").result()
    for steps, leaf in _leaves(tree):
        names = tuple(step["key"] for step in steps)
        name, kind = ".".join(names), EMPTY.get(type(leaf))
        if type(leaf) is str:
            kind, strings[name] = "string", leaf
        elif kind is None:
            kind = {np.ndarray: "np.ndarray", Key: "jax.Array"}.get(type(leaf), "scalar")
            if type(leaf) is Key:
                keys.append({"param_name": name, "ext_metadata": {"random_key_impl": leaf.impl}})
                leaf = leaf.data
            shapes = ((each or {}).get(name) for each in (chunks, inner))
            write_array(staged, name, np.asarray(leaf), *shapes, **options)
        value = {"value_type": kind, "skip_deserialize": kind in EMPTY.values()}
        records[str(names)] = {"key_metadata": steps, "value_metadata": value}
    # In one commit. Several would leave nodes that nothing refers to, as many as the threads' timing gives.
    with ts.Transaction(atomic=ocdbt) as transaction:
        for key in staged.list().result():
            store.with_transaction(transaction)[key] = staged[key]
    record = {"tree_metadata": records, "use_zarr3": options.get("zarr3", False)}
    if not options.get("omits_zeros"):
        record |= {"use_ocdbt": ocdbt, "store_array_data_equal_to_fill_value": True}
    (path / "_METADATA").write_text(json.dumps(record))
    if strings:
        (path / "_strings.json").write_text(json.dumps(strings))
    if keys:
        (path / "array_metadatas").mkdir()
        listed = {"array_metadatas": [{"array_metadata": each} for each in keys]}
        (path / "array_metadatas" / "process_0").write_text(json.dumps(listed))


def write_step(path, items, *, is_committed=True, **options):
    handlers = {}
    for name, item in items.items():
        handlers[name] = HANDLERS + ("Json" if type(item) is Json else "Standard") + "CheckpointHandler"
        if type(item) is Json:
            (path / name).mkdir(parents=True)
            (path / name / ("metrics" if name == "metrics" else "metadata")).write_text(
                json.dumps(item.value)
            )
        else:
            write_tree(path / name, item, **options)
    times = {"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": 2 if is_committed else None}
    (path / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": handlers, **times}))


def write_aggregate(path, tree, apart, placeholder="PLACEHOLDER://{}".format):
    """Writes the file `checkpoint`, and a folder for each array whose name is in `apart`."""
    msgpack = pytest.importorskip("msgpack")

    def packed(item, names):
        name = ".".join(names)
        if name in apart:
            write_array(kvstore(path, ocdbt=False), name, item, compressor={"id": "gzip"})
            return placeholder(name)
        if type(item) is dict:
            return {key: packed(child, (*names, key)) for key, child in item.items()}
        if type(item) in (list, tuple):
            items = [packed(child, (*names, str(number))) for number, child in enumerate(item)]
            return items if type(item) is list else msgpack.ExtType(4, msgpack.packb(items))
        if type(item) is np.ndarray:
            return msgpack.ExtType(1, msgpack.packb((item.shape, item.dtype.name, item.tobytes())))
        return item

    path.mkdir(parents=True, exist_ok=True)
    (path / "checkpoint").write_bytes(msgpack.packb(packed(tree, ())))
