"""Works out what a model's folder must hold for `from_pretrained`, from what the checkpoint remembers."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensorkeep.errors import UnsupportedError, first_few, warn
from tensorkeep.formats import adapter_export, pretrained
from tensorkeep.formats.adapter_export import Adapter
from tensorkeep.formats.common import flat
from tensorkeep.formats.common.location import Location
from tensorkeep.source.routes import routes_of
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Tree, edges, role_of
from tensorkeep.tree.pretrained import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    OWN,
    PEFT,
    Record,
    record_of,
    records_in,
)

FORMAT = "huggingface"

_MODEL_DTYPES = ("float64", "float32", "bfloat16", "float16")
_DTYPE_NAMES = ("dtype", "torch_dtype")


class ModelFolder(NamedTuple):
    """One folder of an export. `stem` begins the names of its weights. A file of `None` is to be removed."""

    at: Location
    stem: str
    tensors: dict[str, Tensor]
    files: dict[str, bytes | None]


def folders_for(at: Location, tree: Tree, further: Mapping[str, bytes]) -> list[ModelFolder]:
    """Returns what is to be written, or raises if it would not load. `further` are files to go beside it."""
    if adapters := adapters_in(tree):
        return _adapter_folders(at, adapters, further)
    record = _true_record(tree)
    has_config = CONFIG in further or CONFIG in (at.names or ())
    _refuse_inner_models(at, tree, record, has_config)
    tensors = _with_dots(flat.table(tree, FORMAT, dotted=True))
    files: dict[str, bytes | None] = dict(further)
    config = pretrained.parsed(further[CONFIG]) if CONFIG in further else None
    if record and record.failure and not has_config:
        warn(f"The model's config could not be recorded ({record.failure}). Put a config.json into {at}.")
    if record and CONFIG in record.configs:
        _refuse_parts(at, tree)
        # Once views have changed the tensors, a config that the user has supplied is the better guess.
        if _fits(at, tensors, record) or not has_config:
            config = record.config(CONFIG)
            tensors = _without_ties(tensors, record)
            if GENERATION_CONFIG in record.configs:
                files[GENERATION_CONFIG] = _encoded(record.config(GENERATION_CONFIG))
            elif _is_another_model(at, config):
                files.setdefault(GENERATION_CONFIG, None)
    if config:
        config.pop("transformers_weights", None)
        files[CONFIG] = _encoded(_with_dtype(config, tensors.values()))
    return [ModelFolder(at, pretrained.stem_in(at, config), tensors, files)]


def adapters_in(tree: Tree) -> dict[str, Adapter]:
    """Returns the adapters that are exported in place of a peft model, and none for any other tree."""
    record = _true_record(tree)
    return adapter_export.adapters_of(tree, record) if record and record.library == PEFT else {}


def _true_record(tree: Tree) -> Record | None:
    """Returns the root's record, but not a folder's if views have converted its tensors to another model."""
    record = record_of(tree.root)
    if record and record.is_read and record.shapes:
        shapes = {key.replace("/", "."): entry.shape for key, entry in flat.paths(tree)}
        if any(shapes.get(name) != tuple(shape) for name, shape in record.shapes.items()):
            return None
    return record


def _adapter_folders(
    at: Location, adapters: dict[str, Adapter], further: Mapping[str, bytes]
) -> list[ModelFolder]:
    pretrained.check_adapter_folder(at)
    # Beside a config.json, transformers would look for the base model in this folder.
    beside = {name: data for name, data in further.items() if name != CONFIG}
    folders = []
    for name, (tensors, config) in adapters.items():
        files: dict[str, bytes | None] = {**beside, ADAPTER_CONFIG: _encoded(config)}
        folders.append(ModelFolder(at.inside(name) if name else at, pretrained.ADAPTER, tensors, files))
    return folders


def _refuse_inner_models(at: Location, tree: Tree, record: Record | None, has_config: bool) -> None:
    """Raises if a model lies under a prefix, where `from_pretrained` would not find its weights."""
    if record and record.library == OWN:
        return
    inner = {
        key: each
        for key, each in records_in(tree.root)
        if key and each.library != OWN and not each.is_read and (not record or each.library == PEFT)
    }
    if not inner or (has_config and _is_base_with_head(tree, inner)):
        return
    first = next(iter(inner))
    others = f" It also has {first_few(list(inner)[1:])}." if len(inner) > 1 else ""
    raise UnsupportedError(
        f"Cannot save to {at}: the model is under {first!r}, so from_pretrained would not find its weights. "
        f"Export it alone: add --select {first} after any other, or source.select({first!r}).{others} "
        "To keep everything, save to a .safetensors file."
    )


def _is_base_with_head(tree: Tree, inner: dict[str, Record]) -> bool:
    """Says whether the one model lies just where a model with a head has its base, as "bert" does."""
    (key, record), *others = inner.items()
    if others or record.library == PEFT or f"{key}." != record.prefix:
        return False
    nodes = dict(edges(tree.root, ""))
    return f"{key}/{key}" not in nodes and roles.OPTIMIZER not in map(role_of, nodes.values())


def _refuse_parts(at: Location, tree: Tree) -> None:
    if key := next((route.key for route in routes_of(tree.root) if route.is_in_compound), None):
        raise UnsupportedError(
            f"Cannot save to {at}: {key!r} is a part of a sparse or quantized tensor, which from_pretrained "
            "would not put together. Restore the model, and use its save_pretrained()."
        )


def _fits(at: Location, tensors: dict[str, Tensor], record: Record) -> bool:
    """Says whether the model's tensors are all there. Warns if views have changed some, and raises if all."""
    shapes = {name.removeprefix(record.prefix): tensor.shape for name, tensor in tensors.items()}
    own = {name: name.removeprefix(record.prefix) for name in record.shapes}
    if own and shapes.keys().isdisjoint(own.values()):
        raise UnsupportedError(
            f"Cannot save to {at}: from_pretrained would find none of the model's weights. It looks for "
            f"{first_few(list(own), 2)}, and the views give {first_few(list(tensors), 2)}. "
            "Only --select the model, or save to a .safetensors file."
        )
    changed = [
        name
        for name, shape in record.shapes.items()
        if shapes.get(own[name], shapes.get(own.get(record.tied.get(name, ""), ""))) != tuple(shape)
    ]
    if changed:
        warn(
            f"The recorded config expects {first_few(changed, 3)}, which the views have dropped or changed. "
            f"Check that the config.json in {at} suits the export."
        )
    return not changed


