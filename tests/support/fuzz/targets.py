"""What is fuzzed. A target is a list of cases, and a case is some bytes that stand for a folder of files.

Where a checksum would stop every mutation at the door, the case seals the mutated bytes again.
"""

import io
import itertools
import re
import struct
import time
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import cramjam
import numpy as np
import tensorflow_files

import tensorkeep as tk
from tensorkeep.formats.tensorflow import messages, wire
from tensorkeep.formats.tensorflow.table import build_table
from tensorkeep.native.checks import checksum
from tensorkeep.run.log.event_file import read_events
from tensorkeep.run.log.history import History
from tensorkeep.steps import leases, pruning
from tensorkeep.steps.folder import open_run
from tensorkeep.storage import locate

SAMPLES = Path(__file__).with_name("samples")
_APART = b"\n\xfe\xfd\n"  # between the parts of one case's bytes


def read_checkpoint(path):
    """Goes on after each refusal, since a later call may take another way through the reader."""
    with tk.open(path) as source:
        refusals = []
        calls = [partial(tk.verify, source), partial(tk.load, source)]
        calls += [partial(_read_entry, source, key) for key in itertools.islice(source, 8)]
        for call in calls:
            try:
                call()
            except tk.CheckpointError as error:
                refusals.append(error)
        return refusals


def _read_entry(source, key):
    entry = source[key]
    if entry.is_tensor and entry.shape:
        entry[1:2]
    else:
        entry.read()


def read_run(path):
    """As `prune` and a follower do."""
    run = open_run(locate(path))
    pruning.removals(run, None, (), ())
    leases.leased_from(run.folder, time.time())
    tk.verify(path)
    tk.open(path, step="best").close()


def read_log(path):
    History(locate(path)).overlapping({b"loss"}, 1)


class Case(NamedTuple):
    sample: bytes
    files: Callable[[bytes], dict[str, bytes]]
    path: str = ""  # of what is opened, in the folder
    read: Callable[[Path], object] = read_checkpoint


def _files(folder):
    paths = sorted(path for path in (SAMPLES / folder).rglob("*") if path.is_file())
    return {path.relative_to(SAMPLES / folder).as_posix(): path.read_bytes() for path in paths}


def _name(files, part):
    return next(name for name in files if part in name)


def _one_of(files, name, path="", seal=bytes, read=read_checkpoint):
    return Case(files[name], lambda data: files | {name: seal(data)}, path, read)


def _alone(folder, pattern):
    paths = sorted((SAMPLES / folder).glob(pattern))
    return [_one_of({path.name: path.read_bytes()}, path.name, path.name) for path in paths]


def _joined(parts):
    return _APART.join(itertools.chain(*parts.items()))


def _parted(data):
    parts = data.split(_APART)
    return dict(zip(parts[::2], parts[1::2], strict=False))


def _zip(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name.decode(errors="replace")), content)
    return data.getvalue()


def _members(path):
    with zipfile.ZipFile(SAMPLES / path) as archive:
        return {name.encode(): archive.read(name) for name in archive.namelist()}


def _all_members(path):
    return Case(_joined(_members(path)), lambda data: {"file": _zip(_parted(data))}, "file")


def _one_member(path, suffix):
    members = _members(path)
    name = _name(members, suffix)
    return Case(members[name], lambda data: {"file": _zip(members | {name: data})}, "file")


def _sealed_json(data):
    return b'{"checksum":"%s",' % checksum(data[47:]).hex().encode() + data[47:]


def _own_checkpoint(folder):
    files = _files(folder)
    indexes = [name for name in files if name.endswith(".index.json")]

    def sealed(data):
        manifest, *contents = data.split(_APART)
        for name, content in zip(indexes, contents, strict=False):
            old, new = (
                b'"size":%d,"checksum":"%s"' % (len(each), checksum(each).hex().encode())
                for each in (files[name], content)
            )
            manifest = manifest.replace(old, new)
        return files | {"manifest.json": _sealed_json(manifest), **dict(zip(indexes, contents, strict=False))}

    return Case(_APART.join(files[name] for name in ["manifest.json", *indexes]), sealed)


def native():
    return [_own_checkpoint(folder) for folder in sorted((SAMPLES / "native").iterdir())]


def flat():
    def framed(header):
        return {"file": struct.pack("<Q", len(header)) + header + whole[end:]}

    whole, shards = _files("flat")["model.safetensors"], _files("flat/shards")
    end = 8 + int.from_bytes(whole[:8], "little")
    return [
        *_alone("flat", "*.*"),
        Case(whole[8:end], framed, "file"),
        *(_one_of(shards, _name(shards, part)) for part in ("index", "00001-of")),
        _all_members("flat/stored.npz"),
    ]


def torch():
    zipped = [path for path in sorted((SAMPLES / "torch").iterdir()) if path.name != "legacy.pt"]
    return [
        *(_one_member(path, b"data.pkl") for path in zipped),
        _all_members("torch/views.pt"),
        *_alone("torch", "views.pt"),
        *_alone("torch", "legacy.pt"),
    ]


def dcp():
    nested, ranks = _files("dcp/nested"), _files("dcp/ranks")
    return [_one_of(nested, ".metadata"), _one_of(ranks, ".metadata"), _one_of(nested, "__0_0.distcp")]


def _blocks(table):
    """The offset and size of each block of a whole table: its entries, a spare one, and the listing."""
    at, numbers = 0, []
    while len(numbers) < 4:
        number, at = wire.read_varint(table[-48:], at)
        numbers.append(number)
    return [(0, numbers[0] - 5), tuple(numbers[:2]), tuple(numbers[2:])]


