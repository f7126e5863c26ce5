"""Reads and writes Hugging Face folders: one file of weights, or shards with a JSON index."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from tensorkeep.errors import CorruptError, UnsupportedError, first_few
from tensorkeep.formats import model_export, pretrained, safetensors
from tensorkeep.formats.common import documents, flat
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.export import Export, single_file
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.model_export import ModelFolder
from tensorkeep.formats.registry import open_file
from tensorkeep.storage.open_files import MOST_OPEN_FILES, Damage
from tensorkeep.tree.entry import Entry
from tensorkeep.tree.nodes import Branch, Tree, children_of
from tensorkeep.tree.pretrained import ADAPTER_CONFIG, CONFIG
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.threads import run_tasks

FORMAT = "huggingface"
holds_metadata = safetensors.holds_metadata

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = f"{pretrained.ADAPTER}.safetensors"
_STANDARD_NAMES = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\..*)?")
_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})(?:\..*)?)")
_EXPORTED = re.compile(
    rf"({pretrained.TRANSFORMERS}|{pretrained.DIFFUSERS})"
    r"((-new\d+)?-\d{5}-of-\d{5}\.safetensors|\.safetensors(\.index\.json)?)"
)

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
    """Says whether this is a folder with weights, an index of shards, or an adapter beside its config."""
    if at.names is not None:
        return bool(_candidates(at.names) or _loose_shards(at.names) or _other_indexes(at))
    return _is_index(at) or pretrained.is_adapter(at)


def _is_index(at: Location) -> bool:
    head = (at.head or b"").removeprefix(b"\xef\xbb\xbf").lstrip()
    if b'.weights.h5"' in head or at.name.endswith(".weights.json"):  # Keras has such an index too.
        return False
    # Any two of the three signs will do, so that an index that has been spoilt by hand is still reported as
    # one.
    return head.startswith(b"{") + (b'"weight_map"' in head) + (".index." in at.name) >= 2


def _candidates(names: list[str]) -> list[str]:
    """Returns the files that match the first pattern of `_WEIGHTS` that any matches, shards excepted."""
    whole = [name for name in names if not _SHARD.fullmatch(name)]
    for pattern in _WEIGHTS:
        if found := list(filter(re.compile(pattern).fullmatch, whole)):
            return found
    return []


def _loose_shards(names: list[str]) -> list[str]:
    return [name for name in names if _SHARD.fullmatch(name) and name.endswith((".safetensors", ".bin"))]


def _other_indexes(at: Location) -> list[str]:
    return [name for name in at.names or () if name.endswith(".json") and _is_index(at.inside(name))]


def _entry_point(at: Location) -> Location:
    """Returns the index or the single file of weights. Raises unless the folder has exactly one."""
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
    """The store of a whole folder. Each shard is opened in its own format, and keeps its own store."""

    def __init__(self, at: Location) -> None:
        super().__init__(at, FORMAT)
        self.unchecked = None
        self._parts: dict[str, StoredCheckpoint] = {}

    def part(self, at: Location) -> StoredCheckpoint:
        """Opens a shard, once, and closes it together with the folder."""
        if str(at) not in self._parts:
            if at.head is None:
                raise Damage(f"the shard {at.name} is missing")
            self._parts[str(at)] = source = open_file(at, excluding=FORMAT)
            self.on_close(source.close)
            assert isinstance(source.store, Files)
            if len(self._parts) > MOST_OPEN_FILES:
                source.store.let_go()
            self.further_checks.append(source.store.verify_quietly)
            self.time = max(self.time or 0, source.store.time or 0)
            self.unchecked = self.unchecked or source.store.unchecked
        return self._parts[str(at)]

    def locations(self) -> list[Location]:
        parts: list[Any] = [source.store for source in self._parts.values()]
        return [*super().locations(), *(at for part in parts for at in part.locations())]


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens a folder or an index, and lists the tensors of all its shards."""
    files, first = _Folder(at), _entry_point(at)
    notes = pretrained.notes_for(first, is_alone=first is at)
    with files.parsing():
        if not _is_index(first):
            only = files.part(first)
            root = only.tree.root
            if notes and isinstance(root, Branch):
                root = Branch(root.kind, root.children, root.notes | notes)
            return files.source(root, only.metadata)
        index = files.open(first)
        contents = documents.parsed(Blob(index, 0, index.size), first.name)
        names: dict[str, Any] = contents["weight_map"]
        shards = {name: files.part(first.named(name)) for name in dict.fromkeys(names.values())}
        shards |= _omitted_shards(files, first, shards, contents.get("metadata"))
        entries: dict[str, Entry] = {}
        for key, name in names.items():
            if key not in shards[name]:
                raise Damage(f"{first.name} says that {name} has {key!r}, and it does not")
            entries[key] = shards[name][key]
        metadata: dict[Any, Any] = {}
        for name, shard in shards.items():
            metadata |= shard.metadata
            tied = (key for key, node in children_of(shard.tree.root).items() if isinstance(node, Entry))
            # `from_pretrained` also loads the tensors of a shard that the index does not list.
            for key in {*shard, *map(str, tied)} - names.keys():
                if entries.setdefault(key, shard[key]) is not shard[key]:
                    raise Damage(f"{name} and another shard both have {key!r}, which the index lacks")
        ordered = {key: entries[key] for key in (*names, *sorted(entries.keys() - names.keys()))}
        return files.source(Branch("dict", ordered, notes), metadata)


