"""Reads and writes bytes at paths and URLs. Nothing here knows of tensors.

`locate` returns the `Folder` for a path: a `LocalFolder`, or one from `bucket/` for an object store.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tensorkeep.storage import forks, urls
from tensorkeep.storage.access import Access
from tensorkeep.storage.direct import sparing_the_cpu
from tensorkeep.storage.folder import CannotReplace, FileReader, FileStatus, FileWriter, Folder
from tensorkeep.storage.local import LocalFolder

__all__ = [
    "Access",
    "CannotReplace",
    "FileReader",
    "FileStatus",
    "FileWriter",
    "Folder",
    "PathLike",
    "StorageOptions",
    "links_on",
    "locate",
    "locate_parent",
    "sparing_the_cpu",
    "with_options",
]

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_Path = TypeVar("_Path")

forks.watch()

_MOST_TRIES = 10


def with_options(path: _Path, options: StorageOptions) -> _Path | str:
    """Returns a URL that carries its `storage_options` wherever it is passed, or a local path as it is."""
    if options is None:
        return path
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
    url = urls.as_url(path)
    return path if url is None else urls.Url(url, dict(options))


def locate(path: PathLike | Folder, options: StorageOptions = None) -> Folder:
    """Returns the folder at `path`, which need not exist."""
    if isinstance(path, Folder):
        return path
    if url := urls.as_url(with_options(path, options)):
        from tensorkeep.storage.bucket.folder import folder_at

        return folder_at(url)
    # The path is made absolute, so that a save in the background is not misled by a later chdir.
    return LocalFolder(_resolved(_local_path(path)))


def locate_parent(path: PathLike) -> tuple[Folder, str]:
    """Returns the folder that holds `path`, and its name there. A link to a file is not followed."""
    if url := urls.as_url(path):
        return locate(url.parent), url.key.rpartition("/")[2]
    text = _local_path(path)
    parent, name = os.path.split(_resolved(text) if os.path.isdir(text) else text.rstrip(os.sep))
    return LocalFolder(_resolved(parent)), name


def links_on(path: PathLike) -> list[str]:
    """Returns the symbolic links among a local path and its parents, all of which `locate` resolves."""
    if urls.as_url(path):
        return []
    whole = Path(_local_path(path)).absolute()
    return [str(each) for each in (whole, *whole.parents) if os.path.islink(each)]


def _resolved(path: str) -> str:
    """Returns the path without links. `realpath` fails if one is removed just as it is looked at."""
    for _ in range(_MOST_TRIES):
        with suppress(OSError):
            return os.path.realpath(path)
    return os.path.realpath(path)


def _local_path(path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"The first argument must be the checkpoint's path, not a {type(path).__name__}.")
    text = urls.path_of_file_url(os.fsdecode(path))
    if not text:
        raise ValueError("The path is empty. Name a folder, or '.' for the current one.")
    urls.refuse_mangled(text)
    return os.path.expanduser(text)
