"""Chooses the format of a save, and checks its path and options before anything is written."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from tensorkeep.errors import UnsupportedError, first_few, warn
from tensorkeep.formats import registry, side_files
from tensorkeep.formats.common.location import Location
from tensorkeep.native import names
from tensorkeep.native.manifest import FORMAT, manifest_of
from tensorkeep.steps.folder import is_step_name, list_run
from tensorkeep.storage import PathLike, locate, locate_parent
from tensorkeep.tree.nodes import Tree
from tensorkeep.util.spellings import bytes_in

Writer = Callable[[Tree], object]

_OF_TORCH = re.compile(r".+\.pth?\.tar|.*(pytorch|adapter)_model.*\.bin|(model|weights)\.bin")
_OTHER_NAMES = {
    **dict.fromkeys(["pt", "pth", "pytorch"], "torch"),
    **dict.fromkeys(["hf", "transformers", "hugging-face"], "huggingface"),
    "tf": "tensorflow",
    "numpy": "npz",
    "safetensor": "safetensors",
}


def exporter_for(
    path: PathLike,
    format: str | None,
    metadata: dict[Any, Any],
    options: dict[str, Any],
    *,
    inherited: bool,
    ranks: int,
) -> Writer | None:
    """Checks the arguments of a save, and returns the writer of its format, or `None` for our own.

    `inherited` says that the metadata comes from a source and not from the caller, so that losing it is only
    a warning. `ranks` is how many processes will write.
    """
    folder, at = locate(path), Location(*locate_parent(path))
    format = _format_by_suffix(at) if format is None else format_named(format)
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(size := options.get("max_shard_bytes"), str):
        options["max_shard_bytes"] = bytes_in(size) or size
    files_from = options.pop("files_from", None)
    _check_options(format, options)
    if files_from is not None and format != "huggingface":
        raise ValueError(f"files_from (--with) is for format='huggingface', not {format!r}.")
    if names.save_id_of(at.name):
        raise UnsupportedError(f"Cannot save to {at}: that is a file of a checkpoint. Choose another path.")
    if format == FORMAT:
        _refuse_step(at)
        return None
    written = registry.written_formats()
    if format not in written:
        known = first_few([FORMAT, *written])
        raise UnsupportedError(
            f"Cannot save to {at} as {format!r}. The formats that are written are {known}."
        )
    if at.names and (any(map(names.save_id_of, at.names)) or list_run(folder).steps):
        raise UnsupportedError(
            f"Cannot save to {at} as {format}: it is a tensorkeep checkpoint or run, which would be opened "
            "in place of the new one. Choose another path."
        )
    if ranks > 1:
        raise UnsupportedError(
            f"Cannot save to {at} as {format} from many processes. Save in tensorkeep's own format, and "
            "convert that with save(path, tensorkeep.open(checkpoint))."
        )
    held = _held_metadata(at, written[format], metadata, inherited)
    if files_from is not None:
        options["further"] = side_files.read(Location(*locate_parent(files_from)))
    writer = written[format].module()
    return lambda tree: folder.persistently(lambda: writer.write(at, tree, held, **options))


def _held_metadata(
    at: Location, format: registry.Format, metadata: dict[Any, Any], inherited: bool
) -> dict[Any, Any]:
    """Returns the metadata that a format can hold. The rest is an error, or a warning if it is inherited."""
    holds = getattr(format.module(), "holds_metadata", lambda name, value: False)
    lost = [name for name, value in metadata.items() if not holds(name, value)]
    if lost and not inherited:
        raise UnsupportedError(
            f"Cannot save to {at}: {format.name} cannot hold the metadata {first_few(lost)}. Leave that out, "
            "or use tensorkeep's own format."
        )
    if lost := [name for name in lost if name != "format"]:
        warn(f"The source's metadata {first_few(lost)} is left out, since {format.name} cannot hold it.")
    return {name: value for name, value in metadata.items() if holds(name, value)}


def _refuse_step(at: Location) -> None:
    """Raises if the path is named as a step of a run that a manager writes.

    A new step is refused too: it would become the latest, yet record no retention rules and no metrics.
    """
    if not is_step_name(at.folder.name):
        return
    steps = [at.folder, *list(list_run(at.parent).steps.values())[-1:]]
    if any((manifest := manifest_of(each)) and manifest.get("run") for each in steps):
        raise UnsupportedError(
            f"Cannot save to {at.folder}: it is a step of a run, which only its manager writes. "
            "Choose another path."
        )


def _suffix_of(path: str) -> str:
    """Returns a path's suffix in lower case. The other usual names of PyTorch's files count as ".pt"."""
    name = os.path.basename(path).lower()
    return ".pt" if _OF_TORCH.fullmatch(name) else os.path.splitext(name)[1]


def has_format_suffix(path: str) -> bool:
    """Says whether the path's suffix names another program's format, whether or not that can be written."""
    suffix = _suffix_of(path)
    return registry.format_for_suffix(suffix) is not None or registry.is_unwritten_suffix(suffix)


def format_named(text: str) -> str:
    """Returns the name of a format for any of its usual spellings."""
    name = text.strip().lower().lstrip(".") if isinstance(text, str) else text
    return _OTHER_NAMES.get(name, name)


def _format_by_suffix(at: Location) -> str:
    """Returns the name of the format that a path's suffix asks for, which by default is our own."""
    suffix = _suffix_of(at.name)
    if _OF_TORCH.fullmatch(at.name.lower()) and names.MANIFEST in (at.names or ()):
        return FORMAT  # It replaces a checkpoint of that name.
    if registry.is_unwritten_suffix(suffix):
        raise UnsupportedError(
            f"Cannot save to {at}: {suffix} names a format that tensorkeep does not write. "
            "Choose another suffix, such as .safetensors, or none for tensorkeep's own format."
        )
    format = registry.format_for_suffix(suffix)
    return format.name if format else FORMAT


def _check_options(format: str, options: dict[str, Any]) -> None:
    """Raises `ValueError` for an option that the format does not take, or that has a bad value."""
    for name in options:
        takers = [each.name for each in registry.FORMATS if name in each.options]
        if format not in takers:
            raise ValueError(f"{name} is for format={' or '.join(map(repr, takers))}, not {format!r}.")
    size = options.get("max_shard_bytes", 1)
    if type(size) is not int or size < 1:
        raise ValueError(f"max_shard_bytes must be a number of bytes above 0, or like '5GB', not {size!r}.")
