"""Finds the values of a tree's arrays by key: each in a file of its own, or all in an OCDBT database."""

from __future__ import annotations

import re
from urllib.parse import unquote

import cramjam
import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.nested import blob_of
from tensorkeep.formats.orbax import engine
from tensorkeep.formats.orbax.runs import MANIFEST
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.dtypes import bytes_of

MOST_KEYS = 1_000_000
_MOST_NODE_BYTES = 128 << 20  # Orbax keeps a node under 100 MB.
_ZSTD_NODE = b"\0\1"  # the version and the compression, after a magic number and a length
_PROCESS = "ocdbt.process_"


class Store:
    """The values in a folder, each of which is the file that its key names."""

    is_listed = False
    """Whether it has a checked list of all keys, which proves that an absent one was never written."""

    reuses_names = True
    """Whether a later save to the same folder would give its files the same names."""

    def __init__(self, files: Files, at: Location) -> None:
        self._files, self._at = files, at
        self._opened: dict[str, File | None] = {}

    def find(self, array: str, key: str) -> Blob | None:
        """Returns the value of one of an array's keys, or `None` if there is none."""
        file = self._file(f"{array}/{key}")
        return None if file is None else Blob(file, 0, file.size)

    def _file(self, path: str) -> File | None:
        """Opens a file once. The path is from the checkpoint, and is not let out of its folder."""
        if path not in self._opened:
            try:
                file = self._files.open(self._at.inside("_METADATA").named(path))
                file.name = path
            except Damage:
                file = None
            self._opened.setdefault(path, file)
        return self._opened[path]


class _Database(Store):
    """The values of OCDBT databases. Each is a B-tree, whose leaves hold small values and locate the rest."""

    reuses_names = False

    def __init__(self, files: Files, at: Location, folders: list[str]) -> None:
        super().__init__(files, at)
        self.is_listed = folders == [""]  # Otherwise a whole process may be missing.
        self._values: dict[bytes, tuple[bytes, File] | tuple[str, int, int]] = {}
        self._room = limits.HEADER_BYTES
        self._nodes = 0
        for folder in folders:
            self._add(folder)

    def find(self, array: str, key: str) -> Blob | None:
        found = self._values.get(f"{array}/{key}".encode(errors="surrogatepass"))
        if found is None:
            return None
        return blob_of(*found) if len(found) == 2 else self._range(*found)

    def _range(self, path: str, offset: int = 0, size: int | None = None) -> Blob:
        if (file := self._file(path)) is None:
            raise Damage(f"{path:.200} is missing")
        return Blob(file, offset, file.size if size is None else size)

    def _add(self, folder: str) -> None:
        """Lists the keys of the latest version of the database in a folder."""
        names = (self._at.inside(folder[:-1]) if folder else self._at).names or []
        # Where a file cannot be replaced atomically, each version has a numbered manifest of its own.
        latest = [name for name in names if re.fullmatch(r"manifest\.[0-9a-f]{16}", name)][-1:]
        blobs = {name: self._bounded(self._range(folder + name)) for name in [MANIFEST, *latest]}
        manifest = engine.manifest_in(blobs, folder + MANIFEST)
        root = manifest["versions"][-1]["root"]
        waiting = [(root["location"], folder, b"")] if root["statistics"]["num_keys"] else []
        while waiting:
            location, base, prefix = waiting.pop()
            base, place = _located(location, base)
            blob = self._bounded(self._range(*place))
            entries = engine.node_in(blob)["entries"]
            self._nodes += 1
            if len(self._values) + len(entries) + self._nodes > MOST_KEYS:
                raise UnsupportedError(
                    f"{self._at} has over {MOST_KEYS:,} chunks, which is the limit. Save it with larger ones."
                )
            for entry in entries:
                self._spend(len(prefix) + len(entry["key"]))
                if "location" in entry:
                    waiting.append((entry["location"], base, prefix + entry["subtree_common_prefix"]))
                elif "inline_value" in entry:
                    self._values.setdefault(prefix + entry["key"], (entry["inline_value"], blob.file))
                else:
                    self._values.setdefault(prefix + entry["key"], _located(entry["indirect_value"], base)[1])

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise self._too_large()

    def _too_large(self) -> UnsupportedError:
        return UnsupportedError(
            f"The index of {self._at} takes over {limits.HEADER_BYTES:,} bytes, or one part of it over "
            f"{_MOST_NODE_BYTES:,}, which are the limits. Save it with larger chunks."
        )

    def _bounded(self, blob: Blob) -> Blob:
        """Returns a node or a manifest, once it is known not to expand past the limits."""
        blob.check()
        if blob.size > _MOST_NODE_BYTES:
            raise self._too_large()
        data, size = bytes(blob.read()), blob.size
        if data[12:14] == _ZSTD_NODE:
            room = bytes_of(np.empty(min(_MOST_NODE_BYTES, size << 15), np.uint8))  # Unused pages are free.
            try:
                size = cramjam.zstd.decompress_into(data[14:-4], room)
            except cramjam.DecompressionError as error:
                if "whole buffer" in str(error):
                    raise self._too_large() from None
                raise Damage(f"a node in {blob.file.name} is cut short, or cannot be decoded") from None
        self._spend(size)
        return blob_of(data, blob.file)


def _located(location: str, base: str) -> tuple[str, tuple[str, int, int]]:
    """Parses a reference. Returns the folder that its target's own references start from, and its range."""
    _, more, path, offset, size = map(unquote, location.split(":"))
    return base + more, (base + more + path, int(offset), int(size))


def store_in(files: Files, at: Location, uses_ocdbt: bool | None) -> Store:
    """Returns the store of a tree's folder. `uses_ocdbt` is what its metadata says, if anything."""
    names = at.names or []
    processes = [f"{name}/" for name in names if name.startswith(_PROCESS)]
    if MANIFEST in names or (uses_ocdbt and not processes):
        return _Database(files, at, [""])
    # Each process writes a database of its own. The one that joins them comes last, and is optional.
    return _Database(files, at, processes) if processes else Store(files, at)
