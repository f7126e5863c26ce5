"""Reads Keras's HDF5 weights: alone, in shards under a JSON index, or in a zip file with the config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.formats.common import documents, limits
from tensorkeep.formats.common.archive import Archive, is_zip, member_names
from tensorkeep.formats.common.blobs import Blob, Crc
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.tensors import BlobTensor
from tensorkeep.storage import FileReader
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.entry import Spec
from tensorkeep.tree.nodes import Branch
from tensorkeep.tree.stored import StoredCheckpoint

if TYPE_CHECKING:
    from tensorkeep.formats.hdf5.file import Hdf5File

FORMAT = "keras"

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WEIGHTS, _PICKLED_WEIGHTS = "model.weights.h5", "model.weights.npz"
_ASSETS = "assets"
_DESCRIPTIONS = ("config.json", "metadata.json")
_PICKLED = "its weights are pickles in model.weights.npz. Save it again with Keras's default weights format"

_Contents = tuple[Branch, dict[str, str]]  # the tree and the metadata


def recognises(at: Location) -> bool:
    """Says whether the path is an HDF5 file, an index of shards, a `.keras` file or an unpacked one."""
    if at.names is not None:
        return bool(_weights_in(at.names))
    if is_zip(at):
        members = set(member_names(at))
        return _WEIGHTS in members or _PICKLED_WEIGHTS in members or members.issuperset(_DESCRIPTIONS)
    if at.head is None:
        return False
    with closing(at.open()) as file:
        return _is_index(at) or _signature_offset(file) is not None


def _weights_in(names: list[str]) -> list[str]:
    """Returns the names in a folder's listing that each stand for a whole set of weights."""
    whole = [name for name in names if name in (_WEIGHTS, _PICKLED_WEIGHTS)]
    return whole[:1] + [name for name in names if name.endswith(".weights.json") and name[0] != "."]


def _is_index(at: Location) -> bool:
    head = (at.head or b"").lstrip()
    return head.startswith(b"{") and (b'.weights.h5"' in head or at.name.endswith(".weights.json"))


def _signature_offset(file: File | FileReader) -> int | None:
    """Returns where the HDF5 data begins, if anywhere.

    A user block may come first, of 512 bytes or any greater power of two.
    """
    offset = 0
    while offset + len(_SIGNATURE) <= file.size:
        if file.read(offset, len(_SIGNATURE)) == _SIGNATURE:
            return offset
        offset = max(512, 2 * offset)
    return None


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens the weights. The config and the version of Keras become the metadata."""
    files = Files(at, FORMAT)
    files.unchecked = "outside a .keras file, HDF5 has no checksum that covers everything"
    with files.parsing():
        if at.names is not None:
            return files.source(*_folder(files, at, at.names))
        root, metadata = _archive(files, at) if is_zip(at) else _weights(files, at)
        return files.source(root, metadata)


def _hdf5(files: Files, raw: Blob, crc: Crc | None = None) -> Hdf5File:
    """Opens bytes as HDF5, or raises an error that says how to install h5py."""
    try:
        import h5py  # noqa: F401
    except ImportError:
        raise UnsupportedError(
            f"Reading {files.at} needs the package h5py. Install it with `pip install 'tensorkeep[keras]'`."
        ) from None
    from tensorkeep.formats.hdf5.file import Hdf5File

    return Hdf5File(files, raw, crc)


def _weights(files: Files, at: Location) -> _Contents:
    return _shards(files, at) if _is_index(at) else _single(files, at)


def _single(files: Files, at: Location) -> _Contents:
    file = files.open(at)
    start = _signature_offset(file)
    if start is None:
        raise Damage(f"{at.name} is cut short, or is no HDF5 file")
    # Versions of libhdf5 disagree on whether offsets count a user block, so it is never shown one.
    return _hdf5(files, Blob(file, start, file.size - start)).contents()


def _shards(files: Files, at: Location) -> _Contents:
    """Reads the shards that an index names, and merges them into one tree."""
    index = files.open(at)
    groups_in: dict[str, list[str]] = {}
    for group, names in documents.parsed(Blob(index, 0, index.size), at.name)["weight_map"].items():
        for name in names if type(names) is list else [names]:
            groups_in.setdefault(name, []).append(group)
    root = Branch("dict", {})
    for name, groups in groups_in.items():
        shard, _ = _single(files, at.named(name))
        for group in groups:
            if not _has_weights(shard, group):
                raise Damage(f"{at.name} says that {name} has {group!r}, and it does not")
        _merge(root, shard, "", set())
    return root, {}


def _has_weights(node: Any, path: str) -> bool:
    """Says whether `path` leads to a dataset, or to a group that is not empty."""
    for name in filter(None, path.split("/")):
        node = node.children.get(name) if isinstance(node, Branch) else None
    return bool(node.children) if isinstance(node, Branch) else node is not None


def _merge(whole: Branch, part: Branch, path: str, merged: set[Branch]) -> None:
    """Adds a shard's tree to `whole`. `merged` collects its branches, so that a loop of links is noticed."""
    if part in merged:
        raise UnsupportedError(f"{path!r} is a link to a group that is spread over shards")
    merged.add(part)
    for name, child in list(part.children.items()):
        present = whole.children.get(name)
        if present is None:
            whole.children[name] = child
        elif isinstance(present, Branch) and isinstance(child, Branch):
            _merge(present, child, f"{path}{name}/", merged)
        else:
            raise Damage(f"two shards have {path + name!r}")


