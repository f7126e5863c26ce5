"""Reads the zip form: one folder with `data.pkl`, each storage as `data/KEY`, and a few small records."""

from __future__ import annotations

import io
from functools import partial

from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.formats.common import limits
from tensorkeep.formats.common.archive import Archive, Member
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import File, Files
from tensorkeep.formats.pickles.machine import unpickle
from tensorkeep.formats.torch.converter import tree_of
from tensorkeep.formats.torch.storages import Storages
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.nodes import Branch, Node

_PICKLE = "data.pkl"
_USUAL_COMPRESSION = 20  # a pickle of nothing but tensors deflates to about a tenth


def read(files: Files, file: File) -> Node:
    """Returns the file's tree. Tells `files` if there are no checksums, and what else `verify` reads."""
    records = _records(Archive(file).members)
    if _lacks_checksums(records):
        files.unchecked = "its writer had switched the checksums off"
        for record in records.values():
            record.crc = None
    blobs = {name[5:]: records.pop(name) for name in list(records) if name.startswith("data/")}
    for record in records.values():  # Without this check, a damaged name could hide the byte order.
        record.check()
    storages = Storages(files, blobs, is_big_endian=_is_big_endian(records.get("byteorder")))

    stored = records.pop(_PICKLE)
    limits.check_header(stored.size - file.size, "its compressed pickle")
    pickle = unpickle(io.BytesIO(stored.read()), stored.size, _USUAL_COMPRESSION * file.size)
    root = tree_of(pickle, storages)
    if isinstance(root, Branch) and not root.children and any(map(_is_constant, records)):
        raise UnsupportedError(
            "it is a frozen TorchScript module, whose weights have lost their names. Save the module before "
            "it is frozen"
        )
    files.further_checks += [partial(_check, blob) for blob in (*records.values(), *storages.unused())]
    return root


def _records(members: dict[str, Member]) -> dict[str, Member]:
    """Returns the members in the pickle's folder, without that folder's name."""
    folders = [name.removesuffix(_PICKLE) for name in members if name.rpartition("/")[2] == _PICKLE]
    if not folders:
        raise Damage(f"{_PICKLE} is missing")
    folder = min(folders, key=len)
    # TorchScript's extra files may have the pickle's name, but lie beneath its folder.
    if not all(other.startswith(folder) for other in folders):
        raise UnsupportedError(f"it holds several checkpoints, {first_few(folders)}. Zip each of them alone")
    for name, member in members.items():
        if not name.startswith(folder):
            member.check()
    return {name.removeprefix(folder): member for name, member in members.items() if name.startswith(folder)}


def _lacks_checksums(records: dict[str, Member]) -> bool:
    """Says whether the writer had switched checksums off, in which case torch writes 0 for all.

    There are at least two, so one damaged field is not enough to make it seem so.
    """
    checksums = [record.crc.expected for record in records.values() if record.crc and record.size]
    return len(checksums) > 1 and not any(checksums)


def _is_big_endian(record: Member | None) -> bool:
    if record is None:
        return False
    order = bytes(record.read()) if record.size < 10 else None
    if order not in (b"little", b"big"):
        raise Damage("its byte order is neither little nor big")
    return order == b"big"


def _is_constant(name: str) -> bool:
    return name.startswith("constants/")


def _check(blob: Blob) -> None:
    blob.read(0, 0)  # Any read passes over the whole blob for its checksum.
