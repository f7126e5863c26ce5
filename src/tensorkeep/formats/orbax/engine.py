"""All that is asked of tensorstore: to decode an OCDBT node, and to decode a chunk.

It is given bytes in memory, and never a path or a spec from a file. So no file can make it reach elsewhere,
and a bucket is read through the same client as for any other format.
"""

from __future__ import annotations

import importlib.metadata
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.dtypes import Array
from tensorkeep.util.threads import thread_count

_OLDEST = "0.1.75"


@cache
def _started() -> tuple[Any, Any, int]:
    """Returns the module, the context that bounds it, and the process that its threads belong to."""
    try:
        import tensorstore
    except ImportError:
        raise UnsupportedError(
            "Reading Orbax's arrays needs the package tensorstore. "
            "Install it with `pip install 'tensorkeep[orbax]'`."
        ) from None
    # A program that has used Orbax may have any release, and an older one's errors would look like damage.
    found = importlib.metadata.version("tensorstore")
    if [*map(int, re.findall(r"\d+", found))] < [*map(int, _OLDEST.split("."))]:
        raise UnsupportedError(
            f"Reading Orbax's arrays needs tensorstore {_OLDEST} or later, and this is {found}. Upgrade it."
        )
    bounds = {"cache_pool": {"total_bytes_limit": 0}, "data_copy_concurrency": {"limit": thread_count()}}
    return tensorstore, tensorstore.Context(bounds), os.getpid()


@contextmanager
def _holding(blobs: dict[str, Blob], what: str) -> Iterator[tuple[Any, Any, Any]]:
    """Gives the module, its context, and a store in memory with these values. Its errors become `Damage`."""
    tensorstore, context, owner = _started()
    if owner != os.getpid():  # It would abort the process.
        raise UnsupportedError(
            "Cannot read an Orbax checkpoint in a forked process whose parent has read one, since "
            "tensorstore's threads do not survive a fork. Read it in the parent, or start the process with "
            "'spawn'."
        )
    try:
        store = tensorstore.KvStore.open({"driver": "memory"}).result()
        for key, blob in blobs.items():
            store.write(key, blob.read()).result()
        yield tensorstore, context, store
    except (ValueError, RuntimeError) as error:  # The second is for text that is not Unicode.
        reason = re.sub(
            r"(?s)^[A-Z_]+: |Error (reading|opening|decoding) [^:]*(://\S*)?: | \[[a-z].*", "", str(error)
        )
        raise Damage(f"{what} cannot be decoded ({reason:.160})") from None


def manifest_in(blobs: dict[str, Blob], what: str) -> Any:
    """Returns what the manifest files of an OCDBT database say."""
    with _holding(blobs, what) as (tensorstore, context, store):
        return tensorstore.ocdbt.dump(store, context=context).result()


def node_in(blob: Blob) -> Any:
    """Returns what a node of an OCDBT tree says. Its keys and paths lack what its parents add to them."""
    with _holding({"node": blob}, f"a node in {blob.file.name}") as (tensorstore, context, store):
        return tensorstore.ocdbt.dump(store, f"btreenode::node:0:{blob.size}", context=context).result()


def decode(blob: Blob, metadata: dict[str, Any], out: Array, what: str) -> None:
    """Fills `out` from the corner of a chunk. `metadata` is that of a zarr array of this one chunk."""
    # tensorstore ends the process when memory runs out, whereas this raises. It touches no page.
    np.empty(blob.size + math.prod(metadata["shape"]) * out.itemsize, np.uint8)
    axes = ["0"] * out.ndim
    driver, key = (
        ("zarr", ".".join(axes) or "0") if "chunks" in metadata else ("zarr3", "/".join(["c", *axes]))
    )
    with _holding({key: blob}, what) as (tensorstore, context, store):
        spec = {"driver": driver, "metadata": metadata, "fill_missing_data_reads": False}
        array = tensorstore.open(
            spec, kvstore=store, context=context, open=True, assume_metadata=True
        ).result()
        target = tensorstore.array(out, copy=False, write=True, context=context)
        target.write(array[tuple(map(slice, out.shape))]).result()