def _without_ties(tensors: dict[str, Tensor], record: Record) -> dict[str, Tensor]:
    """Leaves out each weight that `from_pretrained` ties to another, if it is indeed that one."""
    kept = dict(tensors)
    for name, source in record.tied.items():
        if name != source and name in kept and kept[name] is kept.get(source):
            del kept[name]
    return kept


def _with_dots(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Spells "/" as "." in the names. `from_pretrained` would skip such a weight, and leave it random."""
    dotted: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if dotted.setdefault(name.replace("/", "."), tensor) is not tensor:
            raise flat.cannot_hold(FORMAT, name, "two names that differ only in '.' and '/'")
    return dotted


def _is_another_model(at: Location, config: dict[str, Any]) -> bool:
    old = pretrained.config_in(at)
    return bool(old) and any(old.get(name) != config.get(name) for name in ("model_type", "architectures"))


def _with_dtype(config: dict[str, Any], tensors: Iterable[Tensor]) -> dict[str, Any]:
    """Returns the config with the weights' dtype, to which `from_pretrained` casts them all."""
    floats = [each for each in tensors if each.dtype.name in _MODEL_DTYPES]
    sizes: Counter[str] = Counter()
    # Norms and scales are often kept wider than the model, so the matrices decide.
    for each in [each for each in floats if len(each.shape) > 1] or floats:
        sizes[each.dtype.name] += each.nbytes // each.dtype.itemsize
    recorded = next((config[name] for name in _DTYPE_NAMES if config.get(name)), None)
    if not sizes or not isinstance(recorded, str) or recorded in sizes:
        return config
    return _retyped(config, sizes.most_common(1)[0][0])


def _retyped(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets the dtype of a config, and of those of its parts, such as a text model."""
    result = config | {name: dtype for name in _DTYPE_NAMES if config.get(name) in _MODEL_DTYPES}
    parts = {name: each for name, each in config.items() if isinstance(each, dict) and "model_type" in each}
    return result | {name: _retyped(each, dtype) for name, each in parts.items()}


def _encoded(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