def _omitted_shards(
    files: _Folder, index: Location, named: dict[str, StoredCheckpoint], metadata: Any
) -> dict[str, StoredCheckpoint]:
    """Opens the shards that the index lacks, but that belong by its total size or the others' numbers."""
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    lacking = total - sum(shard.tree.size() for shard in named.values()) if type(total) is int else None
    if lacking == 0:
        return {}
    series: dict[tuple[str, str, int, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, named)):
        series.setdefault((match[1], match[3], len(match[2]), int(match[4])), set()).add(int(match[2]))
    omitted = {}
    for (start, end, digits, count), numbers in series.items():
        for number in range(count + 1):
            at = index.named(name := f"{start}{number:0{digits}}{end}")
            if number in numbers or name in named:
                continue
            # Some writers count from 0, up to the count or to one less.
            is_optional = number == 0 or (number == count and 0 in numbers)
            if at.head is not None or not is_optional:
                omitted[name] = files.part(at)
    if series or lacking is None or lacking < 0:
        return omitted
    # Many an index has a wrong total, so a file of any name belongs only if it makes up for just that.
    for name in Location(index.parent, "").names or ():
        if name not in named and name.endswith(".safetensors") and _data_size(index.beside(name)) == lacking:
            return {name: files.part(index.beside(name))}
    return {}


def _data_size(at: Location) -> int | None:
    """Returns the size of a safetensors file's tensors, or `None` for any other file."""
    if not safetensors.recognises(at):
        return None
    with closing(at.open()) as file:
        return file.size - 8 - int.from_bytes(file.read(0, 8), "little")


def is_exported(name: str) -> bool:
    """Says whether an export may replace or remove weights of this name."""
    return name == _ADAPTER or _EXPORTED.fullmatch(name) is not None


def write(
    at: Location,
    tree: Tree,
    metadata: dict[Any, Any],
    *,
    max_shard_bytes: int = 5 * 10**9,
    further: Mapping[str, bytes] | None = None,
) -> None:
    """Writes a model's folder, and then removes the weights of an earlier export.

    `further` has the contents of more files for it, by their paths.
    """
    folders = model_export.folders_for(at, tree, further or {})
    # Each checks its tensors, so that none is written if another is refused.
    for weights in [_Weights(each, metadata, max_shard_bytes) for each in folders]:
        _write_folder(weights)


class _Weights:
    """The safetensors files of one folder, which are first written under temporary names."""

    def __init__(self, folder: ModelFolder, metadata: dict[Any, Any], max_shard_bytes: int) -> None:
        self.folder = folder
        is_adapter = folder.stem == pretrained.ADAPTER  # peft reads no shards.
        self._shards = [folder.tensors] if is_adapter else flat.share_by_size(folder.tensors, max_shard_bytes)
        self._contents = [safetensors.Contents(shard, metadata, FORMAT) for shard in self._shards]
        self._outputs: list[Any] = [None] * len(self._shards)

    def write(self, export: Export) -> None:
        def write_shard(number: int) -> None:
            with export.create(self._contents[number].size) as output:
                self._contents[number].write(output)
            self._outputs[number] = output

        run_tasks([partial(write_shard, number) for number in range(len(self._shards))])

    def commit(self, export: Export) -> None:
        stem, outputs = self.folder.stem, self._outputs
        single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        if stem == pretrained.ADAPTER:  # Other weights in its folder may be its base model's.
            export.commit(outputs[0], single)
            return
        # transformers prefers the single file, so its arrival or its removal is the commit. diffusers
        # prefers the index.
        if len(outputs) > 1:
            kept = [index, *export.commit_set(outputs, index, self._names_of, self._index_for)]
        elif stem == pretrained.DIFFUSERS:
            kept = [single]
            export.commit(outputs[0], single)
            export.remove([index])
        else:
            kept = [index, single]
            export.commit(outputs[0], single)
            export.commit_bytes(self._index_for([single]), index)
        names = self.folder.at.folder.names()
        export.remove(name for name in names if _EXPORTED.fullmatch(name) and name not in kept)

    def _names_of(self, attempt: int) -> list[str]:
        start, count = self.folder.stem + (f"-new{attempt}" if attempt else ""), len(self._shards)
        return [f"{start}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]

    def _index_for(self, names: Sequence[str]) -> bytes:
        size = sum(tensor.nbytes for tensor in self.folder.tensors.values())
        homes = {key: name for name, shard in zip(names, self._shards, strict=True) for key in shard}
        return json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2).encode()


def _write_folder(weights: _Weights) -> None:
    """Writes everything, and only then commits it.

    Weights and config cannot be replaced in one step, and one model's weights may load with another's config.
    So a config that changes is removed first and comes back last: in between, the folder does not load.
    """
    at, files = weights.folder.at, dict(weights.folder.files)
    main = ADAPTER_CONFIG if weights.folder.stem == pretrained.ADAPTER else CONFIG
    config = files.pop(main, None)
    is_new = config is not None and not pretrained.has_contents(at.inside(main), config)
    with Export(at.folder, is_exported) as export:
        weights.write(export)
        outputs = {}
        for name, data in (files | ({main: config} if is_new else {})).items():
            if data is not None and "/" not in name:
                with export.create(len(data)) as outputs[name]:
                    outputs[name].write(data)
        export.remove([main] if is_new else [])
        weights.commit(export)
        export.remove(name for name, data in files.items() if data is None)
        for path, data in files.items():
            if data is not None and "/" in path:
                subfolder, name = path.split("/")
                with single_file(at.inside(subfolder).inside(name), len(data)) as output:
                    output.write(data)
        for name, output in outputs.items():
            export.commit(output, name)
