"""Hugging Face folders: one file of weights, or shards and a JSON index that says which has what."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorkeep.errors import CorruptError, UnsupportedError, first_few, warn
from tensorkeep.formats import safetensors
from tensorkeep.formats.kit import flat, limits
from tensorkeep.formats.kit.export import Export
from tensorkeep.formats.kit.files import MOST_OPEN_FILES, Damage, Files
from tensorkeep.formats.kit.location import Location
from tensorkeep.formats.registry import open_file
from tensorkeep.source.entry import Entry
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Branch, Tree, children_of
from tensorkeep.threads import run_tasks

FORMAT = "huggingface"
holds_metadata = safetensors.holds_metadata

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_STANDARD_NAMES = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\..*)?")
_OUR_SHARD = re.compile(r"model(-new\d+)?-\d{5}-of-\d{5}\.safetensors")

# The first pattern that any file matches decides. The standard names come in from_pretrained's order.
_WEIGHTS = [
    *map(re.escape, _STANDARD_NAMES),
    r"[^.]+\.safetensors",
    r"[^.].*\.safetensors\.index\.json",
    r"[^.].*\.index(\.\w+)?\.json",
    r"[^.].*\.safetensors",
    r"[^.]*(model|weights)[^.]*\.bin",
    r"[^.].*(model|weights).*\.bin|(model|weights|pytorch_model).*\.bin",
    r"flax_model\.msgpack",
    r"tf_model\.h5",
]


def recognises(at: Location) -> bool:
    if at.names is not None:
        return bool(_candidates(at.names) or _loose_shards(at.names) or _other_indexes(at))
    return _is_index(at)


def _is_index(at: Location) -> bool:
    head = (at.head or b"").removeprefix(b"\xef\xbb\xbf").lstrip()
    if b'.weights.h5"' in head or at.name.endswith(".weights.json"):  # Keras has such an index too
        return False
    # Any two of the three, so that one that has been spoilt by hand is still reported as an index.
    return head.startswith(b"{") + (b'"weight_map"' in head) + (".index." in at.name) >= 2


def _candidates(names: list[str]) -> list[str]:
    whole = [name for name in names if not _SHARD.fullmatch(name)]
    return next(filter(None, (list(filter(re.compile(each).fullmatch, whole)) for each in _WEIGHTS)), [])


def _loose_shards(names: list[str]) -> list[str]:
    return [name for name in names if _SHARD.fullmatch(name) and name.endswith((".safetensors", ".bin"))]


def _other_indexes(at: Location) -> list[str]:
    return [name for name in at.names or () if name.endswith(".json") and _is_index(at.inside(name))]


def _entry_point(at: Location) -> Location:
    if at.names is None:
        return at
    found = _candidates(at.names)
    if not found or found[0] not in _STANDARD_NAMES:
        # Shards may have any names, so an index comes before any file that it could be naming.
        indexes = _other_indexes(at)
        found = [name for name in found if name in indexes] or indexes or found
    if not found:
        raise CorruptError(
            f"{at} has the shards {first_few(_loose_shards(at.names), 3)}, but their index is missing. "
            "Copy or download the folder again."
        )
    if len(found) > 1:
        raise UnsupportedError(f"{at} has several sets of weights: {first_few(found)}. Give the path of one.")
    return at.inside(found[0])


class _Folder(Files):
    """The tensors stay those of their own files."""

    def __init__(self, at: Location) -> None:
        super().__init__(at, FORMAT)
        self.unchecked = None
        self._parts: dict[str, Source] = {}

    def part(self, at: Location) -> Source:
        if str(at) not in self._parts:
            if at.head is None:
                raise Damage(f"the shard {at.name} is missing")
            self._parts[str(at)] = source = open_file(at, excluding=FORMAT)
            self.on_close(source.close)
            assert isinstance(source._store, Files)
            if len(self._parts) > MOST_OPEN_FILES:
                source._store.let_go()
            self.further_checks.append(source._store.verify_quietly)
            self.time = max(self.time or 0, source._store.time or 0)
            self.unchecked = self.unchecked or source._store.unchecked
        return self._parts[str(at)]

    def locations(self) -> list[Location]:
        parts: list[Any] = [source._store for source in self._parts.values()]
        return [*super().locations(), *(at for part in parts for at in part.locations())]


def read(at: Location, step: int | None) -> Source:
    files, first = _Folder(at), _entry_point(at)
    with files.parsing():
        if not _is_index(first):
            only = files.part(first)
            return files.source(only._tree.root, only.metadata)
        index = files.open(first)
        limits.check_header(index.size, "its index")
        names: dict[str, Any] = json.loads(index.read(0, index.size))["weight_map"]
        shards = {name: files.part(first.named(name)) for name in dict.fromkeys(names.values())}
        entries: dict[str, Entry] = {}
        for key, name in names.items():
            if key not in shards[name]:
                raise Damage(f"{first.name} says that {name} has {key!r}, and it does not")
            entries[key] = shards[name][key]
        metadata: dict[Any, Any] = {}
        for name, shard in shards.items():
            metadata |= shard.metadata
            tied = (key for key, node in children_of(shard._tree.root).items() if isinstance(node, Entry))
            for key in {*shard, *map(str, tied)} - names.keys():  # from_pretrained loads those too
                if entries.setdefault(key, shard[key]) is not shard[key]:
                    raise Damage(f"{name} and another shard both have {key!r}, which the index lacks")
        ordered = {key: entries[key] for key in (*names, *sorted(entries.keys() - names.keys()))}
        return files.source(Branch("dict", ordered), metadata)


def write(at: Location, tree: Tree, metadata: dict[Any, Any], *, max_shard_bytes: int = 5 * 10**9) -> None:
    shards = flat.share_by_size(flat.table(tree, FORMAT, dotted=True), max_shard_bytes)
    if slashed := [name for shard in shards for name in shard if "/" in name]:
        warn(
            f"from_pretrained will not find {first_few(slashed, 3)}, since a model's names have dots. Save "
            "the module itself, or a source with rename('/', '.')."
        )
    contents = [safetensors.Contents(shard, metadata, FORMAT) for shard in shards]
    outputs: list[Any] = [None] * len(shards)

    def names_of(attempt: int) -> list[str]:
        stem = f"model-new{attempt}" if attempt else "model"
        return [f"{stem}-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]

    def index_for(names: Sequence[str]) -> bytes:
        size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
        homes = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        return json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2).encode()

    def write_shard(number: int) -> None:
        with export.create(contents[number].size) as output:
            contents[number].write(output)
        outputs[number] = output

    with Export(at.folder) as export:
        run_tasks([partial(write_shard, number) for number in range(len(shards))])
        # Readers prefer the single file to the index, so its arrival or its removal is the commit.
        if len(shards) == 1:
            kept: Sequence[str] = [_SINGLE]
            export.commit(outputs[0], _SINGLE)
            export.commit_bytes(index_for(kept), _INDEX)
        else:
            kept = export.commit_set(outputs, _INDEX, names_of, index_for)
        earlier = [name for name in at.folder.names() if _OUR_SHARD.fullmatch(name) or name == _SINGLE]
        export.remove(name for name in earlier if name not in kept)
