"""File formats. Nothing here knows of live objects. Only our own is imported before it is needed."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few, warn
from tensorkeep.formats.kit.location import Location
from tensorkeep.formats.native import names
from tensorkeep.formats.native.manifest import FORMAT, read_manifest
from tensorkeep.formats.native.reader import open_checkpoint
from tensorkeep.formats.native.share import Share
from tensorkeep.formats.native.writer import write_checkpoint
from tensorkeep.formats.runs.metrics import Metrics, chosen_step
from tensorkeep.formats.runs.steps import list_run
from tensorkeep.progress import bar
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Tree
from tensorkeep.storage import Folder, PathLike, locate, locate_parent

_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".npz": "npz"}
_UNWRITTEN_SUFFIXES = {".npy", ".h5", ".hdf5", ".keras", ".msgpack", ".onnx", ".gguf", ".tflite"}
_OPTIONS = {
    "max_shard_bytes": ("huggingface", "tensorflow"),
    "object_graph": ("tensorflow",),
    "state_file": ("tensorflow",),
}

Writer = Callable[[Tree], object]


def own_checkpoints(folder: Folder, step: int | str | None = None) -> list[Folder]:
    """Ours at a path, or those of the run there in ascending order, or the one of `step`. Else none."""
    try:
        present = folder.names()
    except (FileNotFoundError, NotADirectoryError):
        return []
    run = list_run(folder, present)
    if run.steps:
        return list(run.steps.values()) if step is None else [run.steps[chosen_step(run, step)]]
    has_our_files = any(map(names.save_id_of, present))
    if names.MANIFEST in present and (has_our_files or len(present) == 1 or _has_our_manifest(folder)):
        return [folder if step is None else run.steps[chosen_step(run, step)]]
    if has_our_files:
        raise NotFoundError(
            f"{folder} has no {names.MANIFEST}, so its save or its copy never finished. "
            "Copy it again, or use an earlier checkpoint."
        )
    return []


def _has_our_manifest(folder: Folder) -> bool:
    try:
        with suppress(CorruptError):
            read_manifest(folder)
    except NotFoundError:
        return False
    return True


def open_source(path: PathLike, step: int | str | None = None) -> Source:
    folder = locate(path)
    while found := own_checkpoints(folder, step):
        try:
            return open_checkpoint(found[-1])
        except NotFoundError:
            # A trainer's retention may remove the latest step between the listing and the opening.
            if [each.path for each in own_checkpoints(folder, step)[-1:]] == [found[-1].path]:
                raise
    from tensorkeep.formats import registry

    if isinstance(step, str):
        registry.open_file(Location(*locate_parent(path))).close()  # for its errors
        raise NotFoundError(f"{folder} has no step {step!r}: only tensorkeep's own runs have metrics.")
    return registry.open_file(Location(*locate_parent(path)), step)


def verify_source(source: Source) -> None:
    with bar("Verifying", "read", source._tree.size):
        source._store.verify()


def verify_all(path: PathLike) -> None:
    folder = locate(path)
    checkpoints = own_checkpoints(folder)
    damage = []
    if not checkpoints:
        from tensorkeep.formats.listing import steps_of

        for each in steps_of(path).values() or [path]:
            try:
                with open_source(each) as source:
                    verify_source(source)
            except CorruptError as error:
                damage.append(str(error))
    for checkpoint in checkpoints:
        try:
            with open_checkpoint(checkpoint) as source:
                verify_source(source)
        except CorruptError as error:
            damage.append(str(error))
        except NotFoundError:
            if checkpoint is folder or checkpoint.has(names.MANIFEST):  # else retention has just removed it
                raise
    try:
        if checkpoints:
            Metrics(folder).verify()
    except CorruptError as error:
        damage.append(str(error))
    if damage:
        raise CorruptError("\n".join(damage))


def writer_for(
    path: PathLike, format: str | None, metadata: dict[Any, Any], options: dict[str, Any], *, inherited: bool
) -> Writer:
    """Checks the arguments of a save. `inherited` metadata is that of a source, which nobody asked for."""
    folder, at = locate(path), Location(*locate_parent(path))
    format = _format_by_suffix(at) if format is None else format
    options = {name: value for name, value in options.items() if value is not None}
    _check_options(format, options)
    if format == FORMAT:
        return lambda tree: write_checkpoint(folder, Share.whole(tree), metadata)
    from tensorkeep.formats import registry

    if format not in registry.WRITERS:
        known = first_few([FORMAT, *registry.WRITERS])
        raise UnsupportedError(
            f"Cannot save to {at} as {format!r}. The formats that are written are {known}."
        )
    if at.names and (any(map(names.save_id_of, at.names)) or list_run(folder).steps):
        raise UnsupportedError(
            f"Cannot save to {at} as {format}: it is a tensorkeep checkpoint or run, which would be opened "
            "in place of the new one. Choose another path."
        )
    writer = registry.module(registry.WRITERS[format])
    holds = getattr(writer, "holds_metadata", lambda name, value: False)
    lost = [name for name, value in metadata.items() if not holds(name, value)]
    if lost and not inherited:
        raise UnsupportedError(f"Cannot save to {at}: {format} cannot hold the metadata {first_few(lost)}.")
    if lost := [name for name in lost if name != "format"]:
        warn(f"{format} cannot hold the source's metadata {first_few(lost)}. Pass metadata={{}} to drop it.")
    held = {name: value for name, value in metadata.items() if holds(name, value)}
    return lambda tree: folder.persistently(lambda: writer.write(at, tree, held, **options))


def folder_for_many(path: PathLike, format: str | None) -> Folder:
    """Where the ranks of a job are to write."""
    at = Location(*locate_parent(path))
    if (format := format or _format_by_suffix(at)) != FORMAT:
        raise UnsupportedError(
            f"Cannot save to {at} as {format} from many processes. Save in tensorkeep's own format, and "
            "convert that with save(path, tensorkeep.open(checkpoint))."
        )
    return locate(path)


def has_format_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in {*_BY_SUFFIX, *_UNWRITTEN_SUFFIXES}


def _format_by_suffix(at: Location) -> str:
    suffix = os.path.splitext(at.name)[1].lower()
    if suffix in _UNWRITTEN_SUFFIXES:
        raise UnsupportedError(
            f"Cannot save to {at}: {suffix} names a format that tensorkeep does not write. "
            f"Drop the suffix, or pass format={FORMAT!r}."
        )
    return _BY_SUFFIX.get(suffix, FORMAT)


def _check_options(format: str, options: dict[str, Any]) -> None:
    for name in options:
        if format not in _OPTIONS[name]:
            raise ValueError(
                f"{name} is for format={' or '.join(map(repr, _OPTIONS[name]))}, not {format!r}."
            )
    size = options.get("max_shard_bytes", 1)
    if type(size) is not int or size < 1:
        raise ValueError(f"max_shard_bytes must be a number of bytes above 0, not {size!r}.")