def _sealed_table(blocks, data):
    table = bytearray(data)
    for offset, size in blocks:
        end = offset + size + 1
        table[end : end + 4] = struct.pack("<I", wire.mask(wire.crc32c(data[offset:end])))
    return bytes(table)


def _entries(table):
    block = table[: _blocks(table)[0][1]]
    if table[len(block)]:
        block = bytes(cramjam.snappy.decompress_raw(block))
    entries, key, at = {}, b"", 0
    while at < len(block) - 4 - 4 * int.from_bytes(block[-4:], "little"):
        shared, at = wire.read_varint(block, at)
        unshared, at = wire.read_varint(block, at)
        size, at = wire.read_varint(block, at)
        key, at = key[:shared] + block[at : at + unshared], at + unshared + size
        entries[key] = block[at - size : at]
    return entries


def _table_cases(files, name):
    return [
        _one_of(files, name, seal=partial(_sealed_table, _blocks(files[name]))),
        Case(_joined(_entries(files[name])), lambda data: files | {name: build_table(_parted(data))}),
    ]


def _object_graph(files):
    index, shard, key = _name(files, ".index"), _name(files, ".data"), tensorflow_files.GRAPH.encode()
    entries = _entries(files[index])
    record = messages.Record.FromString(entries[key])
    size, _ = wire.read_varint(files[shard], record.offset)

    def sealed(graph):
        array = np.array(graph, object)
        data, crc = tensorflow_files.stored(array, "little")
        new = tensorflow_files.record(
            array, offset=len(files[shard]), size=len(data), checksum=wire.mask(crc)
        )
        return files | {
            index: build_table(entries | {key: new.SerializeToString()}),
            shard: files[shard] + data,
        }

    return Case(files[shard][record.offset : record.offset + record.size][-size:], sealed)


def tensorflow():
    objects, names, variant, v1 = (
        _files(f"tensorflow/{each}") for each in ("objects", "names", "variant", "v1")
    )
    return [
        *(
            case
            for files in (objects, names, variant)
            for case in _table_cases(files, _name(files, ".index"))
        ),
        *(case._replace(path="ckpt") for case in _table_cases(v1, "ckpt")),
        *(_one_of(files, _name(files, ".data")) for files in (names, variant)),
        _object_graph(objects),
        _one_of(objects, "checkpoint"),
    ]


def flax():
    return _alone("flax", "*")


def _sealed_node(size, data):
    """A node keeps its size, since its parent has recorded that."""
    body = data[: size - 4].ljust(size - 4, b"\0")
    return body + struct.pack("<I", wire.crc32c(body))


def orbax():
    step, plain, shards, old = (_files(f"orbax/{each}") for each in ("step", "plain", "shards", "old"))
    node = max((name for name in step if name.startswith("state/d/")), key=lambda name: len(step[name]))
    return [
        *(_one_of(step, name) for name in ("_CHECKPOINT_METADATA", "state/_METADATA", "config/metadata")),
        *(
            _one_of(step, name, seal=partial(_sealed_node, len(step[name])))
            for name in ("state/manifest.ocdbt", node)
        ),
        *(
            _one_of(plain, name)
            for name in ("w/.zarray", "w/0.0", "_strings.json", "array_metadatas/process_0")
        ),
        *(_one_of(shards, name) for name in ("w/zarr.json", "w/c/0/0")),
        _one_of(old, "checkpoint"),
    ]


def pickles():
    return [
        *_alone("pickles", "*"),
        _all_members("pickles/objects.npz"),
        _all_members("pickles/agent.zip"),
        _one_member("pickles/agent.zip", b"data"),
    ]


def keras():
    return [
        *_alone("keras", "*.*"),
        _one_of(_files("keras/shards"), "net.weights.json"),
        _all_members("keras/model.keras"),
    ]


def _event_file(data):
    def checked(part):
        return part + struct.pack("<I", wire.mask(wire.crc32c(part)))

    return b"".join(checked(struct.pack("<Q", len(event))) + checked(event) for event in data.split(_APART))


def _renamed(files, data):
    """The names of leases and of steps are all that they say. Each line is that of a copy of the latest."""
    manifest = files[_name(files, "at-2/manifest.json")]
    names = [re.sub(r"[^\w-]", "", line, flags=re.ASCII)[:200] for line in data.decode("latin-1").split("\n")]
    for name in filter(None, names[:8]):
        files = files | (
            {f"{name}/manifest.json": manifest} if "step" in name else {f"{leases.FOLDER}/{name}": b""}
        )
    return files


def run():
    files, log = _files("run/run"), _files("run/log")
    (name,) = log
    events = [event.SerializeToString() for event in read_events(locate(SAMPLES / "run/log"), name)]
    sealed = [name for name in files if name.endswith(".json") and "index" not in name]
    names = b"from-0-1-until-99999999999999-0123456789abcdef\n" + _name(files, "at-2").split("/")[0].encode()
    return [
        *(_one_of(files, name, seal=_sealed_json, read=read_run) for name in sealed),
        Case(names, partial(_renamed, files), read=read_run),
        _one_of(log, name, read=read_log),
        Case(_APART.join(events), lambda data: {name: _event_file(data)}, read=read_log),
    ]


TARGETS = {
    each.__name__: cache(each)
    for each in (native, flat, torch, dcp, tensorflow, flax, orbax, pickles, keras, run)
}
