"""Reads a file of `pickle.dump` as data, such as the parameters of a JAX program. It runs no code."""

import re

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import Files
from tensorkeep.formats.common.location import Location
from tensorkeep.tree.stored import StoredCheckpoint

# From protocol 2 on, a pickle names its protocol. Before, it begins with a container or a class.
_BINARY = re.compile(rb"\x80(?:[\x02\x03][^\0]|[\x04\x05]\x95)")
_EARLY = re.compile(rb"\([dl]p\d\n|[}\]]q[\0\1]|c(?:copy_reg|collections|numpy[\w.]*)\n\w+\n")


def recognises(at: Location) -> bool:
    """Says whether a file begins as a pickle does."""
    return any(start.match(at.head or b"") for start in (_BINARY, _EARLY))


def read(at: Location, step: int | None) -> StoredCheckpoint:
    """Opens a pickle. It has no index, so all its arrays are read into memory."""
    from tensorkeep.formats.pickles import plain

    files = Files(at, "pickle")
    with files.parsing():
        if b"joblib.numpy_pickle" in (at.head or b""):
            raise UnsupportedError(
                "it is a file of joblib. If you trust it, load it with that, and save it again"
            )
        file = files.open(at)
        return files.source(plain.tree_of(Blob(file, 0, file.size)))