def _folder(files: Files, at: Location, names: list[str]) -> _Contents:
    """Reads an unpacked `.keras` file, or a folder with one index of shards."""
    found = _weights_in(names)
    if len(found) > 1:
        raise UnsupportedError(f"{at} has several sets of weights: {first_few(found)}. Give the path of one.")
    if found == [_PICKLED_WEIGHTS]:
        raise UnsupportedError(_PICKLED)
    root, metadata = _weights(files, at.inside(found[0]))
    beside = {name: files.open(at.inside(name)) for name in _DESCRIPTIONS if name in names}
    return root, metadata | _descriptions({name: Blob(file, 0, file.size) for name, file in beside.items()})


def _archive(files: Files, at: Location) -> _Contents:
    """Reads a `.keras` file, whose zip checksums cover everything."""
    members = Archive(files.open(at)).members
    for member in members.values():
        member.check()
    if _WEIGHTS not in members:
        raise UnsupportedError(_PICKLED) if _PICKLED_WEIGHTS in members else Damage(f"{_WEIGHTS} is missing")
    member = members.pop(_WEIGHTS)
    weights = _hdf5(files, member.unchecked(), member.crc)
    if member.is_compressed:  # Listing it would inflate nearly all of it anyway.
        weights.check_all()
    root, _ = weights.contents()
    _add_assets(files, root, members)
    files.unchecked = None
    files.further_checks.append(weights.check_all)
    files.further_checks += [partial(other.read, 0, 0) for other in members.values()]
    return root, _descriptions({name: members[name] for name in _DESCRIPTIONS if name in members})


def _add_assets(files: Files, root: Branch, members: Mapping[str, Blob]) -> None:
    """Adds each asset as bytes, beside its layer's weights, as in `layers/lookup/assets/vocabulary.txt`."""
    added: dict[Branch, Branch] = {}
    for name, member in members.items():
        folder, *steps = name.split("/")
        if folder != _ASSETS or not steps:
            continue
        owner = root
        while len(steps) > 1 and isinstance(inner := owner.children.get(steps[0]), Branch):
            owner, steps = inner, steps[1:]
        if owner not in added and _ASSETS not in owner.children:
            added[owner] = Branch("dict", {})
        if owner in added:
            spec = Spec(np.dtype(np.uint8), (member.size,))
            added[owner].children["/".join(steps)] = BlobTensor(files, spec, member)
    for owner, assets in added.items():
        owner.children[_ASSETS] = assets


def _descriptions(blobs: dict[str, Blob]) -> dict[str, str]:
    """Returns the metadata: each file's text by name, and the version, named as in an old `.h5` file."""
    for name, blob in blobs.items():
        limits.check_header(blob.size, name)
    texts = {name: blob.read().decode() for name, blob in blobs.items()}
    record = json.loads(texts.get("metadata.json", "{}"))
    version = record.get("keras_version") if type(record) is dict else None
    return texts | ({"keras_version": version} if type(version) is str else {})
