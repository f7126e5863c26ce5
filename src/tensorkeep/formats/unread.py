"""Makes the error for a path that no format can read, saying what it is and what to do."""

import os
from contextlib import suppress

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.common.archive import is_zip, member_names
from tensorkeep.formats.common.files import lfs_error
from tensorkeep.formats.common.location import Location
from tensorkeep.storage.litter import LFS_POINTER
from tensorkeep.util.spellings import did_you_mean

_EXPORT = "Load it with the tool that wrote it, and save that with tensorkeep."
_UNPACK = "Unpack it, and open what is inside."

# Each row has an offset, the bytes there that mark a kind of file, its name, and the advice to give.
_MAGICS = [
    (0, b"GGUF", "a GGUF file", _EXPORT),
    (4, b"TFL3", "a TensorFlow Lite model", _EXPORT),
    (0, b"\x1f\x8b\x08", "a gzip file", _UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
    (0, b"\xfd7zXZ\x00", "an xz file", _UNPACK),
    (0, b"BZh", "a bzip2 file", _UNPACK),
    (257, b"ustar", "a tar archive", _UNPACK),
]
_SUFFIXES = {
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], "a checkpoint"),
    **dict.fromkeys([".h5", ".hdf5", ".keras"], "a Keras file"),
    **dict.fromkeys([".npy", ".npz"], "a NumPy file"),
    ".safetensors": "a safetensors file",
    **dict.fromkeys([".pkl", ".pickle"], "a pickle"),
    ".msgpack": "a Flax file",
    ".index": "a TensorFlow index",
    ".json": "an index",
}


def refuse_known(at: Location) -> None:
    """Raises for a Git LFS pointer, which a reader might take for its own damaged file."""
    if at.starts_with(LFS_POINTER):
        raise lfs_error(at)


def explain(at: Location) -> CheckpointError:
    """Returns the error for a path that no format has recognised."""
    if at.names is not None:
        return _explain_folder(at, at.names)
    if at.head is None:
        hint = ""
        with suppress(OSError):
            hint = "" if at.parent.is_remote else did_you_mean(at.name, at.parent.names())
        return NotFoundError(
            f"There is no checkpoint at {at}: the path does not exist.{hint or ' Check it.'}"
        )
    head, suffix = at.head, os.path.splitext(at.name)[1].lower()
    for offset, magic, kind, advice in _MAGICS:
        if head.startswith(magic, offset):
            return _not_read(at, kind, advice)
    if is_zip(at):
        return _not_read(at, f"a zip file of {first_few(member_names(at), 3)}", _UNPACK)
    if _is_model_protobuf(head):
        kind = "a SavedModel's graph" if at.name == "saved_model.pb" else "an ONNX model"
        return _not_read(at, kind, _EXPORT)
    if not any(head):
        state = "begins with nothing but zeros" if head else "is empty"
        return CorruptError(f"{at} {state}, as after a save or a download that never finished. Get it again.")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        return CorruptError(f"{at} is a web page, as a failed download leaves. Download the file itself.")
    if suffix == ".onnx":
        return _not_read(at, "named as an ONNX model", _EXPORT)
    if suffix in _SUFFIXES and (suffix != ".json" or len(head) < 2):
        return CorruptError(
            f"{at} is named as {_SUFFIXES[suffix]}, but does not begin as any that tensorkeep knows. "
            "It is damaged or cut short, or another kind of file. Copy or download it again."
        )
    return UnsupportedError(f"{at} is a file in no format that tensorkeep knows. Check the path.")


def _is_model_protobuf(head: bytes) -> bool:
    """Says whether a protobuf begins with a small version number, and then a field of ONNX's ModelProto."""
    return len(head) > 2 and head[0] == 0x08 and head[1] < 0x20 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42"


def _explain_folder(at: Location, names: list[str]) -> CheckpointError:
    for name in names[-20:]:
        if name.endswith((".gguf", ".onnx")):
            return explain(at.inside(name))
        if name.endswith((".incomplete", ".crdownload", ".part")):
            return CorruptError(f"{at} holds {name}, a download that never finished. Download it again.")
    if "checkpoint" in names:  # An early Orbax checkpoint is told by this file alone.
        refuse_known(at.inside("checkpoint"))
    holds = (
        f"It holds {first_few(names)}. Give the path of a checkpoint" if names else "It is empty. Check it"
    )
    return NotFoundError(
        f"{at} is no checkpoint: it has no manifest.json, no weights and no saved steps. {holds}."
    )


def _not_read(at: Location, kind: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"{at} is {kind}, which tensorkeep does not read. {advice}")
