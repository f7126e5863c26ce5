"""The manifest: the one file that says what a checkpoint holds, and whose presence commits it."""

import json
import re
from contextlib import closing, suppress
from typing import Any

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.native import names
from tensorkeep.native.checks import damaged, parsing, require
from tensorkeep.native.documents import SEAL, finding, is_sealed, read_sealed, sealed
from tensorkeep.storage import Folder
from tensorkeep.storage.litter import LFS_POINTER

FORMAT = "tensorkeep"
VERSION = 1

Manifest = dict[str, Any]

_VERSION = re.compile(rb'"version"\s*:\s*(\d{1,9})')
_ID = re.compile(rb'"id":\s*"([0-9a-f]{16})"')


def seal(manifest: Manifest) -> bytes:
    """Returns the manifest as JSON, with its format and its checksum."""
    return sealed({"format": FORMAT, "version": VERSION, **manifest})


def read_manifest(folder: Folder) -> Manifest:
    """Returns the folder's manifest, checked.

    Raises `NotFoundError` if it is absent or another program's, `UnsupportedError` if its version is too new,
    and `CorruptError` if it is damaged.
    """
    try:
        data = read_sealed(folder, names.MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"There is no checkpoint at {folder}. Check the path.") from None
    is_whole, ours = is_sealed(data), f'"{FORMAT}"'.encode() in data
    # A copy that has only just begun leaves an empty file, zeros, or the first few bytes.
    is_truncated = SEAL.startswith(data[:13].rstrip(b"\0")) or data.startswith(LFS_POINTER)
    if not ours and not is_truncated and not any(map(names.save_id_of, folder.names())):
        raise NotFoundError(
            f"{folder} is no checkpoint: another program wrote its {names.MANIFEST}. Check the path."
        )
    # The version is looked at before the checksum, which a later version may compute in another way.
    found = _VERSION.search(data)
    if ours and found and int(found[1]) > VERSION and not _is_flipped_bit(data, found):
        raise UnsupportedError(
            f"{folder} has format version {int(found[1])}, and this release of tensorkeep reads up to "
            f"version {VERSION}. Upgrade tensorkeep."
        )
    if not is_whole:
        raise damaged(folder, finding(names.MANIFEST, data))
    with parsing(folder, names.MANIFEST):
        manifest: Manifest = json.loads(data)
        require((manifest["format"], manifest["version"]) == (FORMAT, VERSION), "unknown format")
        require(names.SAVE_ID.fullmatch(manifest["id"]), "the id is not 16 hex digits")
    return manifest


def peek_id(folder: Folder) -> str | None:
    """Returns the id from the manifest's first bytes. It is unchecked, but shows a replacement."""
    with suppress(FileNotFoundError, NotADirectoryError), closing(folder.open(names.MANIFEST)) as file:
        if found := _ID.search(file.read(0, min(file.size, 256))):
            return found[1].decode()
    return None


def _is_flipped_bit(data: bytearray, version: re.Match[bytes]) -> bool:
    """Says whether a higher version is only a flipped bit, which makes 3, 5 or 9 of a 1.

    That is damage, which a resume can pass over, and not a newer format, which would stop it.
    """
    mended = data[: version.start(1)] + b"%d" % VERSION + data[version.end(1) :]
    return (int(version[1]) ^ VERSION).bit_count() == 1 and is_sealed(mended)


def manifest_of(folder: Folder) -> Manifest | None:
    """Returns the folder's manifest, or `None` if it is absent or damaged."""
    try:
        return read_manifest(folder)
    except (NotFoundError, CorruptError):
        return None


def committed_id(folder: Folder) -> str | None:
    """Returns the id of the folder's checkpoint, or `None` if its manifest is absent or damaged."""
    manifest = manifest_of(folder)
    return None if manifest is None else str(manifest["id"])


def original_of(manifest: Manifest) -> str:
    """Returns the id of the save that first wrote the checkpoint, which its copies record too."""
    return str(manifest.get("original", manifest["id"]))
