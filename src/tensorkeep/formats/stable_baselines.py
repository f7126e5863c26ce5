"""Reads the zip files of Stable-Baselines3: the JSON text `data`, and a file of `torch.save` for each part.

Its predecessor has the same text, and the member `parameters`, which is a `.npz` file.
"""

from functools import partial

from tensorkeep.formats.common import documents
from tensorkeep.formats.common.archive import Archive, Member, is_zip, member_names
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.common.nested import file_in
from tensorkeep.tree.nodes import Branch, Node
from tensorkeep.tree.stored import StoredCheckpoint

_DATA = "data"
_VERSION = "_stable_baselines3_version"
_NUMPY_PART = "parameters"


def _is_part(name: str) -> bool:
    return name == _NUMPY_PART or (name.endswith(".pth") and "/" not in name)


def recognises(at: Location) -> bool:
    """Says whether the path is a zip file with an agent's members."""
    names = member_names(at) if is_zip(at) else []
    return (_DATA in names or _VERSION in names) and any(map(_is_part, names))


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens an agent as a dict of its parts, which are named as `get_parameters()` names them."""
    from tensorkeep.formats.pickles.keys import tell_keys_apart

    files = Files(at, "stable-baselines")
    with files.parsing():
        root, metadata = Branch("dict", {}), {}
        for name, member in Archive(files.open(at)).members.items():
            member.check()
            files.further_checks.append(partial(member.read, 0, 0))  # Any read checks the whole member.
            if _is_part(name):
                root.children[name.removesuffix(".pth")] = _part(files, member, name)
            elif name == _DATA:
                root.children[name] = documents.tree_of(documents.parsed(member, name, documents.MOST_NODES))
            elif name == _VERSION and member.size < 100:
                metadata["stable_baselines3_version"] = member.read().decode()
        files.unchecked = None  # Whatever a part lacks, the archive has a checksum of it.
        tell_keys_apart(root, lambda size: None)
        return files.source(root, metadata)


def _part(files: Files, member: Member, name: str) -> Node:
    from tensorkeep.formats import numpy
    from tensorkeep.formats.torch import legacy, zipped

    file = file_in(member, name)
    if name == _NUMPY_PART:
        return numpy.arrays_in(files, file)
    if file.read(0, 2) == b"PK":
        return zipped.read(files, file)
    member.read(0, 0)  # The legacy form has no checksums of its own.
    return legacy.read(files, file)
